"""Conversion from the color space of an ICC profile to sRGB."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from thyroscope.arrays import Pixels

_COLOR_COUNT = 2**24
_BLOCK_PIXEL_COUNT = 2**20
_ROUNDING_ERROR = 1
# A usable profile maps a gray ramp to a rising one that spans at least this many 8-bit values.
_MIN_RAMP_RANGE = 128
_MAX_RAMP_DECREASE = 8


class SrgbConverter:
    """A thread-safe converter from the ICC `profile` to sRGB.

    It uses Little CMS for the first 2**24 pixels. It then builds a 64 MiB lookup table with identical values, which
    costs as much as converting that many pixels.
    """

    def __init__(self, profile: bytes) -> None:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        # The one-pixel cache of a transform is not thread-safe.
        self._transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
        self._lock = threading.Lock()
        self._pixel_count = 0
        self._table: NDArray[np.uint32] | None = None

    def convert_pixels(self, pixels: Pixels) -> Pixels:
        """Convert (height, width, 3) RGB or (height, width, 4) RGBA. An all-zero tile is empty, and stays zero."""
        if not pixels[0, 0].any() and not pixels.any():
            return pixels
        height, width, channel_count = pixels.shape
        table = self._get_table(height * width)
        row_count = max(1, _BLOCK_PIXEL_COUNT // width)
        converted = np.empty(pixels.shape, np.uint8)
        for top in range(0, height, row_count):
            block = np.ascontiguousarray(pixels[top : top + row_count, :, :3])
            block = self.apply_transform(block) if table is None else _apply_table(table, block)
            converted[top : top + row_count, :, :3] = block
        if channel_count == 4:
            converted[..., 3] = pixels[..., 3]
        return converted

    def apply_transform(self, pixels: Pixels) -> Pixels:
        """Convert (height, width, 3) RGB with Little CMS."""
        return np.asarray(self._transform.apply(Image.fromarray(pixels)))

    def is_identity(self) -> bool:
        """Return whether the conversion changes no color of a test grid by more than a rounding error."""
        values = np.arange(0, 256, 15, dtype=np.uint8)
        probe = np.stack(np.meshgrid(values, values, values), axis=-1).reshape(1, -1, 3)
        return bool(cv2.absdiff(self.apply_transform(probe), probe).max() <= _ROUNDING_ERROR)

    def is_plausible(self) -> bool:
        """Return whether a gray ramp stays increasing. Little CMS accepts zeroed or inverted curves and matrices."""
        ramp = np.arange(0, 256, 15, dtype=np.uint8).repeat(3).reshape(1, -1, 3)
        converted = self.apply_transform(ramp)[0].astype(int)
        is_rising = np.diff(converted.mean(axis=1)).min() >= -_MAX_RAMP_DECREASE
        return bool(is_rising and (converted[-1] - converted[0]).min() >= _MIN_RAMP_RANGE)

    def _get_table(self, pixel_count: int) -> NDArray[np.uint32] | None:
        """Count `pixel_count` more pixels, and return the lookup table once the total justifies building it."""
        with self._lock:
            self._pixel_count += pixel_count
            if self._table is None and self._pixel_count > _COLOR_COUNT:
                table = np.arange(_COLOR_COUNT, dtype="<u4")
                for block in table.view(np.uint8).reshape(-1, 1, _BLOCK_PIXEL_COUNT, 4):
                    block[..., :3] = self.apply_transform(np.asarray(cv2.cvtColor(block, cv2.COLOR_RGBA2RGB)))
                self._table = table
            return self._table


def _apply_table(table: NDArray[np.uint32], pixels: Pixels) -> Pixels:
    indices = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA).view("<u4") & (_COLOR_COUNT - 1)
    return np.asarray(cv2.cvtColor(table.take(indices, mode="wrap").view(np.uint8), cv2.COLOR_RGBA2RGB))


@dataclass(frozen=True)
class ColorProfile:
    status: Literal["none", "sRGB", "not sRGB", "invalid"]
    converter: SrgbConverter | None = None
    """Present only if `status` is "not sRGB"."""


def load_profile(profile: bytes | None) -> ColorProfile:
    """Parse and classify the ICC `profile`. Results are cached."""
    return _parse_profile(profile) if profile else ColorProfile("none")


# The slides of one scanner share a profile, and so a transform and a lookup table.
@lru_cache(maxsize=4)
def _parse_profile(profile: bytes) -> ColorProfile:
    try:
        converter = SrgbConverter(profile)
    except (OSError, ValueError, TypeError, ImageCms.PyCMSError):
        return ColorProfile("invalid")
    if not converter.is_plausible():
        return ColorProfile("invalid")
    return ColorProfile("sRGB") if converter.is_identity() else ColorProfile("not sRGB", converter)
