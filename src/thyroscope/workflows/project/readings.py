"""A project's specimens, each with the model's prediction and the first category that a reader recorded."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.cohorts.specimens import get_specimen_keys
from thyroscope.cohorts.spreadsheet import read_table, write_table
from thyroscope.errors import UsageError
from thyroscope.progress import Job, Progress
from thyroscope.results.result import ResultManifest
from thyroscope.results.worklist import build_worklist, build_worklist_row
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.slide_identity import get_patients, get_slide_key, group_slides_by_specimen
from thyroscope.workflows.project.unblinding import Blinding, get_blinding

NOT_PREDICTED = "not predicted yet"
"""Display text for a slide without a result. Test the `is_predicted` column instead of comparing with it."""


@dataclass(frozen=True)
class Reading:
    """The category that a reader assigned to a specimen."""

    slide: str
    """The slide's path as it is spelled in the readings file."""
    category: str
    blinding: Blinding


def load_readings(project: Project) -> dict[str, Reading]:
    """Map each slide name in the table to the earliest reading of its specimen, if there is one."""
    readings: dict[str, Reading] = {}
    for reading, slides in _match_readings(project):
        for slide in slides:
            readings.setdefault(slide, reading)
    return readings


def list_unmatched_readings(project: Project) -> list[tuple[Reading, str]]:
    """Return the stored readings that `load_readings` does not represent, each with the cause."""
    reading_by_slide = load_readings(project)
    unmatched = []
    for reading, slides in _match_readings(project):
        if not slides:
            unmatched.append((reading, "slide is not in the cohort table"))
            continue
        first_reading = reading_by_slide[slides[0]]
        if (first_reading.category, first_reading.blinding) != (reading.category, reading.blinding):
            unmatched.append((reading, "specimen has an earlier reading"))
    return unmatched


def record_reading(project: Project, slide: str, category: str) -> Reading:
    """Store `category` for every slide of the specimen of `slide`. A specimen's first reading is final."""
    with project.lock():
        if existing := load_readings(project).get(slide):
            raise UsageError(f"This specimen is already recorded as {existing.category}.")
        slides = group_slides_by_specimen(project)[slide]
        blinding = get_blinding(project, slides)
        rows = [
            *_load_rows(project),
            *({"slide": name, "reader": category, "blind": blinding.value} for name in slides),
        ]
        write_table(project.readings_path, pd.DataFrame(rows, dtype="str"))
    return Reading(slide, category, blinding)


def _load_rows(project: Project) -> list[dict[str, str]]:
    path = project.readings_path
    return list(read_table(path, str.lower).values()) if path.exists() else []


def _match_readings(project: Project) -> list[tuple[Reading, list[str]]]:
    """Return each stored reading, oldest first, with the table's names for the slides of its specimen."""
    rows = [row for row in _load_rows(project) if row.get("reader")]
    if not rows:
        return []
    slides_by_key = {get_slide_key(project, name): slides for name, slides in group_slides_by_specimen(project).items()}
    readings = [Reading(row["slide"], row["reader"], Blinding.parse(row.get("blind", ""))) for row in rows]
    return [(reading, slides_by_key.get(get_slide_key(project, reading.slide), [])) for reading in readings]


def list_specimens_job(project: Project, model_path: Path | None) -> Job[pd.DataFrame]:
    """Return one worklist row per specimen, highest risk first.

    The row is that of the specimen's highest-risk slide. A slide without a result ranks as maximum risk.

    Returns:
        The columns of `build_worklist`, and:

        - `name`: the slide's name in the cohort table.
        - `reader`, `blind`: the category and blinding of the specimen's reading, if it has one.
        - `is_predicted`: whether this slide has a result.
        - `has_prediction`: whether any slide of the specimen has a result.
    """
    manifests = (yield from find_results_job(project, model_path)) if model_path else {}
    patients = get_patients(project)
    worklist_rows = []
    name_by_path = {}
    predicted_paths = set()
    for name, row in project.rows.items():
        slide = SlideInput(project.resolve_path(name), None, patients[name], row.get("specimen"))
        manifest = manifests.get(slide.path.resolve())
        worklist_row = build_worklist_row(slide, manifest or NOT_PREDICTED)
        worklist_rows.append(worklist_row)
        name_by_path[worklist_row["slide"]] = name
        if manifest:
            predicted_paths.add(worklist_row["slide"])
    classes = next((manifest.layout.classes for manifest in manifests.values()), project.settings.classes)
    table = build_worklist(worklist_rows, classes)
    table["is_predicted"] = table["slide"].isin(predicted_paths)
    predicted_keys = get_specimen_keys(table)[table["is_predicted"]]
    table = table[~get_specimen_keys(table).duplicated()]
    names = table["slide"].map(name_by_path)
    readings = load_readings(project)
    return table.assign(
        name=names,
        patient=[patients[name] for name in names],
        specimen=[project.rows[name].get("specimen") or Path(name).name for name in names],
        reader=names.map({name: reading.category for name, reading in readings.items()}).astype("str"),
        blind=names.map({name: reading.blinding.value for name, reading in readings.items()}).astype("str"),
        has_prediction=get_specimen_keys(table).isin(predicted_keys),
    )


def find_results_job(project: Project, model_path: Path) -> Job[dict[Path, ResultManifest]]:
    """Return the manifests of the model's saved results in `project`, by slide path."""
    directories = list(project.get_results_directory(model_path).glob("*/"))
    manifests = {}
    for done_count, directory in enumerate(directories, start=1):
        if manifest := ResultManifest.find(directory):
            manifests[Path(manifest.slide)] = manifest
        yield Progress("Loading results", done_count, len(directories))
    return manifests
