"""The Orientation tag of TIFF and EXIF, applied tile by tile."""

import math

import numpy as np

from thyroscope.slides.protocol import Samples, Tiles

ORIENTATION_TAG = 274
# For each tag value: whether to transpose, and then which axes to flip (TIFF 6.0, section 8).
_OPERATIONS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def orient_tiles(tiles: Tiles, orientation: int) -> Tiles:
    """Return `tiles`, whose origin must be (0, 0), as they are displayed."""
    if orientation not in _OPERATIONS:
        return tiles
    is_transposed, flipped_axes = _OPERATIONS[orientation]
    shape, tile_shape = (
        (tiles.shape[::-1], tiles.tile_shape[::-1]) if is_transposed else (tiles.shape, tiles.tile_shape)
    )
    tile_counts = [math.ceil(size / tile_size) for size, tile_size in zip(shape, tile_shape, strict=True)]

    def decode_tile(*index: int) -> Samples | None:
        row, column = (tile_counts[axis] - 1 - index[axis] if axis in flipped_axes else index[axis] for axis in (0, 1))
        if (samples := tiles.decode(column, row) if is_transposed else tiles.decode(row, column)) is None:
            return None
        height = min(tile_shape[0], shape[0] - row * tile_shape[0])
        width = min(tile_shape[1], shape[1] - column * tile_shape[1])
        samples = (samples.swapaxes(0, 1) if is_transposed else samples)[:height, :width]
        if samples.shape[:2] != (height, width):
            raise ValueError("the decoded tile is too small")
        padded = np.pad(samples, ((0, tile_shape[0] - height), (0, tile_shape[1] - width), (0, 0)), "edge")
        return np.ascontiguousarray(np.flip(padded, flipped_axes))

    # A flip moves the partial tiles to the top or left edge, so the grid starts outside the image.
    top, left = (shape[axis] - tile_counts[axis] * tile_shape[axis] if axis in flipped_axes else 0 for axis in (0, 1))
    return Tiles(shape=shape, tile_shape=tile_shape, decode=decode_tile, origin=(top, left))
