"""What the detector finds in part of a slide, as flat arrays that can be concatenated and saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Mask
from thyroscope.nuclei.channels import Channel
from thyroscope.nuclei.morphometry import SHAPE_COLUMNS
from thyroscope.nuclei.outlines import RAY_COUNT

QUALITY_FLAGS = ["blurred", "obscured", "unfamiliar"]
NUCLEUS_DTYPE = np.dtype(
    [
        ("region", np.int16),
        ("plane", np.int16),
        *((name, np.float32) for name in ("y", "x", *SHAPE_COLUMNS, "chromatin_density", "score")),
        *((name, np.bool_) for name in (*QUALITY_FLAGS, "is_in_window")),
        ("radii", np.float16, RAY_COUNT),
    ]
)
"""`y`, `x` and `radii` are in level-0 pixels. `is_in_window` is False for a nucleus that was seen in a margin."""
VERTEX_DTYPE = np.dtype(
    [("region", np.int16), ("y", np.float32), ("x", np.float32), ("starts_ring", np.bool_), ("is_hole", np.bool_)]
)
AREA_NAMES = ("cell", "blood", "acellular", "unfamiliar", "unresolved", "ambiguous")
TOTALS_DTYPE = np.dtype([*((name, np.float64) for name in AREA_NAMES), ("doubtful_count", np.int64)])
"""The contribution of some patches to `CellSummary`, with areas in µm²."""


def create_totals(areas: Floats, **others: Floats | Mask) -> NDArray[np.void]:
    """Return one row of `TOTALS_DTYPE` that sums the (P, len(Channel)) `areas` of patches, and `others` by field.

    Each value is rounded first, so that the sums over a slide do not depend on how its patches were batched.
    """
    totals = np.zeros(1, TOTALS_DTYPE)
    columns = {channel.name.lower(): areas[:, channel] for channel in Channel if channel.name.lower() in AREA_NAMES}
    for name, values in (columns | others).items():
        totals[name] = np.rint(values, dtype=np.float64).sum()
    return totals


@dataclass(frozen=True)
class CellRecords:
    nuclei: NDArray[np.void] = field(default_factory=lambda: np.empty(0, NUCLEUS_DTYPE))
    """A nucleus near the edge of a window may appear twice."""
    vertices: NDArray[np.void] = field(default_factory=lambda: np.empty(0, VERTEX_DTYPE))
    """The outlines of cohesive cells, cut at the window edges. A hole follows the ring that contains it."""
    totals: NDArray[np.void] = field(default_factory=lambda: np.empty(0, TOTALS_DTYPE))

    @classmethod
    def concatenate(cls, records: Sequence[Self]) -> Self:
        parts = [vars(item) for item in records or [cls()]]
        return cls(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
