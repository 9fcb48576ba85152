"""The tile grids of one DICOM level: one for each focal plane."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from thyroscope.errors import FileError
from thyroscope.slides.formats.channels import stack_channels
from thyroscope.slides.formats.dicom.instance import Instance
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import MAX_CHANNELS, MAX_PLANES, check_limit
from thyroscope.slides.protocol import Samples, Tiles


def create_planes(parts: Sequence[Instance], shape: tuple[int, int]) -> list[Tiles]:
    """Return the tiles of each focal plane of one level.

    Args:
        parts: One instance, or the instances of a concatenation in order.
        shape: The level's (height, width) without padding.
    """
    parts = list({part.header.SOPInstanceUID: part for part in parts}.values())
    if len(parts) < (parts[0].header.get("InConcatenationTotalNumber") or 0):
        raise _create_incomplete_error(parts[0])
    return _create_sparse_planes(parts, shape) if parts[0].positions else _create_full_planes(parts, shape)


def _create_incomplete_error(instance: Instance) -> FileError:
    return FileError(f"{instance.file.path} has only part of a level. Copy the rest of its directory.")


def _create_full_planes(parts: Sequence[Instance], shape: tuple[int, int]) -> list[Tiles]:
    """Return the planes of a TILED_FULL level, whose frames are ordered by column, row, plane and optical path."""
    header = parts[0].header
    tile_shape = parts[0].format.shape[:2]
    row_count, column_count = (
        math.ceil(size / tile_size) for size, tile_size in zip(parts[0].shape, tile_shape, strict=True)
    )
    plane_count = header.get("TotalPixelMatrixFocalPlanes", 1)
    channel_count = header.get("NumberOfOpticalPaths", 1)
    check_limit(parts[0].file.path, plane_count, "focal planes", MAX_PLANES)
    check_limit(parts[0].file.path, channel_count, "channels", MAX_CHANNELS)
    first_frame_indices = np.cumsum([0, *(part.frame_count for part in parts)])
    if first_frame_indices[-1] < row_count * column_count * plane_count * channel_count:
        raise _create_incomplete_error(parts[0])

    def decode_tile(grid_index: int, row: int, column: int) -> Samples | None:
        if row >= row_count or column >= column_count:
            return None
        frame_index = (grid_index * row_count + row) * column_count + column
        part_index = int(first_frame_indices.searchsorted(frame_index, "right")) - 1
        return parts[part_index].decode_frame(frame_index - int(first_frame_indices[part_index]))

    grids = [
        Tiles(shape=shape, tile_shape=tile_shape, decode=partial(decode_tile, index))
        for index in range(plane_count * channel_count)
    ]
    return [stack_channels(grids[plane::plane_count]) for plane in range(plane_count)]


def _create_sparse_planes(parts: Sequence[Instance], shape: tuple[int, int]) -> list[Tiles]:
    """Return the planes of a TILED_SPARSE level, in which each frame records its position."""
    path = parts[0].file.path
    height, width, _ = parts[0].format.shape
    first_position = parts[0].positions[0]
    top, left = -(-first_position.y % height), -(-first_position.x % width)
    stacks: dict[tuple[bytes, int, int], dict[float, tuple[Instance, int]]] = defaultdict(dict)
    for part in parts:
        for frame_index, (y, x, z, optical_path) in enumerate(part.positions):
            if (y - top) % height or (x - left) % width:
                raise create_unsupported_error(path, "sparse DICOM whose frames overlap or are not on one tile grid")
            stacks[optical_path, (y - top) // height, (x - left) // width][z] = part, frame_index
    z_offsets = sorted({z for stack in stacks.values() for z in stack})
    max_stack_depth = max(map(len, stacks.values()))
    # If Z follows a focus map, it differs between the tiles of one plane, and only its rank in a stack counts.
    has_flat_planes = len(z_offsets) <= max(max_stack_depth, parts[0].header.get("TotalPixelMatrixFocalPlanes") or 1)
    plane_count = len(z_offsets) if has_flat_planes else max_stack_depth
    optical_paths = sorted({key[0] for key in stacks})
    check_limit(path, plane_count, "focal planes", MAX_PLANES)
    check_limit(path, len(optical_paths), "channels", MAX_CHANNELS)

    def decode_tile(plane: int, optical_path: bytes, row: int, column: int) -> Samples | None:
        stack = stacks.get((optical_path, row, column), {})
        offsets = z_offsets if has_flat_planes else sorted(stack)
        frame = stack.get(offsets[plane]) if plane < len(offsets) else None
        return frame[0].decode_frame(frame[1]) if frame else None

    return [
        stack_channels(
            [
                Tiles(
                    shape=shape, tile_shape=(height, width), decode=partial(decode_tile, plane, key), origin=(top, left)
                )
                for key in optical_paths
            ]
        )
        for plane in range(plane_count)
    ]
