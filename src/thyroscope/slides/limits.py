"""Size limits that keep a damaged file from exhausting memory. All are far above the sizes of real files."""

from collections.abc import Sequence
from pathlib import Path

from thyroscope.errors import FileError
from thyroscope.slides.protocol import Region

MAX_DIMENSION = 1_000_000
MAX_PIXELS = 200 * 10**9
MAX_TILE_PIXELS = 2**28
MAX_PLANES = 256
MAX_CHANNELS = 64
MAX_LEVELS = 32
MAX_REGIONS = 1000
MAX_ANNOTATION_BYTES = 256 * 2**20
MAX_ANNOTATIONS = 200_000
MAX_NESTING_DEPTH = 32


def check_limit(path: Path, count: int, quantity: str, limit: int) -> None:
    """Raise `FileError` if `count` exceeds `limit`. `quantity` names what was counted, such as "channels"."""
    if count > limit:
        raise FileError(f"{path} has {count:,} {quantity}, and the limit is {limit:,}. If it is not damaged, split it.")


def check_regions(path: Path, regions: Sequence[Region]) -> None:
    """Raise `FileError` if `regions` exceed a limit, or `ValueError` if their levels are inconsistent."""
    check_limit(path, len(regions), "scan regions", MAX_REGIONS)
    for region in regions:
        check_limit(path, len(region.planes), "focal planes", MAX_PLANES)
        if not region.planes or not all(region.planes):
            raise ValueError("an image has no levels")
        for levels in region.planes:
            check_limit(path, len(levels), "levels", MAX_LEVELS)
            for tiles in levels:
                height, width, tile_height, tile_width = sizes = [*map(int, tiles.shape), *map(int, tiles.tile_shape)]
                if min(sizes) < 1 or height > 1.01 * levels[0].shape[0] or width > 1.01 * levels[0].shape[1]:
                    raise ValueError(f"a level has the invalid shape {height} × {width}, or an empty tile shape")
                check_limit(path, max(height, width), "pixels along one axis", MAX_DIMENSION)
                check_limit(path, height * width, "pixels", MAX_PIXELS)
                check_limit(path, tile_height * tile_width, "pixels in one tile or strip", MAX_TILE_PIXELS)


def check_decoded_size(height: int, width: int) -> None:
    """Raise `ValueError` if the `height` and `width` in a compressed tile's header exceed `MAX_TILE_PIXELS`."""
    if height * width > MAX_TILE_PIXELS:
        raise ValueError(f"its header declares {height} × {width} px")
