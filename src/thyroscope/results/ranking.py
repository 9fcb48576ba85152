"""Select the patches and cell groups of a slide to show first in galleries and reports."""

from collections.abc import Sequence

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thyroscope.arrays import Indices
from thyroscope.classes import NONDIAGNOSTIC
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT
from thyroscope.qc.reliability import NOVELTY_THRESHOLD
from thyroscope.results.result import Result

GALLERY_SIZE = 100
_SUPPRESSION_RADIUS = 2
"""In patches. It is small, so that a large sheet of cells is represented by several patches."""
_SORT_COLUMNS = ["may_have_nuclei", "confidence", "stained"]
_TOP_GROUP_COUNT = 12


def flag_possible_nuclei(patches: pd.DataFrame) -> "pd.Series[bool]":
    """Return a mask of the `patches` whose `nucleus_count` is positive or unknown."""
    # The column is absent in format 1, and null for a dataset's slide on which the detector did not run.
    return patches.reindex(columns=["nucleus_count"])["nucleus_count"].fillna(1).astype(bool)


def select_top_patches(result: Result, count: int = GALLERY_SIZE) -> pd.DataFrame:
    """Return up to `count` of the most confident patches of `result`: those with nuclei first, most severe first.

    Classes are sampled round-robin. Patches without diagnostic cells, and then those without nuclei, only fill the
    remainder. Novel patches are excluded. The added columns are `confidence` and `similar`, the number of suppressed
    neighbors.
    """
    patches = result.get_patch_predictions()
    # Rounding lets the stained fraction break ties between similarly confident patches.
    confidences = (1 - patches["uncertainty"]).round(2)
    patches = patches.assign(confidence=confidences, may_have_nuclei=flag_possible_nuclei(patches))
    ranked = patches[patches["novelty"] <= NOVELTY_THRESHOLD].sort_values(_SORT_COLUMNS, ascending=False)
    tables = [_suppress_neighbors(group, count) for _, group in ranked.groupby(["label", "region"])]
    # The empty table supplies the columns if there are no patches.
    candidates = pd.concat([ranked[:0].assign(similar=0), *tables]).sort_values(_SORT_COLUMNS, ascending=False)
    keys = pd.DataFrame(
        {
            "lacks_nuclei": ~candidates["may_have_nuclei"],
            "is_nondiagnostic": candidates["label"] == NONDIAGNOSTIC,
            "round": candidates.groupby("label").cumcount(),
            "class_order": _compute_class_order(candidates["label"], result.manifest.layout.classes),
        }
    )
    # The best patch of each diagnostic class is never deferred, so that a detector miss cannot hide a class.
    keys["is_deferred"] = keys["lacks_nuclei"] & ((keys["round"] > 0) | keys["is_nondiagnostic"])
    selected = keys.sort_values(["is_deferred", "is_nondiagnostic", "round", "class_order"])[:count]
    order = selected.sort_values(["lacks_nuclei", "class_order", "round"]).index
    return candidates.loc[order].drop(columns="may_have_nuclei")


def select_top_groups(groups: pd.DataFrame, classes: Sequence[str] = (), count: int = _TOP_GROUP_COUNT) -> pd.DataFrame:
    """Return up to `count` rows of the table `Cells.groups`, most relevant first.

    If a model with `classes` has labeled the groups, the reliable and the unreliable groups of each class are sampled
    round-robin, and the most severe come first. Within a class, groups that count toward adequacy come first, by
    confidence. Unlabeled groups are ranked by their number of well-seen nuclei.
    """
    groups = groups.sort_values(["well_seen_count", "nucleus_count"], ascending=False)
    if "label" not in groups:
        return groups[:count]
    keys = pd.DataFrame(
        {
            "class_order": _compute_class_order(groups["label"], classes),
            "is_unreliable": ~groups["reliable"],
            "is_small": groups["well_seen_count"] < MIN_ADEQUATE_NUCLEUS_COUNT,
            "uncertainty": groups["uncertainty"].round(2),
        }
    ).sort_values(["is_small", "uncertainty"])
    strata = ["class_order", "is_unreliable"]
    keys["round"] = keys.groupby(strata, dropna=False).cumcount()
    return groups.loc[keys.sort_values(["round", *strata])[:count].sort_values([*strata, "round"]).index]


def _compute_class_order(labels: pd.Series, classes: Sequence[str]) -> pd.Series:
    """Return a sort key that puts the most severe of `labels` first. It is NaN for a missing label."""
    return labels.map({name: -index for index, name in enumerate(classes)})


def _suppress_neighbors(ranked: pd.DataFrame, count: int) -> pd.DataFrame:
    """Apply non-maximum suppression within each connected group, and return up to `count` rows.

    `ranked` holds the patches of one class and scan region, best first.
    """
    group_ids, grid_indices = _label_connected_patches(ranked)
    suppressed_counts: dict[int, int] = {}
    for index, (row, column) in enumerate(grid_indices.tolist()):
        if len(suppressed_counts) < count and (group_id := group_ids[row, column]):
            window = group_ids[
                max(0, row - _SUPPRESSION_RADIUS) : row + _SUPPRESSION_RADIUS + 1,
                max(0, column - _SUPPRESSION_RADIUS) : column + _SUPPRESSION_RADIUS + 1,
            ]
            suppressed_counts[index] = int((window == group_id).sum()) - 1
            window[window == group_id] = 0
    return ranked.iloc[list(suppressed_counts)].assign(similar=list(suppressed_counts.values()))


def _label_connected_patches(patches: pd.DataFrame) -> tuple[NDArray[np.int32], Indices]:
    """Label the 8-connected components of `patches`, which must belong to a single region.

    Returns:
        A (rows, columns) map of component numbers from 1, and the (N, 2) grid row and column of each patch.
    """
    grid_indices = patches[["y", "x"]].to_numpy() // patches[["size"]].to_numpy()
    occupancy = np.zeros(grid_indices.max(axis=0) + 1, np.uint8)
    occupancy[tuple(grid_indices.T)] = 1
    return np.asarray(cv2.connectedComponents(occupancy)[1]), grid_indices
