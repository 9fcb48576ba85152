"""Formats whose tiles OpenSlide stitches: MRXS, VMS, VMU, BIF and Philips TIFF."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError

from thyroscope.errors import FileError
from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.protocol import Contents, Region, Samples, Tiles

_FORMAT_BY_VENDOR = {
    "hamamatsu": "Hamamatsu",
    "mirax": "3DHISTECH MRXS",
    "ventana": "Ventana BIF",
    "philips": "Philips TIFF",
}
_TILE_SIZE = 256


def read_with_openslide(path: Path, resources: ExitStack, files: Sequence[Path] = ()) -> Contents:
    """Read `path` with OpenSlide. As in QuPath, the origin is the top left of the scanned bounds.

    `files` are the slide's data files, if they are not just `path`.
    """
    handle = _RecoveringHandle(path)
    resources.callback(handle.close)
    slide = handle.slide
    properties = dict(handle.slide.properties)
    if properties["openslide.vendor"] not in _FORMAT_BY_VENDOR:
        raise ValueError("the vendor metadata is missing")
    top, left = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "yx")
    height = int(properties.get("openslide.bounds-height", slide.dimensions[1]))
    width = int(properties.get("openslide.bounds-width", slide.dimensions[0]))

    def decode_tile(level: int, downsample: float, row: int, column: int) -> Samples:
        return handle.read(
            level, top + round(row * _TILE_SIZE * downsample), left + round(column * _TILE_SIZE * downsample)
        )

    levels = [
        Tiles(
            shape=(max(1, int(height / downsample)), max(1, int(width / downsample))),
            tile_shape=(_TILE_SIZE, _TILE_SIZE),
            decode=partial(decode_tile, level, downsample),
        )
        for level, downsample in enumerate(slide.level_downsamples)
    ]
    mpp = resolve_mpp(lambda: (float(properties["openslide.mpp-y"]), float(properties["openslide.mpp-x"])))
    region = Region(planes=[levels], mpp=mpp, canvas_origin=(top, left))
    return Contents(
        format=_FORMAT_BY_VENDOR[properties["openslide.vendor"]],
        regions=[region],
        list_files=lambda: [*files] or [path],
    )


def read_mrxs(path: Path, resources: ExitStack) -> Contents:
    """Read a 3DHISTECH slide. The .mrxs file is a JPEG preview, and the data is in the directory of the same stem."""
    directory = path.with_suffix("")
    ini_path = directory / "Slidedat.ini"
    if not ini_path.is_file():
        raise FileError(f"{path} needs {ini_path} and the files beside it. Copy that directory from its source.")
    lines = (line.partition(b"=") for line in ini_path.read_bytes().splitlines())
    names = [name.strip().decode() for key, _, name in lines if key.startswith((b"FILE_", b"INDEXFILE"))]
    files = [directory / name for name in names if name.endswith(".dat")]
    if missing := [file.name for file in files if not file.is_file()]:
        raise FileError(f"{path} needs {', '.join(missing)} in {directory}. Copy the whole directory from its source.")
    return read_with_openslide(path, resources, [ini_path, *files])


class _RecoveringHandle:
    """An OpenSlide handle that reopens itself, because after one error a handle fails every read on every thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.slide = OpenSlide(path)

    def read(self, level: int, y: int, x: int) -> Samples:
        try:
            return np.asarray(self.slide.read_region((x, y), level, (_TILE_SIZE, _TILE_SIZE)))
        except OpenSlideError:
            # Other threads may still be using the old handle, so garbage collection closes it.
            self.slide = OpenSlide(self._path)
        # Retry on a private handle, as another thread's tile may have caused the error.
        with OpenSlide(self._path) as private_slide:
            return np.asarray(private_slide.read_region((x, y), level, (_TILE_SIZE, _TILE_SIZE)))

    def close(self) -> None:
        self.slide.close()
