"""Join the outlines from all windows into cell groups, and measure each group."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from thyroscope.arrays import Indices
from thyroscope.nuclei.channels import AREA_STRIDE
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.parallel import get_reader_count, map_prefetched

MIN_GROUP_NUCLEUS_COUNT = 5
NO_GROUP = -1
# The traced outlines pass through pixel centers. Growing them by over half a pixel joins those of adjacent windows.
_GROWTH_UM = 0.8 * AREA_STRIDE * DETECTOR_MPP
_TOLERANCE_UM = 1.0
MIN_HOLE_AREA_UM2 = 1500.0
_POINTS_PER_QUERY = 50_000
_CHUNK_SIZE = 256

type Geometries = NDArray[np.object_]


def merge_outlines(vertices: NDArray[np.void], mpp: float) -> Geometries:
    """Return the disjoint x, y polygons that the `VERTEX_DTYPE` records of one scan region form."""
    if not len(vertices):
        return np.empty(0, object)
    # GEOS releases the GIL, so chunks run in parallel. They also bound the memory of the intermediate geometries.
    shell_rows = np.flatnonzero(vertices["starts_ring"] & ~vertices["is_hole"])
    pieces = _map_chunks(partial(_build_pieces, mpp), np.split(vertices, shell_rows[_CHUNK_SIZE::_CHUNK_SIZE]))
    pairs = shapely.STRtree(pieces).query(pieces, "intersects")
    _, labels = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (len(pieces),) * 2), directed=False)
    order = labels.argsort(kind="stable")
    components = np.split(pieces[order], np.flatnonzero(np.diff(labels[order])) + 1)
    return _map_chunks(partial(_join_pieces, mpp), batched(components, _CHUNK_SIZE))


def _map_chunks[Chunk](function: Callable[[Chunk], Geometries], chunks: Iterable[Chunk]) -> Geometries:
    return np.concatenate(list(map_prefetched(function, chunks, get_reader_count())))


def _build_pieces(mpp: float, vertices: NDArray[np.void]) -> Geometries:
    """Return a valid polygon for each traced outline, grown so that it overlaps those of adjacent windows."""
    coordinates = np.column_stack([vertices["x"], vertices["y"]])
    rings = shapely.linearrings(coordinates, indices=vertices["starts_ring"].cumsum() - 1)
    traced = shapely.polygons(rings, indices=(~vertices["is_hole"][vertices["starts_ring"]]).cumsum() - 1)
    return np.asarray(shapely.buffer(shapely.make_valid(traced), _GROWTH_UM / mpp, quad_segs=1))


def _join_pieces(mpp: float, components: Sequence[Geometries]) -> Geometries:
    """Return the simplified union of each of `components`, without its small holes."""
    polygons = shapely.get_parts([parts[0] if len(parts) == 1 else shapely.union_all(parts) for parts in components])
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    is_shell = np.diff(polygon_indices, prepend=-1) > 0
    is_kept = is_shell | (shapely.area(shapely.polygons(rings)) * mpp**2 >= MIN_HOLE_AREA_UM2)
    filled = shapely.polygons(rings[is_kept], indices=polygon_indices[is_kept])
    return np.asarray(shapely.simplify(filled, _TOLERANCE_UM / mpp))


def assign_nuclei(polygons: Geometries, y: NDArray[np.float32], x: NDArray[np.float32]) -> Indices:
    """Return the index of the largest of `polygons` that contains each point, or `NO_GROUP`."""
    assignments = np.full(len(y), NO_GROUP)
    # A small polygon can lie in a filled hole of a larger one, which is assigned last.
    order = shapely.area(polygons).argsort()
    for start in range(0, len(y), _POINTS_PER_QUERY):
        chunk = slice(start, start + _POINTS_PER_QUERY)
        points = np.asarray(shapely.points(x[chunk], y[chunk]))
        ranks, point_indices = shapely.STRtree(points).query(polygons[order], "intersects")
        assignments[start + point_indices] = order[ranks]
    return assignments


def measure_groups(nuclei: pd.DataFrame, polygons: Geometries, mpp: float) -> pd.DataFrame:
    """Return one row for each of `polygons`. The `group` of each of `nuclei` is an index into them."""
    points = nuclei[["y", "x"]].to_numpy(np.float64) * mpp
    tree = KDTree(points, balanced_tree=False)
    distances, neighbors = (values[:, 1] for values in tree.query(points, k=2, workers=get_reader_count()))
    radii = np.sqrt(nuclei["area_um2"].to_numpy() / np.pi)
    measured = ["area_um2", "elongation", "irregularity", "chromatin_density"]
    members = nuclei[["group", "plane", "well_seen", *measured]].assign(
        neighbor_distance=distances, crowding=(radii + radii[neighbors]) / distances
    )
    all_nuclei = members.groupby("group")
    well_seen = members[members["well_seen"]].groupby("group")
    centroids = shapely.get_coordinates(shapely.centroid(polygons))
    columns = {
        "plane": all_nuclei["plane"].quantile(interpolation="lower").astype(np.int64),
        "y": centroids[:, 1],
        "x": centroids[:, 0],
        "nucleus_count": all_nuclei.size(),
        "well_seen_count": all_nuclei["well_seen"].sum(),
        "area_um2": shapely.area(polygons) * mpp**2,
        "nuclear_area_um2": well_seen["area_um2"].mean(),
        "nuclear_area_cv": well_seen["area_um2"].std() / well_seen["area_um2"].mean(),
        "elongation": well_seen["elongation"].mean(),
        "irregularity": well_seen["irregularity"].mean(),
        "chromatin_density": well_seen["chromatin_density"].mean(),
        "neighbor_distance_um": all_nuclei["neighbor_distance"].median(),
        "crowding": all_nuclei["crowding"].median(),
        "geometry": polygons,
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(len(polygons)))
