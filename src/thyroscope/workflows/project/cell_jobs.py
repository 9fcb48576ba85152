"""The panel's jobs that run the cell detector. Each imports torch, which takes seconds, only when it runs."""

from pathlib import Path

from shapely.geometry.base import BaseGeometry

from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.geometry import Point, ViewCenterCallback
from thyroscope.nuclei.lookup import CellIndex
from thyroscope.nuclei.weights import DetectorWeights, load_detector_weights, load_shipped_weights
from thyroscope.preprocessing.cell_groups import outline_cell_group, select_clicked_group
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import CommandMessage, Job, Progress
from thyroscope.results.cell_result import CellManifest, CellResult, load_cell_result
from thyroscope.results.result import get_result_directory
from thyroscope.slides.slide import Slide
from thyroscope.workflows.preview import preview_job
from thyroscope.workflows.project.detector import get_detector_path, resolve_project_detector
from thyroscope.workflows.project.project import Project

_CELLS_DIRECTORY = "cells"


def get_cells_directory(project: Project) -> Path:
    return project.directory / _CELLS_DIRECTORY


def detect_slide_job(
    slide: Slide, project: Project | None, *, device: str, overwrite: bool, get_view_center: ViewCenterCallback
) -> Job[CellResult]:
    """Detect the cells of `slide` with the detector of `project`, and save them there if it lists the slide."""
    from thyroscope.workflows.detect import detect_job

    detector_path = get_detector_path(project) if project else None
    output_directory = get_cells_directory(project) if project and project.find_slide_name(slide.path) else None
    yield CommandMessage.from_arguments(
        "detect",
        slide.path,
        out=output_directory or _CELLS_DIRECTORY,
        mpp=slide.stated_mpp,
        detector=detector_path,
        overwrite=overwrite,
    )
    job = detect_job(
        SlideInput(slide.path, slide.stated_mpp),
        output_directory,
        detector=detector_path,
        device=device,
        overwrite=overwrite,
        get_view_center=get_view_center,
    )
    return (yield from job)


def load_saved_cells_job(project: Project, slide: Slide) -> Job[CellResult | None]:
    """Return the project's saved cells for `slide`, or None unless its fingerprint and pixel size still match."""
    yield Progress("Loading the cells", 0, 1)
    if not get_cells_directory(project).exists():
        return None
    fingerprint = slide.compute_fingerprint().content
    directory = get_result_directory(get_cells_directory(project), slide.path, fingerprint, manifest_type=CellManifest)
    manifest = CellManifest.find(directory)
    is_current = manifest and (manifest.slide_fingerprint, manifest.stated_mpp) == (fingerprint, slide.stated_mpp)
    return load_cell_result(directory) if is_current else None


def outline_cell_group_job(
    project: Project, slide: Slide, point: Point, plane: int, *, tolerance: float, index: CellIndex | None, device: str
) -> Job[BaseGeometry]:
    """Return the outline of the group at `point` in `index`, or else run `outline_cell_group`."""
    yield Progress("Outlining", 0, 1)
    mpp = slide.get_region(point.region).mpp
    if index and mpp and (outline := select_clicked_group(index, point, mpp, tolerance)):
        return outline

    from thyroscope.inference.cell_finder import check_detectable
    from thyroscope.inference.detector import load_cell_detector

    check_detectable(slide)
    detector = load_cell_detector(load_detector_weights(get_detector_path(project)), device)
    return outline_cell_group(slide, point, plane, detector, tolerance)


def preview_tiling_job(
    slide: Slide, tiling: TilingConfig, project: Project | None, *, device: str, get_view_center: ViewCenterCallback
) -> Job[str]:
    """Run `preview_job` with the settings and detector of `project` or, if that is None, with `tiling`."""
    weights: DetectorWeights | None
    if project:
        tiling, weights = resolve_project_detector(project)
    else:
        weights = load_shipped_weights()
        if tiling.drops_blood is None:
            tiling = tiling.model_copy(update={"drops_blood": tiling.threshold.recipe.drops_blood})

    from thyroscope.inference.pipeline import load_pipeline

    pipeline = load_pipeline(weights if tiling.drops_blood else None, device)
    return (yield from preview_job(slide, tiling, pipeline, get_view_center))
