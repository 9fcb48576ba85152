"""Run patch extraction for a dataset's incomplete patch stores, locally or on a dask cluster."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from thyroscope.cluster import Scheduler, map_on_cluster
from thyroscope.datasets.extraction import PatchExtractor
from thyroscope.datasets.patch_store import PatchStore
from thyroscope.datasets.sources import SlideSource
from thyroscope.errors import FileError, format_name_list, raise_problems
from thyroscope.progress import Job, Progress

_STAGE = "Tiling"


@dataclass(frozen=True)
class _WorkItem:
    """One patch store to write."""

    directory: Path
    sources: Sequence[SlideSource]

    @property
    def area(self) -> int:
        return sum(source.area for source in self.sources)

    def make_paths_absolute(self) -> Self:
        """Return a copy for a worker process, which may have another working directory."""
        sources = [
            replace(source, record=replace(source.record, path=source.record.path.absolute()))
            for source in self.sources
        ]
        return replace(self, directory=self.directory.absolute(), sources=sources)


def extract_stores(
    extractor: PatchExtractor, sources_by_directory: Mapping[Path, Sequence[SlideSource]], scheduler: Scheduler | None
) -> Job[None]:
    """Write each incomplete patch store. A failure does not stop the others, and is raised at the end.

    Args:
        extractor: The extraction settings.
        sources_by_directory: The slides of each store, by the store's directory.
        scheduler: The dask scheduler to run on, or None to run in this process.
    """
    work_items = [
        _WorkItem(directory, sources)
        for directory, sources in sources_by_directory.items()
        if not PatchStore.is_complete(directory)
    ]
    if scheduler is not None and work_items:
        error_messages = yield from _extract_on_cluster(extractor, work_items, scheduler)
    else:
        error_messages = yield from _extract_locally(extractor, work_items)
    raise_problems(error_messages)


def _extract_locally(extractor: PatchExtractor, work_items: Sequence[_WorkItem]) -> Job[list[str]]:
    """Write the stores one at a time, and return the error messages."""
    total_area = sum(item.area for item in work_items)
    done_area = 0
    error_messages = []
    for item in work_items:
        try:
            with closing(extractor.write_store(item.sources, item.directory)) as item_areas:
                for item_area in item_areas:
                    yield Progress(_STAGE, done_area + item_area, total_area)
        except FileError as error:
            error_messages.append(str(error))
        done_area += item.area
    return error_messages


def _extract_on_cluster(
    extractor: PatchExtractor, work_items: Sequence[_WorkItem], scheduler: Scheduler
) -> Job[list[str]]:
    """Write each store in a dask task, and return the error messages."""
    total_area = sum(item.area for item in work_items)
    done_area = 0
    error_messages = []
    remote_items = [item.make_paths_absolute() for item in work_items]
    with closing(map_on_cluster(partial(_run_work_item, extractor), remote_items, scheduler)) as completions:
        for completion in completions:
            if completion:
                index, error = completion
                done_area += work_items[index].area
                if error:
                    slide_names = [source.record.name for source in work_items[index].sources]
                    error_messages.append(f"{format_name_list(slide_names)}: {error}")
            yield Progress(_STAGE, done_area, total_area)
    return error_messages


def _run_work_item(extractor: PatchExtractor, item: _WorkItem) -> None:
    for _ in extractor.write_store(item.sources, item.directory):
        pass
