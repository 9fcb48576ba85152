"""Hamamatsu NDPI, which has one page per level and focal plane. OpenSlide reads only one plane."""

from collections import defaultdict
from functools import partial

from tifffile import TiffFile

from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.slides.formats.tiff.pages import create_page_planes, get_icc_profile, parse_resolution_tags
from thyroscope.slides.protocol import Region, Tiles

_MAGNIFICATION_TAG = 65421
_Z_OFFSET_TAG = 65424
_FLUORESCENCE_FILTER_TAG = 65434


def read_ndpi_region(file: SharedFile, tiff: TiffFile) -> Region:
    """Return the scan in `tiff`, with its focal planes ordered by Z offset."""
    # The macro photograph and the map of the scanned area have negative magnifications.
    pages = [page for page in (frame.aspage() for frame in tiff.pages) if page.tags.valueof(_MAGNIFICATION_TAG, 0) > 0]
    pages.sort(key=lambda page: -page.imagewidth)
    planes: dict[int, list[Tiles]] = defaultdict(list)
    for page in pages:
        planes[page.tags.valueof(_Z_OFFSET_TAG, 0)] += create_page_planes(file, page)
    return Region(
        planes=[planes[offset] for offset in sorted(planes)],
        mpp=resolve_mpp(partial(parse_resolution_tags, pages[0])),
        is_fluorescence=bool(pages[0].tags.valueof(_FLUORESCENCE_FILTER_TAG)),
        icc_profile=get_icc_profile(pages[0]),
    )
