"""The parts of a slide that one user has viewed, and the findings that they have seen."""

import getpass
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from thyroscope.arrays import Mask
from thyroscope.geometry import Point
from thyroscope.reading.frames import Frame
from thyroscope.reading.marks import lock_new_directory
from thyroscope.storage import compute_digest, wrap_load_errors, write_file

MIN_VIEWED_MAGNIFICATION = 9.5
"""An area counts as viewed from 10×, less a tolerance for zooming with the wheel."""
_GRID_SIZE = 512


class Coverage:
    """Loads the current user's coverage from the marks `directory` of a slide whose scan regions have `shapes`.

    Attributes:
        masks: For each scan region, the viewed cells of a grid that spans it.
        seen_points: A point inside each seen finding, with whether the finding is a cell group.
    """

    def __init__(self, directory: Path, shapes: Sequence[tuple[int, int]]) -> None:
        self._path = directory / f"viewed-{compute_digest(getpass.getuser())[:8]}.npz"
        self._shapes = shapes
        self.masks: list[Mask] = [
            np.zeros(np.ceil(np.multiply(shape, _GRID_SIZE / max(shape))).astype(int), bool) for shape in shapes
        ]
        self.seen_points: set[tuple[Point, bool]] = set()
        self._merge_saved()

    def add_view(self, frame: Frame) -> bool:
        """Mark the cells whose centers are in `frame` as viewed, and return whether any was not."""
        mask = self.masks[frame.region]
        corners = np.reshape(frame.bounds, (2, 2)) * mask.shape / self._shapes[frame.region]
        (top, left), (bottom, right) = corners.round().astype(int).clip(0)
        is_new = not mask[top:bottom, left:right].all()
        mask[top:bottom, left:right] = True
        return is_new

    def save(self) -> None:
        """Write the union of this coverage and the saved one, to which another window may have added."""
        with lock_new_directory(self._path.parent):
            self._merge_saved()
            points = np.array([(*point, is_group) for point, is_group in list(self.seen_points)]).reshape(-1, 4)
            buffer = io.BytesIO()
            np.savez_compressed(buffer, *self.masks, seen=points)
            write_file(self._path, buffer.getvalue())

    def _merge_saved(self) -> None:
        if self._path.exists():
            with wrap_load_errors(self._path), np.load(self._path) as arrays:
                for region, mask in enumerate(self.masks):
                    mask[arrays[f"arr_{region}"]] = True
                rows = arrays["seen"].tolist()
            self.seen_points.update([(Point(int(region), y, x), bool(is_group)) for region, y, x, is_group in rows])
