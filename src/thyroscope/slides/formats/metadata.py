"""Interpreting slide metadata: pixel sizes, and the names of associated images such as labels and overviews."""

import math
import re
from collections.abc import Callable

# Print resolutions, such as 72 or 2400 dpi, are outside this range of µm per pixel.
_MIN_MPP = 0.01
_MAX_MPP = 10.0
MICRONS_PER_UNIT = {
    unit: microns
    for units, microns in {
        "nm nanometer": 1e-3,
        "µm μm um \\u00B5m micron micrometer": 1.0,
        "mm millimeter": 1e3,
        "cm centimeter": 1e4,
        "m meter": 1e6,
    }.items()
    for unit in units.split()
}


def resolve_mpp(parse_pixel_size: Callable[[], tuple[float, float]]) -> float | None:
    """Return the pixel size in µm, or None if it is missing, implausible or differs by over 2% between axes.

    Args:
        parse_pixel_size: Returns the (y, x) pixel size in µm. It may raise if the metadata is missing or malformed.
    """
    try:
        y, x = parse_pixel_size()
    except (LookupError, ValueError, TypeError, AttributeError, ZeroDivisionError):
        return None
    return x if _MIN_MPP <= x < _MAX_MPP and math.isclose(y, x, rel_tol=0.02) else None


_ASSOCIATED_IMAGE_NAME = re.compile(
    r"""
    (.*\ -\ | .*\[ | .*\( | .*\.[a-z]\w+[\ _:\#\d-]*[\ _:])?   # The file name, as Bio-Formats or QuPath prefixes it.
    ((slide|tray)[\ _-]?)?
    (label|macro|overview|thumbnail|thumb|preview|barcode|probability|map|mask
        |(sample|tissue|focus|sharpness|height)[\ _-]?(mask|map))
    ([\ _-]?(mask|map|overview|thumbnail|image|photo))*
    ([\ _-]*[\#(]?\d+)? [])]?
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_specimen(name: str) -> bool:
    """Return whether the image called `name` is a scan, and not a label, overview or other associated image."""
    return not _ASSOCIATED_IMAGE_NAME.fullmatch(name.strip())
