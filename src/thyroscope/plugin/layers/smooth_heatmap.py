"""Draw values at scattered points as a smooth heat map, which is transparent away from the points."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Pixels
from thyroscope.plugin.layers.cell_renderers import get_border_color
from thyroscope.plugin.layers.raster import RasterTile

MIN_LOW_POWER_MPP = 1.5
"""A tile with pixels of at least this size in µm is at low power. napari selects such a tile below about 5×."""

_MIN_CELL_SIZE_PX = 2
# In grid cells. Colors extend further than opacity, so that blurring does not darken the edges.
_MARGIN = 6
_MASK_KERNEL, _COLOR_KERNEL = np.ones((3, 3), np.uint8), np.ones((7, 7), np.uint8)
_BLUR_SIZE = 3, 3
_BORDER_ALPHA = 230


class HeatPoints(NamedTuple):
    y: Floats
    """Ascending, in level-0 pixels."""
    x: Floats
    spacing: float
    """The distance between neighbors that are joined, in level-0 pixels."""

    def find_rows(self, tile: RasterTile) -> NDArray[np.intp]:
        """Return the indices of the points that can affect `tile`."""
        margin = _MARGIN * _get_cell_size(self, tile)
        top, left, bottom, right = tile.bounds
        start, stop = self.y.searchsorted(np.array([top - margin, bottom + margin], self.y.dtype))
        x = self.x[start:stop]
        return np.asarray(start + np.flatnonzero((x >= left - margin) & (x <= right + margin)))


def render_smooth_heatmap(
    tile: RasterTile,
    points: HeatPoints,
    rows: NDArray[np.intp],
    codes: NDArray[np.uint8],
    palette: Pixels,
    opacity: float,
    has_border: bool = False,
) -> None:
    """Draw the `rows` of `points` in the colors `palette[codes]`.

    Code 0 is not drawn. Where points are too close to tell apart, the highest code wins, so that one malignant group
    stays visible among many benign ones.
    """
    if not codes.any():
        return
    cell_size = _get_cell_size(points, tile)
    # The grid is aligned with the slide, so that the map does not flicker during a pan.
    origin = (np.floor(tile.origin / cell_size) - _MARGIN) * cell_size
    shape = np.ceil((tile.bounds[2:] - origin) / cell_size).astype(int) + _MARGIN
    y, x = (
        ((values[rows] - np.float32(start)) / np.float32(cell_size)).astype(np.intp).clip(0, length - 1)
        for values, start, length in zip(points[:2], origin, shape, strict=True)
    )
    grid = np.zeros(shape, np.uint8)
    np.maximum.at(grid.ravel(), y * shape[1] + x, codes)
    drawn = cv2.dilate(grid, _MASK_KERNEL)
    filled = np.where(drawn, drawn, cv2.dilate(grid, _COLOR_KERNEL))
    colors = np.array(palette)
    colors[:, 3] = 255 * opacity
    image = _look_up_colors(colors, filled)
    image[..., 3] *= drawn > 0
    if has_border:
        # Without it, a blue or violet class would pass for stain.
        is_border = (cv2.dilate(drawn, _MASK_KERNEL) > 0) & (drawn == 0)
        borders = np.array([(*get_border_color(color[:3]), _BORDER_ALPHA) for color in colors.tolist()], np.uint8)
        image[is_border] = borders[filled[is_border]]
    scale = tile.downsample / cell_size
    offset = (tile.origin - origin) / cell_size + scale / 2 - 0.5
    matrix = np.array([[scale[1], 0, offset[1]], [0, scale[0], offset[0]]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(cv2.GaussianBlur(image, _BLUR_SIZE, 0), matrix, tile.pixels.shape[1::-1], tile.pixels, flags)


def _look_up_colors(palette: Pixels, codes: NDArray[Any]) -> Pixels:
    """Return `palette[codes]`, several times faster."""
    colors: Pixels = palette.view(np.uint32)[:, 0].take(codes).view(np.uint8)
    return colors.reshape(*codes.shape, 4)


def _get_cell_size(points: HeatPoints, tile: RasterTile) -> float:
    return max(points.spacing / len(_MASK_KERNEL), _MIN_CELL_SIZE_PX * float(tile.downsample[0]))
