"""A patch store: the pixels of one slide, or of several small images, as a sharded zarr array and a location table.

The location table is written last, so its presence marks the store as finished.
"""

import io
import json
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path

import google_crc32c
import imagecodecs
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thyroscope.arrays import Pixels
from thyroscope.errors import FileError
from thyroscope.nuclei.adequacy import CellSummary
from thyroscope.settings import Settings
from thyroscope.storage import wrap_load_errors, write_file

_SHARD_BYTES = 48 * 2**20
_PIXELS_ARRAY = "pixels.zarr"
_LOCATIONS_FILE = "places.parquet"
_CHECKPOINT_FILE = "unfinished.parquet"
# A zarr shard ends with an index, which has the byte offset and byte count of each chunk, followed by a checksum.
_INDEX_ENTRY = struct.Struct("<QQ")
_CHECKSUM = struct.Struct("<I")
_MISSING_CHUNK = 2**64 - 1


class SlideCells(Settings):
    """What the cell detector found on one slide of a store."""

    summary: CellSummary | None = None
    """None if the detector did not run."""
    blood_patch_count: int = 0
    nucleus_counts: tuple[int, ...] = ()
    """The number of nuclei in each of the slide's stored patches."""
    group_centers: tuple[tuple[int, int] | None, ...] = ()
    """The mean level-0 y, x of each patch's nuclei that belong to a cell group, if it has any."""


def compress_patch(patch: Pixels) -> bytes:
    """Return `patch` as a chunk of a store's array. It releases the GIL."""
    return bytes(imagecodecs.blosc_encode(patch, 1, compressor="zstd", shuffle="bitshuffle", typesize=1, numthreads=1))


class PatchStoreWriter:
    """Appends patches to the store in `directory`, buffering at most one shard in memory.

    It resumes from a valid checkpoint, and otherwise replaces the directory's contents. It writes the shard files
    itself, as zarr would compress the patches while holding the GIL for too long.
    """

    def __init__(self, directory: Path, patch_size: int) -> None:
        import zarr  # Slow to import, and not needed for reading.
        from zarr.codecs import BloscCodec

        self._directory = directory
        self.checkpoint = _load_checkpoint(directory)
        """The table that an interrupted run passed to `save_checkpoint`, or None."""
        if self.checkpoint is not None:
            self._array = zarr.open_array(directory / _PIXELS_ARRAY, mode="r+")
        else:
            shutil.rmtree(directory, ignore_errors=True)
            patch_shape = (patch_size, patch_size, 3)
            self._array = zarr.create_array(
                directory / _PIXELS_ARRAY,
                shape=(0, *patch_shape),
                chunks=(1, *patch_shape),
                shards=(_SHARD_BYTES // (3 * patch_size**2), *patch_shape),
                dtype="uint8",
                compressors=BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle"),
            )
        self._store = PatchStore(directory, required_count=0)
        self._patch_count = 0 if self.checkpoint is None else len(self.checkpoint)
        shard_start = self._patch_count - self._patch_count % self._store.patches_per_shard
        self._chunks = [self._store.read_chunk(index) for index in range(shard_start, self._patch_count)]

    def add_chunks(self, chunks: Iterable[bytes]) -> None:
        """Append the outputs of `compress_patch`."""
        for chunk in chunks:
            self._chunks.append(chunk)
            self._patch_count += 1
            if len(self._chunks) == self._store.patches_per_shard:
                self._write_shard()
                self._chunks = []

    def save_checkpoint(self, locations: pd.DataFrame) -> None:
        """Write the buffered patches, and save `locations` (one row per patch so far) with its `attrs`."""
        self._write_shard()
        write_file(self._directory / _CHECKPOINT_FILE, locations.to_parquet())

    def finish(self, locations: pd.DataFrame, stained_areas: list[list[float]], cells: list[SlideCells]) -> None:
        """Complete the store with its `locations`, and each slide's kept and dropped `stained_areas` and `cells`."""
        self._write_shard()
        self._array.resize((self._patch_count, *self._array.shape[1:]))
        self._array.update_attributes({"stain": stained_areas, "cells": [item.model_dump() for item in cells]})
        write_file(self._directory / _LOCATIONS_FILE, locations.to_parquet())
        (self._directory / _CHECKPOINT_FILE).unlink(missing_ok=True)

    def _write_shard(self) -> None:
        """Write the current shard, replacing any shorter version of it."""
        if not self._chunks:
            return
        sizes = np.fromiter(map(len, self._chunks), np.uint64)
        entries = np.full((self._store.patches_per_shard, 2), _MISSING_CHUNK, "<u8")
        entries[: len(sizes)] = np.column_stack([sizes.cumsum() - sizes, sizes])
        index = entries.tobytes()
        path = self._store.get_shard_path(self._patch_count - 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        temporary_path.write_bytes(b"".join([*self._chunks, index, _CHECKSUM.pack(google_crc32c.value(index))]))
        temporary_path.replace(path)


def _load_checkpoint(directory: Path) -> pd.DataFrame | None:
    """Return the checkpoint in `directory`, or None if it is missing or unreadable, or lacks any of its shards."""
    try:
        with wrap_load_errors(directory):
            checkpoint = pd.read_parquet(directory / _CHECKPOINT_FILE)
        PatchStore(directory, required_count=len(checkpoint))
    except FileError:
        return None
    return checkpoint


class PatchStore:
    """Reads patches directly from the shard files, because zarr holds the GIL too long per patch to saturate a GPU.

    Args:
        directory: The store's directory.
        required_count: The number of leading patches whose shards must exist. Default: all.

    Raises:
        FileError: The array's metadata or a required shard is missing.
    """

    def __init__(self, directory: Path, required_count: int | None = None) -> None:
        self._directory = directory
        with wrap_load_errors(directory):
            self._metadata = json.loads((directory / _PIXELS_ARRAY / "zarr.json").read_bytes())
            self.patches_per_shard, *self._patch_shape = self._metadata["chunk_grid"]["configuration"]["chunk_shape"]
            patch_count = self._metadata["shape"][0] if required_count is None else required_count
            shard_starts = range(0, patch_count, self.patches_per_shard)
            if not all(self.get_shard_path(start).is_file() for start in shard_starts):
                raise FileNotFoundError(f"a shard of {_PIXELS_ARRAY} is missing")

    @classmethod
    def is_complete(cls, directory: Path) -> bool:
        """Return whether the store is finished and has no unreadable patches, which a later run should retry."""
        try:
            store = cls(directory)
            return bool(store.read_locations()["stored"].all())
        except FileError:
            return False

    @classmethod
    def has_unreadable(cls, directory: Path) -> bool:
        """Return whether the store was finished but is not complete."""
        return (directory / _LOCATIONS_FILE).exists() and not cls.is_complete(directory)

    def read_locations(self) -> pd.DataFrame:
        """Return the location table: one row per stored patch in array order, then one per unreadable patch."""
        with wrap_load_errors(self._directory):
            return pd.read_parquet(self._directory / _LOCATIONS_FILE)

    def get_stained_areas(self) -> NDArray[np.float64]:
        """Return the stained area that was kept and dropped, as (slide count, 2), in units of one patch."""
        return np.array(self._metadata["attributes"]["stain"], float)

    def get_cells(self, source_index: int) -> SlideCells:
        """Return the cell counts of the store's slide `source_index`. A format-1 store has none."""
        cells = self._metadata["attributes"].get("cells")
        return SlideCells(**cells[source_index]) if cells else SlideCells()

    def read(self, index: int) -> Pixels:
        """Return patch `index` as a read-only (patch_size, patch_size, 3) array."""
        with wrap_load_errors(self._directory):
            decoded = imagecodecs.blosc_decode(self.read_chunk(index), numthreads=1)
            return np.frombuffer(decoded, np.uint8).reshape(self._patch_shape)

    def read_chunk(self, index: int) -> bytes:
        """Return patch `index` as it is compressed in its shard."""
        entries_from_end = self.patches_per_shard - index % self.patches_per_shard
        with wrap_load_errors(self._directory), self.get_shard_path(index).open("rb", buffering=0) as file:
            file.seek(-_INDEX_ENTRY.size * entries_from_end - _CHECKSUM.size, io.SEEK_END)
            offset, byte_count = _INDEX_ENTRY.unpack(file.read(_INDEX_ENTRY.size))
            file.seek(offset)
            return file.read(byte_count)

    def get_shard_path(self, patch_index: int) -> Path:
        return self._directory / f"{_PIXELS_ARRAY}/c/{patch_index // self.patches_per_shard}/0/0/0"
