"""Conversion of a file's samples to 8-bit RGB."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

import numpy as np

from thyroscope.arrays import Pixels
from thyroscope.slides.protocol import Region, Samples, Tiles

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_SAMPLED_TILE_COUNT = 16
_TOP_PERCENTILE = 99.9
_MAX_DECODED_TILES = 64
_CHANNEL_COLORS = np.array([(0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (0, 1, 1), (1, 1, 0)], np.float32)


class SampleConverter:
    """Converts the tiles of `region`, all with the same bit depth."""

    def __init__(self, region: Region) -> None:
        self._region = region

    def convert_samples(self, samples: Samples) -> Pixels:
        """Return 8-bit RGB for (height, width, channels) `samples`, or RGBA if any pixel is transparent."""
        colors, alpha = self._split_alpha(samples)
        pixels = colors if colors.itemsize == 1 else np.minimum(colors >> self._bit_shift, 255)
        channel_count = pixels.shape[2]
        if channel_count == 1:
            pixels = np.repeat(pixels, 3, axis=2)
        elif channel_count != 3:
            pixels = np.minimum(pixels @ np.resize(_CHANNEL_COLORS, (channel_count, 3)), 255)
        if alpha is not None and alpha.itemsize > 1:
            # Alpha may use all 16 bits, or only the bit depth of the color channels.
            alpha = np.minimum(alpha >> self._bit_shift, 255)
        if alpha is not None and alpha.min() < 255:
            pixels = np.dstack([pixels, alpha])
        return pixels.astype(np.uint8, copy=False)

    def _split_alpha(self, samples: Samples) -> tuple[Samples, Samples | None]:
        """Return the color channels of `samples`, and the alpha channel or None."""
        if samples.shape[2] in (2, 4) and not self._region.is_fluorescence:
            return samples[..., :-1], samples[..., -1]
        return samples, None

    @cached_property
    def _bit_shift(self) -> int:
        """The right shift that reduces a sample to 8 bits.

        Many 16-bit files hold 12-bit data. The background is nearly saturated, so its brightness gives the bit depth.
        """
        peaks = [peak for levels in self._region.planes for peak in self._sample_peaks(levels)]
        return min(depth for depth in _BIT_DEPTHS if max(peaks, default=2**15) < 2**depth) - 8

    def _sample_peaks(self, levels: Sequence[Tiles]) -> list[float]:
        """Return the peak brightness of a sample of tiles from the coarsest level that is not empty."""
        for tiles in reversed(levels):
            decoded = islice(_iterate_shuffled_tiles(tiles), _MAX_DECODED_TILES)
            peaks = (float(np.percentile(self._split_alpha(tile)[0][::2, ::2], _TOP_PERCENTILE)) for tile in decoded)
            if nonzero_peaks := list(islice(filter(None, peaks), _SAMPLED_TILE_COUNT)):
                return nonzero_peaks
        return []


def _iterate_shuffled_tiles(tiles: Tiles) -> Iterator[Samples]:
    row_count, column_count = (
        math.ceil(size / tile_size) for size, tile_size in zip(tiles.shape, tiles.tile_shape, strict=True)
    )
    for index in np.random.default_rng(0).permutation(row_count * column_count):
        samples = None
        with suppress(Exception):  # A damaged tile is reported when its pixels are requested.
            samples = tiles.decode(*divmod(int(index), column_count))
        if samples is not None:
            yield samples
