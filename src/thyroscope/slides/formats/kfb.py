"""KFBio KFB, through kfbslide."""

import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from kfbslide import OpenSlide

from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.limits import check_decoded_size
from thyroscope.slides.protocol import Contents, Region, Samples, Tiles


def read_kfb(path: Path, resources: ExitStack) -> Contents:
    slide = resources.enter_context(OpenSlide(str(path)))
    size = int(slide.properties["kfbio.tile_size"])
    check_decoded_size(size, size)
    if slide.level_downsamples[0] != 1:
        raise ValueError("the level of full resolution is missing")

    def decode_tile(level: int, downsample: float, row: int, column: int) -> Samples | None:
        # kfbslide truncates the level-0 location when it divides it by the downsample.
        x, y = (math.ceil(index * size * downsample) for index in (column, row))
        samples = np.asarray(slide.read_region((x, y), level, (size, size)))
        return samples if samples[..., 3].any() else None

    levels = [
        Tiles(shape=(height, width), tile_shape=(size, size), decode=partial(decode_tile, level, downsample))
        for level, ((width, height), downsample) in enumerate(
            zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        )
        if height and width
    ]
    mpp = resolve_mpp(lambda: (float(slide.properties["kfbio.mpp"]),) * 2)
    return Contents(format="KFBio KFB", regions=[Region([levels], mpp=mpp)], list_files=lambda: [path])
