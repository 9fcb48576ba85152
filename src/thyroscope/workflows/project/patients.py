"""Rules that derive patient IDs from slide paths. Every split requires patient IDs."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from thyroscope.workflows.project.project import Project


def _strip_extension(slide: PurePosixPath) -> str:
    return str(slide.with_suffix("")).removeprefix("../")


def _strip_last_token(slide: PurePosixPath) -> str:
    """Return the stem of `slide` up to its last space, underscore or hyphen: "C24-1_2.tif" becomes "C24-1"."""
    return re.sub(r"(?<=.)[\s_-]+[^\s_-]*$", "", slide.stem)


def _get_directory_name(slide: PurePosixPath) -> str:
    return slide.parent.name.strip(".") or "top folder"


PATIENT_RULES: dict[str, Callable[[PurePosixPath], str]] = {
    "One patient per slide": _strip_extension,
    "One patient per file name, ignoring its last part": _strip_last_token,
    "One patient per directory": _get_directory_name,
}


def find_slides_without_patient(project: Project) -> list[str]:
    return [slide for slide, row in project.rows.items() if not row.get("patient")]


def suggest_patients(project: Project, rule: str) -> dict[str, str]:
    """Map each slide without a patient to the ID that `rule`, a key of `PATIENT_RULES`, derives for it."""
    return {slide: PATIENT_RULES[rule](PurePosixPath(slide)) for slide in find_slides_without_patient(project)}
