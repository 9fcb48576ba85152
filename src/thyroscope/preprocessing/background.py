"""Estimate a slide's background color, and check that the slide is brightfield."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from thyroscope.arrays import Pixels
from thyroscope.errors import FileError
from thyroscope.geometry import WHITE, Color, Location
from thyroscope.image_ops import OPENCV_OPS
from thyroscope.preprocessing.threshold import compute_blurred_gray
from thyroscope.slides.levels import Level
from thyroscope.slides.slide import Slide
from thyroscope.slides.windows import iterate_scanned_windows

_SAMPLE_WINDOW_COUNT = 64
_MIN_LEVEL_SIZE = 1024
_BACKGROUND_PERCENTILE = 95
# A photograph through an eyepiece is also mostly dark, but much of the remainder is bright.
_DARK_LEVEL = 64
_MAX_DARK_FRACTION = 0.5
_BRIGHT_LEVEL = 100
_MIN_BRIGHT_FRACTION = 0.1


class _PixelSample(NamedTuple):
    gray: Pixels
    """(N,) blurred gray levels."""
    colors: Pixels
    """(N, 3) RGB values."""


_sample_cache: WeakKeyDictionary[Slide, list[_PixelSample]] = WeakKeyDictionary()


def estimate_background_color(slide: Slide) -> Color:
    """Return the mean color of the scanned pixels at the 95th percentile of brightness, from a fixed sample.

    The brightest region is used, because a small region may be covered in cells.
    """
    candidates = []
    for gray, colors in _get_samples(slide):
        # Some converters store black for unscanned areas.
        if len(nonzero_gray := gray[gray > 0]):
            brightness = np.percentile(nonzero_gray, _BACKGROUND_PERCENTILE, method="nearest")
            red, green, blue = (round(float(value)) for value in colors[gray == brightness].mean(axis=0))
            candidates.append((brightness, (red, green, blue)))
    return max(candidates)[1] if candidates else WHITE


def read_location(slide: Slide, location: Location, output_size: int) -> Pixels:
    """Read `location` as (output_size, output_size, 3) pixels, filling unscanned areas with the background color."""
    region, plane, y, x, size = location
    return slide.get_region(region).read_square(plane, y, x, size, output_size, estimate_background_color(slide))


def check_brightfield(slide: Slide, check_pixels: bool = True) -> None:
    """Raise `FileError` if the metadata of `slide` or, with `check_pixels`, its pixels indicate fluorescence."""
    if any(region.stored_region.is_fluorescence for region in slide.each_region()):
        cause = "is a fluorescence or multichannel scan"
    elif check_pixels and any(_is_dark(*sample) for sample in _get_samples(slide)):
        cause = "is dark in the background, like a fluorescence scan"
    else:
        return
    raise FileError(
        f"{slide.path} is not brightfield: it {cause}. It can be viewed, but cell detection requires "
        "a bright background. Use a brightfield scan."
    )


def _is_dark(gray: Pixels, colors: Pixels) -> bool:
    return bool(
        (gray < _DARK_LEVEL).mean() > _MAX_DARK_FRACTION
        and (colors.min(axis=1) >= _BRIGHT_LEVEL).mean() < _MIN_BRIGHT_FRACTION
    )


def _get_samples(slide: Slide) -> list[_PixelSample]:
    """Return a cached pixel sample of each region of `slide` that has scanned pixels."""
    if slide not in _sample_cache:
        _sample_cache[slide] = list(_read_samples(slide))
    return _sample_cache[slide]


def _read_samples(slide: Slide) -> Iterator[_PixelSample]:
    for region in slide.each_region():
        sample = None
        # Use the middle focal plane, unless it is empty.
        for plane in sorted(range(region.planes), key=lambda index: abs(index - region.planes // 2)):
            sample = _sample_plane(region.stored_levels[plane]) or sample
            if sample and sample.colors.any():
                break
        if sample:
            yield sample


def _sample_plane(levels: Sequence[Level]) -> _PixelSample | None:
    large_levels = [level for level in levels if min(level.shape) >= _MIN_LEVEL_SIZE]
    windows = islice(iterate_scanned_windows(large_levels[-1] if large_levels else levels[0]), _SAMPLE_WINDOW_COUNT)
    samples = [
        (compute_blurred_gray(OPENCV_OPS, pixels[None])[0, ::4, ::4][is_scanned], pixels[::4, ::4][is_scanned])
        for pixels, is_scanned in windows
    ]
    if not samples:
        return None
    return _PixelSample(
        gray=np.concatenate([gray for gray, _ in samples]), colors=np.concatenate([colors for _, colors in samples])
    )
