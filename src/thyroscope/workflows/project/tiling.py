"""Keeps a project's dataset up to date with its cohort table, annotations and label overrides."""

from pathlib import Path

from thyroscope.datasets.dataset import Dataset, DatasetManifest
from thyroscope.datasets.validation import validate_cohort
from thyroscope.errors import OverwriteRequiredError, UsageError, format_name_list
from thyroscope.nuclei.weights import load_shipped_weights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.progress import CommandMessage, Job
from thyroscope.recipes import DEFAULT_RECIPE, RECIPES_BY_THRESHOLD_RULE
from thyroscope.workflows.project.patients import find_slides_without_patient
from thyroscope.workflows.project.project import SHIPPED_DETECTOR, Project
from thyroscope.workflows.tile import tile_validated_cohort

_TILING_OPTIONS = ("patch_size", "bag_side", "cutoff", "min_stained")


def tile_project_job(project: Project, device: str = "auto") -> Job[Dataset]:
    """Update and return the dataset of `project`. It holds only derived data, so it is overwritten when necessary."""
    settings = project.settings
    slides_without_patient = find_slides_without_patient(project)
    if 0 < len(slides_without_patient) < len(project.rows):
        raise UsageError(
            f"These slides have no patient: {format_name_list(slides_without_patient)}. "
            "Enter their patient IDs on the Slides page."
        )
    detector_path = get_detector_argument(project)
    yield _build_tile_command(project, detector_path)
    cohort = yield from validate_cohort(
        project.table_path,
        project.dataset_directory,
        settings.tiling,
        settings.classes,
        allow_coarse=settings.allow_coarse,
        max_patches=settings.max_patches,
        detector_path=detector_path,
    )
    try:
        return (yield from tile_validated_cohort(cohort, project.dataset_directory, overwrite=False, device=device))
    except OverwriteRequiredError:
        return (yield from tile_validated_cohort(cohort, project.dataset_directory, overwrite=True, device=device))


def get_effective_tiling(project: Project) -> TilingConfig:
    """Return the project's tiling settings. If they have no `mpp`, that of the existing dataset is filled in."""
    tiling = project.settings.tiling
    manifest = DatasetManifest.find(project.dataset_directory)
    return tiling.model_copy(update={"mpp": tiling.mpp or (manifest.tiling.mpp if manifest else None)})


def get_detector_argument(project: Project) -> Path | None:
    """Return the `detector` argument with which `tile` uses the project's detector.

    Without that argument, `tile` keeps the dataset's detector, so a return to the shipped one must name its directory.
    """
    setting = project.settings.detector
    if setting != SHIPPED_DETECTOR:
        return None if setting is None else project.resolve_path(setting)
    manifest = DatasetManifest.find(project.dataset_directory)
    shipped = load_shipped_weights()
    return shipped.path.parent if manifest and manifest.tiling.detector not in (None, shipped.fingerprint) else None


def _build_tile_command(project: Project, detector_path: Path | None) -> CommandMessage:
    """Return the equivalent `thyroscope tile` command, without the tiling options that have their default value."""
    settings = project.settings
    tiling = settings.tiling
    recipe = RECIPES_BY_THRESHOLD_RULE[tiling.threshold.rule]
    defaults = dict(TilingConfig()) | dict(Threshold.from_recipe(recipe.name))
    values = dict(tiling) | dict(tiling.threshold)
    return CommandMessage.from_arguments(
        "tile",
        project.table_path,
        out=project.dataset_directory,
        classes=",".join(settings.classes),
        recipe=None if recipe is DEFAULT_RECIPE else recipe.name,
        **{name: values[name] for name in _TILING_OPTIONS if values[name] != defaults[name]},
        model_mpp=tiling.mpp,
        allow_coarse=settings.allow_coarse,
        max_patches=settings.max_patches,
        drop_blood=tiling.drops_blood,
        keep_blood=tiling.drops_blood is False,
        detector=detector_path,
        overwrite=True,
    )
