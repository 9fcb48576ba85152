"""DICOM whole-slide images: a series of files, each with the frames of one level."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pydicom import Dataset

from thyroscope.errors import FileError
from thyroscope.slides.formats.dicom.instance import Instance
from thyroscope.slides.formats.dicom.series import DAMAGED_SERIES, find_series, read_header, read_series_uid
from thyroscope.slides.formats.dicom.tiles import create_planes
from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.formats.shared_file import SharedFile, create_truncated_error
from thyroscope.slides.protocol import Contents, Region

_ROUNDING_PIXELS = 1.5
_SPACING_TOLERANCE = 0.01


def read_dicom(path: Path, resources: ExitStack) -> Contents:
    """Read a slide from any one of its files, or from a directory that holds exactly one slide."""
    headers = {file: read_header(file) for file in _find_series_files(path)}
    instances = [
        Instance(SharedFile(file, resources), header) for file, header in headers.items() if _is_volume(header)
    ]
    if not instances:
        raise FileError(f"{path} has only the slide's label or overview. Copy the rest of its directory.")
    for instance in instances:
        instance.check_complete()
    instances.sort(key=_get_sort_key)
    regions = [
        _create_region(pyramid)
        for pyramid in _group_instances(instances, lambda instance: instance.header.get("PyramidUID"))
    ]
    return Contents(format="DICOM", regions=regions, list_files=lambda: [instance.file.path for instance in instances])


def _is_volume(header: Dataset) -> bool:
    """Return whether `header` is a pyramid level. Without ImageType, any image larger than one frame is."""
    if image_type := header.get("ImageType"):
        return "VOLUME" in image_type
    return bool(header.TotalPixelMatrixRows > header.Rows or header.TotalPixelMatrixColumns > header.Columns)


def _get_sort_key(instance: Instance) -> tuple[float, ...]:
    """Return a key that sorts by level, finest first, and then by focal plane."""
    header = instance.header
    spacing = instance.spacing[1] if instance.spacing else 0
    part_index = header.get("InConcatenationNumber") or 0
    return -instance.shape[1], spacing, instance.z_offset, part_index, header.get("InstanceNumber") or 0


def _find_series_files(path: Path) -> list[Path]:
    """Return the files of the series that the file or directory `path` identifies."""
    series = find_series(path if path.is_dir() else path.parent)
    damaged = series.pop(DAMAGED_SERIES, [])
    if damaged and (len(series) < 2 or path in damaged):
        raise create_truncated_error(damaged[0])
    if path.is_dir():
        if len(series) != 1:
            raise FileError(f"{path} is a directory of {len(series)} DICOM slides. Open one file of the slide.")
        return series.popitem()[1]
    if (series_uid := read_series_uid(path)) is None:
        raise FileError(f"{path} is DICOM, but not a whole-slide image. Export it as a TIFF or a PNG.")
    return sorted({path, *series.get(series_uid, [])})


def _create_region(instances: Sequence[Instance]) -> Region:
    """Return the region of one pyramid's `instances`, which are sorted finest first."""
    base = instances[0]
    levels = [
        # A large level may be split over several files, and each focal plane may be a separate file.
        [
            plane
            for parts in _group_instances(
                level, lambda instance: instance.header.get("ConcatenationUID") or instance.header.SOPInstanceUID
            )
            for plane in create_planes(parts, shape)
        ]
        # Padded levels can have equal shapes.
        for level in _group_instances(
            instances, lambda instance: (instance.shape, round(_get_downsample(instance, base), 1))
        )
        if (shape := _get_unpadded_shape(level[0], base))
    ]
    planes = list(zip(*(level for level in levels if len(level) == len(levels[0])), strict=True))
    optical_paths = [(instance.header.get("OpticalPathSequence") or [Dataset()])[0] for instance in instances]
    has_channel_files = (
        base.format.shape[2] == 1 and len({item.get("OpticalPathIdentifier") for item in optical_paths}) > 1
    )
    profile = optical_paths[0].get("ICCProfile") or base.header.get("ICCProfile")
    return Region(
        planes=planes,
        mpp=resolve_mpp(lambda: base.spacing or (0, 0)),
        is_fluorescence=has_channel_files or base.header.get("NumberOfOpticalPaths", 1) > 1,
        icc_profile=bytes(profile) if profile else None,
    )


def _get_downsample(level: Instance, base: Instance) -> float:
    """Return the ratio of the pixel spacing of `level` to that of `base`, or 1 if either is unknown."""
    return level.spacing[1] / base.spacing[1] if level.spacing and base.spacing else 1


def _get_unpadded_shape(level: Instance, base: Instance) -> tuple[int, int] | None:
    """Return the shape of the part of `level` that covers `base`, or None if its scale is unknown.

    Philips pads each level to whole tiles, so only PixelSpacing gives the scale. Other writers round PixelSpacing or
    copy it from level 0, so it overrides the stored shape only if padding explains the difference.
    """
    downsample = _get_downsample(level, base)
    stored_shape = np.array(level.shape)
    tile_shape = level.format.shape[:2]

    def matches_downsample(factor: float) -> bool:
        return bool(np.abs(np.divide(base.shape, factor) - stored_shape).max() <= _ROUNDING_PIXELS)

    if matches_downsample(downsample):
        return level.shape
    if downsample > 1.5 and abs(downsample - round(downsample)) <= _SPACING_TOLERANCE * downsample:
        expected = np.divide(base.shape, round(downsample))
        is_padded = (stored_shape > expected) & (stored_shape % tile_shape == 0)
        is_base_padded = (np.mod(base.shape, tile_shape) == 0) & (
            np.abs(expected - stored_shape) * downsample < tile_shape
        )
        if (is_padded | is_base_padded | (np.abs(expected - stored_shape) <= _ROUNDING_PIXELS)).all():
            return max(1, round(expected[0])), max(1, round(expected[1]))
    size_ratio = max(base.shape) / max(level.shape)
    may_be_padded = not (stored_shape % tile_shape).any()
    return level.shape if matches_downsample(round(size_ratio) if may_be_padded else size_ratio) else None


def _group_instances[Key](instances: Sequence[Instance], key: Callable[[Instance], Key]) -> list[list[Instance]]:
    """Group `instances` by `key`, in order of first appearance."""
    groups = defaultdict(list)
    for instance in instances:
        groups[key(instance)].append(instance)
    return list(groups.values())
