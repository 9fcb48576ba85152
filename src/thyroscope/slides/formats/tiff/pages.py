"""Decoding individual tiles and strips of a TIFF page."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TIFF, TiffFrame, TiffPage

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.errors import FileError
from thyroscope.slides.formats.channels import stack_channels
from thyroscope.slides.formats.compression import JPEG_END, check_end_marker, decode_jpeg, decode_jpeg_2000
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import MAX_CHANNELS, MAX_PLANES, check_limit
from thyroscope.slides.protocol import Samples, Tiles

type Page = TiffPage | TiffFrame

_JPEG_2000_COMPRESSIONS = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)
_RAW_STRIP_ROWS = 64
# Tiles that are at most this many bytes apart in the file are read in one call.
_MAX_RUN_GAP = 2**14


def create_page_planes(file: SharedFile, page: Page) -> list[Tiles]:
    """Return the tiles of each focal plane of `page`. Only a volumetric page has more than one."""
    keyframe = page.keyframe
    assert keyframe is not None
    if keyframe.compression not in TIFF.DECOMPRESSORS:
        name = getattr(keyframe.compression, "name", keyframe.compression)
        raise create_unsupported_error(file.path, f"TIFF compression {name}")
    photometrics = [PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK]
    if keyframe.compression in (COMPRESSION.JPEG, *_JPEG_2000_COMPRESSIONS):
        photometrics.append(PHOTOMETRIC.YCBCR)
    if (
        keyframe.dtype not in (np.uint8, np.uint16)
        or keyframe.bitspersample < 8
        or keyframe.photometric not in photometrics
    ):
        photometric = getattr(keyframe.photometric, "name", keyframe.photometric)
        sample_format = f"{photometric} with {keyframe.bitspersample}-bit {keyframe.dtype} samples"
        raise create_unsupported_error(file.path, f"{sample_format}, and not RGB or gray of 8 to 16 bits")
    if keyframe.tiledepth > 1:
        raise create_unsupported_error(file.path, f"TIFF tiles that span {keyframe.tiledepth} planes")
    end_offsets = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)
    file.check_size(int(end_offsets.max()))
    segments = _SegmentDecoder(file, page, keyframe)
    # Channels are either interleaved (one sample plane) or stored as one grid of tiles each.
    sample_plane_count, plane_count = keyframe.shaped[:2]
    check_limit(file.path, plane_count, "focal planes", MAX_PLANES)
    check_limit(file.path, keyframe.samplesperpixel, "channels", MAX_CHANNELS)
    sample_plane_count = min(sample_plane_count, segments.channel_count)
    return [
        stack_channels(
            [segments.create_tiles(sample_plane * plane_count + plane) for sample_plane in range(sample_plane_count)]
        )
        for plane in range(plane_count)
    ]


def get_icc_profile(page: Page) -> bytes | None:
    assert page.keyframe is not None
    profile = page.keyframe.tags.valueof("InterColorProfile")
    # A tag of the wrong type is passed on, to be reported as an invalid profile.
    return profile if profile is None or isinstance(profile, bytes) else repr(profile).encode()


def parse_resolution_tags(page: TiffPage) -> tuple[float, float]:
    """Return the (y, x) pixel size in µm from the resolution tags of `page`."""
    per_micron_x, per_micron_y = page.get_resolution(unit=RESUNIT.MICROMETER)
    return 1 / per_micron_y, 1 / per_micron_x


class _SegmentDecoder:
    """Decodes the tiles or strips of `page`, which TIFF calls segments.

    Segments are stored as consecutive grids, one per focal plane and, in planar configuration, per channel.
    """

    def __init__(self, file: SharedFile, page: Page, keyframe: TiffPage) -> None:
        self._file = file
        self._page = page
        self._keyframe = keyframe
        self._shape = keyframe.imagelength, keyframe.imagewidth
        # An uncompressed image may be one strip of gigabytes, so it is read as smaller virtual strips.
        self._is_raw = keyframe.is_final and not keyframe.is_tiled
        strip_height = _RAW_STRIP_ROWS if self._is_raw else keyframe.rowsperstrip
        self._tile_shape = (
            (keyframe.tilelength, keyframe.tilewidth) if keyframe.is_tiled else (strip_height, keyframe.imagewidth)
        )
        self._row_count, self._column_count = map(math.ceil, np.divide(self._shape, self._tile_shape))
        self._decode_with_tifffile = keyframe.decode
        is_padded = keyframe.photometric == PHOTOMETRIC.RGB and keyframe.extrasamples[:1] == (EXTRASAMPLE.UNSPECIFIED,)
        self.channel_count = 3 if is_padded else keyframe.samplesperpixel

    def create_tiles(self, grid_index: int) -> Tiles:
        keyframe = self._keyframe
        is_plain_jpeg = keyframe.compression == COMPRESSION.JPEG and not keyframe.jpegheader
        has_rgb_tiles = keyframe.is_tiled and keyframe.bitspersample == 8 and keyframe.shaped[-1] == 3
        return Tiles(
            shape=self._shape,
            tile_shape=self._tile_shape,
            decode=partial(self._read_tile, grid_index),
            decode_batch=partial(self._decode_jpeg_runs, grid_index) if is_plain_jpeg and has_rgb_tiles else None,
        )

    def _decode_jpeg_runs(self, grid_index: int, positions: Indices, outputs: Sequence[Pixels]) -> Mask:
        """Implement `Tiles.decode_batch`, with one read for each run of tiles that are adjacent in the file."""
        page, is_rgb = self._page, self._keyframe.photometric == PHOTOMETRIC.RGB
        indices = ((grid_index * self._row_count + positions[:, 0]) * self._column_count + positions[:, 1]).tolist()
        is_decoded = np.zeros(len(indices), bool)
        if max(indices) >= min(len(page.dataoffsets), len(page.databytecounts)):
            return is_decoded
        extents = np.array([(page.dataoffsets[index], page.databytecounts[index]) for index in indices], np.int64)
        order = extents[:, 0].argsort()
        starts, stops = extents[order].cumsum(axis=1).T
        segments = np.column_stack([order, starts, stops])
        for run in np.split(segments, np.flatnonzero(starts[1:] - stops[:-1] > _MAX_RUN_GAP) + 1):
            offset = int(run[0, 1])
            with suppress(ValueError, IndexError, OSError, FileError):
                data = self._file.read(offset, int(run[:, 2].max()) - offset)
                for row, start, stop in run.tolist():
                    output = outputs[row]
                    samples = decode_jpeg(data[start - offset : stop - offset], 3, page.jpegtables, is_rgb, output)
                    is_decoded[row] = samples.shape == output.shape
        return is_decoded

    def _read_tile(self, grid_index: int, row: int, column: int) -> Samples | None:
        if self._is_raw:
            return self._read_raw_strip(grid_index, row)[..., : self.channel_count]
        index = (grid_index * self._row_count + row) * self._column_count + column
        if not (byte_count := self._page.databytecounts[index]):
            return None
        data = self._file.read(self._page.dataoffsets[index], byte_count)
        return self._decode_segment(data, index)[..., : self.channel_count]

    def _read_raw_strip(self, grid_index: int, strip_index: int) -> Samples:
        """Return up to `_RAW_STRIP_ROWS` rows of an uncompressed page, as (rows, width, channels)."""
        keyframe = self._keyframe
        height, width = self._shape
        dtype = np.dtype(keyframe.dtype).newbyteorder("<" if keyframe.parent.byteorder == "<" else ">")
        top = strip_index * _RAW_STRIP_ROWS
        row_bytes = width * keyframe.shaped[-1] * dtype.itemsize
        strip_height = min(_RAW_STRIP_ROWS, height - top)
        data = self._file.read(
            self._page.dataoffsets[0] + (grid_index * height + top) * row_bytes, strip_height * row_bytes
        )
        return np.frombuffer(data, dtype).reshape(strip_height, width, -1)

    def _decode_segment(self, data: bytes, index: int) -> Samples:
        keyframe = self._keyframe
        tables = self._page.jpegtables
        channel_count = keyframe.shaped[-1]
        if keyframe.compression in _JPEG_2000_COMPRESSIONS:
            return decode_jpeg_2000(data, is_ycbcr=keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC)
        if keyframe.compression == COMPRESSION.JPEG:
            if keyframe.jpegheader:
                # An NDPI level is one JPEG, and a tile is one restart interval, including its marker.
                data = keyframe.jpegheader + data[:-2] + (JPEG_END if data[-2] == 0xFF else b"")
                return decode_jpeg(data, channel_count)
            if keyframe.bitspersample == 8 and channel_count in (1, 3):
                is_rgb = channel_count == 3 and keyframe.photometric == PHOTOMETRIC.RGB
                return decode_jpeg(data, channel_count, tables=tables, is_rgb=is_rgb)
            check_end_marker(data)
        decoded = self._decode_with_tifffile(data, index, jpegtables=tables)[0]
        assert decoded is not None
        samples: Samples = decoded[0]
        return samples
