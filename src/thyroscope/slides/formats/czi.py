"""Zeiss CZI. czifile parses and decodes the subblocks, which are overlapping camera fields at arbitrary positions."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import numpy as np
from czifile import CziDirectoryEntryDV, CziFile, CziImage, CziSubBlockSegmentData

from thyroscope.slides.formats.channels import stack_channels
from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.formats.shared_file import create_truncated_error
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import MAX_CHANNELS, MAX_PLANES, check_decoded_size, check_limit
from thyroscope.slides.protocol import Contents, Region, Samples, Tiles

_TILE_SIZE = 512
_CACHED_SUBBLOCK_COUNT = 12
_PIXEL_TYPES = ("GRAY8", "GRAY16", "BGR24", "BGR48")
# A subblock's stored size is rounded, so its scale differs from that of its level by up to this ratio.
_SCALE_TOLERANCE = 1.25

type _SubblockDecoder = Callable[[CziDirectoryEntryDV], Samples]


def read_czi(path: Path, resources: ExitStack) -> Contents:
    """Read each scene as a region. The label and preview are attachments, which are not read."""
    file = resources.enter_context(CziFile(path))
    file.set_lock(True)
    file.maxcache = 0
    # The directory and the metadata are written last.
    if max(file.header.directory_position, file.header.metadata_position) >= path.stat().st_size:
        raise create_truncated_error(path)

    @lru_cache(_CACHED_SUBBLOCK_COUNT)
    def decode_subblock(entry: CziDirectoryEntryDV) -> Samples:
        height, width = (entry.stored_shape[entry.dims.index(axis)] for axis in "YX")
        check_decoded_size(height, width)
        segment = entry.read_segment_data(file)
        if not isinstance(segment, CziSubBlockSegmentData):
            raise ValueError("the subblock was deleted")
        return segment.data().reshape(height, width, entry.pixel_type.samples)

    regions = [_create_region(path, scene, decode_subblock) for scene in file.scenes.values()]
    return Contents(format="Zeiss CZI", regions=regions, list_files=lambda: [path])


def _get_start(entry: CziDirectoryEntryDV, axis: str) -> int:
    return entry.start[entry.dims.index(axis)] if axis in entry.dims else 0


def _create_region(path: Path, scene: CziImage, decode_subblock: _SubblockDecoder) -> Region:
    entries = scene.directory_entries
    if unsupported := {entry.pixel_type.name for entry in entries} - set(_PIXEL_TYPES):
        raise create_unsupported_error(path, f"{min(unsupported)} samples, and not RGB or gray of 8 to 16 bits")
    if other_axes := [axis for axis, size in scene.sizes.items() if size > 1 and axis not in "CZYXS"]:
        variant = "a time series" if "T" in other_axes else f"the dimension {other_axes[0]}"
        raise create_unsupported_error(path, variant, "Export one image of it.")
    planes, channels = (sorted({_get_start(entry, axis) for entry in entries}) for axis in "ZC")
    check_limit(path, len(planes), "focal planes", MAX_PLANES)
    check_limit(path, len(channels), "channels", MAX_CHANNELS)
    is_color = entries[0].pixel_type.samples == 3
    if len({entry.pixel_type for entry in entries}) > 1 or (is_color and len(channels) > 1):
        raise create_unsupported_error(path, "several color channels, or channels of different types")
    levels = []
    for downsample, level_entries in _group_by_downsample(scene).items():
        entries_by_key = defaultdict(list)
        for entry in level_entries:
            entries_by_key[_get_start(entry, "Z"), _get_start(entry, "C")].append(entry)
        if all((plane, channel) in entries_by_key for plane in planes for channel in channels):
            levels.append(
                {
                    key: _create_tiles(subblocks, scene.bbox, downsample, decode_subblock)
                    for key, subblocks in entries_by_key.items()
                }
            )
    return Region(
        [[stack_channels([level[plane, channel] for channel in channels]) for level in levels] for plane in planes],
        mpp=resolve_mpp(lambda: scene.mpp or (0, 0)),
        is_fluorescence=len(channels) > 1,
    )


def _group_by_downsample(scene: CziImage) -> dict[int, list[CziDirectoryEntryDV]]:
    """Return the subblocks of each pyramid level by its integer downsample, finest first."""

    def get_scale(entry: CziDirectoryEntryDV) -> float:
        return float(max(entry.shape) / max(entry.stored_shape))

    entries = (entry for level in scene.levels for entry in level.directory_entries)
    levels: dict[int, list[CziDirectoryEntryDV]] = {}
    # The largest subblocks have the most precise scales, so they define the levels.
    for entry in sorted(entries, key=lambda entry: -entry.stored_size):
        scale = get_scale(entry)
        matches = (key for key in levels if abs(math.log(scale / key)) < math.log(_SCALE_TOLERANCE))
        levels.setdefault(next(matches, max(1, round(scale))), []).append(entry)
    return dict(sorted(levels.items()))


def _create_tiles(
    entries: Sequence[CziDirectoryEntryDV],
    bounding_box: tuple[int, int, int, int],
    downsample: int,
    decode_subblock: _SubblockDecoder,
) -> Tiles:
    """Return a level of one plane and channel, within the level-0 (x, y, width, height) `bounding_box`."""
    # As in Zeiss's libCZI, a subblock with a higher mosaic index covers a lower one.
    entries = sorted(entries, key=lambda entry: entry.mosaic_index)
    x, y, width, height = bounding_box
    starts = np.array([[_get_start(entry, axis) for axis in "YX"] for entry in entries])
    starts = np.rint((starts - (y, x)) / downsample).astype(np.int64)
    stops = starts + np.array([[entry.stored_shape[entry.dims.index(axis)] for axis in "YX"] for entry in entries])

    def decode_tile(row: int, column: int) -> Samples | None:
        origin = np.array([row, column]) * _TILE_SIZE
        indices = np.flatnonzero(((starts < origin + _TILE_SIZE) & (stops > origin)).all(axis=1))
        if not len(indices):
            return None
        pixel_type = entries[0].pixel_type
        has_alpha = pixel_type.samples == 3
        tile = np.zeros((_TILE_SIZE, _TILE_SIZE, pixel_type.samples + has_alpha), pixel_type.dtype.base)
        for index in indices.tolist():
            start, stop = np.maximum(starts[index], origin), np.minimum(stops[index], origin + _TILE_SIZE)
            target = tile[tuple(map(slice, start - origin, stop - origin))]
            source = tuple(map(slice, start - starts[index], stop - starts[index]))
            target[..., : pixel_type.samples] = decode_subblock(entries[index])[source]
            target[..., pixel_type.samples :] = np.iinfo(tile.dtype).max
        return tile

    shape = max(1, height // downsample), max(1, width // downsample)
    return Tiles(shape=shape, tile_shape=(_TILE_SIZE, _TILE_SIZE), decode=decode_tile)
