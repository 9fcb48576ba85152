"""An Olympus ETS file: the tiles of one image, and a table of their coordinates and file offsets."""

import itertools
import math
import struct
from functools import cache

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from thyroscope.errors import FileError
from thyroscope.slides.formats.compression import check_end_marker, decode_jpeg, decode_jpeg_2000
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.protocol import Samples, Tiles

_FILE_HEADER = struct.Struct("<4s8xIQ8xQI")
_IMAGE_HEADER = struct.Struct("<4s4xII4xI4xII72x3B37xII")
_SAMPLE_TYPES = {2: "u1", 4: "<u2"}
_BGR_CHANNEL_ORDER = 1
# Values of the image header's compression field.
_RAW = 0
_JPEG = 2
_JPEG_2000 = 3
_LOSSLESS_JPEG = 5
_PNG = 8


class EtsFile:
    """An open ETS file. A tile's coordinates are its column, its row, an index for each extra axis, and its level."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        magic, coordinate_count, header_offset, table_offset, tile_count = _FILE_HEADER.unpack(
            file.read(0, _FILE_HEADER.size)
        )
        if magic != b"SIS\0" or not tile_count:
            raise FileError(f"{file.path} is damaged or unfinished: it lists no tiles. Copy it again from its source.")
        header = _IMAGE_HEADER.unpack(file.read(header_offset, _IMAGE_HEADER.size))
        _, sample_type, self._channel_count, self._compression, width, height, *fill, channel_order, has_levels = header
        if sample_type not in _SAMPLE_TYPES:
            raise create_unsupported_error(file.path, f"ETS sample type {sample_type}")
        if self._compression not in (_RAW, _JPEG, _JPEG_2000, _LOSSLESS_JPEG, _PNG):
            raise create_unsupported_error(file.path, f"ETS compression {self._compression}")
        self._dtype = np.dtype(_SAMPLE_TYPES[sample_type])
        self._tile_shape = (height, width)
        self._is_bgr = channel_order == _BGR_CHANNEL_ORDER and self._compression == _RAW
        red, green, blue = fill[::-1] if self._is_bgr else fill
        self.fill_color = (red, green, blue) if self._channel_count == 3 and self._dtype.itemsize == 1 else None

        entry_dtype = np.dtype(
            [("", "V4"), ("coordinates", "<i4", (coordinate_count,)), ("offset", "<i8"), ("size", "<u4"), ("", "V4")]
        )
        self._table = np.frombuffer(file.read(table_offset, tile_count * entry_dtype.itemsize), entry_dtype)
        file.check_size(int((self._table["offset"] + self._table["size"]).max()))
        coordinates = self._table["coordinates"]
        self._extra_indices = coordinates[:, 2:-1] if has_levels else coordinates[:, 2:]
        self._levels = coordinates[:, -1] if has_levels else np.zeros(tile_count, np.int32)
        self.level_count = int(self._levels.max()) + 1
        axis_sizes = (self._extra_indices.max(axis=0) + 1).tolist()
        if math.prod(axis_sizes) * self.level_count > tile_count:
            raise FileError(f"{file.path} is damaged or unfinished: it lacks tiles. Copy it again from its source.")
        self.positions = list(itertools.product(*map(range, axis_sizes)))
        """Every combination of focal plane, channel and time."""

    def create_tiles(
        self, position: tuple[int, ...], level: int, shape: tuple[int, int], origin: tuple[int, int]
    ) -> Tiles:
        """Return the tiles of one level.

        Args:
            position: The index on each extra axis, from `positions`.
            level: The pyramid level. Each level halves the size of the previous one.
            shape: The (height, width) of level 0.
            origin: The (y, x) origin of the tile grid on level 0.
        """
        downsample = 2**level

        @cache
        def build_tile_index() -> dict[tuple[int, int], int]:
            entry_indices: NDArray[np.intp] = np.flatnonzero(
                (self._levels == level) & (self._extra_indices == position).all(axis=1)
            )
            columns, rows = self._table["coordinates"][entry_indices, :2].T.tolist()
            return dict(zip(zip(rows, columns, strict=True), entry_indices.tolist(), strict=True))

        def decode_tile(row: int, column: int) -> Samples | None:
            if (entry_index := build_tile_index().get((row, column))) is None:
                return None
            return self._decode_samples(
                self._file.read(int(self._table["offset"][entry_index]), int(self._table["size"][entry_index]))
            )

        level_shape = math.ceil(shape[0] / downsample), math.ceil(shape[1] / downsample)
        return Tiles(
            shape=level_shape,
            tile_shape=self._tile_shape,
            decode=decode_tile,
            origin=(round(origin[0] / downsample), round(origin[1] / downsample)),
        )

    def _decode_samples(self, data: bytes) -> Samples:
        """Decode one tile's `data` to (height, width, channels) samples."""
        if self._compression == _RAW:
            samples = np.frombuffer(data, self._dtype).reshape(*self._tile_shape, self._channel_count)
            return samples[..., ::-1] if self._is_bgr else samples
        if self._compression == _JPEG_2000:
            return decode_jpeg_2000(data)
        if self._compression == _PNG:
            return np.atleast_3d(imagecodecs.png_decode(data))
        if self._compression == _JPEG and self._dtype.itemsize == 1:
            return decode_jpeg(data, self._channel_count)
        check_end_marker(data)
        # Lossless JPEG holds unconverted RGB, although its header declares YCbCr.
        color_space = "RGB" if self._compression == _LOSSLESS_JPEG and self._channel_count == 3 else None
        return np.atleast_3d(
            np.asarray(imagecodecs.jpeg8_decode(data, colorspace=color_space, outcolorspace=color_space))
        )
