"""Detect background patches on a coarse pyramid level, so that their full-resolution tiles are never decoded."""

import math
from functools import lru_cache
from typing import Self

import cv2
import numpy as np

from thyroscope.arrays import Indices, Mask
from thyroscope.errors import UnreadablePixelsError
from thyroscope.geometry import BLACK, Color, Grid
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import compute_gray_level
from thyroscope.slides.slide import Slide

# A smaller region takes a fraction of a second to read in full.
_MIN_PATCH_COUNT = 1024
# The smallest stained area that keeps a patch must cover this many pixels of the coarse level.
_MIN_STAINED_PIXELS = 2
# Downsampling reduces contrast, so only this fraction of the threshold's contrast is required.
_CONTRAST_FRACTION = 1 / 3


class Prefilter:
    """A conservative stain detector for one region. Its candidates are then thresholded at the working resolution."""

    def __init__(self, grid: Grid, level: int, gray_limit: float) -> None:
        self._grid = grid
        self._level = level
        self._gray_limit = gray_limit

    @classmethod
    def create(cls, region: Slide, grid: Grid, tiling: TilingConfig, background_color: Color) -> Self | None:
        """Return a prefilter for `region`, or None if the region is small or has no suitable level.

        A suitable level is coarse enough to save time, and fine enough to resolve a single nucleus.
        """
        threshold = tiling.threshold
        min_downsample = 1.9 * max(1, grid.size / tiling.patch_size)
        max_downsample = grid.size * math.sqrt(threshold.min_stained / _MIN_STAINED_PIXELS)
        levels = [
            level_index
            for level_index, planes in enumerate(zip(*region.stored_levels, strict=False))
            if all(min_downsample <= grid.width / level.shape[1] <= max_downsample for level in planes)
        ]
        if not levels or math.prod(grid.shape) < _MIN_PATCH_COUNT:
            return None
        stain_limit = threshold.compute_gray_limit(background_color)
        background_gray = compute_gray_level(background_color)
        relaxed_limit = background_gray - _CONTRAST_FRACTION * (background_gray - stain_limit)
        return cls(grid, level=levels[-1], gray_limit=max(stain_limit, relaxed_limit))

    def flag_candidates(self, region: Slide, top: int, left: int) -> Mask:
        """Return a (rows, columns) mask of the patches that may be stained, for the bag at (`top`, `left`).

        Patches that are missing or unreadable on the coarse level are candidates.
        """
        grid = self._grid
        row_count, column_count = grid.get_bag_shape(top, left)
        is_candidate = np.zeros((row_count, column_count), bool)
        for plane, levels in enumerate(region.stored_levels):
            level_patch_size = grid.size * levels[self._level].shape[1] / grid.width
            height, width = math.ceil(row_count * level_patch_size), math.ceil(column_count * level_patch_size)
            try:
                pixels = region.read(top, left, height, width, self._level, plane, BLACK)
            except UnreadablePixelsError:
                return np.ones_like(is_candidate)
            gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
            dark_counts = cv2.integral((gray < math.ceil(self._gray_limit)).view(np.uint8))
            if dark_counts[-1, -1]:
                top_rows, bottom_rows = _compute_bounds(level_patch_size, row_count, height)
                left_columns, right_columns = _compute_bounds(level_patch_size, column_count, width)
                band_counts = dark_counts[bottom_rows] - dark_counts[top_rows]
                is_candidate |= band_counts[:, right_columns] > band_counts[:, left_columns]
        return is_candidate


@lru_cache(64)
def _compute_bounds(patch_size: float, patch_count: int, length: int) -> tuple[Indices, Indices]:
    """Return the start and stop of each patch along an axis of `length` pixels, with one pixel of overlap."""
    starts = (patch_size * np.arange(patch_count)).astype(np.int64)
    return np.maximum(starts - 1, 0), np.minimum(np.append(starts[1:], length) + 1, length)
