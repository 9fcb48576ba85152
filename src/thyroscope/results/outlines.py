"""Outlines of the connected components of grid cells, in time linear in the grid size."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from thyroscope.arrays import Indices

# An edge is a cell and a direction (east, south, west, north), with the cell on its right.
# These are the row and column of the edge's end vertex, relative to the cell's top left corner.
_END_OFFSETS = np.array([(0, 1), (1, 1), (1, 0), (0, 0)])


def trace_outlines(rows: Indices, columns: Indices) -> tuple[Indices, list[list[slice]]]:
    """Return one valid polygon for each 4-connected component of the cells at `rows` and `columns`.

    The result is an array of (row, column) vertices, and each polygon's closed rings as slices of it, exterior first.
    """
    origin = np.array([rows.min(), columns.min()]) - 1
    mask = np.zeros((rows.max() - origin[0] + 2, columns.max() - origin[1] + 2), bool)
    mask[rows - origin[0], columns - origin[1]] = True
    label_image, component_count = ndimage.label(mask)
    components = label_image.ravel()
    width = mask.shape[1]
    cells, directions, successors = _link_edges(components, width)
    is_corner = (directions[successors] != directions).tolist()

    polygons: list[list[slice]] = [[] for _ in range(component_count)]
    corner_edges: list[int] = []
    next_edges = successors.tolist()
    # Edges are in raster order, so the first ring of a component is its exterior.
    for first_edge, component in enumerate(components[cells].tolist()):
        if next_edges[first_edge] < 0:
            continue
        edge = first_edge
        ring_start = len(corner_edges)
        while (next_edge := next_edges[edge]) >= 0:
            if is_corner[edge]:
                corner_edges.append(edge)
            next_edges[edge] = -1  # Visited.
            edge = next_edge
        corner_edges.append(corner_edges[ring_start])
        polygons[component - 1].append(slice(ring_start, len(corner_edges)))
    corners = np.array(corner_edges)
    return np.column_stack(np.divmod(cells[corners], width)) + _END_OFFSETS[directions[corners]] + origin, polygons


def _link_edges(components: NDArray[np.int32], width: int) -> tuple[Indices, Indices, Indices]:
    """Return each boundary edge's cell, direction and successor, for a flattened label image with an empty border."""
    steps = np.array([1, width, -1, -width])
    left_steps = np.roll(steps, 1)
    foreground_cells = np.flatnonzero(components)
    cell_indices, directions = np.nonzero(components[foreground_cells[:, None] + left_steps] == 0)
    cells = foreground_cells[cell_indices]
    ahead = cells + steps[directions]
    diagonal = ahead + left_steps[directions]
    # Turning left where a component touches itself at a corner gives two rings, not one that is self-intersecting.
    turns_left = components[diagonal] == components[cells]
    continues = components[ahead] == components[cells]
    next_cells = np.select([turns_left, continues], [diagonal, ahead], cells)
    next_directions = (directions + np.select([turns_left, continues], [-1, 0], 1)) % 4
    return cells, directions, np.searchsorted(4 * cells + directions, 4 * next_cells + next_directions)
