"""Draw corrected fields and their nuclei into raster tiles."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.plugin.layers.raster import RasterTile
from thyroscope.results.colors import convert_to_rgb
from thyroscope.workflows.project.corrections import POINT_RADIUS_UM, CorrectedField

_DETECTED_COLOR = "#00ff66"
_ADDED_COLOR = "#ffee00"
_CONFIRMED_COLOR = "#0072b2"
_UNCONFIRMED_COLOR = "#e69f00"
CORRECTIONS_LEGEND = [
    ("Detected nucleus", _DETECTED_COLOR),
    ("Added nucleus", _ADDED_COLOR),
    ("Confirmed field", _CONFIRMED_COLOR),
    ("Unconfirmed field", _UNCONFIRMED_COLOR),
]
# In tile pixels.
_FIELD_LINE_WIDTH = 3
# With larger tile pixels, in µm, a line of two pixels would cover much of a nucleus.
_MAX_THICK_LINE_MPP = 0.4


def render_fields(tile: RasterTile, fields: Sequence[CorrectedField], mpp: float) -> None:
    """Draw the border and nuclei of each of `fields`, which are on a scan region with `mpp` µm pixels."""
    top, left, bottom, right = tile.bounds
    line_width = 2 if tile.downsample[0] * mpp <= _MAX_THICK_LINE_MPP else 1
    for field in fields:
        if field.area.geometry.intersects(shapely.box(left, top, right, bottom)):
            border_color = _CONFIRMED_COLOR if field.is_confirmed else _UNCONFIRMED_COLOR
            _draw_outlines(tile, [field.area.geometry], border_color, _FIELD_LINE_WIDTH)
            geometries = [nucleus.geometry for nucleus in field.nuclei]
            circles = [geometry.buffer(POINT_RADIUS_UM / mpp) for geometry in geometries if not geometry.area]
            _draw_outlines(tile, [item for item in geometries if item.area], _DETECTED_COLOR, line_width)
            _draw_outlines(tile, circles, _ADDED_COLOR, line_width)


def _draw_outlines(tile: RasterTile, polygons: Sequence[BaseGeometry], color: str, line_width: int) -> None:
    rings = shapely.get_rings(shapely.get_parts(np.array(polygons, object)))
    paths = [tile.to_tile_pixels(shapely.get_coordinates(ring)) for ring in rings]
    cv2.polylines(tile.pixels, paths, False, (*convert_to_rgb(color), 255), line_width)
