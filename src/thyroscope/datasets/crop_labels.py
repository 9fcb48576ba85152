"""Label rotated crops by the rule for patches, from the annotations that a dataset stores.

Positions are y, x in units of one patch. Each scan region has its own range of x, so that one index serves them all.
"""

from contextlib import closing
from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Indices
from thyroscope.classes import IGNORE
from thyroscope.datasets.annotation_labels import MIN_STAIN_COVERAGE
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.labels import encode_labels
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.progress import Job, Progress

NO_ROW = NO_RANK = -1
# No region has this many patches along an edge.
_REGION_SPACING = 2**16
# The stain and the polygons of a patch are sampled on a grid of this many cells along each edge.
_GRID_SIZE = 16
_CELL_CENTERS = (np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1).T + 0.5) / _GRID_SIZE
_CORNERS = np.array([(-0.5, -0.5), (-0.5, 0.5), (0.5, 0.5), (0.5, -0.5)])


@dataclass(frozen=True)
class Crops:
    """B squares, each around one patch."""

    neighbors: Indices
    """(B, 3, 3) the dataset rows of the patch and those around it, or `NO_ROW` for one that is drawn as background."""
    centers: Floats
    """(B, 2), relative to the center of the patch."""
    axes: Floats
    """(B, 2, 2) the crop's vertical and horizontal edge, as rows."""

    def transform_points(self, points: Floats) -> Floats:
        """Return the (B, K, 2) positions, relative to each patch's center, of (K, 2) `points` from −0.5 to 0.5."""
        return np.asarray(self.centers[:, None] + points @ self.axes)

    def find_rows(self, crop_indices: Indices, offsets: Floats) -> Indices:
        """Return the dataset row at each of the (..., 2) `offsets` from the center of a crop's patch."""
        rows, columns = np.moveaxis(np.floor(offsets + 1.5).astype(np.int64).clip(0, 2), -1, 0)
        return np.asarray(self.neighbors[crop_indices, rows, columns])


class PatchGrid:
    """The positions of all patches of `dataset`."""

    def __init__(self, dataset: Dataset) -> None:
        patches = dataset.patches
        self.regions = patches.drop_duplicates(["slide", "region"])[["slide", "region", "size"]]
        self.regions["offset"] = _REGION_SPACING * np.arange(len(self.regions))
        offsets = patches[["slide", "region"]].merge(self.regions, how="left")["offset"].to_numpy()
        self.origins: Indices = patches[["y", "x"]].to_numpy() // patches[["size"]].to_numpy()
        """(N, 2) top left corners."""
        self.origins[:, 1] += offsets

    def find_neighbors(self, rows: Indices) -> Indices:
        """Return the (len(rows), 3, 3) rows of the patches at and around `rows`, with `NO_ROW` where there is none."""
        weights = np.array([1, _REGION_SPACING])
        steps = np.indices((3, 3)).reshape(2, -1).T - 1
        keys = (self.origins[rows, None] + steps) @ weights
        return pd.Index(self.origins @ weights).get_indexer(pd.Index(keys.ravel())).reshape(-1, 3, 3).astype(np.int64)


class CropLabeler:
    """Ranks crops by their most severe class, with Ignore above all. Call `measure_patches` first."""

    def __init__(self, dataset: Dataset, grid: PatchGrid, annotations: pd.DataFrame) -> None:
        annotations = annotations.merge(grid.regions)
        self._dataset, self._grid = dataset, grid
        self._ranks = encode_labels(annotations["label"], [*dataset.classes, IGNORE])
        geometries = annotations["geometry"].to_numpy()
        coordinates, indices = shapely.get_coordinates(geometries, return_index=True)
        coordinates = coordinates / annotations[["size"]].to_numpy()[indices]
        coordinates[:, 0] += annotations["offset"].to_numpy()[indices]
        self._geometries = shapely.set_coordinates(geometries.copy(), coordinates)
        self._inner_points = shapely.get_coordinates(shapely.point_on_surface(self._geometries))[:, ::-1]
        self._tree = shapely.STRtree(self._geometries)
        has_polygons = dataset.patches["slide"].isin(annotations.loc[shapely.area(geometries) > 0, "slide"])
        self._has_polygons = has_polygons.to_numpy()
        # The last row is that of `NO_ROW`. Pages of zeros take no memory until they are written.
        self._stained_fractions = np.zeros((len(has_polygons) + 1, _GRID_SIZE**2), np.uint8)
        self._covering_ranks = np.zeros_like(self._stained_fractions)

    def measure_patches(self, rows: Indices) -> Job[None]:
        """Sample the stain and the polygons of the patches at `rows`, which must include all that crops will show."""
        rows, colors = rows[self._has_polygons[rows]], self._dataset.background_colors
        threshold = self._dataset.manifest.tiling.threshold

        def measure_stain(row: int) -> NDArray[np.uint8]:
            mask = threshold.flag_stained_pixels(self._dataset.read_pixels([row])[0], tuple(colors[row].tolist()))
            return np.asarray(
                cv2.resize(mask * np.uint8(255), (_GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA), np.uint8
            )

        shapely.prepare(self._geometries)
        with closing(map_prefetched(measure_stain, rows.tolist(), get_reader_count())) as outputs:
            for done_count, (row, fractions) in enumerate(zip(rows, outputs, strict=True), start=1):
                self._stained_fractions[row] = fractions.ravel()
                (top, left), (y, x) = self._grid.origins[row], (self._grid.origins[row] + _CELL_CENTERS).T
                for index in self._tree.query(shapely.box(left, top, left + 1, top + 1)):
                    is_covered = shapely.contains_xy(self._geometries[index], x, y)
                    self._covering_ranks[row] = np.maximum(
                        self._covering_ranks[row], is_covered * (self._ranks[index] + 1)
                    )
                yield Progress("Locating the annotations", done_count, len(rows))

    def rank_crops(self, crops: Crops) -> Indices:
        """Return the (B,) class index of each crop, the class count for Ignore, or `NO_RANK`."""
        patch_centers = self._grid.origins[crops.neighbors[:, 1, 1]] + 0.5
        squares = shapely.polygons((patch_centers[:, None] + crops.transform_points(_CORNERS))[..., ::-1])
        crop_indices, indices = self._tree.query(squares, "covers")
        is_visible = crops.find_rows(crop_indices, self._inner_points[indices] - patch_centers[crop_indices]) != NO_ROW
        ranks = np.full(len(patch_centers), NO_RANK)
        np.maximum.at(ranks, crop_indices[is_visible], self._ranks[indices[is_visible]])
        offsets = crops.transform_points(_CELL_CENTERS - 0.5)
        rows = crops.find_rows(np.arange(len(patch_centers))[:, None], offsets)
        cells = np.floor((offsets + 0.5) * _GRID_SIZE).astype(np.int64) % _GRID_SIZE @ (_GRID_SIZE, 1)
        stained, covering_ranks = self._stained_fractions[rows, cells], self._covering_ranks[rows, cells]
        min_areas = np.maximum(MIN_STAIN_COVERAGE * stained.sum(axis=1), 1)
        for rank in np.unique(self._ranks):
            is_covered = (stained * (covering_ranks == rank + 1)).sum(axis=1) >= min_areas
            ranks[is_covered] = np.maximum(ranks[is_covered], rank)
        return ranks
