"""What the pipeline finds in a batch of bags, as one array per column."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.records import CellRecords
from thyroscope.preprocessing.tiler import BagOrigin, SlideTiler


@dataclass(frozen=True, kw_only=True)
class BagBatch:
    """B bags of one scan region, with their N patches in bag order and the pixels of the K that are kept."""

    bag_origins: Indices
    """(B, 3) region, y and x."""
    bag_indices: Indices
    """(N,) the bag of each patch."""
    locations: Indices
    """(N, 5) `LOCATION_COLUMNS` of each patch, on its sharpest plane."""
    stained: NDArray[np.float64]
    """(N,) fraction of stained pixels."""
    kept: Mask
    """(N,) whether the patch passed the threshold and was not dropped as blood."""
    blood: Mask
    """(N,) whether the patch passed the threshold and was dropped as blood."""
    unreadable: Mask
    """(N,) whether the patch could not be decoded."""
    pixels: Sequence[Pixels]
    """K arrays of (patch_size, patch_size, 3)."""
    ink: Mask
    """(K,) whether the patch is under pen ink."""
    bloody: Mask
    """(K,) whether the patch holds only blood. It is all False if such patches are dropped."""
    cells: CellRecords
    """Empty without a detector."""

    @property
    def region(self) -> int:
        return int(self.bag_origins[0, 0])

    @property
    def faint(self) -> Mask:
        """An (N,) mask of the patches that fail the threshold although they contain some stain."""
        return ~self.kept & ~self.blood & (self.stained > 0)

    def copy_without_pixels(self) -> "BagBatch":
        """Return a copy that keeps no pixel buffer alive, for callers that queue many batches."""
        values = {field.name: getattr(self, field.name) for field in fields(BagBatch) if field.name != "pixels"}
        return BagBatch(**values, pixels=[])

    def count_per_bag(self, mask: Mask) -> Indices:
        """Return the (B,) number of patches of each bag for which the (N,) `mask` is True."""
        return np.bincount(self.bag_indices[mask], minlength=len(self.bag_origins))


class Pipeline(Protocol):
    """Analyzes the bags of any slide on one device. `inference/pipeline.py` implements it with torch."""

    def map_batches[Output](
        self, function: Callable[[BagBatch], Output], tiler: SlideTiler, origins: Iterable[BagOrigin]
    ) -> Generator[Output, None, None]:
        """Yield `function(batch)` for batches of the bags at `origins`, in order. It runs on worker threads."""

    def assemble_cells(self, tiler: SlideTiler, records: CellRecords) -> Cells | None:
        """Return a slide's cells from its concatenated `BagBatch.cells`, or None if the detector was not used."""
