"""Find, move, insert and delete the vertices of an annotation's geometry. Points are (x, y)."""

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

type Vertex = tuple[float, float]

_SNAP_TOLERANCE = 1e-6
_MIN_RING_LENGTH = 4


def find_vertex(geometry: BaseGeometry, point: Vertex, tolerance: float) -> Vertex | None:
    """Return the nearest vertex within `tolerance` of `point`."""
    vertices = shapely.get_coordinates(geometry)
    distances = np.hypot(*(vertices - point).T)
    x, y = vertices[distances.argmin()].tolist()
    return (x, y) if distances.min() <= tolerance else None


def insert_vertex(geometry: BaseGeometry, point: Vertex, tolerance: float) -> tuple[BaseGeometry, Vertex] | None:
    """Return `geometry` with a vertex on the edge within `tolerance` of `point`, and that vertex."""
    polygons = [part for part in shapely.get_parts(geometry) if part.area]
    edges = shapely.MultiPolygon(polygons).boundary if polygons else geometry
    connection = shapely.shortest_line(edges, shapely.Point(point))
    if connection.length > tolerance:
        return None
    x, y = connection.coords[0]
    return shapely.snap(geometry, shapely.Point(x, y), _SNAP_TOLERANCE), (x, y)


def move_vertex(geometry: BaseGeometry, vertex: Vertex, target: Vertex) -> BaseGeometry:
    return shapely.transform(geometry, lambda xy: np.where((xy == vertex).all(axis=1, keepdims=True), target, xy))


def delete_vertex(geometry: BaseGeometry, vertex: Vertex) -> BaseGeometry:
    """Return a polygonal `geometry` without `vertex`. A triangle, and any other geometry, is returned unchanged."""
    for ring in shapely.get_rings(shapely.get_parts(geometry)):
        vertices = [(x, y) for x, y in shapely.get_coordinates(ring).tolist()]
        if vertex in vertices and len(vertices) > _MIN_RING_LENGTH:
            merged = move_vertex(geometry, vertex, vertices[vertices.index(vertex) + 1])
            return shapely.remove_repeated_points(merged)
    return geometry
