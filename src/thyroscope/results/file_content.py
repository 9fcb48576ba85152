"""Write exported files, whose content is generated in chunks so that memory does not grow with the slide."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from thyroscope.cohorts.spreadsheet import format_csv
from thyroscope.progress import Job, Progress
from thyroscope.storage import check_replaceable, open_atomically, wrap_os_errors

ROWS_PER_CHUNK = 10_000


@dataclass(frozen=True)
class FileContent:
    chunks: Iterable[bytes]
    """It may be a generator, so it can be iterated only once."""
    chunk_count: int

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls([content], 1)


def build_csv_content(table: pd.DataFrame, slide_name: str) -> FileContent:
    """Return `table` as spreadsheet-safe CSV, with `slide_name` in an added first column."""
    starts = range(0, len(table), ROWS_PER_CHUNK)

    def format_rows(start: int, stop: int) -> bytes:
        return format_csv(table.iloc[start:stop].assign(slide=slide_name)[["slide", *table]])

    def generate_chunks() -> Iterator[bytes]:
        yield (header := format_rows(0, 0))
        for start in starts:
            yield format_rows(start, start + ROWS_PER_CHUNK).removeprefix(header)

    return FileContent(generate_chunks(), 1 + len(starts))


def build_parquet_content(table: pd.DataFrame, slide_name: str) -> FileContent:
    """Return `table` as Parquet, with `slide_name` in an added first column."""
    return FileContent.from_bytes(table.assign(slide=slide_name)[["slide", *table]].to_parquet(index=False))


def write_files(files: Mapping[Path, FileContent], *, overwrite: bool) -> Job[None]:
    """Write each file atomically. Without `overwrite`, write none if any exists with other content."""
    pending_files = {}
    for path, content in files.items():
        with wrap_os_errors(path):
            is_pending = overwrite or not path.exists()
        if is_pending:
            pending_files[path] = content
        else:
            check_replaceable(path, content.chunks, overwrite=False)
    total_count = sum(content.chunk_count for content in pending_files.values())
    written_count = 0
    for path, content in pending_files.items():
        with wrap_os_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomically(path) as file:
            for chunk in content.chunks:
                file.write(chunk)
                written_count += 1
                yield Progress("Exporting", written_count, total_count)
