"""Predictions for the patches and bags of a dataset."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats, Indices
from thyroscope.datasets.labels import flag_evaluated_patches, get_bag_labels
from thyroscope.evaluation.predictions import BAG, COLOR_BASELINE, PATCH
from thyroscope.geometry import LOCATION_COLUMNS, get_bag_origin
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.feature_cache import load_color_statistics
from thyroscope.inference.inputs import Inputs
from thyroscope.inference.memmap import allocate_array
from thyroscope.models.color_baseline import ColorBaseline
from thyroscope.progress import Job, Progress
from thyroscope.results.columns import Predictions, build_patch_columns, build_probability_columns

_TYPICAL_BAG_SIZE = 4
_KEY_COLUMNS = ["slide", "patient", *LOCATION_COLUMNS, "label", "label_source"]


class LabeledLogits(NamedTuple):
    """One head's output for the labeled patches or bags."""

    level: str
    table: pd.DataFrame
    logits: Floats
    """(rows of `table`, C)."""


def group_rows_by_bag(patches: pd.DataFrame) -> list[Indices]:
    """Split the index of `patches` by bag. The rows of one bag must be consecutive."""
    starts = np.flatnonzero(np.diff(patches["bag"])) + 1
    return np.split(patches.index.to_numpy(np.int64), starts)


def predict_patches(engine: InferenceEngine, inputs: Inputs, patches: pd.DataFrame, stage: str) -> Job[Predictions]:
    """Return predictions in the order of `patches`, which is a subset of the dataset's patch table."""

    def predict_batch(batch: Sequence[Indices]) -> Predictions:
        return engine.heads.predict_bags(inputs.encode(engine, np.concatenate(batch)), list(map(len, batch)))

    bags = group_rows_by_bag(patches) if len(patches) else []
    bags_per_batch = engine.encoder.batch_size // _TYPICAL_BAG_SIZE
    batches = (bags[start : start + bags_per_batch] for start in range(0, len(bags), bags_per_batch))
    outputs = {
        name: allocate_array(len(bags) if name.startswith("bag_") else len(patches), empty.shape[1:], empty.dtype)
        for name, empty in vars(engine.predict_bags([])).items()
    }
    offsets = dict.fromkeys(outputs, 0)
    with closing(engine.map(predict_batch, batches)) as predicted:
        for predictions in predicted:
            for name, values in vars(predictions).items():
                outputs[name][offsets[name] : offsets[name] + len(values)] = values
                offsets[name] += len(values)
            yield Progress(stage, offsets["embeddings"], len(patches))
    return Predictions(**outputs)


def compute_labeled_logits(
    engine: InferenceEngine, inputs: Inputs, patches: pd.DataFrame, classes: Sequence[str], stage: str
) -> Job[list[LabeledLogits]]:
    """Return the logits of the labeled patches and of the labeled bags, for each head that the network has."""
    patches = patches[flag_evaluated_patches(patches, classes, engine.heads.has_bag_head)]
    predictions = yield from predict_patches(engine, inputs, patches, stage)
    is_labeled, columns = patches["label"].notna().to_numpy(), build_patch_columns(predictions, classes)
    patch_table = patches[_KEY_COLUMNS].assign(embedding_norm=columns["embedding_norm"], novelty=columns["novelty"])
    bags = patches.assign(label=get_bag_labels(patches, classes)).groupby("bag", sort=False)[_KEY_COLUMNS].first()
    size = bags["size"] * inputs.dataset.manifest.tiling.bag_side
    bags = bags.assign(y=get_bag_origin(bags["y"], size), x=get_bag_origin(bags["x"], size), size=size)
    outputs = [
        LabeledLogits(PATCH, patch_table[is_labeled], predictions.patch_logits[is_labeled]),
        LabeledLogits(BAG, bags, predictions.bag_logits),
    ]
    return [output for output in outputs if not np.isnan(output.logits).all()]


def predict_labeled(
    engine: InferenceEngine,
    inputs: Inputs,
    patches: pd.DataFrame,
    *,
    baseline: ColorBaseline,
    classes: Sequence[str],
    stage: str,
) -> Job[pd.DataFrame]:
    """Return the rows of a predictions table for the patch head, the bag head and the color `baseline`."""
    outputs = yield from compute_labeled_logits(engine, inputs, patches, classes, stage)
    labeled = patches[patches["label"].notna()]
    colors = yield from load_color_statistics(inputs.dataset, labeled)
    outputs.append(LabeledLogits(COLOR_BASELINE, labeled[_KEY_COLUMNS], baseline.compute_logits(colors, classes)))
    tables = [
        table.assign(level=level, **build_probability_columns(logits, classes)) for level, table, logits in outputs
    ]
    return pd.concat(tables, ignore_index=True)
