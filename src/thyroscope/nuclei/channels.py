"""The maps that the detector predicts."""

from enum import IntEnum

MAP_STRIDE = 2
"""The edge length of a map pixel, in input pixels."""
AREA_STRIDE = 4
"""The same for the downsampled maps from which areas and group outlines are measured."""
SCREENING_DOWNSAMPLE = 2
"""The edge length of an input pixel of the screener, in the detector's input pixels."""
SCREENING_STRIDE = 16
"""The same for a pixel of the screener's maps."""
SIZE_MULTIPLE = 16
"""The height and width of an input must be multiples of this."""


class Channel(IntEnum):
    CENTER = 0
    """1 near the center of a nucleus, falling linearly to 0 at its edge."""
    CELL = 1
    """The nucleus or cytoplasm of a nucleated cell."""
    BLOOD = 2
    ACELLULAR = 3
    """Colloid, precipitate, crushed nuclei or ink."""
    BLURRED = 4
    UNFAMILIAR = 5
    """A color or scale that neither stain produces."""
