"""Train every split of a plan, and assemble the model with its test predictions."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import torch

from thyroscope.datasets.crop_labels import NO_ROW, PatchGrid
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.patient_record import PatientRecord
from thyroscope.datasets.roles import Role
from thyroscope.datasets.splits import Split, SplitPlan
from thyroscope.evaluation.history import EpochMetrics
from thyroscope.evaluation.model_card import describe_test_metrics
from thyroscope.evaluation.predictions import TEST_SPLIT
from thyroscope.inference.evaluation import predict_patients, select_input_patches
from thyroscope.inference.inputs import Inputs, load_feature_inputs, load_pixel_inputs
from thyroscope.models.model import FoldManifest, Model, ModelManifest, serialize_fold
from thyroscope.progress import Job, Progress, StreamingJob
from thyroscope.recipes import get_recipe
from thyroscope.results.result import ModelCard
from thyroscope.storage import FORMAT_VERSION, compute_digest
from thyroscope.training.crops import flag_annotated_patches
from thyroscope.training.fit import FitResult, SplitTrainer
from thyroscope.training.initialization import Initialization
from thyroscope.training.quantization import quantize_and_validate

_USED_ROLES = ["train", "tune"]


def train_model(
    dataset: Dataset,
    plan: SplitPlan,
    initialization: Initialization,
    *,
    device: torch.device,
    inputs_digest: str,
    inherited_patients: set[str],
    checkpoint_directory: Path,
) -> StreamingJob[EpochMetrics | FitResult, Model]:
    """Fit each fold of `plan` and then its final split. The partial results are epoch metrics and each fold's fit.

    Args:
        dataset: The training data.
        plan: The splits.
        initialization: The config and initial weights.
        device: Where the network trains.
        inputs_digest: The digest of all inputs, for the manifest and the checkpoint names.
        inherited_patients: The patients of `dataset` that the parent model was trained on.
        checkpoint_directory: Where interrupted runs are saved.
    """
    config, parent = initialization.config, initialization.parent
    inputs = yield from _prepare_inputs(dataset, plan, initialization, device)

    def fit_split(split: Split) -> StreamingJob[EpochMetrics, FitResult]:
        name = compute_digest(FORMAT_VERSION, inputs_digest, plan.roles, split.unit, split.fold)
        return SplitTrainer(initialization, inputs, split, device, checkpoint_directory / f"{name}.safetensors").fit()

    tables, history, fold_files, fold_manifests = [], [], [], []
    for split in plan.folds:
        fold = yield from fit_split(split)
        tables.append((yield from _predict_test_patients(fold, inputs, device)))
        yield Progress(f"{split.stage_prefix}Evaluating", 1, 1, fold)
        if split.unit == "patient":
            history += fold.history
            fold_files.append(content := serialize_fold(fold.network, config.is_frozen))
            fold_manifests.append(FoldManifest(temperatures=fold.temperatures, sha256=sha256(content).hexdigest()))
    final = yield from fit_split(plan.final)
    predictions = pd.concat([*tables, (yield from _predict_test_patients(final, inputs, device))], ignore_index=True)

    used_patches = dataset.patches[plan.final.roles.isin(_USED_ROLES)]
    int8 = yield from quantize_and_validate(final.network, final.temperatures, dataset, used_patches)
    slides = dataset.slides
    roles = slides["patient"].map(plan.roles)
    used_slides = slides[roles.isin(_USED_ROLES) | slides["patient"].isin(inherited_patients)]
    test_predictions = predictions[predictions["split"] == ("patient" if config.folds else TEST_SPLIT)]
    manifest = ModelManifest(
        inputs=inputs_digest,
        dataset=dataset.manifest.inputs,
        classes=dataset.classes,
        tiling=dataset.manifest.tiling,
        training=config,
        temperatures=final.temperatures,
        slide_rule=final.slide_rule,
        has_int8=int8 is not None,
        folds=tuple(fold_manifests),
        card=_build_model_card(dataset.classes, used_patches, final, test_predictions),
        roles=plan.roles,
        knows_patients=dataset.manifest.knows_patients,
        used_record=(parent.manifest.get_used_record() if parent else PatientRecord()).add_slides(used_slides),
        test_record=PatientRecord().add_slides(slides[roles == "test"]),
        colour_baseline=final.color_baseline,
        history=history + final.history,
    )
    return Model(
        manifest,
        final.network,
        predictions,
        int8=int8,
        detector=dataset.load_detector(),
        read_fold_file=fold_files.__getitem__,
    )


def _prepare_inputs(
    dataset: Dataset, plan: SplitPlan, initialization: Initialization, device: torch.device
) -> Job[Inputs]:
    """Return pixels, or for a frozen backbone the cached features of every patch that any split uses."""
    if not initialization.config.is_frozen:
        labeled_rows = dataset.patches.index[dataset.patches["label"].notna()].to_numpy()
        # Crops also show the neighbors of labeled patches.
        visible_rows = np.setdiff1d(PatchGrid(dataset).find_neighbors(labeled_rows), NO_ROW)
        return (yield from load_pixel_inputs(dataset, visible_rows, device))
    network, splits = initialization.create_network(), (plan.final, *plan.folds)
    rows = [
        select_input_patches(dataset, network, split.select_patches(dataset, role), is_training=role == "train").index
        for split in splits
        for role in get_args(Role)
    ]
    patches, augmented_patches = dataset.patches.loc[np.unique(np.concatenate(rows))], None
    if get_recipe(initialization.config.recipe).augments:
        is_training = pd.concat([split.roles == "train" for split in splits], axis=1).any(axis=1)
        if initialization.config.uses_crops:
            is_training &= ~flag_annotated_patches(dataset, dataset.patches)
        augmented_patches = dataset.patches[is_training & dataset.patches["label"].notna()]
    return (yield from load_feature_inputs(dataset, network, device, patches, augmented_patches))


def _predict_test_patients(fit: FitResult, inputs: Inputs, device: torch.device) -> Job[pd.DataFrame]:
    split, dataset = fit.split, inputs.dataset
    table = yield from predict_patients(
        # A split by patch has no complete test slide.
        fit if split.unit == "patient" else replace(fit, slide_rule=None),
        inputs,
        split.select_patches(dataset, "test"),
        classes=dataset.classes,
        device=device,
        stage=f"{split.stage_prefix}Evaluating",
    )
    return table.assign(split=TEST_SPLIT if split.fold is None else split.unit, fold=split.fold or 0)


def _build_model_card(
    classes: tuple[str, ...], used_patches: pd.DataFrame, fit: FitResult, test_predictions: pd.DataFrame
) -> ModelCard:
    labeled = used_patches[used_patches["label"].notna()]
    return ModelCard(
        patients=labeled["patient"].nunique(),
        slides=labeled["slide"].nunique(),
        patches=len(labeled),
        untaught=tuple(name for index, name in enumerate(classes) if index not in fit.color_baseline.seen),
        scores=describe_test_metrics(test_predictions, classes) if len(test_predictions) else (),
    )
