"""Reading Aperio SVS, OME-TIFF, QPTIFF, AVS and plain TIFF, and dispatching the other TIFF-based formats."""

import math
import re
import struct
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import PHOTOMETRIC, RESUNIT, TiffFile, TiffPageSeries

from thyroscope.errors import FileError
from thyroscope.slides.formats.channels import is_fluorescence, stack_channels
from thyroscope.slides.formats.metadata import MICRONS_PER_UNIT, is_specimen, resolve_mpp
from thyroscope.slides.formats.openslide import read_with_openslide
from thyroscope.slides.formats.orientation import ORIENTATION_TAG, orient_tiles
from thyroscope.slides.formats.shared_file import SharedFile, create_truncated_error
from thyroscope.slides.formats.tiff.bif import read_bif_region
from thyroscope.slides.formats.tiff.flattened import merge_flattened_levels
from thyroscope.slides.formats.tiff.ndpi import read_ndpi_region
from thyroscope.slides.formats.tiff.pages import create_page_planes, get_icc_profile, parse_resolution_tags
from thyroscope.slides.formats.tiff.scn import read_scn_regions
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import check_regions
from thyroscope.slides.protocol import Contents, Region, Tiles

# Motic, KFBio and others write Aperio's fields under a different header. Some locales have a decimal comma.
_APERIO_MPP = re.compile(r"(?:^|[|;\n])\s*MPP\s*=\s*(\d*[.,]?\d+(?:e[+-]?\d+)?)", re.IGNORECASE)


def read_tiff(path: Path, resources: ExitStack) -> Contents:
    """Detect the vendor of the TIFF file `path` from its tags, and read it."""
    file = SharedFile(path, resources)
    with TiffFile(path) as tiff:
        _check_last_page(file, tiff)
        # Philips levels are padded and BIF tiles overlap, so reading them as plain TIFF would misalign pixels.
        if tiff.is_philips:
            return _read_philips(file, tiff, resources)
        if tiff.is_bif or path.suffix.lower() == ".bif":
            return _read_bif(file, tiff, resources)
        if tiff.is_ndpi:
            format_name = "Hamamatsu NDPI"
            regions = [read_ndpi_region(file, tiff)]
        elif tiff.is_scn:
            format_name = "Leica SCN"
            regions = read_scn_regions(file, tiff)
        elif tiff.is_ome:
            format_name = "OME-TIFF"
            regions = [_create_region(file, tiff, series) for series in tiff.series if is_specimen(series.name)]
            check_regions(path, regions)
            regions = merge_flattened_levels(path, regions)
        elif tiff.is_svs or _APERIO_MPP.search(tiff.pages.first.description):
            format_name = "Aperio SVS"
            regions = [_create_region(file, tiff, tiff.series[0])]
        elif tiff.is_qpi or tiff.is_avs:
            format_name = "Akoya QPTIFF" if tiff.is_qpi else "Argos AVS"
            regions = [_create_region(file, tiff, tiff.series[0])]
        else:
            format_name = "TIFF"
            regions = [_create_region(file, tiff, max(tiff.series, key=lambda series: series.size))]
    return Contents(format=format_name, regions=regions, list_files=lambda: [path])


def _read_bif(file: SharedFile, tiff: TiffFile, resources: ExitStack) -> Contents:
    """Read a Ventana BIF, with OpenSlide if it supports the joint directions."""
    if region := read_bif_region(file, tiff):
        return Contents(format="Ventana BIF", regions=[region], list_files=lambda: [file.path])
    contents = read_with_openslide(file.path, resources)
    profiles = (get_icc_profile(page) for page in tiff.pages if "level=0" in page.aspage().description)
    return replace(contents, regions=[replace(contents.regions[0], icc_profile=next(profiles, None))])


def _read_philips(file: SharedFile, tiff: TiffFile, resources: ExitStack) -> Contents:
    """Read the unpadded level shapes with OpenSlide, and decode the tiles here, so that missing ones are detected."""
    contents = read_with_openslide(file.path, resources)
    (region,) = contents.regions
    pages = [page for page in (frame.aspage() for frame in tiff.pages) if page.is_tiled]
    pages = [page for page in pages if page.is_reduced or page is pages[0]]
    levels = [
        replace(create_page_planes(file, page)[0], shape=level.shape)
        if level.shape[0] <= page.imagelength and level.shape[1] <= page.imagewidth
        else level
        for page, level in zip(pages, region.planes[0], strict=True)
    ]
    return replace(contents, regions=[replace(region, planes=[levels], icc_profile=get_icc_profile(pages[0]))])


def _check_last_page(file: SharedFile, tiff: TiffFile) -> None:
    """Raise `FileError` unless the page chain ends in a zero offset and the last page's data is within `file`."""
    if not len(tiff.pages):
        raise create_truncated_error(file.path)
    last_page = tiff.pages[-1]
    file.check_size(last_page.dataoffsets[-1] + last_page.databytecounts[-1])
    if file.read(tiff.pages.next_page_offset or 0, tiff.tiff.offsetsize) != struct.pack(tiff.tiff.offsetformat, 0):
        raise create_truncated_error(file.path)


def _create_region(file: SharedFile, tiff: TiffFile, series: TiffPageSeries) -> Region:
    """Return the region of one TIFF `series`. Levels with a different plane count than level 0 are dropped."""
    keyframe = series.keyframe
    if keyframe.subifds and len(series.levels) == 1 and max(keyframe.subifds) >= file.size:
        raise create_truncated_error(file.path)
    # A writer may tag only level 0.
    orientation = keyframe.tags.valueof(ORIENTATION_TAG, 1)
    levels = [
        [
            orient_tiles(tiles, level.keyframe.tags.valueof(ORIENTATION_TAG, orientation))
            for tiles in _create_planes(file, tiff, level)
        ]
        for level in series.levels
    ]
    channel_count = dict(zip(series.axes, series.shape, strict=True)).get("C", 1)
    is_gray = keyframe.photometric == PHOTOMETRIC.MINISBLACK and not any(keyframe.extrasamples)
    return Region(
        planes=list(zip(*(level for level in levels if len(level) == len(levels[0])), strict=True)),
        mpp=resolve_mpp(partial(_parse_pixel_size, tiff, series)),
        name=series.name if tiff.is_ome else "",
        is_fluorescence=is_fluorescence(max(channel_count, keyframe.samplesperpixel)) if is_gray else channel_count > 1,
        icc_profile=get_icc_profile(keyframe),
    )


def _create_planes(file: SharedFile, tiff: TiffFile, level: TiffPageSeries) -> list[Tiles]:
    """Return the tiles of each focal plane of `level`, with its channels stacked."""
    pages = [page for page in level.pages if page is not None and page.parent is tiff]
    page_axis_count = level.ndim - level.keyframe.ndim
    # tifffile names the focal axis of an AVS file only on level 0.
    axes = level.axes.replace("I", "Z") if tiff.is_avs else level.axes
    sizes = {axis: size for axis, size in zip(axes[:page_axis_count], level.shape, strict=False) if size > 1}
    if any(page is not None and page.parent is not tiff for page in level.pages):
        raise create_unsupported_error(file.path, "a multi-file OME-TIFF", "Export it as a single OME-TIFF.")
    if len(pages) != math.prod(level.shape[:page_axis_count]):
        raise FileError(f"{file.path} lacks some of its planes or channels. Export it as a single OME-TIFF.")
    if sizes.keys() - {"Z", "C"}:
        raise create_unsupported_error(
            file.path,
            f"it holds {len(pages)} images that are not marked as focal planes",
            "Save each as a separate file, or as an OME-TIFF with a Z axis.",
        )
    shape = sizes.get("Z", 1), sizes.get("C", 1)
    page_indices = np.arange(len(pages)).reshape(shape, order="F" if list(sizes) == ["C", "Z"] else "C")
    return [
        stack_channels(channels)
        for row in page_indices
        for channels in zip(*(create_page_planes(file, pages[index]) for index in row), strict=True)
    ]


def _parse_pixel_size(tiff: TiffFile, series: TiffPageSeries) -> tuple[float, float]:
    """Return the (y, x) pixel size in µm from Aperio, OME or ImageJ metadata, or else the resolution tags."""
    page = series.keyframe
    if series.kind != "ome" and (match := _APERIO_MPP.search(page.description)):
        mpp = float(match[1].replace(",", "."))
        return mpp, mpp
    if series.kind == "ome":
        images = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image/{*}Pixels")
        attributes = images[tiff.series.index(series)].attrib
        y, x = (
            float(attributes[f"PhysicalSize{axis}"]) * MICRONS_PER_UNIT[attributes.get(f"PhysicalSize{axis}Unit", "µm")]
            for axis in "YX"
        )
        return y, x
    if page.resolutionunit == RESUNIT.NONE:
        microns_per_unit = MICRONS_PER_UNIT[(tiff.imagej_metadata or {})["unit"]]
        return microns_per_unit / page.resolution[1], microns_per_unit / page.resolution[0]
    return parse_resolution_tags(page)
