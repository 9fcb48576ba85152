"""A rectangle of a slide, and its image."""

import math
from typing import NamedTuple, Self

from thyroscope.arrays import Pixels
from thyroscope.defaults import ASSUMED_MPP
from thyroscope.geometry import Point
from thyroscope.slides.slide import Slide

_MARGIN_FRACTION = 0.1
_MIN_FIELD_UM = 80.0
_MAX_SCALE_BAR_FRACTION = 0.35


class Frame(NamedTuple):
    """A rectangle on one focal plane, in level-0 pixels of its scan region."""

    region: int
    plane: int
    top: float
    left: float
    bottom: float
    right: float

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        return self.top, self.left, self.bottom, self.right

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def center(self) -> Point:
        return Point(self.region, (self.top + self.bottom) / 2, (self.left + self.right) / 2)

    def resize(self, height: float, width: float) -> Self:
        """Return the frame of this size with the same center."""
        _, y, x = self.center
        return self._replace(top=y - height / 2, left=x - width / 2, bottom=y + height / 2, right=x + width / 2)

    def add_surroundings(self, mpp: float | None, aspect_ratio: float = 1) -> Self:
        """Return a concentric frame with a margin around this one, and a width / height of `aspect_ratio`."""
        height = (1 + 2 * _MARGIN_FRACTION) * max(self.height, self.width / aspect_ratio)
        height = max(height, _MIN_FIELD_UM / (mpp or ASSUMED_MPP))
        return self.resize(height, height * aspect_ratio)


class FrameImage(NamedTuple):
    pixels: Pixels
    width_um: float | None
    """None if the slide has no pixel size."""


class ScaleBar(NamedTuple):
    text: str
    fraction: float
    """The bar's length as a fraction of the image's width."""


def read_frame(region: Slide, frame: Frame, size: int) -> FrameImage:
    """Read `frame` from its scan region `region`, resampled so that its longer edge has `size` pixels."""
    height, width = max(1, round(frame.height)), max(1, round(frame.width))
    scale = size / max(height, width)
    pixels = region.read_resampled(
        min(frame.plane, region.planes - 1),
        round(frame.top),
        round(frame.left),
        (height, width),
        (max(1, round(height * scale)), max(1, round(width * scale))),
        region.fill_color,
    )
    return FrameImage(pixels, region.mpp and width * region.mpp)


def select_scale_bar(width_um: float) -> ScaleBar:
    """Return the longest bar of 1, 2 or 5 times a power of ten that suits an image `width_um` wide."""
    max_length = _MAX_SCALE_BAR_FRACTION * width_um
    power = 10.0 ** math.floor(math.log10(max_length))
    length = power * max(digit for digit in (1, 2, 5) if digit == 1 or digit * power <= max_length)
    return ScaleBar(f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm", length / width_um)
