"""Find the nuclei and cell groups in a rectangle or near a point, without scanning the whole slide's nuclei."""

from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.arrays import Indices
from thyroscope.geometry import Point
from thyroscope.nuclei.cells import Cells

_MAX_NUCLEUS_RADIUS_UM = 25.0

type Bounds = tuple[float, float, float, float]
"""(top, left, bottom, right) in level-0 pixels."""


class Match(NamedTuple):
    row: int
    """The position in `Cells.nuclei` or `Cells.groups`."""
    distance: float
    """From the point to the outline, in level-0 pixels. It is 0 inside."""


class CellIndex:
    """A spatial index of `cells`, whose nuclei must be sorted by region and y, as `assemble_cells` leaves them."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.geometries = cells.groups["geometry"].to_numpy()
        self.group_bounds = shapely.bounds(self.geometries).reshape(-1, 4)
        """(G, 4) left, top, right and bottom."""
        self._group_regions = cells.groups["region"].to_numpy()
        self._regions, self._y, self._x = (cells.nuclei[name].to_numpy() for name in ("region", "y", "x"))

    def find_nuclei(self, region: int, bounds: Bounds, mpp: float) -> Indices:
        """Return the rows of the nuclei that may intersect `bounds` in a `region` with pixels of `mpp` µm."""
        top, left, bottom, right = np.add(bounds, np.array([-1, -1, 1, 1]) * _MAX_NUCLEUS_RADIUS_UM / mpp)
        # With keys of another dtype, `searchsorted` would convert the whole column.
        region_start, region_stop = self._regions.searchsorted(np.array([region, region + 1], self._regions.dtype))
        y_keys = np.array([top, bottom], self._y.dtype)
        start, stop = region_start + self._y[region_start:region_stop].searchsorted(y_keys)
        x = self._x[start:stop]
        return np.asarray(start + np.flatnonzero((x >= left) & (x <= right)))

    def find_groups(self, region: int, bounds: Bounds) -> Indices:
        """Return the rows of the groups of `region` whose bounding boxes intersect `bounds`."""
        top, left, bottom, right = bounds
        min_x, min_y, max_x, max_y = self.group_bounds.T
        is_overlapping = (max_x >= left) & (min_x <= right) & (max_y >= top) & (min_y <= bottom)
        return np.flatnonzero(is_overlapping & (self._group_regions == region))

    def count_nuclei(self, region: int, polygon: BaseGeometry) -> int:
        """Return the number of nuclei whose centers are inside the x, y `polygon`."""
        left, top, right, bottom = polygon.bounds
        rows = self.find_nuclei(region, (top, left, bottom, right), self.cells.summary.mpp)
        return int(shapely.contains_xy(polygon, self._x[rows], self._y[rows]).sum())

    def find_nearest_nucleus(self, point: Point, mpp: float, max_distance: float = 0) -> Match | None:
        """Return the nearest nucleus within `max_distance` level-0 pixels. Of overlapping ones, the nearest center."""
        rows = self.find_nuclei(point.region, get_surrounding_bounds(point, max_distance), mpp)
        rows = rows[np.hypot(self._y[rows] - point.y, self._x[rows] - point.x).argsort()]
        return _select_nearest(rows, self.cells.build_nucleus_outlines(rows), point, max_distance)

    def find_nearest_group(self, point: Point, max_distance: float = 0) -> Match | None:
        """Return the nearest group within `max_distance` level-0 pixels of `point`."""
        rows = self.find_groups(point.region, get_surrounding_bounds(point, max_distance))
        return _select_nearest(rows, self.geometries[rows], point, max_distance)


def get_surrounding_bounds(point: Point, margin: float) -> Bounds:
    return point.y - margin, point.x - margin, point.y + margin, point.x + margin


def _select_nearest(rows: Indices, polygons: np.ndarray, point: Point, max_distance: float) -> Match | None:
    distances = shapely.distance(polygons, shapely.Point(point.x, point.y))
    if not (distances <= max_distance).any():
        return None
    return Match(int(rows[distances.argmin()]), float(distances.min()))
