"""Strict JPEG and JPEG 2000 decoding. By default, the decoders fill corrupt data with gray instead of raising."""

import struct

import cv2
import imagecodecs
import numpy as np
import simplejpeg

from thyroscope.arrays import Pixels
from thyroscope.slides.limits import check_decoded_size
from thyroscope.slides.protocol import Samples

JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_HUFFMAN_TABLES = b"\xff\xc4"
_END_OF_BLOCK = 0
_ZERO_RUN = bytes(64)
# Adobe's marker for components that are R, G and B. Without it, a decoder assumes YCbCr.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
# The offset of the second component's horizontal subsampling factor in a JPEG 2000 codestream.
_CHROMA_STEP_OFFSET = 46
_CODING_STYLE = b"\xff\x52"
_COLOR_TRANSFORM_OFFSET = 8
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_SIZE_OFFSET = 8


def decode_jpeg(
    data: bytes, channel_count: int = 3, tables: bytes | None = None, is_rgb: bool = False, output: Pixels | None = None
) -> Samples:
    """Decode an 8-bit JPEG to (height, width, channel_count) samples. Raise `ValueError` if it is corrupt.

    Args:
        data: The JPEG stream.
        channel_count: 1 for grayscale or 3 for RGB.
        tables: The JPEGTables that a TIFF page stores once for all its tiles.
        is_rgb: Whether the components are stored as RGB instead of YCbCr.
        output: A contiguous array to decode into, which must be large enough. Default: a new array.
    """
    if not data.startswith(JPEG_START):
        raise ValueError("it is not JPEG data")
    if tables or is_rgb:
        data = b"".join((JPEG_START, _ADOBE_RGB_MARKER if is_rgb else b"", tables[2:-2] if tables else b"", data[2:]))
    _check_not_zeroed(data)
    if output is None:
        check_decoded_size(*simplejpeg.decode_jpeg_header(data)[:2])
    samples: Samples = simplejpeg.decode_jpeg(data, "GRAY" if channel_count == 1 else "RGB", buffer=output, strict=True)
    return samples


def _check_not_zeroed(data: bytes) -> None:
    """Raise `ValueError` if the scan data contains a run of zero bytes that an encoder would not write.

    Zeros are valid Huffman codes, so the decoder may accept them. They encode a blank area only with optimized tables,
    whose first AC symbol is end-of-block.
    """
    header, _, scan = data.partition(_START_OF_SCAN)
    if _ZERO_RUN not in scan or _ZERO_RUN not in scan.rstrip(b"\0") or _START_OF_SCAN in scan:
        return
    for segment in header.split(_HUFFMAN_TABLES)[1:]:
        offset = 2
        while offset < int.from_bytes(segment[:2]):
            is_ac = segment[offset] >> 4
            code_counts = segment[offset + 1 : offset + 17]
            first_symbol = segment[offset + 17]
            if is_ac and first_symbol != _END_OF_BLOCK:
                raise ValueError("part of its data is zeroed")
            offset += 17 + sum(code_counts)


def decode_jpeg_2000(data: bytes, is_ycbcr: bool = False) -> Samples:
    """Decode JPEG 2000 to (height, width, channels) samples, converting to RGB if `is_ycbcr`."""
    check_end_marker(data)
    check_decoded_size(*get_jpeg_2000_shape(data))
    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
    start = data.index(_CODESTREAM_START)
    # The decoder recognizes YCbCr only by subsampled chroma, a JP2 box or the codestream's color transform.
    if is_ycbcr and start == 0 and data[_CHROMA_STEP_OFFSET] == 1:
        header_end = _SIZE_OFFSET // 2 + int.from_bytes(data[4:6])
        if not data[data.index(_CODING_STYLE, header_end) + _COLOR_TRANSFORM_OFFSET]:
            return convert_ycbcr(samples, 8 * samples.itemsize)
    return samples


def get_jpeg_2000_shape(data: bytes) -> tuple[int, int]:
    width, height = struct.unpack_from(">II", data, data.index(_CODESTREAM_START) + _SIZE_OFFSET)
    return height, width


def convert_ycbcr(samples: Samples, bit_depth: int) -> Samples:
    """Convert full-range YCbCr with `bit_depth` significant bits to RGB of the same depth."""
    shift = 8 * samples.itemsize - bit_depth
    rgb: Samples = np.asarray(cv2.cvtColor(samples[..., [0, 2, 1]] << shift, cv2.COLOR_YCrCb2RGB))
    return rgb >> shift


def check_end_marker(data: bytes) -> None:
    """Raise `ValueError` if JPEG or JPEG 2000 `data` lacks its end marker. Trailing padding is allowed."""
    if JPEG_END not in data.rstrip(b"\0")[-16:]:
        raise ValueError("the end-of-image marker is missing")
