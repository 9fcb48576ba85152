"""Pyramid levels, which assemble any rectangle of RGB pixels from cached tiles."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.errors import UnreadablePixelsError
from thyroscope.geometry import BLACK, WHITE, Color
from thyroscope.parallel import get_reader_count
from thyroscope.slides.icc import SrgbConverter
from thyroscope.slides.protocol import Region, Samples, Tiles
from thyroscope.slides.samples import SampleConverter

# For every two reader threads.
_CACHE_BYTES = 16 * 2**20
_PLANE_CACHE_BYTES = 12 * 2**20
_REDUCED_CACHE_BYTES = 128 * 2**20
_CACHED_STRIP_ROWS = 2048
_COLUMN_CACHE_BYTES = 512 * 2**20
_DOWNSAMPLE = 4
_REDUCED_TILE_SIZE = 256
_MAX_COARSEST_LEVEL_SIZE = 4096

type DecodedTiles = dict[tuple["TiledLevel", int, int], Pixels]
"""The tiles that were decoded straight into a caller's arrays, by level, row and column. Later reads reuse them."""


class Level(Protocol):
    """One resolution of one focal plane. Safe to read from several threads."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def read(self, top: int, left: int, height: int, width: int, fill: Color) -> Pixels:
        """Return (height, width, 3) RGB at `top`, `left` in this level's pixels, with `fill` in unscanned areas."""


def create_stored_levels(
    path: Path, region: Region, converter: SrgbConverter | None = None
) -> "list[list[TiledLevel]]":
    """Return the levels of `region` as `[plane][level]`, finest first.

    Args:
        path: The slide's path, for error messages.
        region: The tiles to read.
        converter: Applied to each decoded tile, if not None.
    """
    sample_converter = SampleConverter(region)
    cache_bytes = _CACHE_BYTES if len(region.planes) == 1 else _PLANE_CACHE_BYTES
    cache_bytes *= math.ceil(get_reader_count() / 2)

    def create_levels(plane_tiles: Sequence[Tiles]) -> Iterator[TiledLevel]:
        level = None
        for tiles in plane_tiles:
            level = TiledLevel(
                path,
                tiles,
                convert_samples=sample_converter.convert_samples,
                cache_bytes=cache_bytes,
                color_converter=converter,
                finer_level=level,
            )
            yield level

    return [list(create_levels(plane)) for plane in region.planes]


class TiledLevel:
    """A `Level` with an LRU cache of decoded tiles.

    A tile that the file lacks is computed from `finer_level`, because scanners omit some tiles of reduced levels.
    """

    def __init__(
        self,
        path: Path,
        tiles: Tiles,
        *,
        convert_samples: Callable[[Samples], Pixels],
        cache_bytes: int,
        color_converter: SrgbConverter | None = None,
        finer_level: "TiledLevel | None" = None,
    ) -> None:
        self.shape = tiles.shape
        self._tiles = tiles
        self._color_converter = color_converter
        tile_height, tile_width = tiles.tile_shape

        def decode_tile(row: int, column: int) -> Pixels | None:
            top, left = tiles.origin[0] + row * tile_height, tiles.origin[1] + column * tile_width
            try:
                samples = tiles.decode(row, column)
                min_shape = min(tile_height, tiles.shape[0] - top), min(tile_width, tiles.shape[1] - left)
                if samples is not None and (samples.shape[0] < min_shape[0] or samples.shape[1] < min_shape[1]):
                    raise ValueError("the decoded tile is too small")
            except UnreadablePixelsError:
                raise
            except Exception as error:
                # Decoders raise many exception types on damaged data.
                raise UnreadablePixelsError(path, max(top, 0), max(left, 0), tiles.shape, str(error)) from error
            if samples is not None:
                pixels = convert_samples(samples)
                return color_converter.convert_pixels(pixels) if color_converter else pixels
            return finer_level.downsample_tile(tiles, top, left) if finer_level else None

        cache_size = cache_bytes // (3 * tile_height * tile_width)
        # The lock prevents concurrent decoding of one tile that is larger than the cache budget.
        self._decode_lock: AbstractContextManager[object] = nullcontext() if cache_size else threading.Lock()
        if tile_width >= self.shape[1]:
            # Every patch in a row of bags needs the same strips.
            cache_size = max(cache_size, math.ceil(_CACHED_STRIP_ROWS / tile_height))
        elif tile_height >= self.shape[0]:
            # The strips of a transposed image are columns, and every row of bags needs all of them.
            cache_size = max(cache_size, _COLUMN_CACHE_BYTES // (3 * tile_height * tile_width))
        self._get_tile = lru_cache(max(cache_size, 4))(decode_tile)

    def read(self, top: int, left: int, height: int, width: int, fill: Color) -> Pixels:
        pixels = np.empty((height, width, 3), np.uint8)
        self.read_into(pixels, top, left, fill, {})
        return pixels

    def read_into(self, output: Pixels, top: int, left: int, fill: Color, decoded_tiles: DecodedTiles) -> None:
        """Write what `read` returns for the shape of `output` into it."""
        height, width = output.shape[:2]
        if min(top, left, self.shape[0] - top - height, self.shape[1] - left - width) < 0:
            fill_image(output, fill)
        column_spans = self._compute_spans(1, left, width)
        for row, tile_rows, rows in self._compute_spans(0, top, height):
            for column, tile_columns, columns in column_spans:
                if (tile := decoded_tiles.get((self, row, column))) is None:
                    with self._decode_lock:
                        tile = self._get_tile(row, column)
                if tile is None:
                    fill_image(output[rows, columns], fill)
                else:
                    cropped = tile[tile_rows, tile_columns]
                    output[rows, columns] = cropped if cropped.shape[2] == 3 else _composite_alpha(cropped, fill)

    def decode_whole_tiles(self, outputs: Sequence[Pixels], origins: Indices, decoded_tiles: DecodedTiles) -> Mask:
        """Decode in place those of the equally shaped `outputs` that coincide with a tile, and return which were done.

        Args:
            outputs: Arrays for the rectangles. Those that are done are added to `decoded_tiles`.
            origins: The (N, 2) y, x of the rectangles, in this level's pixels.
            decoded_tiles: The caller must not change the arrays in it while it is in use.
        """
        tiles, is_done = self._tiles, np.zeros(len(outputs), bool)
        if not tiles.decode_batch or outputs[0].shape[:2] != tiles.tile_shape or not outputs[0].flags.c_contiguous:
            return is_done
        positions, offsets = np.divmod(origins - tiles.origin, tiles.tile_shape)
        is_whole = ((offsets == 0) & (origins >= 0) & (origins + tiles.tile_shape <= self.shape)).all(axis=1)
        if indices := np.flatnonzero(is_whole).tolist():
            is_done[indices] = tiles.decode_batch(positions[indices], [outputs[index] for index in indices])
        for index, (row, column) in zip(np.flatnonzero(is_done).tolist(), positions[is_done].tolist(), strict=True):
            decoded_tiles[self, row, column] = output = outputs[index]
            if self._color_converter:
                output[:] = self._color_converter.convert_pixels(output)
        return is_done

    def downsample_tile(self, target: Tiles, top: int, left: int) -> Pixels | None:
        """Return the RGBA tile at `top`, `left` of the coarser level `target`, or None if nothing was scanned there."""
        y_scale, x_scale = self.shape[0] / target.shape[0], self.shape[1] / target.shape[1]
        height, width = (
            min(target.tile_shape[0], target.shape[0] - top),
            min(target.tile_shape[1], target.shape[1] - left),
        )
        y, x = round(top * y_scale), round(left * x_scale)
        window = y, x, max(1, round(height * y_scale)), max(1, round(width * x_scale))
        rows, columns = self._compute_spans(0, y, window[2]), self._compute_spans(1, x, window[3])
        if all(self._get_tile(row, column) is None for row, _, _ in rows for column, _, _ in columns):
            return None
        # The difference between a black and a white background is the transparency.
        on_black, on_white = (resize_image(self.read(*window, fill), height, width) for fill in (BLACK, WHITE))
        alpha = 255 - cv2.absdiff(on_white, on_black)[..., :1]
        if alpha.min() == 255:
            return on_black
        return np.asarray(cv2.cvtColor(np.dstack([on_black, alpha]), cv2.COLOR_mRGBA2RGBA))

    def _compute_spans(self, axis: int, start: int, length: int) -> list[tuple[int, slice, slice]]:
        """Return (tile index, slice of the tile, slice of the output) for each tile in a pixel range along `axis`."""
        tile_size = self._tiles.tile_shape[axis]
        origin = self._tiles.origin[axis]
        position = max(start, 0)
        end = min(start + length, self.shape[axis])
        spans = []
        while position < end:
            index, offset = divmod(position - origin, tile_size)
            count = min(tile_size - offset, end - position)
            spans.append((index, slice(offset, offset + count), slice(position - start, position - start + count)))
            position += count
        return spans


def _composite_alpha(rgba: Pixels, background: Color) -> Pixels:
    """Return the (height, width, 4) image `rgba` alpha-composited over `background`, as RGB."""
    alpha = rgba[..., 3:] / np.float32(255)
    return np.asarray(np.rint(rgba[..., :3] * alpha + np.array(background, np.float32) * (1 - alpha)), np.uint8)


def fill_image(pixels: Pixels, color: Color) -> None:
    # Copying whole rows is many times faster than broadcasting three values.
    pixels[:] = np.frombuffer(bytes(color) * pixels.shape[1], np.uint8).reshape(-1, 3)


def resize_image(pixels: Pixels, height: int, width: int, output: Pixels | None = None) -> Pixels:
    """Return `pixels` at (height, width), by area when they shrink. If `output` is given, they are written to it."""
    if pixels.shape[:2] == (height, width) and output is None:
        return pixels
    interpolation = cv2.INTER_AREA if width < pixels.shape[1] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (width, height), output, interpolation=interpolation))


def add_coarse_levels(path: Path, levels: Sequence[Level], fill_color: Color) -> list[Level]:
    """Return `levels` followed by lazily downsampled ones, until the last is small enough to read at once."""
    extended = [*levels]
    while max(extended[-1].shape) > _MAX_COARSEST_LEVEL_SIZE:
        tiles = _create_downsampled_tiles(extended[-1], fill_color)
        extended.append(TiledLevel(path, tiles, convert_samples=np.asarray, cache_bytes=_REDUCED_CACHE_BYTES))
    return extended


def _create_downsampled_tiles(level: Level, fill_color: Color) -> Tiles:
    """Return tiles that downsample `level` by `_DOWNSAMPLE` when they are decoded."""
    block_size = _REDUCED_TILE_SIZE * _DOWNSAMPLE

    def decode_tile(row: int, column: int) -> Pixels:
        return resize_image(
            level.read(row * block_size, column * block_size, block_size, block_size, fill_color),
            _REDUCED_TILE_SIZE,
            _REDUCED_TILE_SIZE,
        )

    height, width = (max(1, round(size / _DOWNSAMPLE)) for size in level.shape)
    return Tiles(shape=(height, width), tile_shape=(_REDUCED_TILE_SIZE, _REDUCED_TILE_SIZE), decode=decode_tile)
