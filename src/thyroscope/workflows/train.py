"""Train a model on a dataset, and save it."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from thyroscope.backends.device import select_device
from thyroscope.cohorts.confounders import crosstab_covariates, describe_confounders
from thyroscope.cohorts.records import TEST_FOLD
from thyroscope.datasets.dataset import SPLIT_BY_SLIDE, Dataset, resolve_dataset
from thyroscope.datasets.roles import Role
from thyroscope.datasets.splits import SplitPlan, check_plan, plan_splits
from thyroscope.defaults import DEFAULT_SENSITIVITY
from thyroscope.errors import format_name_list
from thyroscope.evaluation.history import EpochMetrics
from thyroscope.models.config import TrainConfig
from thyroscope.models.model import Model, ModelManifest, load_model, resolve_model
from thyroscope.progress import LogMessage, StreamingJob, format_duration, run_job
from thyroscope.storage import PathLike, compute_digest
from thyroscope.training.cost import estimate_training_seconds
from thyroscope.training.fit import FitResult
from thyroscope.training.initialization import prepare_initialization
from thyroscope.training.trainer import train_model

_CHECKPOINTS = ".checkpoints"


def train(
    dataset: Dataset | PathLike,
    out: PathLike,
    *,
    arch: str | None = None,
    recipe: str = "default",
    epochs: int | None = None,
    seed: int = 0,
    folds: int | None = None,
    split: str = "patient",
    depth: int | None = None,
    widths: str | Sequence[int] | None = None,
    encoder: PathLike | None = None,
    encoder_args: Mapping[str, Any] | None = None,
    unfreeze: int | None = None,
    fine_tune: bool = False,
    sensitivity: float = DEFAULT_SENSITIVITY,
    start_from: Model | PathLike | None = None,
    roles_from: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Model:
    """Train and calibrate a model, with validation and test patients held out. An interrupted run resumes.

    Args:
        dataset: A dataset or its directory.
        out: The model directory.
        arch: "tcs-cnn" (patch head) or "ad-mil" (bag head). Default: every head on one encoder.
        recipe: "default", or "paper" for the hyperparameters of Oh et al. (2025).
        epochs: The maximum number of epochs of every stage. Default: a budget of steps, or 50 with the paper's recipe.
        seed: The seed of initialization, shuffling and augmentation. It does not affect the split.
        folds: Cross-validate in this many folds by patient, and then train the final model.
        split: "patient", or "patch" to also report a leaky split by patch.
        depth: The number of TCS-CNN blocks.
        widths: The channel count of each TCS-CNN block, such as "64,64,128,256,512".
        encoder: A pretrained encoder: its name, `owner/name` on the Hugging Face Hub, or a directory.
        encoder_args: Extra keyword arguments for the timm model.
        unfreeze: Unfreeze the pretrained encoder in this many stages. Default: frozen, or 4 with the paper's recipe.
        fine_tune: Train the whole pretrained encoder, with layer-wise learning rate decay.
        sensitivity: The minimum fraction of specimens worse than benign that must not be predicted negative.
        start_from: A model to fine-tune.
        roles_from: An earlier model whose patients keep their training, validation or test role.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace a model in `out` that was trained on other inputs.

    Returns:
        The saved model.
    """
    config = TrainConfig.from_options(
        arch=arch,
        recipe=recipe,
        epochs=epochs,
        depth=depth,
        widths=widths,
        encoder=None if encoder is None else str(encoder),
        encoder_args=encoder_args,
        unfreeze=unfreeze,
        fine_tune=fine_tune,
        seed=seed,
        folds=folds,
        split=split,
        sensitivity=sensitivity,
    )
    return run_job(
        train_job(
            dataset, Path(out), config, device=device, overwrite=overwrite, start_from=start_from, roles_from=roles_from
        )
    )


def train_job(
    dataset: Dataset | PathLike,
    output_directory: Path,
    config: TrainConfig,
    *,
    device: str = "auto",
    overwrite: bool = False,
    start_from: Model | PathLike | None = None,
    roles_from: PathLike | None = None,
) -> StreamingJob[EpochMetrics | FitResult, Model]:
    """Run `train` as a job. The partial results are each epoch's metrics and each fold's fit."""
    selected_device = yield from select_device(device)
    dataset, parent = resolve_dataset(dataset), None if start_from is None else resolve_model(start_from)
    initialization = yield from prepare_initialization(config, dataset, parent)
    config = initialization.config
    role_source = None if roles_from is None else ModelManifest.read(Path(roles_from))
    inputs_digest = compute_digest(
        dataset.manifest.inputs,
        len(dataset.patches),
        config.model_dump(),
        initialization.compute_fingerprint(),
        *([role_source.roles or role_source.inputs] if role_source else []),
    )
    if ModelManifest.is_current(output_directory, inputs_digest, overwrite):
        yield LogMessage(f"{output_directory} is already up to date.")
        return load_model(output_directory)

    inherited_patients = parent.find_training_patients(dataset) if parent else set()
    previous_models = [parent.manifest if parent else None, role_source or ModelManifest.find(output_directory)]
    plan = _plan_splits(dataset, config, list(filter(None, previous_models)), inherited_patients)
    warnings = check_plan(dataset, plan)
    test_patients = set(dataset.slides.loc[dataset.slides["fold"] == TEST_FOLD, "patient"])
    if leaked := sorted(inherited_patients & test_patients):
        warnings.append(
            f"The --start-from model was trained or validated on patients of the fold '{TEST_FOLD}', "
            f"so they are neither scored nor trained on ({len(leaked)}): {format_name_list(leaked)}."
        )
    yield from _describe_plan(dataset, plan)
    yield from (LogMessage(text, warning=True) for text in warnings)
    if not config.is_frozen:
        seconds = estimate_training_seconds(initialization, dataset, plan, selected_device.torch)
        yield LogMessage(f"Estimated training time: {format_duration(seconds)}.")
    with ModelManifest.claim_directory(output_directory):
        model = yield from train_model(
            dataset,
            plan,
            initialization,
            device=selected_device.torch,
            inputs_digest=inputs_digest,
            inherited_patients=inherited_patients,
            checkpoint_directory=output_directory / _CHECKPOINTS,
        )
        model.save(output_directory)
        shutil.rmtree(output_directory / _CHECKPOINTS, ignore_errors=True)
    yield from (LogMessage(f"Note that {caveat}.", warning=True) for caveat in model.list_caveats())
    return replace(model, path=output_directory)


def _plan_splits(
    dataset: Dataset, config: TrainConfig, previous_models: Sequence[ModelManifest], inherited_patients: set[str]
) -> SplitPlan:
    """Plan the splits, with each patient keeping its role in `previous_models`."""
    previous_roles: dict[str, Role] = {}
    for manifest in previous_models:
        # A cross-validated model trained on every patient, so its roles would leave no test set.
        if not manifest.training.folds:
            previous_roles |= manifest.find_roles(dataset.slides)
    leaky_unit = ("patch" if config.architecture.has_patch_head else "bag") if config.split == "patch" else None
    return plan_splits(dataset, config.folds, leaky_unit, previous_roles, inherited_patients)


def _describe_plan(dataset: Dataset, plan: SplitPlan) -> Iterator[LogMessage]:
    """Yield the size of each role, and each covariate's table against the labels with any confounder warnings."""
    counts = Counter(plan.roles.values())
    unit = "Patients" if dataset.manifest.knows_patients else f"Slides ({SPLIT_BY_SLIDE})"
    if plan.folds:
        yield LogMessage(f"Training {len(plan.folds)} cross-validation models, and then the final model.")
    yield LogMessage(f"{unit}: {counts['train']} training, {counts['tune']} validation, {counts['test']} test.")
    if not counts["test"] and not plan.folds:
        yield LogMessage("There are too few patients for a test set, so this dataset gives no metrics.", warning=True)
    tables = crosstab_covariates(dataset.slides, dataset.patches, dataset.classes)
    for column, table in tables.items():
        lines = (
            f"  {value}: " + ", ".join(f"{count} {label}" for label, count in row.items())
            for value, row in table.iterrows()
        )
        yield LogMessage("\n".join([f"Slides by {column}:", *lines]))
    yield from (LogMessage(f"{text}.", warning=True) for text in describe_confounders(tables))
