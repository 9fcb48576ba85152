"""Multiscale arrays for a viewer, with a small coarsest level and unreadable tiles drawn in black."""

import math
import warnings
from collections.abc import Sequence

import dask.array as da
import numpy as np

from thyroscope.arrays import Pixels
from thyroscope.errors import UnreadablePixelsError
from thyroscope.geometry import Color
from thyroscope.slides.extended_focus import FusedLevel
from thyroscope.slides.lazy import CHUNK_SIZE, create_lazy_array
from thyroscope.slides.levels import Level, add_coarse_levels, resize_image
from thyroscope.slides.slide import Slide

_OVERVIEW_SIZE = 1024
_MIN_BLOCK_SIZE = 64
_MIN_HALVED_RATIO = 3.5


def create_display_levels(slide: Slide) -> list[da.Array]:
    """Return the pyramid, finest first: (height, width, 3) arrays, or (planes, height, width, 3) for a Z-stack."""
    planes = [create_plane_levels(slide, plane) for plane in range(slide.planes)]
    return planes[0] if slide.planes == 1 else [da.stack(level) for level in zip(*planes, strict=False)]


def create_plane_levels(slide: Slide, plane: int) -> list[da.Array]:
    """Return the (height, width, 3) levels of `plane`, finest first."""
    return _create_pyramid(slide, slide.stored_levels[plane])


def create_extended_focus_levels(slide: Slide) -> list[da.Array]:
    """Return the (height, width, 3) levels of the fusion of all focal planes, finest first."""
    return _create_pyramid(slide, [FusedLevel(levels) for levels in zip(*slide.stored_levels, strict=False)])


def _create_pyramid(slide: Slide, stored_levels: Sequence[Level]) -> list[da.Array]:
    """Return lazy levels, and the last in memory, because napari reads all of it whenever the camera moves."""
    tolerant_levels = [_FaultTolerantLevel(level) for level in stored_levels]
    levels = add_coarse_levels(slide.path, tolerant_levels, slide.fill_color)
    coarsest = levels[-1]
    scale = min(1.0, _OVERVIEW_SIZE / max(coarsest.shape))
    height, width = (max(1, round(size * scale)) for size in coarsest.shape)
    overview = resize_image(coarsest.read(0, 0, *coarsest.shape, slide.fill_color), height, width)
    lazy_levels = []
    for level, coarser_width in zip(levels, [*(level.shape[1] for level in levels[1:]), width], strict=True):
        if level.shape != (height, width):
            lazy_levels.append(create_lazy_array(level, slide.fill_color))
        # With a factor of four between levels, napari would upload up to 16 times the canvas's pixels for each frame.
        if level.shape[1] >= _MIN_HALVED_RATIO * coarser_width:
            lazy_levels.append(create_lazy_array(_HalvedLevel(level), slide.fill_color, CHUNK_SIZE // 2))
    return [*lazy_levels, da.from_array(overview, chunks=-1, name=False)]


class _HalvedLevel:
    """A `Level` that downsamples another by two."""

    def __init__(self, level: Level) -> None:
        self.shape = math.ceil(level.shape[0] / 2), math.ceil(level.shape[1] / 2)
        self._level = level

    def read(self, top: int, left: int, height: int, width: int, fill: Color) -> Pixels:
        return resize_image(self._level.read(2 * top, 2 * left, 2 * height, 2 * width, fill), height, width)


class _FaultTolerantLevel:
    """A `Level` that recursively bisects a failed read, and fills only the unreadable blocks with black."""

    def __init__(self, level: Level) -> None:
        self.shape = level.shape
        self._level = level
        self._has_warned = False

    def read(self, top: int, left: int, height: int, width: int, fill: Color) -> Pixels:
        try:
            return self._level.read(top, left, height, width, fill)
        except UnreadablePixelsError as error:
            if not self._has_warned:
                self._has_warned = True
                # napari shows warnings as notifications.
                warnings.warn(f"{error} Unreadable tiles are shown black.", stacklevel=1)
        if max(height, width) <= _MIN_BLOCK_SIZE:
            return np.zeros((height, width, 3), np.uint8)
        if height > width:
            half = height // 2
            blocks = (top, left, half, width), (top + half, left, height - half, width)
            return np.vstack([self.read(*block, fill) for block in blocks])
        half = width // 2
        blocks = (top, left, height, half), (top, left + half, height, width - half)
        return np.hstack([self.read(*block, fill) for block in blocks])
