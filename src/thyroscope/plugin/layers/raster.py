"""A multiscale layer that is rasterized on demand, so that line widths and cost are independent of slide size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from napari.layers import Layer
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Pixels
from thyroscope.plugin.layers.factory import ON_TOP_KEY, LayerData, LayerOptions, build_overlay_options
from thyroscope.plugin.layers.transform import WorldTransform

_OUTLINE_SUPERSAMPLING = 8
"""Outlines stay thin until a level-0 pixel spans this many screen pixels."""
_COARSEST_LEVEL_SIZE = 64


@dataclass(frozen=True)
class RasterTile:
    """The part of a raster layer that napari has requested."""

    pixels: Pixels
    """(height, width, 4) RGBA, initially transparent."""
    origin: NDArray[np.float64]
    """The (y, x) of the top left corner, in level-0 pixels."""
    downsample: NDArray[np.float64]
    """Level-0 pixels per tile pixel, in (y, x)."""

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """(top, left, bottom, right) in level-0 pixels."""
        bottom, right = self.origin + self.downsample * self.pixels.shape[:2]
        return self.origin[0], self.origin[1], bottom, right

    def to_tile_pixels(self, points_xy: Floats) -> NDArray[np.int32]:
        """Convert (N, 2) level-0 points in (x, y) to the tile's (column, row)."""
        return np.floor((points_xy - self.origin[::-1]) / self.downsample[::-1]).astype(np.int32)

    def get_pixel_centers(self, axis: int, margin: int = 0) -> NDArray[np.float64]:
        """Return the level-0 coordinates of the pixel centers along `axis`, with `margin` extra pixels at each end."""
        indices = np.arange(-margin, self.pixels.shape[axis] + margin)
        return np.asarray(self.origin[axis] + (indices + 0.5) * self.downsample[axis])


type Renderer = Callable[[RasterTile], None]
"""Draws into a tile's pixels. napari may call it on a background thread."""


class _RasterLevel:
    """An array-like pyramid level that calls `render` for each slice that is read."""

    dtype = np.dtype(np.uint8)
    ndim = 3

    def __init__(self, level_0_shape: tuple[int, int], downsample: float, render: Renderer) -> None:
        self.shape = (*(math.ceil(length / downsample) for length in level_0_shape), 4)
        self.size = math.prod(self.shape)
        self._downsample = np.divide(level_0_shape, self.shape[:2])
        self._render = render

    def __getitem__(self, key: tuple[slice, ...]) -> Pixels:
        rows, columns = (range(*span.indices(length)) for span, length in zip(key[:2], self.shape, strict=False))
        pixels = np.zeros((len(rows), len(columns), 4), np.uint8)
        if pixels.size:
            origin = self._downsample * (rows.start, columns.start)
            self._render(RasterTile(pixels, origin, self._downsample))
        return pixels


def create_raster_layer(shape: tuple[int, int], render: Renderer, options: LayerOptions) -> Layer:
    """Return an RGBA layer of level-0 `shape` that `render` draws. Call its `refresh` when the content changes."""
    return Layer.create(*_create_layer_data(shape, render, options))


def create_outline_layer_data(
    name: str, transform: WorldTransform, region: int, shape: tuple[int, int], render: Renderer, rank: int
) -> LayerData:
    """Return the data of a supersampled raster layer for thin lines, with the `ON_TOP_KEY` `rank`."""
    options = build_overlay_options(name, transform, region, 1 / _OUTLINE_SUPERSAMPLING)
    options["metadata"][ON_TOP_KEY] = rank
    return _create_layer_data(shape, render, options | {"interpolation2d": "linear"}, _OUTLINE_SUPERSAMPLING)


def _create_layer_data(
    shape: tuple[int, int], render: Renderer, options: LayerOptions, supersampling: int = 1
) -> LayerData:
    """Return the data of a raster layer whose finest level has `supersampling` pixels per level-0 pixel."""
    coarsest_level = max(1, math.ceil(math.log2(supersampling * max(shape) / _COARSEST_LEVEL_SIZE)))
    levels = [_RasterLevel(shape, 2**level / supersampling, render) for level in range(coarsest_level + 1)]
    # napari reads the coarsest level only once, for the thumbnail, so its content would become stale.
    blank_level = np.zeros(levels.pop().shape, np.uint8)
    defaults = {"rgb": True, "multiscale": True, "contrast_limits": (0, 255), "cache": False}
    return [*levels, blank_level], defaults | options, "image"
