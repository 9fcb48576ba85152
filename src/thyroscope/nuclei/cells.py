"""The nuclei and cell groups of one slide, in memory and on disk."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Indices, Mask
from thyroscope.nuclei.adequacy import CellSummary
from thyroscope.nuclei.outlines import RAY_COUNT, build_polygons
from thyroscope.storage import wrap_load_errors

_NUCLEI_FILE = "nuclei.parquet"
_GROUPS_FILE = "groups.parquet"


@dataclass(frozen=True)
class Cells:
    """The nuclei and cell groups of a slide.

    Coordinates are in the level-0 pixels of each row's scan `region`.

    Attributes:
        nuclei: One row per nucleus, with its `region`, `plane`, center `y` and `x`, `group` (-1 for none) and
            measurements.
        groups: One row per cell group, with its `group` number, `region`, centroid, `nucleus_count`, `area_um2`,
            nuclear measurements and `geometry`, a shapely polygon in x, y.
        radii: The outline of each nucleus, as 24 distances from its center.
        summary: The slide's counts and areas.
    """

    nuclei: pd.DataFrame
    groups: pd.DataFrame
    radii: Floats
    summary: CellSummary

    @property
    def is_adequate(self) -> bool:
        """Whether there are six groups of ten or more well-seen nuclei."""
        return self.summary.is_adequate

    def build_nucleus_outlines(self, rows: Indices | Mask | slice = np.s_[:]) -> NDArray[np.object_]:
        """Return a shapely polygon in x, y for each of the positions `rows` in `nuclei`. Default: all."""
        centers = np.column_stack([self.nuclei[name].to_numpy()[rows] for name in ("y", "x")])
        return build_polygons(centers, self.radii[rows])

    def save_tables(self, directory: Path) -> None:
        """Write the tables to `directory`. The caller's manifest stores `summary`."""
        nuclei = pa.Table.from_pandas(self.nuclei, preserve_index=False)
        radii = pa.FixedSizeListArray.from_arrays(self.radii.ravel(), RAY_COUNT)
        pq.write_table(nuclei.append_column("radii", radii), directory / _NUCLEI_FILE, row_group_size=2**16)
        self.groups.assign(geometry=shapely.to_wkb(self.groups["geometry"])).to_parquet(directory / _GROUPS_FILE)


def load_cell_tables(directory: Path, summary: CellSummary) -> Cells:
    """Return the cells that `Cells.save_tables` wrote to `directory`."""
    with wrap_load_errors(directory):
        table = pq.read_table(directory / _NUCLEI_FILE)
        radii = table["radii"].combine_chunks().flatten().to_numpy().reshape(-1, RAY_COUNT)
        nuclei = table.drop_columns("radii").to_pandas()
    return Cells(nuclei, load_group_table(directory), radii, summary)


def load_group_table(directory: Path) -> pd.DataFrame:
    """Return only the `groups` of `load_cell_tables`."""
    with wrap_load_errors(directory):
        groups = pd.read_parquet(directory / _GROUPS_FILE)
        return groups.assign(geometry=shapely.from_wkb(groups["geometry"].to_numpy(object)))


def locate_in_patches(nuclei: pd.DataFrame, patches: pd.DataFrame) -> Indices:
    """Return the position in `patches` of the patch that contains each nucleus's center, or -1 if there is none."""
    positions = np.full(len(nuclei), -1)
    for region in patches["region"].unique():
        patch_rows, nucleus_rows = (np.flatnonzero(table["region"] == region) for table in (patches, nuclei))
        size = patches["size"].iloc[patch_rows[0]]
        matches = _index_grid(patches, patch_rows, size).get_indexer(_index_grid(nuclei, nucleus_rows, size))
        positions[nucleus_rows] = np.append(patch_rows, -1)[matches]
    return positions


def _index_grid(table: pd.DataFrame, rows: Indices, size: int) -> "pd.Index[int]":
    """Return a number for the grid square of `size` pixels that contains each of `rows` of `table`."""
    y, x = (table[name].to_numpy()[rows].astype(np.int64) // size for name in ("y", "x"))
    return pd.Index(y * 2**32 + x, dtype="int64")


def count_nuclei_in_patches(positions: Indices, patch_count: int) -> Indices:
    """Return the number of nuclei in each patch, given the `positions` from `locate_in_patches`."""
    return np.bincount(positions + 1, minlength=patch_count + 1)[1:]
