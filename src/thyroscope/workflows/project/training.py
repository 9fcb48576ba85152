"""Trains a project's next model, and compares it with the previous one."""

from dataclasses import dataclass
from pathlib import Path

from thyroscope.cohorts.records import TEST_FOLD
from thyroscope.datasets.dataset import Dataset, load_dataset
from thyroscope.datasets.override_matching import match_overrides
from thyroscope.datasets.roles import Role
from thyroscope.datasets.splits import plan_splits
from thyroscope.defaults import DEFAULT_SENSITIVITY
from thyroscope.errors import FileError
from thyroscope.evaluation.bootstrap import MIN_BOOTSTRAP_PATIENTS
from thyroscope.evaluation.history import EpochMetrics
from thyroscope.evaluation.metrics import Json
from thyroscope.evaluation.predictions import SLIDE
from thyroscope.models.config import TrainConfig
from thyroscope.models.model import ModelManifest
from thyroscope.progress import CommandMessage, Job, LogMessage, StreamingJob
from thyroscope.recipes import DEFAULT_RECIPE, RECIPES
from thyroscope.storage import write_file
from thyroscope.training.fit import FitResult
from thyroscope.workflows.compare import compare_job
from thyroscope.workflows.evaluate import evaluate_job
from thyroscope.workflows.project.prediction import load_cached_model
from thyroscope.workflows.project.project import COMPARISON_FILE, Project, get_evaluation_directory
from thyroscope.workflows.project.tiling import tile_project_job
from thyroscope.workflows.train import train_job


@dataclass(frozen=True)
class _SavedModel:
    path: Path
    manifest: ModelManifest


def train_project_job(project: Project, device: str = "auto") -> StreamingJob[EpochMetrics | FitResult, Path]:
    """Tile, train a new model, evaluate it and compare it with the previous one. Return the model's directory.

    If neither the dataset nor the settings have changed, the latest model is evaluated again instead.
    The partial results are those of `train_job`.
    """
    config = project.settings.training
    latest = next((_SavedModel(path, ModelManifest.read(path)) for path in project.list_models()[-1:]), None)
    parent_path = project.resolve_path(project.settings.start_from) if project.settings.start_from else None
    dataset = yield from tile_project_job(project, device)
    if not config.folds and (test_slides := _select_new_test_slides(project, dataset, latest, parent_path)):
        project.edit_rows({slide: {"fold": TEST_FOLD} for slide in test_slides})
        dataset = yield from tile_project_job(project, device)
    yield LogMessage(dataset.format_summary())
    if latest and not parent_path and _is_up_to_date(latest.manifest, dataset, config):
        yield LogMessage(f"Nothing has changed since {latest.path.name} was trained.")
        model_path = latest.path
        previous_path = next(iter(project.list_models()[-2:-1]), None)
    else:
        model_path = project.get_next_model_path()
        previous_path = latest.path if latest else None
        yield _build_train_command(dataset.path, model_path, config, start_from=parent_path, roles_from=previous_path)
        yield from train_job(
            dataset, model_path, config, device=device, start_from=parent_path, roles_from=previous_path
        )
    try:
        yield from _evaluate_and_compare(model_path, previous_path, dataset, device)
    except FileError as error:
        yield LogMessage(f"The model was saved, but its evaluation is incomplete. {error}", warning=True)
    return model_path


def add_figures_job(project: Project, model_path: Path, device: str = "auto") -> Job[None]:
    """Save the model's evaluation again with its figures, if the project still has the dataset that it trained on.

    Training leaves them out, so that the model is ready sooner.
    """
    model, dataset = load_cached_model(model_path).model, load_dataset(project.dataset_directory)
    if model.manifest.dataset == dataset.manifest.inputs:
        yield from evaluate_job(model, dataset, get_evaluation_directory(model_path), device=device, overwrite=True)


def _evaluate_and_compare(model_path: Path, previous_path: Path | None, dataset: Dataset, device: str) -> Job[None]:
    """Save the model's evaluation and, unless either was cross-validated, its comparison with the previous model."""
    directory = get_evaluation_directory(model_path)
    model = load_cached_model(model_path).model
    yield CommandMessage.from_arguments("evaluate", model_path, dataset.path, out=directory, overwrite=True)
    yield from evaluate_job(model, dataset, directory, device=device, overwrite=True, has_figures=False)
    if previous_path and not (ModelManifest.read(previous_path).training.folds or model.manifest.training.folds):
        yield CommandMessage.from_arguments("compare", previous_path, model_path, dataset.path)
        comparison = yield from compare_job([previous_path, model], dataset, device=device)
        write_file(directory / COMPARISON_FILE, describe_comparison(comparison, model_path.name).encode())


def describe_comparison(comparison: Json, model_name: str) -> str:
    """Summarize how the model `model_name` differs from the first model in `comparison`, a result of `compare_job`.

    The slide head is reported if most patches have only their slide's label, and otherwise the first common head.
    """
    candidates = [row for row in comparison["rows"] if row["model"] == model_name and row["lead"]]
    if not candidates:
        return "The two models cannot be compared: they have no head in common, or the test set has only one class."
    prefers_slide_head = comparison["copied_share"] > 0.5
    current = next((row for row in candidates if prefers_slide_head and row["level"] == SLIDE), candidates[0])
    previous = next(row for row in comparison["rows"] if row["level"] == current["level"])
    lower_bound, upper_bound = current["lead"]["interval"] or (0, 0)
    if comparison["patients"] < MIN_BOOTSTRAP_PATIENTS:
        conclusion = "There are too few patients to test the difference."
    elif lower_bound > 0:
        conclusion = "The AUC is significantly higher."
    elif upper_bound < 0:
        conclusion = "The AUC is significantly lower."
    else:
        conclusion = "The difference in AUC is not significant."
    return (
        f"{previous['model']} → {current['model']}, on the same {comparison['patients']} test patients: "
        f"{current['level']} accuracy {previous['accuracy']:.0%} → {current['accuracy']:.0%}, "
        f"AUC {previous['macro_auc']:.2f} → {current['macro_auc']:.2f}. {conclusion}"
    )


def _select_new_test_slides(
    project: Project, dataset: Dataset, latest: _SavedModel | None, parent_path: Path | None
) -> list[str]:
    """Return the slides to assign to the test fold, which excludes them from all later training and review.

    The test set grows with the project, using only patients that no model was trained on and that have no label
    overrides. Returns no slides if the cohort table defines other folds.
    """
    slides = dataset.slides
    if (slides["fold"].dropna() != TEST_FOLD).any():
        return []
    roles: dict[str, Role] = {}
    inherited_patients: set[str] = set()
    if parent_path:
        parent_manifest = ModelManifest.read(parent_path)
        roles = parent_manifest.find_roles(slides)
        inherited_patients = parent_manifest.find_used_patients(dataset.get_all_slides())
    if latest:
        is_reviewed = slides["slide"].isin(match_overrides(project.overrides_path, slides, dataset).overrides["slide"])
        roles |= dict.fromkeys(slides.loc[is_reviewed, "patient"], "train")
        roles |= latest.manifest.find_roles(slides)
    roles |= dict.fromkeys(slides.loc[slides["fold"] == TEST_FOLD, "patient"], "test")
    dataset_without_folds = Dataset(dataset.path, dataset.manifest, dataset.patches, slides.assign(fold=None))
    planned_roles = plan_splits(dataset_without_folds, None, None, roles, inherited_patients).roles
    return slides.loc[(slides["patient"].map(planned_roles) == "test") & slides["fold"].isna(), "slide"].tolist()


def _is_up_to_date(manifest: ModelManifest, dataset: Dataset, config: TrainConfig) -> bool:
    """Return whether the model of `manifest` was trained on `dataset` with `config`."""
    derived_fields = {"architecture": {"pretrained", "has_slide_head"}}
    has_same_config = manifest.training.model_dump(exclude=derived_fields) == config.model_dump(exclude=derived_fields)
    return has_same_config and manifest.dataset == dataset.manifest.inputs


def _build_train_command(
    dataset_path: Path, model_path: Path, config: TrainConfig, *, start_from: Path | None, roles_from: Path | None
) -> CommandMessage:
    """Return the equivalent `thyroscope train` command, without the options that have their default value."""
    widths = config.architecture.widths
    return CommandMessage.from_arguments(
        "train",
        dataset_path,
        out=model_path,
        encoder=config.encoder,
        fine_tune=config.fine_tune,
        arch=config.architecture.arch,
        recipe=config.recipe if config.recipe != DEFAULT_RECIPE.name else None,
        epochs=config.epochs if config.epochs != RECIPES[config.recipe].epochs else None,
        widths=",".join(map(str, widths)) if widths != TrainConfig().architecture.widths else None,
        folds=config.folds,
        seed=config.seed or None,
        sensitivity=config.sensitivity if config.sensitivity != DEFAULT_SENSITIVITY else None,
        start_from=start_from,
        roles_from=roles_from,
    )
