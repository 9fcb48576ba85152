"""Real smear photographs with outlined nuclei, on which the cell detector is measured."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely

FIELD_MPP = 0.3
_LOW_MAGNIFICATION_FIELDS = {"B5_151", "B5_166", "B5_169"}
# A reference group is a connected part of the nuclei's union after dilating and eroding by these distances in µm.
_DILATION_UM, _EROSION_UM = 10.0, 7.0
_MIN_GROUP_NUCLEUS_COUNT = 10


@dataclass(frozen=True)
class Field:
    path: Path
    outlines: np.ndarray
    """The nuclei, as shapely polygons in x, y."""

    def read_pixels(self) -> np.ndarray:
        return cv2.imread(self.path, cv2.IMREAD_COLOR_RGB)

    def build_reference_groups(self) -> list[shapely.Polygon]:
        """Return the groups of ten or more nuclei, derived from the nuclear outlines alone."""
        dilated = shapely.union_all(shapely.buffer(self.outlines, _DILATION_UM / FIELD_MPP))
        parts = shapely.get_parts(dilated.buffer(-_EROSION_UM / FIELD_MPP))
        groups = shapely.polygons(shapely.get_exterior_ring(parts))
        centers = shapely.centroid(self.outlines)
        return [group for group in groups if shapely.contains(group, centers).sum() >= _MIN_GROUP_NUCLEUS_COUNT]


def load_fields(directory: Path, is_scoring_set: bool) -> list[Field]:
    """Return the 21 scoring fields or the 24 development fields, which alternate in `directory`."""
    fields = []
    for path in sorted(directory.glob("images/*.jpg"))[is_scoring_set::2]:
        if path.stem not in _LOW_MAGNIFICATION_FIELDS:
            contours = json.loads((directory / "contour" / f"{path.stem}_contours.json").read_text())
            points = [np.add(contour["points"], 0.5) for contour in contours]
            outlines = [
                shapely.Polygon(ring).buffer(0) if len(ring) > 2 else shapely.Point(ring[0]).buffer(1)
                for ring in points
            ]
            fields.append(Field(path, np.array([outline for outline in outlines if not outline.is_empty])))
    return fields


def match_nuclei(outlines: np.ndarray, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the correct detections and of their outlines. Only the first in an outline is correct."""
    detections, matches = shapely.STRtree(outlines).query(shapely.points(x, y), "intersects")
    is_first = np.unique(detections, return_index=True)[1]
    detections, matches = detections[is_first], matches[is_first]
    is_first = np.unique(matches, return_index=True)[1]
    return detections[is_first], matches[is_first]
