"""Per-patch values cached in a dataset's directory: color statistics and a frozen encoder's features."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
import torch
from safetensors import SafetensorError

from thyroscope.arrays import Floats, Indices, Pixels
from thyroscope.backends.device import has_fast_bf16
from thyroscope.datasets.dataset import PARTS_DIRECTORY, Dataset
from thyroscope.errors import FileError
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.memmap import allocate_array, iterate_batches
from thyroscope.models.appearance import APPEARANCE_DIM
from thyroscope.models.color_baseline import compute_color_statistics
from thyroscope.models.model import hash_weights
from thyroscope.models.network import Network
from thyroscope.models.transforms import augment_patch
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.progress import Job, Progress
from thyroscope.storage import compute_digest, write_file

type ComputeBatches = Callable[[Indices], Generator[Floats, None, None]]
"""Yields the values of the given output rows, in batches."""

AUGMENTED_VIEW_COUNT = 2
_COLOR_BATCH_SIZE = 16


def load_color_statistics(dataset: Dataset, patches: pd.DataFrame) -> Job[Floats]:
    """Return `compute_color_statistics` of each row of `patches`, computing those that are not cached."""

    def compute_batch(rows: Indices) -> Floats:
        return np.array([compute_color_statistics(patch) for patch in dataset.read_pixels(rows)], np.float32)

    values = yield from _load_or_compute(
        dataset,
        _get_patch_entries(patches),
        lambda rows: map_prefetched(compute_batch, iterate_batches(rows, _COLOR_BATCH_SIZE), get_reader_count()),
        cache_name="colours",
        shape=(len(dataset.patches), len(compute_color_statistics(np.zeros((4, 4, 3), np.uint8)))),
        stage="Measuring colors",
    )
    return values[patches.index]


def load_frozen_features(
    dataset: Dataset, patches: pd.DataFrame, network: Network, device: torch.device, view: int = 0
) -> Job[Floats]:
    """Return features with one row for each dataset patch, filled in for `patches`.

    `view` 0 is the unaugmented patch, and each higher view is a fixed augmented copy.
    """

    def read_pixels(rows: Indices) -> list[Pixels]:
        pixels = dataset.read_pixels(rows)
        if not view:
            return pixels
        addresses = dataset.patches.loc[rows, ["part", "part_row"]].to_numpy().tolist()
        return list(map(augment_patch, pixels, (int(compute_digest(address, view)[:8], 16) for address in addresses)))

    return (
        yield from _load_or_compute(
            dataset,
            _get_patch_entries(patches),
            _create_encoder(network, device, read_pixels, is_augmented=view > 0),
            cache_name=_get_cache_name(network, view),
            shape=(len(dataset.patches), network.backbone.num_features + APPEARANCE_DIM),
            stage=f"Encoding augmented copy {view} of {AUGMENTED_VIEW_COUNT}" if view else "Encoding the patches",
        )
    )


def load_crop_features(
    dataset: Dataset,
    entries: pd.DataFrame,
    network: Network,
    device: torch.device,
    read_crops: Callable[[Indices], Iterable[Pixels]],
) -> Job[Floats]:
    """Return the features of one augmented crop for each row of `entries`.

    Args:
        dataset: The dataset that holds the cache.
        entries: The `part` of each crop's patch, and a `key` that is a hash of its content. The index is a range.
        network: Its backbone is frozen.
        device: Where the backbone runs.
        read_crops: Returns the pixels of the crops at the given indices.
    """
    seeds = entries["key"].to_numpy() % 2**32

    def read_pixels(indices: Indices) -> list[Pixels]:
        return list(map(augment_patch, read_crops(indices), seeds[indices].tolist()))

    return (
        yield from _load_or_compute(
            dataset,
            entries,
            _create_encoder(network, device, read_pixels, is_augmented=True),
            cache_name=_get_cache_name(network, "crops"),
            shape=(len(entries), network.backbone.num_features + APPEARANCE_DIM),
            stage="Encoding the crops",
        )
    )


def _get_patch_entries(patches: pd.DataFrame) -> pd.DataFrame:
    return patches[["part"]].assign(key=patches["part_row"])


def _get_cache_name(network: Network, view: int | str) -> str:
    backbone_digest = compute_digest(getattr(network.backbone, "config", None), hash_weights(network.backbone))
    return f"features-{backbone_digest}-{view}"


def _create_encoder(
    network: Network, device: torch.device, read_pixels: Callable[[Indices], list[Pixels]], *, is_augmented: bool
) -> ComputeBatches:
    """Return a function that encodes the output of `read_pixels`. It creates its engine only if it is called."""
    precision = "bf16" if is_augmented and has_fast_bf16(device) else "fp32"
    get_engine = cache(lambda: InferenceEngine(network, device, precision=precision))

    def encode_batch(rows: Indices) -> Floats:
        return get_engine().encode(read_pixels(rows)).cpu().numpy()

    return lambda rows: get_engine().map(encode_batch, iterate_batches(rows, get_engine().encoder.batch_size))


def _load_or_compute(
    dataset: Dataset,
    entries: pd.DataFrame,
    compute: ComputeBatches,
    *,
    cache_name: str,
    shape: tuple[int, int],
    stage: str,
) -> Job[Floats]:
    """Return an array of `shape`, filled in at the index of `entries`, which have a store (`part`) and a `key` in it.

    Each patch store has its own cache file, so that it stays valid when labels change or slides are added.
    """
    output, done_count = allocate_array(shape[0], shape[1:]), 0
    for store_name, store_entries in entries.groupby("part"):
        path = dataset.path / PARTS_DIRECTORY / str(store_name) / f"{cache_name}.safetensors"
        cached_keys, values = _read_cache(path, shape[1])
        missing = store_entries[~store_entries["key"].isin(cached_keys)].drop_duplicates("key")
        done_count += len(store_entries) - len(missing)
        if len(missing):
            new_batches: list[Floats] = []
            try:
                with closing(compute(missing.index.to_numpy())) as batches:
                    for batch in batches:
                        new_batches.append(batch)
                        done_count += len(batch)
                        yield Progress(stage, done_count, len(entries))
            finally:
                values = np.concatenate([values, *new_batches])
                cached_keys = np.append(cached_keys, missing["key"])[: len(values)]
                # A read-only dataset has no cache.
                with suppress(FileError):
                    write_file(path, safetensors.numpy.save({"rows": cached_keys, "values": values}))
        output[store_entries.index] = values[pd.Index(cached_keys).get_indexer(pd.Index(store_entries["key"]))]
    return output


def _read_cache(path: Path, column_count: int) -> tuple[Indices, Floats]:
    """Return the cached keys and their values, which are empty if the file is missing or damaged."""
    try:
        stored = safetensors.numpy.load(path.read_bytes())
    except (OSError, SafetensorError):
        return np.zeros(0, np.int64), np.zeros((0, column_count), np.float32)
    return stored["rows"], stored["values"]
