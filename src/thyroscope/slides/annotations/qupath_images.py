"""Matching the image name in a QuPath export's file name to a scan region.

QuPath names an image "<file> - <series name>", or "<file> - Series <index>" if the series has no name. Bio-Formats
appends " #<index>" to a VSI series name that is not unique. The index also counts overview, label and macro images.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tifffile import TiffFile

from thyroscope.errors import FileError
from thyroscope.slides.annotations.containers import split_suffix
from thyroscope.slides.annotations.files import REGION_SUFFIX_PATTERN
from thyroscope.slides.formats.metadata import is_specimen
from thyroscope.slides.slide import Slide
from thyroscope.storage import wrap_os_errors

_SERIES_INDEX = re.compile(r"(?:series |(?P<name>.*) #)(?P<index>\d+)")
_INVALID_FILE_NAME_CHARACTERS = re.compile(r'[\\/:"*?<>|\n\r]')


def find_region_in_file_name(path: Path, regions: Sequence[Slide]) -> int | None:
    """Return the index of the region that `path` is named after, or None if the name does not identify one."""
    stem = split_suffix(path.name)[0]
    image_name = _normalize_name(stem).partition(_normalize_name(f"{regions[0].path.name} - "))[2]
    if not is_specimen(image_name):
        raise FileError(f"{path} was drawn on the slide's {image_name}, which is not specimen. Draw on a scan region.")
    names = [_normalize_name(region.stored_region.name) for region in regions]
    if image_name and names.count(image_name) == 1:
        return names.index(image_name)
    match = None if REGION_SUFFIX_PATTERN.search(stem) else _SERIES_INDEX.fullmatch(image_name)
    if match and (region_by_series := _map_series_to_regions(regions)):
        region_index = region_by_series.get(int(match["index"]))
        if region_index is None or match["name"] not in (None, names[region_index]):
            raise FileError(
                f"{path} is named after '{image_name}', which is not a scan region of {regions[0].path.name}. "
                f"Its scan regions are series {', '.join(map(str, region_by_series))}."
            )
        return region_index
    return 0 if len(regions) == 1 else None


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", _INVALID_FILE_NAME_CHARACTERS.sub("", name)).casefold()


def _map_series_to_regions(regions: Sequence[Slide]) -> dict[int, int]:
    """Return the region index by Bio-Formats series index, or an empty mapping if the series order is unknown."""
    slide = regions[0]
    with wrap_os_errors(slide.path):
        if slide.format == "Olympus VSI":
            return _map_vsi_series(slide)
        return _map_tiff_series(regions) if slide.format in ("OME-TIFF", "Leica SCN") else {}


def _map_vsi_series(slide: Slide) -> dict[int, int]:
    """Bio-Formats has one series for each ETS file, in ascending order of the stack number."""
    directory = slide.path.with_name(f"_{slide.path.stem}_")
    ets_files = sorted(directory.glob("stack*/frame_*.ets"), key=lambda file: (len(file.parent.name), file))
    region_files = [file for file in slide.list_files() if file in ets_files]
    return {ets_files.index(file): region_index for region_index, file in enumerate(region_files)}


def _map_tiff_series(regions: Sequence[Slide]) -> dict[int, int]:
    """The regions are a subsequence of the file's series, identified by size and name."""
    region_by_series: dict[int, int] = {}
    with TiffFile(regions[0].path) as tiff:
        for series_index, series in enumerate(tiff.series):
            if len(region_by_series) == len(regions):
                break
            region = regions[len(region_by_series)]
            has_same_name = not tiff.is_ome or series.name == region.stored_region.name
            if has_same_name and (series.keyframe.imagelength, series.keyframe.imagewidth) == region.shape:
                region_by_series[series_index] = region.region
    return region_by_series if len(region_by_series) == len(regions) else {}
