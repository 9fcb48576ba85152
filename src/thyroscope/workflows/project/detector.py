"""The cell detector that a project uses: the shipped one, or one that was fine-tuned."""

from pathlib import Path

from thyroscope.datasets.detector_choice import resolve_detector
from thyroscope.errors import ThyroscopeError
from thyroscope.nuclei.weights import DetectorManifest, DetectorWeights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.workflows.project.project import SHIPPED_DETECTOR, Project
from thyroscope.workflows.project.tiling import get_detector_argument, get_effective_tiling


def get_detector_path(project: Project) -> Path | None:
    """Return the directory of the project's detector, or None for the shipped one."""
    return get_detector_argument(project) if project.settings.detector else None


def resolve_project_detector(project: Project) -> tuple[TilingConfig, DetectorWeights | None]:
    """Return the tiling settings and the weights that tiling `project` would use.

    The weights are None for a format-1 dataset, until a detector or `drops_blood` is chosen.
    """
    return resolve_detector(get_effective_tiling(project), get_detector_argument(project), project.dataset_directory)


def is_dropping_blood(project: Project) -> bool:
    """Return whether tiling `project` would drop patches of blood alone."""
    try:
        return bool(resolve_project_detector(project)[0].drops_blood)
    except ThyroscopeError:
        # Tiling reports the error.
        tiling = project.settings.tiling
        return tiling.threshold.recipe.drops_blood and tiling.drops_blood is not False


def select_detector(project: Project, detector_path: Path | None) -> None:
    """Make `detector_path`, or the shipped detector if it is None, the project's detector."""
    tiling = project.settings.tiling
    if detector_path and not is_dropping_blood(project):
        # With a detector, a format-1 dataset would otherwise start to drop blood.
        tiling = tiling.model_copy(update={"drops_blood": False})
    setting = project.format_path(detector_path) if detector_path else SHIPPED_DETECTOR
    project.update_settings(detector=setting, tiling=tiling)


def list_detectors(project: Project) -> list[Path]:
    """Return the directories of the detectors that were fine-tuned in `project`, oldest first."""
    return project.list_outputs(DetectorManifest.kind)


def get_next_detector_path(project: Project) -> Path:
    return project.get_next_output_path(DetectorManifest.kind)
