"""Fuse the focal planes of a Z-stack into one image, in which each pixel comes from the sharpest plane."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from thyroscope.arrays import Pixels
from thyroscope.geometry import Color
from thyroscope.slides.levels import Level

# In pixels of the level. The first blur suppresses noise, and the second keeps a nucleus on one plane.
_NOISE_SIGMA, _SHARPNESS_SIGMA = 1, 4
_MARGIN = 4 * (_NOISE_SIGMA + _SHARPNESS_SIGMA) + 1


def fuse_planes(planes: Iterable[Pixels]) -> Pixels:
    """Return the pixels of one or more equally shaped `planes` that have the highest local Laplacian energy."""
    iterator = iter(planes)
    fused = next(iterator).copy()
    max_sharpness = _measure_sharpness(fused)
    for plane in iterator:
        sharpness = _measure_sharpness(plane)
        np.copyto(fused, plane, where=(sharpness > max_sharpness)[..., None])
        max_sharpness = np.maximum(max_sharpness, sharpness)
    return fused


def _measure_sharpness(pixels: Pixels) -> cv2.typing.MatLike:
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    laplacian = cv2.Laplacian(cv2.GaussianBlur(gray, (0, 0), _NOISE_SIGMA), cv2.CV_32F)
    return cv2.GaussianBlur(np.square(laplacian), (0, 0), _SHARPNESS_SIGMA)


class FusedLevel:
    """A `Level` that fuses the same level of every plane. Reads include a margin, so adjacent reads have no seam."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self.shape = levels[0].shape
        self._levels = levels

    def read(self, top: int, left: int, height: int, width: int, fill: Color) -> Pixels:
        rectangle = top - _MARGIN, left - _MARGIN, height + 2 * _MARGIN, width + 2 * _MARGIN
        fused = fuse_planes(level.read(*rectangle, fill) for level in self._levels)
        return np.ascontiguousarray(fused[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN])
