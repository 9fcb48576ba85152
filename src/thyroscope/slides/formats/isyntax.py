"""Philips iSyntax, through pyisyntax."""

import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from thyroscope.extras import import_extra
from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.protocol import Contents, Region, Samples, Tiles

_TILE_SIZE = 512
_SIGNATURE = b'ObjectType="DPUfsImport"'
_HEADER_BYTES = 256


def read_isyntax(path: Path, resources: ExitStack) -> Contents:
    isyntax = import_extra("isyntax", "isyntax", f"Reading {path}")
    # The C parser is given only files that start as iSyntax does.
    with path.open("rb") as file:
        if _SIGNATURE not in file.read(_HEADER_BYTES):
            raise ValueError("the iSyntax header is missing")
    slide = isyntax.ISyntax.open(path)
    # The library seeks and reads on one file object, and a read after `close` would use freed memory.
    lock = threading.Lock()

    @resources.callback
    def close_slide() -> None:
        with lock:
            slide.close()

    def decode_tile(level: int, height: int, width: int, row: int, column: int) -> Samples:
        y, x = row * _TILE_SIZE, column * _TILE_SIZE
        with lock:
            if slide.closed:
                raise ValueError("the slide is closed")
            # Unlike `read_tile`, this corrects for the padding of each wavelet level.
            samples: Samples = slide.read_region(x, y, min(_TILE_SIZE, width - x), min(_TILE_SIZE, height - y), level)
        return samples

    levels = [
        Tiles((height, width), (_TILE_SIZE, _TILE_SIZE), decode=partial(decode_tile, level, height, width))
        for level, (width, height) in enumerate(slide.level_dimensions)
    ]
    profile = slide.read_icc_profile()
    region = Region(
        [levels], mpp=resolve_mpp(lambda: (slide.mpp_y, slide.mpp_x)), icc_profile=bytes(profile) if profile else None
    )
    return Contents(format="Philips iSyntax", regions=[region], list_files=lambda: [path])
