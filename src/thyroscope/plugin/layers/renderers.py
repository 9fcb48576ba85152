"""Draw annotations, result outlines and Grad-CAM heatmaps into raster tiles."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import shapely
from matplotlib import colormaps

from thyroscope.arrays import Mask, Pixels
from thyroscope.geometry import Color, Location
from thyroscope.plugin.layers.cell_renderers import paint_lines
from thyroscope.plugin.layers.raster import RasterTile
from thyroscope.results.colors import ATTENTION_COLORMAP
from thyroscope.slides.annotations.annotation import Annotation

# In tile pixels.
_LINE_WIDTH = 3
_DOT_RADIUS = 4
_OUTLINE_WIDTH = 3

_MAX_GRAD_CAM_ALPHA = 170


class AnnotationRenderer:
    """Draws the `annotations` of a scan region as outlines and dots, in the `colors` of their labels."""

    def __init__(self, annotations: Sequence[Annotation], colors: Mapping[str | None, Color]) -> None:
        # Split twice, because a geometry collection may contain multi-part geometries.
        geometries = [annotation.geometry for annotation in annotations]
        members, annotation_indices = shapely.get_parts(geometries, return_index=True)
        components, member_indices = shapely.get_parts(members, return_index=True)
        rings, polygon_indices = shapely.get_rings(components, return_index=True)
        non_polygon_indices = np.flatnonzero(shapely.get_type_id(components) != shapely.GeometryType.POLYGON)
        component_indices = np.append(polygon_indices, non_polygon_indices).astype(int)
        self._outlines = np.concatenate([rings, components[non_polygon_indices]])
        self._bounds = shapely.bounds(self._outlines).reshape(-1, 4)
        palette = list(dict.fromkeys(colors.values()))
        self._colors = [f"#{bytes(color).hex()}" for color in palette]
        color_index_by_label = {label: palette.index(color) for label, color in colors.items()}
        color_indices = np.array([color_index_by_label[annotation.label] for annotation in annotations], int)
        self._color_indices = color_indices[annotation_indices[member_indices[component_indices]]]

    def render(self, tile: RasterTile) -> None:
        """Draw the annotations that intersect `tile`. Those smaller than a dot are drawn as dots."""
        top, left, bottom, right = tile.bounds
        min_xy, max_xy = self._bounds[:, :2], self._bounds[:, 2:]
        radius = _DOT_RADIUS * tile.downsample[0]
        is_visible = ((max_xy + radius >= (left, top)) & (min_xy - radius <= (right, bottom))).all(axis=1)
        is_dot = (max_xy - min_xy).max(axis=1, initial=0) < radius
        if not is_visible.any():
            return
        codes = np.zeros(tile.pixels.shape[:2], np.uint8)
        for color_index in range(len(self._colors)):
            is_selected = is_visible & (self._color_indices == color_index)
            # A thick line of zero length is a disk, so a single call draws every dot.
            dots = tile.to_tile_pixels((min_xy + max_xy)[is_selected & is_dot] / 2)[:, None].repeat(2, axis=1)
            cv2.polylines(codes, list(dots), False, color_index + 1, 2 * _DOT_RADIUS - _LINE_WIDTH)
            points, outline_indices = shapely.get_coordinates(self._outlines[is_selected & ~is_dot], return_index=True)
            if len(points):
                paths = np.split(tile.to_tile_pixels(points), np.flatnonzero(np.diff(outline_indices)) + 1)
                cv2.polylines(codes, paths, False, color_index + 1)
        paint_lines(tile, codes, self._colors, _LINE_WIDTH)


def render_outlines(tile: RasterTile, cell_colors: Pixels, cell_size: int) -> None:
    """Draw the inner border of each uniformly colored area of a grid.

    Args:
        tile: The tile to draw into.
        cell_colors: The RGBA color of each grid cell, (rows, columns, 4).
        cell_size: The size of a grid cell in level-0 pixels.
    """
    packed_colors = np.pad(np.ascontiguousarray(cell_colors).view(np.uint32)[..., 0], 1)
    rows, columns = (
        np.clip(tile.get_pixel_centers(axis, _OUTLINE_WIDTH) // cell_size + 1, 0, length - 1).astype(int)
        for axis, length in enumerate(packed_colors.shape)
    )
    padded_colors = packed_colors[rows][:, columns]
    before = slice(None, -2 * _OUTLINE_WIDTH)
    middle = slice(_OUTLINE_WIDTH, -_OUTLINE_WIDTH)
    after = slice(2 * _OUTLINE_WIDTH, None)
    pixel_colors = padded_colors[middle, middle]
    is_border = np.zeros(tile.pixels.shape[:2], bool)
    for neighbors in ((before, middle), (after, middle), (middle, before), (middle, after)):
        is_border |= padded_colors[neighbors] != pixel_colors
    tile.pixels.view(np.uint32)[..., 0] = pixel_colors * is_border


def render_unreadable(tile: RasterTile, is_unreadable: Mask, cell_size: int) -> None:
    """Fill the true cells of a grid, whose cells span `cell_size` level-0 pixels, with black."""
    if is_unreadable.any():
        rows, columns = (
            (tile.get_pixel_centers(axis) // cell_size).astype(int).clip(0, length - 1)
            for axis, length in enumerate(is_unreadable.shape)
        )
        tile.pixels[is_unreadable[rows][:, columns]] = 0, 0, 0, 255


def render_grad_cams(tile: RasterTile, heatmaps: Mapping[Location, Pixels]) -> None:
    """Draw each square, single-channel heatmap at its location. Opacity increases with the value, from 0 to 255."""
    colors = colormaps[ATTENTION_COLORMAP](np.arange(256), bytes=True)
    colors[:, 3] = np.linspace(_MAX_GRAD_CAM_ALPHA / 4, _MAX_GRAD_CAM_ALPHA, 256)
    pixel_centers = tile.get_pixel_centers(0), tile.get_pixel_centers(1)
    for location, heatmap in heatmaps.items():
        tile_slices, heatmap_indices = [], []
        for centers, start in zip(pixel_centers, (location.y, location.x), strict=True):
            tile_slices.append(slice(*centers.searchsorted([start, start + location.size])))
            heatmap_indices.append(((centers[tile_slices[-1]] - start) * len(heatmap) / location.size).astype(int))
        tile.pixels[tile_slices[0], tile_slices[1]] = colors[heatmap[np.ix_(*heatmap_indices)]]
