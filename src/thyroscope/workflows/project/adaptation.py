"""The panel's jobs for adapting the cell detector. Each imports torch, which takes seconds, only when it runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.datasets.field_images import read_field_image
from thyroscope.datasets.nucleus_fields import NucleusField
from thyroscope.defaults import DEFAULT_DETECTOR_STEP_COUNT
from thyroscope.errors import UsageError, format_name_list
from thyroscope.nuclei.outlines import build_polygons
from thyroscope.nuclei.weights import DetectorManifest, load_detector_weights, load_shipped_weights
from thyroscope.progress import CommandMessage, Job, LogMessage, Progress
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.slide import Slide
from thyroscope.workflows.project.corrections import (
    CorrectionStore,
    get_corrections_table_path,
    update_corrections_table,
)
from thyroscope.workflows.project.detector import get_detector_path, get_next_detector_path, list_detectors
from thyroscope.workflows.project.project import Project

# Edge lengths in µm. A larger field has too many nuclei to check.
MAX_FIELD_SIZE = 350.0
_MIN_FIELD_SIZE = 40.0
_MIN_NEW_AREA_FRACTION = 0.5


def plan_field(
    region: Slide, plane: int, view_bounds: tuple[float, float, float, float], existing_areas: Sequence[Annotation]
) -> Annotation:
    """Return the area of a new field: the middle of the view, without the parts that are in `existing_areas`.

    `region` must have a pixel size. `view_bounds` is (top, left, bottom, right) in its level-0 pixels.
    """
    assert region.mpp
    corners = np.reshape(view_bounds, (2, 2)).clip(0, region.shape)
    sizes = np.minimum(corners[1] - corners[0], MAX_FIELD_SIZE / region.mpp)
    if sizes.min() * region.mpp < _MIN_FIELD_SIZE:
        raise UsageError(f"A field must be at least {_MIN_FIELD_SIZE:g} µm across. Zoom out, or move onto the slide.")
    top, left, bottom, right = np.round(corners.mean(axis=0) + np.outer([-0.5, 0.5], sizes)).ravel()
    rectangle = shapely.box(left, top, right, bottom)
    geometry: BaseGeometry = rectangle
    for area in existing_areas:
        if (area.region, area.plane) == (region.region, plane) and area.geometry.intersects(geometry):
            geometry -= area.geometry
    if geometry.area < _MIN_NEW_AREA_FRACTION * rectangle.area:
        raise UsageError("Most of this view is already in a field. Move to another area.")
    return Annotation(None, geometry, region=region.region, plane=plane)


def outline_field_job(project: Project, slide: Slide, area: Annotation, device: str) -> Job[list[BaseGeometry]]:
    """Return the outlines of the nuclei that the project's detector finds in and around `area`, in level-0 pixels."""
    yield Progress("Detecting nuclei", 0, 1)
    from thyroscope.inference.cell_finder import check_detectable
    from thyroscope.inference.detector import load_cell_detector

    check_detectable(slide)
    image = read_field_image(slide, NucleusField(area.region or 0, area.plane, area.geometry, ()))
    detector = load_cell_detector(load_detector_weights(get_detector_path(project)), device)
    detections = detector.detect(image.pad_pixels()[None])
    polygons = build_polygons(detections.centers.astype(float), detections.radii.astype(float))
    outlines: list[BaseGeometry] = []
    # A nucleus can have several peaks.
    for index in np.argsort(-detections.scores):
        if not shapely.contains(outlines, polygons[index].centroid).any():
            outlines.append(polygons[index])
    return list(map(image.to_level_0, outlines))


def fine_tune_project_job(project: Project, device: str = "auto") -> Job[Path]:
    """Fine-tune the shipped detector on all confirmed fields, and return the directory of the new detector.

    If the project already has a detector for these fields, that one is returned instead.
    """
    store = CorrectionStore(project)
    store.reload()
    fields = store.list_fields()
    if not any(field.nuclei for field in fields if field.is_confirmed):
        raise UsageError("Confirm at least one field that has nuclei first.")
    if unconfirmed_count := sum(not field.is_confirmed for field in fields):
        yield LogMessage(f"Unconfirmed fields are not used ({unconfirmed_count}).", warning=True)
    if unlisted_names := [path.name for path in update_corrections_table(project)]:
        text = f"Corrections of slides that are not in the project are not used: {format_name_list(unlisted_names)}."
        yield LogMessage(text, warning=True)
    from thyroscope.workflows.train_detector import FineTuningInputs, fine_tune_and_save_job, read_fields_job

    table_path = get_corrections_table_path(project)
    inputs = FineTuningInputs(
        (yield from read_fields_job(table_path)), load_shipped_weights(), DEFAULT_DETECTOR_STEP_COUNT
    )
    inputs_digest = inputs.compute_digest()
    current_paths = (path for path in list_detectors(project) if _get_inputs_digest(path) == inputs_digest)
    detector_path = next(current_paths, None) or get_next_detector_path(project)
    yield CommandMessage.from_arguments("train-detector", table_path, out=detector_path)
    yield from fine_tune_and_save_job(inputs, detector_path, device=device, overwrite=False)
    return detector_path


def _get_inputs_digest(detector_path: Path) -> str | None:
    manifest = DetectorManifest.find(detector_path)
    return manifest.inputs if manifest else None
