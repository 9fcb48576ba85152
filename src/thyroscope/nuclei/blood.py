"""Decide which patches hold only blood, from the screener's maps or from the detector's."""

import numpy as np

from thyroscope.arrays import Floats, Mask
from thyroscope.nuclei.channels import SCREENING_DOWNSAMPLE, Channel
from thyroscope.nuclei.outlines import DETECTOR_MPP

# A patch of blood alone has at most these areas in µm².
_MAX_AREAS = {Channel.CELL: 60.0, Channel.ACELLULAR: 300.0, Channel.UNFAMILIAR: 300.0, Channel.BLURRED: np.inf}
# Those areas are also at most this fraction of its blood, which is the lower limit in a small patch.
_MAX_FRACTION_OF_BLOOD = 0.25
_MAX_SCREENED_CENTER_PROBABILITY = 0.45
# The screener cannot tell a few red cells from a speck of precipitate or the edge of a cell. In µm².
_MIN_SCREENED_BLOOD_AREA = 400.0
# The screener needs this many pixels of context, and patches that are about as fine as its input.
_MIN_SCREENING_SIZE = 48
_MAX_SCREENING_UPSAMPLING = 1.05
_SCREENING_SIZE_MULTIPLE = 8


def flag_blood_areas(areas: Floats) -> Mask:
    """Return which rows of the (P, len(Channel)) `areas` in µm² have blood in focus and little else."""
    limits = np.minimum(list(_MAX_AREAS.values()), _MAX_FRACTION_OF_BLOOD * areas[:, Channel.BLOOD, None])
    return np.asarray((areas[:, list(_MAX_AREAS)] < limits).all(axis=1))


def get_screening_size(patch_size_um: float, patch_pixels: int) -> int | None:
    """Return the size to which a patch of `patch_pixels` is resized for the screener, or None if it is unsuitable."""
    size = patch_size_um / (SCREENING_DOWNSAMPLE * DETECTOR_MPP)
    if not _MIN_SCREENING_SIZE <= size <= _MAX_SCREENING_UPSAMPLING * patch_pixels:
        return None
    return round(size / _SCREENING_SIZE_MULTIPLE) * _SCREENING_SIZE_MULTIPLE


def flag_screened_blood(summaries: Floats, patch_size_um: float) -> Mask:
    """Return which patches need no detection, given the screener's (P, len(Channel)) `summaries` of them."""
    has_no_nucleus = summaries[:, Channel.CENTER] < _MAX_SCREENED_CENTER_PROBABILITY
    areas = summaries * patch_size_um**2
    return has_no_nucleus & (areas[:, Channel.BLOOD] >= _MIN_SCREENED_BLOOD_AREA) & flag_blood_areas(areas)
