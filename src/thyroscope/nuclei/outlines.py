"""A nuclear outline is a star-shaped polygon: a center, and a radius along each of `RAY_COUNT` fixed directions."""

import numpy as np
import shapely
from numpy.typing import NDArray

from thyroscope.arrays import Floats

DETECTOR_MPP = 0.5
"""The pixel size in µm at which the detector and the renderer work."""
RAY_COUNT = 24
RAY_ANGLES = np.linspace(0, 2 * np.pi, RAY_COUNT, endpoint=False)
RAY_DIRECTIONS = np.column_stack([np.sin(RAY_ANGLES), np.cos(RAY_ANGLES)])
"""(RAY_COUNT, 2) unit vectors in y, x."""


def compute_vertices(centers: Floats, radii: Floats) -> Floats:
    """Return the (N, RAY_COUNT, 2) y, x vertices for (N, 2) y, x `centers` and (N, RAY_COUNT) `radii`."""
    return np.asarray(centers[:, None] + radii[..., None] * RAY_DIRECTIONS)


def build_polygons(centers: Floats, radii: Floats) -> NDArray[np.object_]:
    """Return an (N,) array of shapely polygons in x, y. The arguments are those of `compute_vertices`."""
    return np.asarray(shapely.polygons(compute_vertices(centers, radii)[..., ::-1]))


def fit_radii(polygon: shapely.Polygon) -> tuple[Floats, Floats]:
    """Return the (2,) y, x centroid of an x, y `polygon`, and the (RAY_COUNT,) distances from it to the boundary."""
    center = shapely.get_coordinates(polygon.centroid)[0, ::-1]
    boundary = shapely.segmentize(polygon.exterior, polygon.length / (4 * RAY_COUNT))
    offsets = shapely.get_coordinates(boundary)[:, ::-1] - center
    return center, np.interp(RAY_ANGLES, np.arctan2(*offsets.T), np.hypot(*offsets.T), period=2 * np.pi)


def compute_relative_distances(
    center: Floats, radii: Floats, shape: tuple[int, ...], margin: float = 1.0
) -> tuple[tuple[slice, slice], Floats]:
    """Rasterize one outline in an image of `shape`, whose pixel (0, 0) is centered on (0.5, 0.5).

    Returns:
        The window that extends `margin` pixels past the outline, and each of its pixels' distance from `center` as a
        fraction of the radius in that direction. The window is empty if the outline is outside the image.
    """
    extent = float(radii.max()) + margin
    rows, columns = (
        slice(min(max(int(coordinate - extent), 0), size), min(max(int(coordinate + extent) + 1, 0), size))
        for coordinate, size in zip(center.tolist(), shape, strict=False)
    )
    y = np.arange(rows.start, rows.stop)[:, None] + (0.5 - center[0])
    x = np.arange(columns.start, columns.stop) + (0.5 - center[1])
    angles = np.arctan2(-y, -x) + np.pi
    limits = np.interp(angles, np.append(RAY_ANGLES, 2 * np.pi), np.append(radii, radii[0]))
    return (rows, columns), (np.hypot(y, x) / limits).astype(np.float32)
