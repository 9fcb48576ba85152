"""A fixed set of crops around each annotated patch, whose features a frozen encoder computes once."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from thyroscope.arrays import Floats, Indices, Mask, Pixels
from thyroscope.backends.transfer import upload_array
from thyroscope.datasets.crop_labels import NO_ROW, Crops
from thyroscope.datasets.dataset import Dataset
from thyroscope.inference.feature_cache import AUGMENTED_VIEW_COUNT, load_crop_features
from thyroscope.inference.inputs import Inputs, PixelInputs
from thyroscope.models.network import Network
from thyroscope.progress import Job, Progress
from thyroscope.training.crops import DRAW_SHAPE, CropSampler, flag_annotated_patches

_TARGET_TOTAL_COUNT, _MAX_COUNT_PER_PATCH = 8000, 8
# Labeling takes about 20 kB for each crop.
_CHUNK_SIZE = 512


def count_crops_per_patch(patch_count: float) -> int:
    """Return how many crops each of `patch_count` patches gets. A large training set is varied enough with few."""
    return min(max(math.ceil(_TARGET_TOTAL_COUNT / max(patch_count, 1)), AUGMENTED_VIEW_COUNT), _MAX_COUNT_PER_PATCH)


@dataclass(frozen=True)
class FrozenCrops:
    rows: "pd.Index[int]"
    """The N annotated dataset rows."""
    features: Floats
    """(N, K, F), for K crops of each."""
    is_valid: Mask
    """(N, K). False where a crop shows a neighbor whose label a review has made incompatible."""

    def load_batch(self, rows: Indices, inputs: Inputs, device: torch.device, rng: np.random.Generator) -> Tensor:
        """Return (B, F) features: those of `inputs`, or for an annotated row those of a random crop or the patch."""
        batch, count = inputs.load_batch(rows, device, rng), self.features.shape[1]
        positions, choices = self.rows.get_indexer(pd.Index(rows)), rng.integers(count + 1, size=len(rows))
        indices = np.flatnonzero((positions >= 0) & (choices < count) & self.is_valid[positions, choices % count])
        batch[upload_array(indices, device)] = upload_array(self.features[positions[indices], choices[indices]], device)
        return batch


def load_frozen_crops(
    dataset: Dataset, patches: pd.DataFrame, network: Network, device: torch.device
) -> Job[FrozenCrops | None]:
    """Return the crops of the training set `patches`, or None if none is annotated. Only new crops are encoded.

    The crops are sampled as if there were no reviews, so that retraining after a review encodes none of them again.
    """
    annotated = patches[flag_annotated_patches(dataset, patches)]
    if annotated.empty:
        return None
    is_reviewed = patches["label_source"] == "review"
    unreviewed = patches.assign(
        label_source=patches["label_source"].mask(is_reviewed), ignored=patches["ignored"] & ~is_reviewed
    )
    yield from (sampler := CropSampler(dataset, unreviewed)).prepare()
    count = count_crops_per_patch(len(annotated))
    chunks = []
    for start in range(0, len(annotated), _CHUNK_SIZE):
        yield Progress("Sampling the crops", start, len(annotated))
        chunks.append(_sample_crops_with_keys(dataset, sampler, annotated.iloc[start : start + _CHUNK_SIZE], count))
    neighbors, centers, axes, is_shown, keys = map(np.concatenate, zip(*chunks, strict=True))
    rows = annotated.index.to_numpy().repeat(count)

    def read_pixels(indices: Indices) -> Pixels:
        subset = Crops(neighbors[indices], centers[indices], axes[indices])
        return sampler.load_crops(subset, PixelInputs(dataset), device).cpu().numpy()

    entries = pd.DataFrame({"part": dataset.patches["part"].to_numpy()[rows], "key": keys})
    features = yield from load_crop_features(dataset, entries, network, device, read_pixels)
    is_valid = ~(is_shown & (CropSampler(dataset, patches).neighbors[rows] == NO_ROW)).any(axis=(1, 2))
    return FrozenCrops(annotated.index, features.reshape(len(annotated), count, -1), is_valid.reshape(-1, count))


def _sample_crops_with_keys(
    dataset: Dataset, sampler: CropSampler, patches: pd.DataFrame, count: int
) -> tuple[Indices, Floats, Floats, Mask, Indices]:
    """Return the fields of `count` `Crops` for each of `patches`, the neighbors they show, and their cache keys."""
    # Each patch has its own generator, so that its crops do not depend on the other patches.
    seeds = pd.util.hash_pandas_object(patches[["part", "part_row"]], index=False)
    draws = np.concatenate([np.random.default_rng(seed).random((count, *DRAW_SHAPE)) for seed in seeds])
    crops = sampler.select_crops(patches.index.to_numpy().repeat(count), draws)
    is_shown = sampler.flag_shown_neighbors(crops)
    # The key covers everything that determines a crop's pixels. The draw separates crops that are the patch itself.
    store_rows = np.where(is_shown, dataset.patches["part_row"].to_numpy()[crops.neighbors], NO_ROW)
    contents = np.hstack(
        [item.reshape(len(draws), -1) for item in (store_rows, crops.centers, crops.axes, draws[:, 0])]
    )
    keys = pd.util.hash_pandas_object(pd.DataFrame(contents), index=False).to_numpy().view(np.int64)
    return crops.neighbors, crops.centers, crops.axes, is_shown, keys
