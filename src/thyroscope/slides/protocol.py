"""The data types that a slide format's reader returns.

A reader is a function with the signature of `Reader`. It parses metadata and describes how to decode one tile:

    Contents            the slide
      Region            a scan of the specimen
        planes[z]       a focal plane
          Tiles         a pyramid level, with `decode(row, column)`

`Slide` adds tile caching, reads across tile borders, 8-bit RGB and ICC conversion, and missing coarse levels. A minimal
reader, for a 1024 × 2048 px file of uncompressed 256 px RGB tiles in row-major order:

    def read_raw(path: Path, resources: ExitStack) -> Contents:
        file = SharedFile(path, resources)
        tile_bytes = 256 * 256 * 3
        file.check_size(4 * 8 * tile_bytes)

        def decode_tile(row: int, column: int) -> Samples:
            data = file.read((row * 8 + column) * tile_bytes, tile_bytes)
            return np.frombuffer(data, np.uint8).reshape(256, 256, 3)

        level = Tiles(shape=(1024, 2048), tile_shape=(256, 256), decode=decode_tile)
        region = Region(planes=[[level]], mpp=0.25)
        return Contents(format="Raw", regions=[region], list_files=lambda: [path])

`thyroscope.slides.formats.registry` lists the steps that register a reader.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.geometry import WHITE, Color

type Samples = NDArray[np.unsignedinteger[Any]]
"""A (height, width, channels) uint8 or uint16 array. Except in fluorescence, a second or fourth channel is alpha."""


@dataclass(frozen=True)
class Tiles:
    """One resolution of one focal plane, as the file stores it."""

    shape: tuple[int, int]
    """The level's (height, width) in pixels."""
    tile_shape: tuple[int, int]
    """A tile's (height, width). Decoded edge tiles may be padded to this shape or cropped to the level."""
    decode: Callable[[int, int], Samples | None]
    """Return the tile at (row, column), or None if it was not scanned. Must be thread-safe, and raise if corrupt."""
    origin: tuple[int, int] = (0, 0)
    """The (y, x) position of the tile at row 0, column 0, in the level's pixels. May be negative."""
    decode_batch: Callable[[Indices, Sequence[Pixels]], Mask] | None = None
    """An optional shortcut for 8-bit RGB: decode the tiles at (N, 2) rows and columns into N contiguous arrays of
    `tile_shape`, and return which were decoded. It does not raise, as `decode` is then called for the others."""


@dataclass(frozen=True)
class Region:
    """One scan of the specimen. Label, macro and overview images are not regions."""

    planes: Sequence[Sequence[Tiles]]
    """The levels of each focal plane, finest first."""
    mpp: float | None
    """µm per level-0 pixel, or None if unknown. `formats.metadata.resolve_mpp` validates a recorded value."""
    name: str = ""
    is_fluorescence: bool = False
    fill_color: Color = WHITE
    """The color of unscanned areas."""
    canvas_origin: tuple[int, int] | None = None
    """The region's (y, x) offset in OpenSlide's coordinates, for formats in which the two origins can differ."""
    icc_profile: bytes | None = None
    """The color space of the samples, if the file records one."""


@dataclass(frozen=True)
class Contents:
    """The scan regions and files of one slide."""

    format: str
    """The format's display name, such as "Aperio SVS"."""
    regions: Sequence[Region]
    list_files: Callable[[], list[Path]]
    """Return the slide's files. They are hashed in this order, so it must not depend on the slide's directory."""


class Reader(Protocol):
    def __call__(self, path: Path, resources: ExitStack) -> Contents:
        """Parse the metadata of a slide.

        Args:
            path: The slide's file or directory.
            resources: Closed with the slide. Register every open file handle here.

        Raises:
            FileError: With a message for the user. Any other exception is reported as a damaged or unsupported file.
        """
