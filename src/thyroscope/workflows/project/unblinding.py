"""The project's record of the slides whose specimen's prediction has been shown, by any model."""

from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import pandas as pd

from thyroscope.cohorts.spreadsheet import read_table, write_table
from thyroscope.errors import FileError
from thyroscope.progress import Job, Progress
from thyroscope.results.result import ResultManifest
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.slide_identity import get_slide_key, group_slides_by_specimen

UNBLINDED_FILE = "unblinded.csv"


class Blinding(StrEnum):
    """The values of a `blind` column."""

    BLIND = "yes"
    UNBLINDED = "no"
    UNKNOWN = "unknown"

    @classmethod
    def parse(cls, text: str) -> "Blinding":
        """Return the member whose value is `text` in any letter case, or `UNKNOWN`."""
        return next((member for member in cls if member == text.lower()), cls.UNKNOWN)


def get_blinding(project: Project, slides: Iterable[str]) -> Blinding:
    """Return whether a reading of the specimen made of `slides` would be blind now."""
    keys = {get_slide_key(project, slide) for slide in slides}
    states = {state for slide, state in _load_rows(project) if get_slide_key(project, slide) in keys}
    return Blinding.UNBLINDED if Blinding.UNBLINDED in states else Blinding.UNKNOWN if states else Blinding.BLIND


def record_unblinding(project: Project, slides: Iterable[str]) -> None:
    """Record that a prediction was shown for the specimens of `slides`, which are names in the table."""
    specimen_slides = group_slides_by_specimen(project)
    new_rows = [(member, Blinding.UNBLINDED) for slide in slides for member in specimen_slides.get(slide, [slide])]
    with project.lock():
        saved_rows = _load_rows(project)
        if not set(new_rows) <= set(saved_rows):
            _save_rows(project, [*saved_rows, *new_rows])


def initialize_unblinding_job(project: Project) -> Job[None]:
    """Create the record if it is absent. A result that predates the record may or may not have been shown."""
    if (project.directory / UNBLINDED_FILE).exists():
        return
    directories = list(project.directory.glob("results/*/*/"))
    rows = []
    for done_count, directory in enumerate(directories, start=1):
        if manifest := ResultManifest.find(directory):
            rows.append((project.format_path(Path(manifest.slide)), Blinding.UNKNOWN))
        yield Progress("Loading results", done_count, len(directories))
    # A read-only project can still be viewed, and accepts no readings.
    with suppress(FileError), project.lock():
        _save_rows(project, [*_load_rows(project), *rows])


def _load_rows(project: Project) -> list[tuple[str, Blinding]]:
    path = project.directory / UNBLINDED_FILE
    rows = read_table(path, str.lower).values() if path.exists() else []
    return [(row["slide"], Blinding.parse(row.get("blind", ""))) for row in rows]


def _save_rows(project: Project, rows: Iterable[tuple[str, Blinding]]) -> None:
    cells = [(slide, state.value) for slide, state in dict.fromkeys(rows)]
    write_table(project.directory / UNBLINDED_FILE, pd.DataFrame(cells, columns=["slide", "blind"], dtype="str"))
