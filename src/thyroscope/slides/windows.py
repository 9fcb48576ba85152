"""Deterministic sampling of square windows from a level."""

import math
from collections.abc import Iterator

import numpy as np

from thyroscope.arrays import Mask, Pixels
from thyroscope.errors import UnreadablePixelsError
from thyroscope.slides.levels import Level

WINDOW_SIZE = 256
# A sentinel fill color that no stain, background or fluorophore produces.
_UNSCANNED_COLOR = (1, 0, 3)


def count_windows(level: Level) -> int:
    return math.prod(math.ceil(size / WINDOW_SIZE) for size in level.shape)


def iterate_window_origins(level: Level) -> Iterator[tuple[int, int]]:
    """Yield the (top, left) of every window of `level`, shuffled with a fixed seed."""
    column_count = math.ceil(level.shape[1] / WINDOW_SIZE)
    for index in np.random.default_rng(0).permutation(count_windows(level)).tolist():
        yield index // column_count * WINDOW_SIZE, index % column_count * WINDOW_SIZE


def read_window(level: Level, top: int, left: int) -> tuple[Pixels, Mask]:
    """Return the (256, 256, 3) window at `top`, `left`, and a (64, 64) mask of its scanned pixels at stride 4."""
    pixels = level.read(top, left, WINDOW_SIZE, WINDOW_SIZE, _UNSCANNED_COLOR)
    return pixels, (pixels[::4, ::4] != np.array(_UNSCANNED_COLOR, np.uint8)).any(axis=2)


def iterate_scanned_windows(level: Level) -> Iterator[tuple[Pixels, Mask]]:
    """Yield `read_window`'s result for each window that is readable and at least partly scanned."""
    for origin in iterate_window_origins(level):
        try:
            pixels, scanned_mask = read_window(level, *origin)
        except UnreadablePixelsError:
            continue
        if scanned_mask.any():
            yield pixels, scanned_mask
