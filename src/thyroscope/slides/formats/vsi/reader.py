"""Olympus VSI. The .vsi file describes the images, whose pixels are in `_<name>_/stack<number>/`."""

import re
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from thyroscope.errors import FileError
from thyroscope.geometry import WHITE
from thyroscope.slides.formats.channels import stack_channels
from thyroscope.slides.formats.metadata import is_specimen, resolve_mpp
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.slides.formats.vsi.ets import EtsFile
from thyroscope.slides.formats.vsi.records import Record
from thyroscope.slides.protocol import Contents, Region

# Tag paths, relative to the root (_STACKS), an axis (_AXIS_KIND) or a stack (the others).
_STACKS = 2000, 2001
_NAME, _KIND, _PIXEL_SIZE, _PIXEL_UNIT = ((2005, tag) for tag in (2030, 2074, 2019, 2020))
_EXTERNAL_PIXELS = (2002, 2018)
_AXES = (2007,)
_RECTANGLE = (*_EXTERNAL_PIXELS, 2053)
_TILE_ORIGIN = (*_EXTERNAL_PIXELS, 2410)
_AXIS_KIND = 2008, 2023

# The overview, sample mask, focus map, sharpness map, height map and label.
_ASSOCIATED_IMAGE_KINDS = {1, 2, 4, 8, 16, 256}
_CHANNEL_AXIS = (4,)
_MIN_FILL_BRIGHTNESS = 128


def read_vsi(path: Path, resources: ExitStack) -> Contents:
    """Read the scan regions that the .vsi file `path` describes, each from its ETS file."""
    stacks = Record(path.read_bytes()).find_all(*_STACKS)
    if not stacks:
        raise ValueError("it describes no images")
    scans = [stack for stack in stacks if _is_scan(stack)]
    if not scans:
        raise FileError(f"{path} holds no scan of the specimen, only an overview or a snapshot. Export it as a TIFF.")
    directory = path.with_name(f"_{path.stem}_")
    if not directory.is_dir():
        raise FileError(
            f"{path} holds only a thumbnail: its pixels are in the directory {directory.name}, which is "
            "missing. Copy that directory next to it."
        )
    files_by_stack = {f"stack{scan.index}": sorted(directory.glob(f"stack{scan.index}/frame_*.ets")) for scan in scans}
    if missing := [f"{directory.name}/{stack}/frame_t.ets" for stack, files in files_by_stack.items() if not files]:
        raise FileError(f"{path} lacks the pixels of a scan region. Copy {' and '.join(missing)} from its source.")
    if ambiguous_stacks := [stack for stack, files in files_by_stack.items() if len(files) > 1]:
        raise FileError(
            f"{directory / ambiguous_stacks[0]} holds several frame files. "
            "Keep only the scanner's file, or export a TIFF."
        )
    files = [file for (file,) in files_by_stack.values()]
    regions = [
        _create_region(scan, EtsFile(SharedFile(file, resources))) for scan, file in zip(scans, files, strict=True)
    ]
    return Contents(format="Olympus VSI", regions=regions, list_files=lambda: [path, *files])


def _is_scan(stack: Record) -> bool:
    """Return whether `stack` is a scan of the specimen with pixels in an ETS file."""
    if _ASSOCIATED_IMAGE_KINDS.intersection(stack.read_integers(*_KIND)) or not is_specimen(stack.read_text(*_NAME)):
        return False
    return bool(stack.find_all(*_EXTERNAL_PIXELS))


def _create_region(stack: Record, ets: EtsFile) -> Region:
    """Return the region that `stack` describes. Every extra axis that is not a channel axis counts as focal planes."""
    width, height = stack.read_integers(*_RECTANGLE)[2:]
    left, top = stack.read_integers(*_TILE_ORIGIN)[:2] or (0, 0)
    channel_axes = {axis.index for axis in stack.find_all(*_AXES) if axis.read_integers(*_AXIS_KIND) == _CHANNEL_AXIS}
    channels_by_plane = defaultdict(list)
    for position in ets.positions:
        plane_key = tuple(index for axis, index in enumerate(position) if axis not in channel_axes)
        channels_by_plane[plane_key].append(position)
    planes = [
        [
            stack_channels(
                [ets.create_tiles(channel, level, shape=(height, width), origin=(top, left)) for channel in channels]
            )
            for level in range(ets.level_count)
        ]
        for channels in channels_by_plane.values()
    ]
    return Region(
        planes,
        mpp=resolve_mpp(lambda: _parse_pixel_size(stack)),
        name=stack.read_text(*_NAME),
        is_fluorescence=len(planes) < len(ets.positions),
        fill_color=ets.fill_color if ets.fill_color and min(ets.fill_color) >= _MIN_FILL_BRIGHTNESS else WHITE,
    )


def _parse_pixel_size(stack: Record) -> tuple[float, float]:
    """Return the (y, x) pixel size of `stack` in µm. Its unit is stored as a string such as "10^-6m^1"."""
    (exponent,) = re.findall(r"^10\^(-?\d\d?)m\^1$", stack.read_text(*_PIXEL_UNIT))
    x, y = (size * 10.0 ** (int(exponent) + 6) for size in stack.read_numbers("d", *_PIXEL_SIZE))
    return y, x
