"""Record the class that a reader gives a finding as label overrides, from which the next model trains."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from thyroscope.classes import IGNORE
from thyroscope.cohorts.identity import get_split_keys
from thyroscope.cohorts.records import TEST_FOLD
from thyroscope.errors import UsageError
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.nuclei.lookup import CellIndex
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.storage import wrap_load_errors
from thyroscope.workflows.project.cases import Case
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.slide_identity import get_patients
from thyroscope.workflows.project.tiling import get_effective_tiling

type _Origin = tuple[int, int]

_MIN_PATCH_NUCLEUS_COUNT = 3


def is_test_slide(project: Project, name: str, model_path: Path | None) -> bool:
    """Return whether the patient of `name` is a test patient of the table, `model_path` or the latest model."""
    patients = get_patients(project)
    folds = {slide: row.get("fold", "").strip().lower() for slide, row in project.rows.items()}
    numbers = {int(fold) for fold in folds.values() if fold.isdigit()}
    is_numbered = len(numbers) > 1 and TEST_FOLD not in folds.values()
    test_patients = {
        patients[slide] or slide
        for slide, fold in folds.items()
        if fold == TEST_FOLD or (is_numbered and fold.isdigit() and int(fold) == min(numbers))
    }
    for path in filter(None, [model_path, *project.list_models()[-1:]]):
        # `ModelManifest` would import torch.
        with wrap_load_errors(path):
            roles = json.loads((path / "model.json").read_bytes())["roles"]
        test_patients |= {patient for patient, role in roles.items() if role == "test"}
    keys = get_split_keys(patients[name] or name)
    return any(keys & get_split_keys(patient) for patient in test_patients)


def label_finding(case: Case, row: int, label: str | None, model_path: Path | None) -> None:
    """Give the finding at `row` the class `label`, or with None remove the reader's label.

    Overrides are used instead of an annotation, which would stop the slide's own label from training its other patches.

    Raises:
        UsageError: The slide is outside a project, or belongs to a test patient.
    """
    reading, project = case.reading, case.project
    if not project:
        raise UsageError("Labels are stored in a project. Open the slide's folder as a project to label it.")
    if label and is_test_slide(project, case.slide_name, model_path):
        raise UsageError(
            "Not labeled: this patient is in the test set, which must not be trained on. You can still flag the group."
        )
    region = reading.get_frame(row).region
    size = _fix_patch_size(project, reading, region)
    origins = _find_patches(reading, row, size)
    # A patch that several labeled findings share takes the most severe of their labels.
    severities = {name: index for index, name in enumerate((IGNORE, *project.settings.classes))}
    labels: dict[_Origin, str | None] = dict.fromkeys(origins, label)
    for other_row in _find_labeled_neighbors(reading, row, size):
        other_label = reading.get_row(other_row)["reader_label"]
        for origin in origins & _find_patches(reading, other_row, size):
            labels[origin] = max(labels[origin], other_label, key=lambda name: severities.get(name or "", -1))
    overrides = pd.DataFrame(list(labels), columns=["y", "x"]).assign(
        slide=case.slide_name,
        region=region,
        size=size,
        fingerprint=reading.fingerprint,
        answer=pd.array(list(labels.values()), "str"),
    )
    previous = project.record_overrides(overrides)
    try:
        reading.update_mark(row, label=label)
    except BaseException:
        project.record_overrides(previous)
        raise


def _fix_patch_size(project: Project, reading: SlideReading, region: int) -> int:
    """Return the level-0 patch size. If the project has no pixel size yet, save one, on which the overrides depend."""
    tiling = get_effective_tiling(project)
    mpp = (reading.result and reading.result.manifest.tiling.mpp) or reading.regions[region].mpp
    if tiling.mpp is None and mpp and not (project.dataset_directory / "dataset.json").exists():
        project.update_settings(tiling=(tiling := tiling.model_copy(update={"mpp": mpp})))
    return tiling.create_grid(reading.regions[region], allow_coarse=True).size


def _find_patches(reading: SlideReading, row: int, size: int) -> set[_Origin]:
    """Return the patches that a finding labels.

    For a group, these are its fullest patch, and those in which it has three nuclei and most of the grouped nuclei.
    """
    frame = reading.get_frame(row)
    if not (reading.cells and reading.is_group[row]):
        return {(int(frame.center.y // size * size), int(frame.center.x // size * size))}
    bounds = frame.resize(frame.height + 2 * size, frame.width + 2 * size).bounds
    rows = CellIndex(reading.cells).find_nuclei(frame.region, bounds, reading.cells.summary.mpp)
    nuclei = reading.cells.nuclei[["y", "x", "group"]].iloc[rows]
    nuclei = nuclei[nuclei["group"] != NO_GROUP]
    origins = [(nuclei[name] // size * size).astype(int) for name in ("y", "x")]
    counts = (nuclei["group"] == row).groupby(origins).agg(["sum", "mean"])
    is_labeled = (counts["sum"] >= _MIN_PATCH_NUCLEUS_COUNT) & (counts["mean"] > 0.5)
    return set(counts.index[is_labeled | (counts["sum"] == counts["sum"].max())])


def _find_labeled_neighbors(reading: SlideReading, row: int, size: int) -> list[int]:
    findings, frame = reading.findings, reading.get_frame(row)
    is_near = (findings["top"] < frame.bottom + size) & (findings["bottom"] > frame.top - size)
    is_near &= (findings["left"] < frame.right + size) & (findings["right"] > frame.left - size)
    rows = np.flatnonzero(is_near & (findings["region"] == frame.region) & findings["reader_label"].notna())
    return [other_row for other_row in rows.tolist() if other_row != row]
