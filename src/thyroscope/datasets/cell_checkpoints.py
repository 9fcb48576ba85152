"""Accumulate one slide's cell records during extraction, and save them with each checkpoint."""

import io
from pathlib import Path

import numpy as np

from thyroscope.nuclei.records import CellRecords
from thyroscope.storage import wrap_load_errors, write_file

_PATTERN = "unfinished-cells-{}-{}.npz"


class CellCheckpoints:
    """The cell records of slide `source_index` of the store in `directory`, resumed after `done_count` bags."""

    def __init__(self, directory: Path, source_index: int, done_count: int) -> None:
        self._directory = directory
        self._source_index = source_index
        self._saved: list[CellRecords] = []
        self._unsaved: list[CellRecords] = []
        self._saved_count = self._unsaved_count = 0
        while self._saved_count < done_count:
            with wrap_load_errors(self._get_path()), np.load(self._get_path(), allow_pickle=False) as file:
                arrays = dict(file)
                self._saved_count += int(arrays.pop("bag_count"))
                self._saved.append(CellRecords(**arrays))

    def add(self, records: CellRecords, bag_count: int) -> None:
        """Add the records of the next `bag_count` bags."""
        self._unsaved_count += bag_count
        self._unsaved.append(records)

    def save(self) -> None:
        """Write the records that were added since the last call to a new file."""
        if self._unsaved:
            self._saved.append(CellRecords.concatenate(self._unsaved))
            buffer = io.BytesIO()
            np.savez(buffer, bag_count=self._unsaved_count, **vars(self._saved[-1]))
            write_file(self._get_path(), buffer.getvalue())
            self._saved_count += self._unsaved_count
            self._unsaved, self._unsaved_count = [], 0

    def concatenate(self) -> CellRecords:
        return CellRecords.concatenate(self._saved + self._unsaved)

    def _get_path(self) -> Path:
        return self._directory / _PATTERN.format(self._source_index, self._saved_count)


def delete_cell_checkpoints(directory: Path) -> None:
    for path in directory.glob(_PATTERN.format("*", "*")):
        path.unlink()
