"""Draw the outlines of nuclei and cell groups into raster tiles.

Outlines are drawn one pixel wide into an image of color codes, and then dilated, because OpenCV's thick lines are
many times slower. Each gets a contrasting border, so that it is visible on any stain.
"""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Mask
from thyroscope.geometry import BLACK, WHITE, Color
from thyroscope.nuclei.outlines import RAY_COUNT, compute_vertices
from thyroscope.plugin.layers.raster import RasterTile
from thyroscope.results.colors import convert_to_rgb

NUCLEUS_COLOR = "#ffee00"
POORLY_SEEN_COLOR = "#ffffff"

# In tile pixels.
_NUCLEUS_LINE_WIDTH = 2
_GROUP_LINE_WIDTH = 3
_DASH_LENGTH = 8
_DASH_PERIOD = 18
_MIN_OUTLINED_GROUP_SIZE = 10
_MIN_DETAILED_NUCLEUS_RADIUS = 8
# A color with a lower luma gets a white border.
_MIN_LIGHT_LUMA = 105
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_BORDER_ALPHA = 170


def render_nuclei(tile: RasterTile, centers: Floats, radii: Floats, is_well_seen: Mask) -> None:
    """Draw nuclei with (N, 2) y, x `centers` and (N, RAY_COUNT) `radii`, in level-0 pixels. Poorly seen are dashed."""
    if not len(centers):
        return
    radii = radii.astype(np.float32)
    is_detailed = radii[:, 0].mean() >= _MIN_DETAILED_NUCLEUS_RADIUS * tile.downsample[0]
    outlines = tile.to_tile_pixels(compute_vertices(centers, radii)[:, :: 1 if is_detailed else 2, ::-1])
    codes = np.zeros(tile.pixels.shape[:2], np.uint8)
    vertex_count = RAY_COUNT // 6 if is_detailed else RAY_COUNT // 12
    dashes = outlines[~is_well_seen].reshape(-1, vertex_count, 2)[:, : vertex_count // 2 + 1]
    cv2.polylines(codes, list(np.ascontiguousarray(dashes)), False, 2)
    cv2.polylines(codes, list(np.ascontiguousarray(outlines[is_well_seen])), True, 1)
    paint_lines(tile, codes, [NUCLEUS_COLOR, POORLY_SEEN_COLOR], _NUCLEUS_LINE_WIDTH if is_detailed else 1)


def render_groups(
    tile: RasterTile,
    polygons: NDArray[np.object_],
    color_codes: NDArray[np.uint8],
    is_solid: Mask,
    colors: Sequence[str],
) -> None:
    """Draw x, y `polygons`. One that is too small to outline is a dot.

    Args:
        tile: The tile to draw into.
        polygons: (N,) outlines in level-0 pixels.
        color_codes: (N,) 1-based indices into `colors`.
        is_solid: (N,) whether each outline is solid and its dot large, instead of dashed and small.
        colors: Hex colors.
    """
    if not len(polygons):
        return
    codes = np.zeros(tile.pixels.shape[:2], np.uint8)
    min_xy, max_xy = shapely.bounds(polygons).reshape(-1, 2, 2).transpose(1, 0, 2)
    is_dot = (max_xy - min_xy).max(axis=1) < _MIN_OUTLINED_GROUP_SIZE * tile.downsample[0]
    dots = tile.to_tile_pixels((min_xy + max_xy) / 2)
    for offset, is_selected in (((0, 0), is_dot), *((offset, is_dot & is_solid) for offset in np.ndindex(3, 3))):
        columns, rows = (dots[is_selected] + offset - 1).clip(0, np.subtract(codes.shape[::-1], 1)).T
        codes[rows, columns] = color_codes[is_selected]
    for code in np.unique(color_codes[~is_dot]).tolist():
        is_outlined = ~is_dot & (color_codes == code)
        points, is_ring_end = _extract_rings(tile, polygons[is_outlined & is_solid])
        stops = (np.flatnonzero(is_ring_end) + 1).tolist()
        paths = [points[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
        paths += list(_split_into_dashes(*_extract_rings(tile, polygons[is_outlined & ~is_solid])))
        cv2.polylines(codes, paths, False, code)
    paint_lines(tile, codes, colors, _GROUP_LINE_WIDTH)


def _extract_rings(tile: RasterTile, polygons: NDArray[np.object_]) -> tuple[NDArray[np.int32], Mask]:
    """Return the (V, 2) tile pixels of the vertices of `polygons`, and whether each is the last of its ring."""
    has_holes = shapely.get_num_interior_rings(polygons) > 0
    rings = np.concatenate([polygons[~has_holes], shapely.get_rings(polygons[has_holes])])
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    return tile.to_tile_pixels(points), np.diff(ring_indices, append=-1) != 0


def _split_into_dashes(points: NDArray[np.int32], is_ring_end: Mask) -> NDArray[np.int32]:
    """Return the (D, 2, 2) ends of evenly spaced dashes along the rings that `_extract_rings` returns."""
    if not len(points):
        return np.empty((0, 2, 2), np.int32)
    lengths = np.where(is_ring_end[:-1], 1, np.hypot(*np.diff(points, axis=0).T))
    positions = np.append(0, lengths.cumsum())
    ends = np.arange(0, positions[-1], _DASH_PERIOD)[:, None] + (0, _DASH_LENGTH)
    # A dash stays within the ring in which it starts.
    ring_stops = positions[is_ring_end]
    ring_indices = ring_stops.searchsorted(ends[:, 0])
    ends = ends.clip(np.append(0, ring_stops + 1)[ring_indices, None], ring_stops[ring_indices, None])
    return np.stack([np.interp(ends, positions, values) for values in points.T], axis=2).round().astype(np.int32)


def get_border_color(color: Sequence[int]) -> Color:
    """Return black or white, whichever contrasts with the RGB `color`."""
    return BLACK if np.dot(color, _LUMA_WEIGHTS) >= _MIN_LIGHT_LUMA else WHITE


def paint_lines(tile: RasterTile, codes: NDArray[np.uint8], colors: Sequence[str], width: int) -> None:
    """Paint the nonzero `codes`, 1-based indices into `colors`, as bordered lines of `width` pixels."""
    line_colors = [BLACK, *map(convert_to_rgb, colors)]
    border_colors = list(map(get_border_color, line_colors))
    palette = [
        [(*color, _BORDER_ALPHA) for color in border_colors],
        [(*color, 255) for color in line_colors],
    ]
    border_palette, line_palette = np.array(palette, np.uint8).view(np.uint32)[..., 0]
    lines = cv2.dilate(codes, np.ones((width, width), np.uint8))
    borders = cv2.dilate(lines, np.ones((3, 3), np.uint8))
    packed_pixels = tile.pixels.view(np.uint32).ravel()
    for image, packed_colors in ((borders, border_palette), (lines, line_palette)):
        indices = np.flatnonzero(image > 0)
        packed_pixels[indices] = packed_colors[image.ravel()[indices].astype(np.intp)]
