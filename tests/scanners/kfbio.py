"""A writer of KFBio KFB files."""

import struct
from itertools import product

import imagecodecs
import numpy as np

from tests.scanners.tiffs import BLACK_IMAGE, downsample_by_2

_TILE_SIZE = 64
_MAGNIFICATION = 20
_HEADER_SIZE, _IMAGE_HEADER_SIZE = 96, 52


def _encode_jpeg(pixels):
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=97, subsampling="444"))


def write_kfb(path, pixels, gaps=()):
    """Write `pixels` at 0.5 µm with two levels, after a black macro image."""
    macro = _encode_jpeg(BLACK_IMAGE)
    body = struct.pack(
        "<4s4xII4xII20x4s", b"\xf1\x02\xee\xee", 128, 128, len(macro), _IMAGE_HEADER_SIZE, b"\xff\x02\xee\xee"
    )
    body += macro
    entries = []
    for downsample, level in ((1, pixels), (2, downsample_by_2(pixels))):
        for y, x in product(*(range(0, size, _TILE_SIZE) for size in level.shape[:2])):
            if downsample > 1 or (y // _TILE_SIZE, x // _TILE_SIZE) not in gaps:
                tile = level[y : y + _TILE_SIZE, x : x + _TILE_SIZE]
                body += (jpeg := _encode_jpeg(tile))
                entries.append(
                    struct.pack("<4xIIIIf8xI28x", x, y, *tile.shape[1::-1], _MAGNIFICATION / downsample, len(jpeg))
                )
    index, index_start = b"".join(entries), _HEADER_SIZE + len(body)
    header = struct.pack(
        "<4s4s4xfIIII4s16x", b"\xf1\x01\xee\xee", b"KFB", 1.6, len(entries), *pixels.shape[:2], _MAGNIFICATION, b"JPEG"
    )
    header += struct.pack(
        "<IIQQf8xI4s", _HEADER_SIZE, 0, index_start + len(index), index_start, 0.5, _TILE_SIZE, b"\xff\x01\xee\xee"
    )
    path.write_bytes(header + body + index)
