"""Assemble the records of all of a slide's windows into its `Cells`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial import KDTree

from thyroscope.arrays import Indices
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT, CellSummary
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.groups import (
    MIN_GROUP_NUCLEUS_COUNT,
    NO_GROUP,
    Geometries,
    assign_nuclei,
    measure_groups,
    merge_outlines,
)
from thyroscope.nuclei.morphometry import SHAPE_COLUMNS
from thyroscope.nuclei.records import AREA_NAMES, QUALITY_FLAGS, CellRecords

# Two detections are one nucleus if their centers are closer than this fraction of their mean radius.
_MAX_DUPLICATE_DISTANCE = 0.85
_SEARCH_RADIUS_UM = 6.0
# A clump of red cells can pass for a group, but its nuclei then have a lower median score than this.
_MIN_GROUP_SCORE = 0.77
_COPIED_COLUMNS = ["region", "plane", "y", "x", *SHAPE_COLUMNS, "chromatin_density", "score", *QUALITY_FLAGS]


def assemble_cells(records: CellRecords, mpps: Sequence[float], detector_fingerprint: str) -> Cells:
    """Return the cells of a slide whose scan regions have the pixel sizes `mpps`, in any order of `records`."""
    rows = np.concatenate([_select_unique_nuclei(records.nuclei, region, mpp) for region, mpp in enumerate(mpps)])
    nuclei = pd.DataFrame({name: records.nuclei[name][rows] for name in _COPIED_COLUMNS}, copy=False)
    nuclei.insert(4, "group", np.full(len(nuclei), NO_GROUP, np.int32))
    polygons_by_region: list[Geometries] = []
    for region, mpp in enumerate(mpps):
        is_in_region = (nuclei["region"] == region).to_numpy()
        y, x = (nuclei[name].to_numpy()[is_in_region] for name in ("y", "x"))
        indices, polygons = _find_groups(y, x, records.vertices[records.vertices["region"] == region], mpp)
        offset = sum(map(len, polygons_by_region))
        nuclei.loc[is_in_region, "group"] = np.where(indices == NO_GROUP, NO_GROUP, indices + offset).astype(np.int32)
        polygons_by_region.append(polygons)
    is_grouped = nuclei["group"] != NO_GROUP
    nuclei["unfamiliar"] |= is_grouped & (nuclei.groupby("group")["score"].transform("median") < _MIN_GROUP_SCORE)
    nuclei["well_seen"] = ~nuclei[QUALITY_FLAGS].any(axis=1)
    tables: list[pd.DataFrame] = []
    for region, (mpp, polygons) in enumerate(zip(mpps, polygons_by_region, strict=True)):
        members = nuclei[is_grouped & (nuclei["region"] == region)]
        table = measure_groups(members.assign(group=members["group"] - sum(map(len, tables))), polygons, mpp)
        tables.append(table.assign(region=region)[["region", *table]])
    groups = pd.concat(tables, ignore_index=True).reset_index(names="group")
    summary = CellSummary(
        detector=detector_fingerprint,
        mpp=max(mpps),
        nucleus_count=len(nuclei),
        well_seen_count=int(nuclei["well_seen"].sum()),
        group_count=len(groups),
        adequate_group_count=int((groups["well_seen_count"] >= MIN_ADEQUATE_NUCLEUS_COUNT).sum()),
        doubtful_count=int(records.totals["doubtful_count"].sum()),
        **{f"{name}_area_mm2": records.totals[name].sum() / 1e6 for name in AREA_NAMES},
    )
    return Cells(nuclei, groups, records.nuclei["radii"][rows], summary)


def _select_unique_nuclei(nuclei: NDArray[np.void], region: int, mpp: float) -> Indices:
    """Return the rows of `nuclei` in `region`, sorted by y and x, with one row for each nucleus."""
    rows = np.flatnonzero(nuclei["region"] == region)
    rows = rows[np.lexsort((nuclei["x"][rows], nuclei["y"][rows]))]
    points = np.column_stack([nuclei["y"][rows], nuclei["x"][rows]]).astype(np.float64) * mpp
    first, second = KDTree(points, balanced_tree=False).query_pairs(_SEARCH_RADIUS_UM, output_type="ndarray").T
    radii = np.sqrt(nuclei["area_um2"][rows] / np.pi)
    distances = np.linalg.norm(points[first] - points[second], axis=1)
    is_duplicate = distances < _MAX_DUPLICATE_DISTANCE * (radii[first] + radii[second]) / 2
    priorities = nuclei["score"][rows] + nuclei["is_in_window"][rows]
    return np.delete(rows, np.where(priorities[first] >= priorities[second], second, first)[is_duplicate])


def _find_groups(
    y: NDArray[np.float32], x: NDArray[np.float32], vertices: NDArray[np.void], mpp: float
) -> tuple[Indices, Geometries]:
    """Return the group index of each nucleus at `y`, `x`, and the groups' outlines, ordered by their first nuclei."""
    polygons = merge_outlines(vertices, mpp)
    assignments = assign_nuclei(polygons, y, x)
    counts = np.bincount(assignments + 1, minlength=len(polygons) + 1)[1:]
    selected = pd.unique(assignments[assignments != NO_GROUP])
    selected = selected[counts[selected] >= MIN_GROUP_NUCLEUS_COUNT]
    renumbered = np.full(len(polygons) + 1, NO_GROUP)
    renumbered[selected] = np.arange(len(selected))
    return renumbered[assignments], polygons[selected]
