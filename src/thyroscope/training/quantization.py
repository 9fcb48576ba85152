"""Post-training int8 quantization, kept only if it reproduces the fp32 predictions."""

import numpy as np
import pandas as pd
import torch

from thyroscope.arrays import Pixels
from thyroscope.backends.device import CPU
from thyroscope.backends.int8 import ERROR_BOUNDS_KEY, ActivationStats, has_fast_int8, quantize_weights
from thyroscope.datasets.dataset import Dataset
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.memmap import iterate_batches
from thyroscope.models.backbone import TcsCnn, Tensors
from thyroscope.models.model import Temperatures
from thyroscope.models.network import Network
from thyroscope.models.transforms import augment_patch
from thyroscope.progress import Job, Progress

_CALIBRATION_COUNT, _MIN_VALIDATION_COUNT, _MAX_VALIDATION_COUNT = 128, 128, 512
# int8 is no faster on smaller patches.
_MIN_PATCH_SIZE = 128


def quantize_and_validate(
    network: Network, temperatures: Temperatures | None, dataset: Dataset, patches: pd.DataFrame
) -> Job[Tensors | None]:
    """Return int8 weights with their error bounds, or None if int8 is unavailable or too inaccurate.

    One random sample of `patches` calibrates the weights, and a disjoint one validates them.
    """
    backbone = network.fold_batch_norms().move_to(CPU.torch).backbone
    has_enough_data = len(patches) >= _CALIBRATION_COUNT + _MIN_VALIDATION_COUNT
    is_faster = dataset.manifest.tiling.patch_size >= _MIN_PATCH_SIZE and has_fast_int8()
    if not (has_enough_data and is_faster and isinstance(backbone, TcsCnn) and network.patch_head is not None):
        return None
    rng, stats = np.random.default_rng(0), ActivationStats(backbone)
    rows = rng.permutation(patches.index)[: _CALIBRATION_COUNT + _MAX_VALIDATION_COUNT]
    calibration_rows, validation_rows = np.split(rows, [_CALIBRATION_COUNT])
    for done_count, patch in enumerate(dataset.read_pixels(calibration_rows), start=1):
        stats.update(torch.tensor((_simulate_domain_shift(patch, rng) if done_count % 2 else patch)[None]))
        yield Progress("Quantizing to int8", done_count, _CALIBRATION_COUNT)
    tensors = quantize_weights(stats)
    engine = InferenceEngine(network, CPU.torch, temperatures, precision="auto", int8=tensors)
    batches = [dataset.read_pixels(batch) for batch in iterate_batches(validation_rows, engine.encoder.batch_size)]
    error_bounds = yield from engine.measure_error_bounds(batches)
    return None if error_bounds is None else tensors | {ERROR_BOUNDS_KEY: error_bounds}


def _simulate_domain_shift(patch: Pixels, rng: np.random.Generator) -> Pixels:
    """Change the stain and part of the background, so that the activation ranges also cover other labs' slides."""
    shifted = augment_patch(patch, int(rng.integers(2**32))).copy()
    shifted[rng.integers(len(patch) // 16, len(patch)) :] = rng.integers(215, 251) + rng.integers(-4, 5, 3)
    return np.rot90(shifted, int(rng.integers(4))).copy()
