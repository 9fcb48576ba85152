"""Pyramids that a converter wrote as one series for each level, as `bfconvert` does by default."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from thyroscope.arrays import Pixels
from thyroscope.errors import UnreadablePixelsError
from thyroscope.geometry import WHITE
from thyroscope.slides.levels import Level, create_stored_levels, resize_image
from thyroscope.slides.protocol import Region
from thyroscope.slides.windows import WINDOW_SIZE, iterate_window_origins

_MIN_DOWNSAMPLE = 1.1
_MAX_DOWNSAMPLE = 32
_ROUNDING_PIXELS = 1.5
_MPP_TOLERANCE = 0.05
_SAMPLED_WINDOW_COUNT = 32
_COMPARED_WINDOW_COUNT = 3
_THUMBNAIL_SIZE = 32
_MIN_CORRELATION = 0.7
_MAX_BLANK_STD = 1.0


def merge_flattened_levels(path: Path, regions: Sequence[Region]) -> list[Region]:
    """Make each region that is a downsampled copy of another a level of it. The others keep their order.

    A separate scan can have the shape of a level, and a converter can omit or copy a level's pixel size. Merging
    such a scan would lose it, so the pixels are compared too.
    """
    merged: dict[int, Region] = {}
    for index, region in sorted(enumerate(regions), key=lambda item: -math.prod(item[1].planes[0][0].shape)):
        base_index = next((key for key, base in merged.items() if _is_next_level(path, base, region)), None)
        if base_index is None:
            merged[index] = region
        else:
            base = merged[base_index]
            planes = [[*fine, *coarse] for fine, coarse in zip(base.planes, region.planes, strict=True)]
            merged[base_index] = replace(base, planes=planes)
    return [merged[index] for index in sorted(merged)]


def _is_next_level(path: Path, base: Region, candidate: Region) -> bool:
    """Return whether `candidate` is a downsampled copy of the coarsest level of `base`."""
    fine_shape = base.planes[0][-1].shape
    shape = candidate.planes[0][0].shape
    downsample = max(fine_shape) / max(*shape, 1)
    if len(base.planes) != len(candidate.planes) or not _MIN_DOWNSAMPLE <= downsample <= _MAX_DOWNSAMPLE:
        return False
    if np.abs(np.divide(fine_shape, downsample) - shape).max() > _ROUNDING_PIXELS:
        return False
    has_same_mpp = False
    if base.mpp and candidate.mpp:
        has_same_mpp = math.isclose(candidate.mpp, base.mpp, rel_tol=_MPP_TOLERANCE)
        expected_mpp = base.mpp * max(base.planes[0][0].shape) / max(shape)
        if not has_same_mpp and not math.isclose(candidate.mpp, expected_mpp, rel_tol=_MPP_TOLERANCE):
            return False
    try:
        for fine, coarse in zip(create_stored_levels(path, base), create_stored_levels(path, candidate), strict=True):
            if (correlation := _compute_correlation(fine[-1], coarse[0])) is not None:
                return correlation >= _MIN_CORRELATION
    except UnreadablePixelsError:
        return False
    return not has_same_mpp


def _compute_correlation(fine: Level, coarse: Level) -> float | None:
    """Correlate the levels in the windows of `coarse` with the most contrast. Return None if both are blank there."""

    def read_thumbnail(level: Level, origin: tuple[int, int]) -> Pixels:
        scale = np.divide(level.shape, coarse.shape)
        top, left = np.rint(scale * origin).astype(int).tolist()
        height, width = np.rint(scale * np.minimum(WINDOW_SIZE, np.subtract(coarse.shape, origin))).astype(int).tolist()
        return resize_image(level.read(top, left, height, width, WHITE), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)

    windows = {
        origin: read_thumbnail(coarse, origin)
        for origin in islice(iterate_window_origins(coarse), _SAMPLED_WINDOW_COUNT)
    }
    origins = sorted(windows, key=lambda origin: -windows[origin].std(axis=(0, 1)).sum())[:_COMPARED_WINDOW_COUNT]
    pair = np.array(
        [[windows[origin] for origin in origins], [read_thumbnail(fine, origin) for origin in origins]], np.float64
    )
    coarse_centered, fine_centered = pair - pair.mean(axis=(2, 3), keepdims=True)
    if max(coarse_centered.std(), fine_centered.std()) < _MAX_BLANK_STD:
        return None
    return float((coarse_centered * fine_centered).mean() / max(coarse_centered.std() * fine_centered.std(), 1e-9))
