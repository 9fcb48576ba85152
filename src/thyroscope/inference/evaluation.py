"""Predictions of every head for some patients of a dataset, as input to the metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.labels import flag_evaluated_patches
from thyroscope.datasets.slide_labels import select_labeled_slides, select_slide_training_patches
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import Inputs, extract_features
from thyroscope.inference.patches import predict_labeled
from thyroscope.inference.specimens import predict_specimens
from thyroscope.models.color_baseline import ColorBaseline
from thyroscope.models.model import Temperatures
from thyroscope.models.network import Network
from thyroscope.progress import Job
from thyroscope.results.decision import SlideRule


@dataclass(frozen=True)
class CalibratedNetwork:
    """A trained network with everything else that was fitted on the same split."""

    network: Network
    temperatures: Temperatures | None
    slide_rule: SlideRule | None
    color_baseline: ColorBaseline


def select_input_patches(
    dataset: Dataset, network: Network, patches: pd.DataFrame, is_training: bool = False
) -> pd.DataFrame:
    """Return the rows of `patches` that any head of `network` receives, in training or else in evaluation."""
    is_input = flag_evaluated_patches(patches, dataset.classes, network.bag_head is not None)
    if network.slide_head is not None:
        select_patches = select_slide_training_patches if is_training else select_labeled_slides
        is_input |= patches.index.isin(select_patches(dataset, patches).index)
    return patches[is_input]


def predict_patients(
    fitted: CalibratedNetwork,
    inputs: Inputs,
    patches: pd.DataFrame,
    *,
    classes: Sequence[str],
    device: torch.device,
    stage: str,
    patients: set[str] | None = None,
) -> Job[pd.DataFrame]:
    """Return the predictions table of `patches`. With a slide rule, it also has the specimens of `patients`.

    `patients` defaults to those in `patches`, which omits a patient whose slides have only background and blood.
    """
    engine, tables = InferenceEngine(fitted.network, device, fitted.temperatures), [pd.DataFrame()]
    rows = select_input_patches(inputs.dataset, fitted.network, patches).index
    features = yield from extract_features(engine, inputs, rows, stage)
    if patches["label"].isin(classes).any():
        job = predict_labeled(engine, features, patches, baseline=fitted.color_baseline, classes=classes, stage=stage)
        tables.append((yield from job))
    if fitted.slide_rule:
        patients = set(patches["patient"]) if patients is None else patients
        job = predict_specimens(engine, features, patients, rule=fitted.slide_rule, classes=classes)
        tables.append((yield from job))
    return pd.concat(tables, ignore_index=True).drop(columns="has_patches", errors="ignore")
