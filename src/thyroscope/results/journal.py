"""Periodically save a slide's partial predictions, so that an interrupted run can resume."""

import io
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Indices
from thyroscope.nuclei.records import CellRecords
from thyroscope.preprocessing.batches import BagBatch
from thyroscope.progress import IntervalTimer
from thyroscope.results.columns import Records, build_location_columns, convert_to_records
from thyroscope.storage import FORMAT_VERSION, wrap_os_errors, write_file

_CELL_PREFIX = "cell_"


@dataclass(frozen=True)
class ResultBatch:
    """The cells and predictions of a batch of bags. Without a model, the prediction fields are empty."""

    bag_origins: Indices
    """The (region, y, x) origin of every processed bag, including those without a kept patch."""
    blood_counts: Indices
    """The number of patches of each of those bags that were dropped as blood."""
    unread: Records
    """The locations of the unreadable patches."""
    cells: CellRecords
    patches: Records
    """One row per kept patch. Its `bag` is a row index in `bags`."""
    patch_embeddings: Floats
    """(len(patches), D), in half precision."""
    bags: Records
    bag_embeddings: Floats
    """(len(bags), D)."""
    bag_logits: Floats
    """(len(bags), C)."""

    @classmethod
    def from_bags(cls, batch: BagBatch) -> Self:
        """Return what the pipeline found in `batch`, with no predictions."""
        no_rows = convert_to_records({"bag": np.empty(0, np.int64)})
        return cls(
            bag_origins=batch.bag_origins,
            blood_counts=batch.count_per_bag(batch.blood),
            unread=convert_to_records(build_location_columns(batch.locations[batch.unreadable])),
            cells=batch.cells,
            patches=no_rows,
            patch_embeddings=np.empty(0),
            bags=no_rows,
            bag_embeddings=np.empty(0),
            bag_logits=np.empty(0),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Return the batch whose `to_arrays` is `arrays`."""
        values: dict[str, Any] = dict(arrays)
        cell_arrays = {item.name: values.pop(_CELL_PREFIX + item.name) for item in fields(CellRecords)}
        return cls(**values, cells=CellRecords(**cell_arrays))

    def to_arrays(self) -> dict[str, Any]:
        """Return every array by its key in the journal's .npz files."""
        arrays = {name: array for name, array in vars(self).items() if name != "cells"}
        return arrays | {_CELL_PREFIX + name: array for name, array in vars(self.cells).items()}

    def build_unreadable_table(self) -> pd.DataFrame:
        """Return `unread` in row-major order."""
        return pd.DataFrame(self.unread).sort_values(["region", "y", "x"], ignore_index=True)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return `batches` as one batch, with each patch's `bag` renumbered."""
        parts = [batch.to_arrays() for batch in batches]
        merged = cls.from_arrays({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        bag_offsets = np.cumsum([0, *(len(batch.bags) for batch in batches[:-1])])
        merged.patches["bag"] += bag_offsets.repeat([len(batch.patches) for batch in batches])
        return merged


class Journal:
    """The saved batches of one slide, in a hidden subdirectory of its result directory.

    Args:
        result_directory: The slide's result directory.
        inputs_digest: A digest of everything that the predictions depend on.
    """

    def __init__(self, result_directory: Path, inputs_digest: str) -> None:
        self._result_directory = result_directory
        self._directory = result_directory / f".journal-{FORMAT_VERSION}-{inputs_digest}"
        self._unsaved_batches: list[ResultBatch] = []
        self._save_timer = IntervalTimer()

    def load(self) -> list[ResultBatch]:
        """Return the batches that previous runs saved. Corrupt files are deleted."""
        batches = []
        for path in sorted(self._directory.glob("[0-9]*.npz")):
            try:
                with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
                    batches.append(ResultBatch.from_arrays(arrays))
            except (BadZipFile, ValueError, EOFError, KeyError, TypeError):
                path.unlink()
        return batches

    def add(self, batch: ResultBatch) -> None:
        """Buffer `batch`, and save periodically. A batch with unreadable patches is omitted, so that it is retried."""
        if not len(batch.unread):
            self._unsaved_batches.append(batch)
        if self._save_timer.is_due():
            self.save()

    def save(self) -> None:
        """Write the buffered batches to one file, named after the first bag's origin."""
        if not self._unsaved_batches:
            return
        batch = ResultBatch.concatenate(self._unsaved_batches)
        buffer = io.BytesIO()
        np.savez(buffer, **batch.to_arrays())
        with wrap_os_errors(self._result_directory):
            self._directory.mkdir(exist_ok=True)
        region, y, x = batch.bag_origins[0]
        write_file(self._directory / f"{region}-{y}-{x}.npz", buffer.getvalue())
        self._unsaved_batches = []

    def finish(self, is_complete: bool) -> None:
        """Delete every journal in the result directory if the result `is_complete`, or else save for a retry."""
        if not is_complete:
            self.save()
            return
        for directory in self._result_directory.glob(".journal-*"):
            shutil.rmtree(directory, ignore_errors=True)
