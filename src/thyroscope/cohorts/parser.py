"""Parse the rows of a cohort table into slide records, reporting all problems at once."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from thyroscope.cohorts.aliases import Aliases, format_unknown_classes_error
from thyroscope.cohorts.identity import normalize_patient_id
from thyroscope.cohorts.paths import PathResolver
from thyroscope.cohorts.records import TEST_FOLD, SlideRecord
from thyroscope.cohorts.spreadsheet import EXTRA_CELLS_KEY, read_table
from thyroscope.errors import FileError, format_name_list, raise_problems

type Row = dict[str, str]
"""The cells of a row by column name."""


def parse_cohort_table(
    table_path: Path,
    aliases: Aliases,
    resolver: PathResolver,
    classes: Sequence[str] | None,
    encoding: str | None = None,
) -> list[SlideRecord]:
    """Return a record for each row. Labels are not converted to classes.

    Args:
        table_path: A CSV, TSV or xlsx file.
        aliases: Alternative names of classes and columns.
        resolver: Resolves paths, and collects warnings in its `notes`.
        classes: If given, the rows are also validated for training.
        encoding: The text encoding of a CSV or TSV file. Default: UTF-8.
    """
    rows = read_table(table_path, aliases.resolve_column, encoding)
    records = {row_number: parse_row(table_path, row, resolver) for row_number, row in rows.items()}
    records |= _merge_spellings(
        {row_number: records[row_number] for row_number in rows if rows[row_number].get("patient")}, resolver
    )
    problems: dict[str, list[int]] = defaultdict(list)
    first_rows: dict[Path, int] = {}
    folds: dict[str, str] = {}
    has_patients = any(row.get("patient") for row in rows.values())
    for row_number, record in records.items():
        row_problems = list(_validate_row(rows[row_number], record))
        if record.name and (first_row := first_rows.setdefault(record.path.resolve(), row_number)) != row_number:
            row_problems.append(f"{record.name} is already in row {first_row}. Remove one of the two.")
        if classes is not None:
            row_problems += _validate_training_record(record, aliases, classes)
            if has_patients and not rows[row_number]["patient"]:
                row_problems.append("the patient is blank. Fill it in for every slide.")
            if record.fold and folds.setdefault(record.patient, record.fold) != record.fold:
                row_problems.append(f"patient {record.patient} is in two folds. Give each patient one.")
        for problem in row_problems:
            problems[problem].append(row_number)
    raise_problems(
        f"{table_path}, row {_format_ranges(row_numbers)}: {problem}" for problem, row_numbers in problems.items()
    )
    return [replace(record, fold=folds.get(record.patient)) for record in records.values()]


def read_raw_rows(table_path: Path, aliases: Aliases) -> dict[str, Row]:
    """Return the unparsed rows by slide name, for editing. Raise if a row could not be written back losslessly."""
    rows: dict[str, Row] = {}
    for row_number, row in read_table(table_path, aliases.resolve_column).items():
        row["slide"] = normalize_path_cell(row["slide"])
        if EXTRA_CELLS_KEY in row or not row["slide"] or row["slide"] in rows:
            raise FileError(
                f"{table_path}, row {row_number}: each row needs a unique slide, and no more cells than the header."
            )
        rows[row["slide"]] = row
    return rows


def parse_row(table_path: Path, row: Row, resolver: PathResolver) -> SlideRecord:
    """Convert `row` to a record without validating it. Paths are relative to the directory of `table_path`."""
    cells = dict(row)
    name, annotations = (normalize_path_cell(cells.pop(column, "")) for column in ("slide", "annotations"))
    path = resolver.find(table_path.parent, name)
    annotation_paths = (
        (resolver.find(table_path.parent, annotations),) if annotations else resolver.find_annotations(path)
    )
    return SlideRecord(
        name=name,
        path=path,
        patient=cells.pop("patient", "") or name,
        label=cells.pop("label", "") or None,
        mpp=_parse_mpp(cells.pop("mpp", "")),
        annotations=annotation_paths,
        fold=_parse_fold(cells.pop("fold", "")),
        extras=cells | {"specimen": cells.get("specimen") or name},
    )


def normalize_path_cell(cell: str) -> str:
    # Windows' "Copy as path" adds quotes.
    return cell.strip('"').replace("\\", "/")


def _merge_spellings(records: dict[int, SlideRecord], resolver: PathResolver) -> dict[int, SlideRecord]:
    """Use the first spelling of each patient ID, and add a note to `resolver` if there were others."""
    spellings: dict[str, dict[str, None]] = defaultdict(dict)
    merged_records = {}
    for row_number, record in records.items():
        patient_spellings = spellings[normalize_patient_id(record.patient)]
        patient_spellings[record.patient] = None
        merged_records[row_number] = replace(record, patient=next(iter(patient_spellings)))
    if groups := [" = ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        resolver.notes.append(
            f"Patient IDs that differ only in spelling are treated as one patient: {format_name_list(groups)}. "
            "If they are different patients, give them distinct IDs."
        )
    return merged_records


def _validate_row(row: Row, record: SlideRecord) -> Iterator[str]:
    """Yield a message for each problem that makes `row` unusable for any command."""
    if EXTRA_CELLS_KEY in row:
        yield "it has more cells than the header. Quote cells with commas."
    if not record.name:
        yield "the slide is blank. Fill it in, or remove the row."
    if row.get("mpp") and not record.mpp:
        yield f"mpp cannot be '{row['mpp']}'. Give a positive number of µm, or leave it blank."


def _validate_training_record(record: SlideRecord, aliases: Aliases, classes: Sequence[str]) -> Iterator[str]:
    """Yield a message for each missing file, unknown label or invalid fold of `record`."""
    for path in (record.path, *record.annotations):
        if not path.exists():
            yield f"there is no file {path}. Paths are relative to the table."
    if record.label and not aliases.match_class(record.label, classes):
        yield format_unknown_classes_error([record.label], classes)
    if record.fold and record.fold != TEST_FOLD and not record.fold.isdigit():
        yield f"the fold cannot be '{record.fold}'. Give a whole number or '{TEST_FOLD}'."


def _parse_fold(cell: str) -> str | None:
    """Return `cell` in lower case, with a number such as "02" or "2.0" reduced to "2", or None if it is blank."""
    match = re.fullmatch(r"(\d+)([.,]0+)?", cell)
    return str(int(match[1])) if match else cell.lower() or None


def _parse_mpp(cell: str) -> float | None:
    """Parse a pixel size such as "0.25" or "0,25 µm". Return None unless it is positive and finite."""
    match = re.fullmatch(r"(\d*[.,]?\d+(?:e[-+]?\d+)?)\s*(?:[µμu]m)?", cell, re.IGNORECASE)
    mpp = float(match[1].replace(",", ".")) if match else 0
    return mpp if 0 < mpp < math.inf else None


def _format_ranges(row_numbers: list[int]) -> str:
    """Format ascending `row_numbers` as ranges, such as "2, 5–9"."""
    runs = (
        [row_number for _, row_number in run]
        for _, run in groupby(enumerate(row_numbers), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
