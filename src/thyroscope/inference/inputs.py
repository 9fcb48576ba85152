"""The two forms in which a dataset's patches enter a network: pixels, or the features of a fixed backbone."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from thyroscope.arrays import Floats, Indices
from thyroscope.backends.profile import get_resident_byte_limit
from thyroscope.backends.transfer import stack_on_device, upload_array
from thyroscope.datasets.dataset import Dataset
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.feature_cache import AUGMENTED_VIEW_COUNT, load_frozen_features
from thyroscope.inference.memmap import allocate_array, iterate_batches
from thyroscope.models.appearance import APPEARANCE_DIM
from thyroscope.models.network import Network
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.progress import Job, Progress

_COPY_CHUNK_SIZE = 4096
_LOAD_BATCH_SIZE = 64


@dataclass(frozen=True)
class PixelInputs:
    dataset: Dataset
    resident_rows: "pd.Index[int] | None" = None
    """The dataset rows whose pixels are kept on the device."""
    resident_pixels: Tensor | None = None

    def load_batch(self, rows: Indices, device: torch.device, rng: np.random.Generator | None = None) -> Tensor:
        """Return (B, size, size, 3) uint8 pixels. `rng` is unused, because pixels are augmented on the device."""
        if self.resident_rows is not None and self.resident_pixels is not None:
            positions = self.resident_rows.get_indexer(pd.Index(rows))
            if (positions >= 0).all():
                return self.resident_pixels.index_select(0, upload_array(positions, device))
        return stack_on_device(self.dataset.read_pixels(rows), device)

    def encode(self, engine: InferenceEngine, rows: Indices) -> Tensor:
        return engine.encode(self.load_batch(rows, engine.device))

    def encode_multiscale(self, engine: InferenceEngine, rows: Indices) -> Floats:
        return engine.encoder.encode_multiscale(self.load_batch(rows, engine.device)).cpu().numpy()


@dataclass(frozen=True)
class FeatureInputs:
    dataset: Dataset
    views: Sequence[Floats]
    """(dataset patches, F) features: first of the unaugmented patches, then of each augmented copy."""

    def load_batch(self, rows: Indices, device: torch.device, rng: np.random.Generator | None = None) -> Tensor:
        """Return (B, F) features: each from a random view if `rng` is given, else unaugmented."""
        view_indices = rng.integers(len(self.views), size=len(rows)).tolist() if rng else [0] * len(rows)
        return stack_on_device([self.views[view][row] for view, row in zip(view_indices, rows, strict=True)], device)

    def encode(self, engine: InferenceEngine, rows: Indices) -> Tensor:
        return self.load_batch(rows, engine.device)

    def encode_multiscale(self, engine: InferenceEngine, rows: Indices) -> Floats:
        return self.views[0][rows, :-APPEARANCE_DIM]


type Inputs = PixelInputs | FeatureInputs


def load_pixel_inputs(dataset: Dataset, rows: Indices, device: torch.device) -> Job[PixelInputs]:
    """Return the pixels of `dataset`. Those of the unique `rows` are copied to `device` if they fit."""
    patch_shape = (dataset.manifest.tiling.patch_size,) * 2 + (3,)
    if len(rows) * math.prod(patch_shape) > get_resident_byte_limit(device):
        return PixelInputs(dataset)
    pixels = torch.empty(len(rows), *patch_shape, dtype=torch.uint8, device=device)
    batches, done_count = iterate_batches(rows, _LOAD_BATCH_SIZE), 0
    with closing(
        map_prefetched(lambda batch: np.stack(dataset.read_pixels(batch)), batches, get_reader_count())
    ) as arrays:
        for array in arrays:
            pixels[done_count : done_count + len(array)] = torch.from_numpy(array)
            done_count += len(array)
            yield Progress("Loading the patches", done_count, len(rows))
    return PixelInputs(dataset, pd.Index(rows), pixels)


def load_feature_inputs(
    dataset: Dataset,
    network: Network,
    device: torch.device,
    patches: pd.DataFrame,
    augmented_patches: pd.DataFrame | None = None,
) -> Job[FeatureInputs]:
    """Return the cached features of a frozen backbone for `patches`, with augmented views of `augmented_patches`."""
    views = [(yield from load_frozen_features(dataset, patches, network, device))]
    if augmented_patches is not None:
        other_rows = patches.index.difference(augmented_patches.index).to_numpy()
        for view in range(1, 1 + AUGMENTED_VIEW_COUNT):
            features = yield from load_frozen_features(dataset, augmented_patches, network, device, view)
            for rows in iterate_batches(other_rows, _COPY_CHUNK_SIZE):
                features[rows] = views[0][rows]
            views.append(features)
    return FeatureInputs(dataset, views)


def extract_features(engine: InferenceEngine, inputs: Inputs, rows: Iterable[int], stage: str) -> Job[FeatureInputs]:
    """Encode the dataset `rows` once, so that every later use of them skips the backbone."""
    if isinstance(inputs, FeatureInputs):
        return inputs
    features = allocate_array(len(inputs.dataset.patches), (engine.encoder.output_dim,))
    batches = list(iterate_batches(np.unique(np.fromiter(rows, np.int64)), engine.encoder.batch_size))
    with closing(engine.map(lambda batch: inputs.encode(engine, batch).cpu().numpy(), batches)) as outputs:
        for done_count, (batch, values) in enumerate(zip(batches, outputs, strict=True), start=1):
            features[batch] = values
            yield Progress(stage, done_count, len(batches))
    return FeatureInputs(inputs.dataset, [features])


def extract_multiscale_features(engine: InferenceEngine, inputs: Inputs, rows: Indices, stage: str) -> Job[Floats]:
    """Return the multiscale features of one or more dataset `rows`, in that order."""
    features, done_count = allocate_array(len(rows), inputs.encode_multiscale(engine, rows[:1]).shape[1:]), 0
    batches = iterate_batches(rows, engine.encoder.batch_size)
    with closing(engine.map(lambda batch: inputs.encode_multiscale(engine, batch), batches)) as outputs:
        for values in outputs:
            features[done_count : done_count + len(values)] = values
            done_count += len(values)
            yield Progress(stage, done_count, len(rows))
    return features
