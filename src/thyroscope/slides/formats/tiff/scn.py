"""Leica SCN, whose XML description maps each image, level, plane and channel to a TIFF page."""

from collections import defaultdict
from xml.etree import ElementTree

from tifffile import TiffFile

from thyroscope.slides.formats.channels import stack_channels
from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.slides.formats.tiff.pages import create_page_planes, get_icc_profile
from thyroscope.slides.protocol import Region, Tiles

_MIN_MACRO_MPP = 5.0
_MIN_COLLECTION_MACRO_MPP = 2.0
_MAX_MACRO_MAGNIFICATION = 1.5


def read_scn_regions(file: SharedFile, tiff: TiffFile) -> list[Region]:
    """Return a region for each image in `tiff` that is not a macro image."""
    (collection,) = ElementTree.fromstring(tiff.pages.first.description).findall("{*}collection")
    return [
        _create_region(file, tiff, image, view)
        for image in collection.findall("{*}image")
        for view in image.findall("{*}view")
        if not _is_macro(collection, image, view)
    ]


def _is_macro(collection: ElementTree.Element, image: ElementTree.Element, view: ElementTree.Element) -> bool:
    """Return whether `image` is a macro image.

    An SCN400's macro image covers the collection. A Versa's does not, and only its resolution identifies it.
    """
    width = max(_parse_yx(dimension, "size")[1] for dimension in image.findall("{*}pixels/{*}dimension"))
    covers_collection = _parse_yx(view, "size") == _parse_yx(collection, "size")
    min_mpp = _MIN_COLLECTION_MACRO_MPP if covers_collection else _MIN_MACRO_MPP
    if _parse_yx(view, "size")[1] / 1000 >= width * min_mpp:
        return True
    try:
        return 0 < float(image.findtext(".//{*}objective", "")) <= _MAX_MACRO_MAGNIFICATION
    except ValueError:
        return False


def _create_region(file: SharedFile, tiff: TiffFile, image: ElementTree.Element, view: ElementTree.Element) -> Region:
    """Return the region of `image`. The size and offset of its `view` are in nanometers."""
    dimensions = sorted(
        [int(dimension.get(axis, 0)) for axis in ("z", "r", "c", "ifd")]
        for dimension in image.findall("{*}pixels/{*}dimension")
    )
    channels: dict[int, dict[int, list[Tiles]]] = defaultdict(lambda: defaultdict(list))
    for z, level, _, page_index in dimensions:
        channels[z][level] += create_page_planes(file, tiff.pages[page_index])
    planes = [[stack_channels(level) for level in plane.values()] for plane in channels.values()]
    nm_per_pixel_y, nm_per_pixel_x = (
        extent / pixel_count for extent, pixel_count in zip(_parse_yx(view, "size"), planes[0][0].shape, strict=True)
    )
    top, left = _parse_yx(view, "offset")
    return Region(
        planes=planes,
        mpp=resolve_mpp(lambda: (nm_per_pixel_y / 1000, nm_per_pixel_x / 1000)),
        name=image.get("name", ""),
        is_fluorescence=image.findtext(".//{*}illuminationSource") == "fluorescence",
        canvas_origin=(int(top / nm_per_pixel_x), int(left / nm_per_pixel_x)),
        icc_profile=get_icc_profile(tiff.pages[dimensions[0][-1]]),
    )


def _parse_yx(element: ElementTree.Element, prefix: str) -> tuple[int, int]:
    """Return the attributes `<prefix>Y` and `<prefix>X` of `element`."""
    return int(element.get(f"{prefix}Y", 0)), int(element.get(f"{prefix}X", 0))
