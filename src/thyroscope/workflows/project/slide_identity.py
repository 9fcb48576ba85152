"""Identifies the rows of a project's cohort table that name the same file or belong to the same specimen."""

import os
from collections import defaultdict

import pandas as pd

from thyroscope.cohorts.specimens import fill_down_patients, get_specimen_keys
from thyroscope.workflows.project.project import Project


def get_slide_key(project: Project, slide: str) -> str:
    """Return a key that is equal for all spellings of the path `slide`, which is absolute or project-relative."""
    return os.path.normcase(os.path.realpath(project.resolve_path(slide)))


def get_patients(project: Project) -> dict[str, str]:
    """Map each slide name to its patient, which the table may give only on a specimen's first row."""
    patients = [row.get("patient", "") for row in project.rows.values()]
    specimens = [row.get("specimen", "") for row in project.rows.values()]
    return dict(zip(project.rows, fill_down_patients(patients, specimens), strict=True))


def group_slides_by_specimen(project: Project) -> dict[str, list[str]]:
    """Map each slide name in the table to the names of all slides of its specimen."""
    patients = get_patients(project)
    rows = [(name, patients[name] or name, row.get("specimen") or name) for name, row in project.rows.items()]
    table = pd.DataFrame(rows, columns=["slide", "patient", "specimen"], dtype="str")
    key_by_slide = dict(zip(table["slide"], get_specimen_keys(table), strict=True)) if rows else {}
    slides_by_key = defaultdict(list)
    for slide, key in key_by_slide.items():
        slides_by_key[key].append(slide)
    return {slide: slides_by_key[key] for slide, key in key_by_slide.items()}
