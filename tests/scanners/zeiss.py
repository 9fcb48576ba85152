"""A writer of Zeiss CZI mosaics."""

import struct
from itertools import product

import imagecodecs
import numpy as np

from tests.scanners.tiffs import downsample_by_2

_METADATA = (
    b"<ImageDocument><Metadata><Scaling><Items>"
    b'<Distance Id="X"><Value>5e-7</Value></Distance><Distance Id="Y"><Value>5e-7</Value></Distance>'
    b"</Items></Scaling></Metadata></ImageDocument>"
)
_HEADER_SIZE = 512
_PIXEL_TYPES = {1: 3, 2: 4}
_JPEG_XR = 4


def _pack_segment(name, content):
    padded = content + bytes(-len(content) % 32)
    return struct.pack("<16sqq", name, len(padded), len(content)) + padded


def write_czi(path, scenes, field_size=200, overlap=24, gaps=(), is_compressed=False):
    """Write `scenes`, each a list of focal planes, at 0.5 µm as overlapping fields and one halved level.

    Where two fields overlap, the one with the lower mosaic index is black, and it is stored later.
    """
    content, entries = bytearray(32 + _HEADER_SIZE), []

    def add_subblock(pixels, downsample, **starts):
        sizes = dict(zip("YX", pixels.shape, strict=False))
        dimensions = b"".join(
            struct.pack(
                "<4siifi",
                axis.encode(),
                starts[axis],
                sizes[axis] * downsample if axis in sizes else 1,
                0,
                sizes.get(axis, 1),
            )
            for axis in "XYCZSM"
        )
        fields = _PIXEL_TYPES[pixels.itemsize], len(content), 0, _JPEG_XR * is_compressed, 2 * (downsample > 1), 6
        entries.append(struct.pack("<2siqiiB5xi", b"DV", *fields) + dimensions)
        data = imagecodecs.jpegxr_encode(np.ascontiguousarray(pixels)) if is_compressed else pixels[..., ::-1].tobytes()
        header = (struct.pack("<iiq", 0, 0, len(data)) + entries[-1]).ljust(256, b"\0")
        content.extend(_pack_segment(b"ZISRAWSUBBLOCK", header + data))

    step = field_size - overlap
    for scene, planes in enumerate(scenes):
        top, left = 5000 * scene - 1001, -70_003
        for plane, pixels in enumerate(planes):
            height, width = pixels.shape[:2]
            origins = list(product(range(0, height, step), range(0, width, step)))
            for index, (y, x) in reversed(list(enumerate(origins))):
                field = pixels[y : y + field_size, x : x + field_size].copy()
                field[step:] = field[:, step:] = 0
                if (y // step, x // step) not in gaps:
                    add_subblock(field, 1, Y=top + y, X=left + x, C=0, Z=plane, S=scene, M=index)
            add_subblock(downsample_by_2(pixels), 2, Y=top, X=left, C=0, Z=plane, S=scene, M=0)
    metadata_position = len(content)
    content += _pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(_METADATA), 0) + _METADATA)
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, len(content), metadata_position, 0, 0)
    content += _pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    content[: 32 + _HEADER_SIZE] = _pack_segment(b"ZISRAWFILE", header.ljust(_HEADER_SIZE, b"\0"))
    path.write_bytes(content)
