"""Where a result's smooth heat map lies, and the value that it shows at each point."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import Normalize
from numpy.typing import NDArray

from thyroscope.arrays import Indices
from thyroscope.classes import get_benign_index
from thyroscope.defaults import ASSUMED_MPP
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.plugin.layers.raster import RasterTile
from thyroscope.plugin.layers.smooth_heatmap import MIN_LOW_POWER_MPP, HeatPoints, render_smooth_heatmap
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.results.heatmaps import Heatmaps

_LOW_POWER_OPACITY, _HIGH_POWER_OPACITY = 0.55, 0.3
_NUCLEUS_SPACING_UM = 16.0


class HeatSource:
    """The map lies on the nuclei of the groups of `cells`, so that blood and background stay clear.

    Without `cells`, as while a prediction runs, it lies on every classified patch that is not Nondiagnostic.
    """

    def __init__(self, heatmaps: Heatmaps, transform: WorldTransform, cells: Cells | None) -> None:
        self.cells = cells
        self._heatmaps = heatmaps
        self._transform = transform
        self._nuclei_by_region: dict[int, tuple[HeatPoints, Indices]] = {}

    def is_low_power(self, region: int, tile: RasterTile) -> bool:
        return bool(tile.downsample[0] * (self._transform.get_mpp(region) or ASSUMED_MPP) >= MIN_LOW_POWER_MPP)

    def render_values(self, region: int, tile: RasterTile, column: str, colormap: str) -> None:
        """Draw a `column` of the patch table."""
        heatmaps, points = self._heatmaps, self._get_points(region)
        rows = points.find_rows(tile)
        values = _look_up_grid(heatmaps.values[column][region], heatmaps.spec.grids[region].size, points, rows)
        normalized = Normalize(*heatmaps.get_limits(column), clip=True)(np.nan_to_num(values)).data
        codes = np.where(np.isnan(values), 0, 1 + 254 * normalized).astype(np.uint8)
        palette = colormaps[colormap](np.linspace(-1 / 254, 1, 256), bytes=True)
        opacity = _LOW_POWER_OPACITY if self.is_low_power(region, tile) else _HIGH_POWER_OPACITY
        render_smooth_heatmap(tile, points, rows, codes, palette, opacity)

    def render_grid_classes(self, region: int, tile: RasterTile, codes: NDArray[np.uint8], cell_size: int) -> None:
        """Draw the class `codes` of a grid of patches or bags."""
        points = self._get_points(region)
        rows = points.find_rows(tile)
        self._render_classes(tile, points, rows, _look_up_grid(codes, cell_size, points, rows))

    def render_group_classes(self, region: int, tile: RasterTile, min_confidence: float) -> None:
        """At low power, draw each group's class, unless it is Nondiagnostic or below `min_confidence`."""
        if not (self.cells and self.is_low_power(region, tile)):
            return
        groups, heatmaps = self.cells.groups, self._heatmaps
        codes = 1 + pd.Index(heatmaps.spec.classes).get_indexer(pd.Index(groups["label"]))
        is_hidden = (groups["uncertainty"].to_numpy() > 1 - min_confidence) | (codes == heatmaps.nondiagnostic_code)
        is_unreliable = ~groups["reliable"].to_numpy(bool) & (codes > 0)
        codes = np.select([is_unreliable, is_hidden], [heatmaps.novel_code, 0], codes)
        points, group_numbers = self._get_nuclei(self.cells, region)
        rows = points.find_rows(tile)
        self._render_classes(tile, points, rows, codes.astype(np.uint8)[group_numbers[rows]])

    def _render_classes(self, tile: RasterTile, points: HeatPoints, rows: Indices, codes: NDArray[np.uint8]) -> None:
        """Draw class `codes`. "Needs review" has priority over the negative classes, but not over the positive."""
        heatmaps = self._heatmaps
        order = list(range(len(heatmaps.palette)))
        order.insert(get_benign_index(heatmaps.spec.classes) + 2, order.pop(heatmaps.novel_code))
        priorities = np.argsort(order).astype(np.uint8)[codes]
        render_smooth_heatmap(
            tile, points, rows, priorities, heatmaps.palette[order], _LOW_POWER_OPACITY, has_border=True
        )

    def _get_points(self, region: int) -> HeatPoints:
        if self.cells:
            return self._get_nuclei(self.cells, region)[0]
        size, codes = self._heatmaps.spec.grids[region].size, self._heatmaps.class_codes[region]
        y, x = (np.array(np.nonzero((codes > 0) & (codes != self._heatmaps.nondiagnostic_code))) + 0.5) * size
        return HeatPoints(y, x, size)

    def _get_nuclei(self, cells: Cells, region: int) -> tuple[HeatPoints, Indices]:
        """Return the grouped nuclei of `region`, and the group of each."""
        if region not in self._nuclei_by_region:
            nuclei = cells.nuclei
            is_selected = ((nuclei["region"] == region) & (nuclei["group"] != NO_GROUP)).to_numpy()
            y, x, groups = (nuclei[name].to_numpy()[is_selected] for name in ("y", "x", "group"))
            spacing = _NUCLEUS_SPACING_UM / (self._transform.get_mpp(region) or cells.summary.mpp)
            self._nuclei_by_region[region] = HeatPoints(y, x, spacing), groups
        return self._nuclei_by_region[region]


def _look_up_grid[Value: np.generic](
    grid: NDArray[Value], cell_size: int, points: HeatPoints, rows: Indices
) -> NDArray[Value]:
    y, x = (
        (values[rows] / cell_size).astype(np.intp).clip(0, length - 1)
        for values, length in zip(points[:2], grid.shape, strict=True)
    )
    return np.asarray(grid[y, x])
