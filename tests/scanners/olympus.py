"""A writer of Olympus VSI slides."""

import struct
from dataclasses import dataclass, field

import cv2
import imagecodecs
import numpy as np

FILL_COLOR = (240, 235, 230)
CODECS = {
    "raw": (0, lambda tile: tile.tobytes()),
    "raw-bgr": (0, lambda tile: tile[..., ::-1].tobytes()),
    "jpeg": (2, imagecodecs.jpeg8_encode),
    "jpeg2000": (3, lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True)),
    "lossless": (5, lambda tile: imagecodecs.jpeg8_encode(tile, lossless=True, colorspace="RGB", outcolorspace="RGB")),
    "png": (8, imagecodecs.png_encode),
}
OVERVIEW = 1
FOCUS_MAP = 4
LABEL = 256
FOCUS_AXIS = 1
CHANNEL_AXIS = 4


@dataclass
class Stack:
    """One scan region.

    Attributes:
        images: One image for each index along `axis`.
        origin: The (y, x) origin of the tile grid.
        gaps: The (row, column) indices of unscanned level-0 tiles.
        codec: A key of `CODECS`.
    """

    images: list
    name: str = "20x"
    mpp: float = 0.5
    kind: int = 0
    axis: int = FOCUS_AXIS
    origin: tuple = (0, 0)
    gaps: set = field(default_factory=set)
    codec: str = "raw"
    quality: int = 95
    tile_size: int = 64
    level_count: int = 2


def write_vsi(path, *stacks):
    """Write `stacks`, numbered from 10001, after a black overview and a black label."""
    black = [np.zeros((700, 900, 3), np.uint8)]
    associated_images = [
        Stack(black, "Übersicht", mpp=5, kind=OVERVIEW, tile_size=512),
        Stack(black, "Label", mpp=5, kind=LABEL, tile_size=512),
    ]
    numbered_stacks = [*enumerate(associated_images, 1), *enumerate(stacks, 10001)]
    for number, stack in numbered_stacks:
        directory = path.with_name(f"_{path.stem}_") / f"stack{number}"
        directory.mkdir(parents=True)
        (directory / "frame_t.ets").write_bytes(_encode_ets(stack))
    focus_map = _create_set_record(
        2001,
        [_create_set_record(2005, [_create_text_record(2030, "FocusMap"), _create_integer_record(2074, FOCUS_MAP)])],
        20000,
    )
    tree = _encode_records(
        [_create_set_record(2000, [*(_create_stack_record(*pair) for pair in numbered_stacks), focus_map], 0)]
    )
    tags = {256: 4, 257: 4, 258: 8, 259: 1, 262: 1, 273: 8 + len(tree), 277: 1, 278: 4, 279: 16}
    thumbnail = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in tags)
    path.write_bytes(struct.pack("<2sHI", b"II", 42, 24 + len(tree)) + tree + bytes(16) + thumbnail + bytes(4))
    return path


def get_ets_path(path, region=0):
    return path.with_name(f"_{path.stem}_") / f"stack{10001 + region}" / "frame_t.ets"


def _encode_ets(stack):
    compression, encode = CODECS[stack.codec]
    first_image = np.atleast_3d(stack.images[0])
    tile_size = stack.tile_size
    data = []
    table = []
    offset = 64 + 228
    for position, image in enumerate(stack.images):
        for level in range(stack.level_count):
            for row, column, tile in _iterate_tiles(image, stack.origin, tile_size, 2**level):
                if level or (row, column) not in stack.gaps:
                    data.append(bytes(encode(tile, stack.quality) if stack.codec == "jpeg" else encode(tile)))
                    table.append(
                        struct.pack("<5iQII", 4, column, row, position, level, offset, len(data[-1]), len(table))
                    )
                    offset += len(data[-1])
    is_bgr = stack.codec == "raw-bgr"
    file_header = struct.pack("<4s3IQIIQI20x", b"SIS", 64, 3, 4, 64, 228, 0, offset, len(table))
    pixel_format = 2 * first_image.itemsize, first_image.shape[2], 4 if first_image.shape[2] == 3 else 1, compression
    fill = FILL_COLOR[::-1] if is_bgr else FILL_COLOR
    header = struct.pack(
        "<4s9I68x3B37xII72x", b"ETS", 0x30003, *pixel_format, 90, tile_size, tile_size, 1, *fill, is_bgr, 1
    )
    return b"".join([file_header, header, *data, *table])


def _iterate_tiles(image, origin, tile_size, downsample):
    """Yield the (row, column, tile) of `image` reduced by `downsample`, on a grid that starts at `origin`."""
    size = [-(-length // downsample) for length in image.shape[1::-1]]
    level = np.atleast_3d(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
    top, left = (round(start / downsample) for start in origin)
    end_padding = [(start - length) % tile_size for start, length in zip((top, left), level.shape, strict=False)]
    padded = np.pad(level, ((-top % tile_size, end_padding[0]), (-left % tile_size, end_padding[1]), (0, 0)), "edge")
    for y in range(0, padded.shape[0], tile_size):
        for x in range(0, padded.shape[1], tile_size):
            yield (
                y // tile_size + -top // tile_size,
                x // tile_size + -left // tile_size,
                padded[y : y + tile_size, x : x + tile_size].copy(),
            )


def _create_stack_record(number, stack):
    height, width = stack.images[0].shape[:2]
    layout = [
        _create_data_record(0x103, 2053, "4i", 0, 0, width, height),
        _create_data_record(0x2007, 2410, "3i", *stack.origin[::-1], 0),
    ]
    settings = [
        _create_text_record(2030, stack.name),
        _create_integer_record(2074, stack.kind),
        _create_data_record(0x104, 2019, "2d", 1000 * stack.mpp, 1000 * stack.mpp),
        _create_text_record(2020, "10^-9m^1"),
    ]
    axis = _create_set_record(2007, [_create_set_record(2008, [_create_integer_record(2023, stack.axis)], 0)], 0)
    sizes = _create_data_record(0x2003, 2003, "i", len(stack.images))
    return _create_set_record(
        2001,
        [
            sizes,
            _create_set_record(2002, [_create_set_record(2018, layout)], 0),
            _create_set_record(2005, settings),
            axis,
        ],
        number,
    )


def _create_set_record(tag, records, index=None):
    content = _encode_records(records)
    if index is None:
        return 0x90000001, tag, len(content), content
    return 0x98000000, tag, len(content), struct.pack("<I", index) + content


def _create_data_record(kind, tag, layout, *values):
    content = struct.pack(f"<{layout}", *values)
    return 0x20000000 | kind, tag, len(content), content


def _create_text_record(tag, text):
    content = f"{text}\0".encode("utf-16-le")
    return _create_data_record(0xD, tag, f"{len(content)}s", content)


def _create_integer_record(tag, value):
    return 0x40000005, tag, value, b""


def _encode_records(records):
    content = struct.pack("<H2sIQII", 24, b"IS", 1, 24, len(records), 0)
    for position, (flags, tag, size, payload) in enumerate(records, start=1):
        next_offset = 0 if position == len(records) else len(content) + 16 + len(payload)
        content += struct.pack("<4I", flags, tag, next_offset, size) + payload
    return content
