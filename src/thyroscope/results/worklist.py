"""The worklist: one row per slide, grouped by specimen and sorted by descending risk."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd

from thyroscope.classes import BETHESDA, NEEDS_REVIEW, are_bethesda, get_benign_index
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.cohorts.specimens import get_specimen_keys
from thyroscope.cohorts.spreadsheet import read_cells, write_table
from thyroscope.errors import FileError
from thyroscope.progress import Job
from thyroscope.results.decision import compute_risk_score, decide_specimen_category
from thyroscope.results.registry import WORKLIST_FILE, Registry, edit_registry
from thyroscope.results.result import ResultManifest

_SLIDE_COLUMNS = ["patient", "specimen", "slide", "category", "concern", "cell_groups", "reasons"]
_AMBIGUOUS_SPECIMEN_REASON = "a slide with this specimen name is not benign, and a patient ID is missing"


class WorklistRow(TypedDict):
    """The worklist columns that depend only on one slide."""

    patient: str
    specimen: str
    slide: str
    category: str
    concern: float | None
    """The risk score."""
    cell_groups: int | None
    """The number of groups that count toward adequacy. In a format-1 result, these are groups of touching patches."""
    reasons: str


def build_worklist_row(slide_input: SlideInput, outcome: ResultManifest | str) -> WorklistRow:
    """Return a slide's row. `outcome` is its result's manifest, or an error message if it has no result."""
    slide_path = str(slide_input.path.resolve())
    row = WorklistRow(
        patient=slide_input.patient or slide_path,
        specimen=slide_input.specimen or slide_path,
        slide=slide_path,
        category=NEEDS_REVIEW,
        concern=None,
        cell_groups=None,
        reasons=outcome if isinstance(outcome, str) else "; ".join(outcome.reasons),
    )
    if isinstance(outcome, str):
        return row
    row["category"] = outcome.category
    if outcome.probabilities:
        row["concern"] = round(float(compute_risk_score(np.array(outcome.probabilities), outcome.layout.classes)), 4)
    if outcome.cells:
        row["cell_groups"] = outcome.cells.adequate_group_count
    elif outcome.cellularity:
        row["cell_groups"] = outcome.cellularity.groups
    return row


def build_worklist(rows: Iterable[WorklistRow], classes: Sequence[str]) -> pd.DataFrame:
    """Return `rows` as a table with a `specimen_category` column, in reading order.

    Specimens are sorted by category and then by their highest risk score. The slides of a specimen are adjacent.
    """
    table = pd.DataFrame(list(rows), columns=_SLIDE_COLUMNS, dtype=object).replace("", None)
    table = table.astype(dict.fromkeys(_SLIDE_COLUMNS, "str") | {"concern": "float64", "cell_groups": "Int64"})
    specimen_keys = get_specimen_keys(table)
    specimen_categories = (
        table["category"]
        .groupby(specimen_keys)
        .transform(lambda categories: decide_specimen_category(categories, classes))
        .astype("str")
    )
    first_positive_index = get_benign_index(classes) + 1
    negative_classes = classes[:first_positive_index]
    is_negative = specimen_categories.isin(negative_classes)
    is_ambiguous = is_negative & _flag_possibly_positive(specimen_keys, is_negative)
    specimen_categories = specimen_categories.mask(is_ambiguous, NEEDS_REVIEW)
    table.loc[is_ambiguous, "reasons"] += f"; {_AMBIGUOUS_SPECIMEN_REASON}"

    # Nondiagnostic requires a repeat aspiration, so it precedes Benign.
    category_order = [*reversed(classes[first_positive_index:]), NEEDS_REVIEW, *negative_classes]
    negated_risk_scores = -table["concern"].fillna(1)
    sort_keys = pd.DataFrame(
        {
            "category": specimen_categories.map({name: rank for rank, name in enumerate(category_order)}),
            "specimen_risk": negated_risk_scores.groupby(specimen_keys).transform("min"),
            "specimen": specimen_keys,
            "slide_risk": negated_risk_scores,
            "slide": table["slide"],
        }
    )
    table.insert(2, "specimen_category", specimen_categories)
    return table.loc[sort_keys.sort_values(list(sort_keys.columns)).index].reset_index(drop=True)


def _flag_possibly_positive(specimen_keys: pd.Series, is_negative: "pd.Series[bool]") -> "pd.Series[bool]":
    """Flag the slides that, because a patient ID is missing, may share a specimen with a slide that is not negative."""
    key_parts = specimen_keys.str.split("\n", n=1)
    is_anonymous = key_parts.str[0] == ""
    specimens = key_parts.str[1]
    matches_anonymous_slide = specimens.isin(specimens[is_anonymous & ~is_negative])
    return matches_anonymous_slide | (is_anonymous & specimens.isin(specimens[~is_negative]))


def save_worklist(directory: Path, outcomes: Mapping[Path, ResultManifest | str]) -> Path:
    """Record `outcomes` in the registry of `directory`, and derive the worklist from it and the stored results.

    Args:
        directory: The results directory.
        outcomes: By slide path, the result's manifest or the error message.
    """
    path = directory / WORKLIST_FILE
    with edit_registry(directory) as registry:
        registry.record_outcomes(outcomes)
        registry.save()
        _write_worklist(path, registry)
    return path


def register_slides(directory: Path, slides: Sequence[SlideInput]) -> Job[list[SlideInput]]:
    """Record `slides` in the registry of `directory`, and return them with their recorded patients and specimens.

    This precedes prediction, so that an interrupted run leaves their specimens incomplete.
    """
    with edit_registry(directory) as registry:
        messages = [*registry.register_slides(slides), *registry.remove_unlisted(slides)]
        registry.save()
        # The same error is reported when the worklist is saved after prediction.
        with suppress(FileError):
            if (directory / WORKLIST_FILE).exists():
                _write_worklist(directory / WORKLIST_FILE, registry)
    yield from messages
    entries = (registry.entries[str(slide.path.resolve())] for slide in slides)
    return [
        replace(slide, patient=entry.patient, specimen=entry.specimen)
        for slide, entry in zip(slides, entries, strict=True)
    ]


def _write_worklist(path: Path, registry: Registry) -> None:
    entry_results = [(entry, registry.find_result(entry)) for entry in registry.entries.values()]
    rows = [
        build_worklist_row(SlideInput(Path(entry.path), None, entry.patient, entry.specimen), result or entry.error)
        for entry, result in entry_results
    ]
    table = build_worklist(rows, _merge_classes(result.layout.classes for _, result in entry_results if result))
    for column in ("patient", "specimen"):
        table[column] = table[column].mask(table[column] == table["slide"])
    moved_paths = {previous: entry.path for entry in registry.entries.values() for previous in entry.previous_paths}
    write_table(path, _copy_user_columns(path, table, moved_paths) if path.exists() else table)


def _merge_classes(class_lists: Iterable[Sequence[str]]) -> Sequence[str]:
    """Return one severity order for the results of any number of models."""
    classes = list(dict.fromkeys(name for classes in sorted(map(tuple, class_lists)) for name in classes))
    return [name for name in BETHESDA if name in classes] if are_bethesda(classes) else classes


def _copy_user_columns(path: Path, table: pd.DataFrame, moved_paths: Mapping[str, str]) -> pd.DataFrame:
    """Return `table` with the columns that a user added to the worklist at `path`.

    `moved_paths` maps previous slide paths to current ones. A row whose slide is no longer listed is kept at the end
    if it has a value in a user's column.
    """
    header, rows = read_cells(path, str)
    if "specimen_category" not in header:
        raise FileError(
            f"{path} exists and is not a worklist (it has no specimen_category column), so the worklist was not "
            "written. Move the file, and run this again."
        )
    # The blank first row gives the table at least as many columns as the header.
    cells = pd.DataFrame([dict(enumerate(row)) for row in ([""] * len(header), *rows.values())], dtype="str")[1:]
    column_names = [name or f"column {index + 1}" for index, name in zip_longest(range(cells.shape[1]), header)]
    cells = cells.set_axis(column_names, axis=1).replace("", None)
    cells = cells.loc[:, cells.columns.isin(header) | cells.notna().any()]
    user_columns = [name for name in cells.columns if name not in table.columns]
    user_cells = cells[["slide", *user_columns]].dropna(how="all", subset=user_columns)
    current_paths = {unicodedata.normalize("NFC", previous): current for previous, current in moved_paths.items()}
    current_paths |= {unicodedata.normalize("NFC", slide): slide for slide in table["slide"]}
    user_cells["slide"] = user_cells["slide"].map(lambda slide: current_paths.get(slide, slide)).astype("str")
    is_listed = user_cells["slide"].isin(table["slide"]) & ~user_cells["slide"].duplicated()
    merged = pd.concat([table.merge(user_cells[is_listed], "left", "slide"), user_cells[~is_listed]])
    return merged[list(dict.fromkeys([*cells.columns, *table.columns]))]
