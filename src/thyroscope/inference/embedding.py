"""Embed and classify patches of a dataset, each on its own."""

import numpy as np
import pandas as pd
import torch

from thyroscope.arrays import Floats
from thyroscope.datasets.dataset import Dataset
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import Inputs, PixelInputs, load_feature_inputs
from thyroscope.inference.patches import predict_patches
from thyroscope.models.model import Model
from thyroscope.progress import Job
from thyroscope.results.columns import build_labeled_table, build_probability_columns, convert_to_records


def embed_patches(
    model: Model, dataset: Dataset, patches: pd.DataFrame, device: torch.device, stage: str
) -> Job[tuple[Floats, pd.DataFrame]]:
    """Return the embeddings of `patches`, and a table with their index of each `label`, `p_<class>` and uncertainty."""
    model.check_compatible(dataset)
    inputs: Inputs = PixelInputs(dataset)
    if model.manifest.training.is_frozen:
        inputs = yield from load_feature_inputs(dataset, model.network, device, patches)
    engine = InferenceEngine(model.network, device, model.manifest.temperatures)
    # With one patch per bag, a model without a patch head also predicts each patch.
    predictions = yield from predict_patches(engine, inputs, patches.assign(bag=np.arange(len(patches))), stage)
    logits = predictions.bag_logits if model.network.patch_head is None else predictions.patch_logits
    records = convert_to_records(build_probability_columns(logits, model.classes))
    return predictions.embeddings, build_labeled_table(records, model.classes).set_axis(patches.index)
