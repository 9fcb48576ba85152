"""Active learning: select uncertain and diverse patches for a user to label."""

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.results.ranking import flag_possible_nuclei

_FULL_WEIGHT_STAINED_FRACTION = 0.1
"""A patch with less stain is down-weighted: a cell fragment at its edge is uncertain but uninformative."""
_MAX_UNIT_VECTOR_DISTANCE = 2.0
_MAX_GROUP_OFFSET = 0.35
"""From a patch's center to the mean of its grouped nuclei, in patches."""
_MIN_SINGLE_CELL_COUNT = 4


def select_reviewable_patches(patches: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a dataset's `patches` that show a cell group away from their edges, or several single cells.

    This leaves out blood with its leukocytes, and crushed cells, in which no nuclei are resolved. If there are no such
    rows, it returns those with any nucleus, or else all.
    """
    table = patches.reindex(columns=["group_y", "group_x", "nucleus_count"]).astype(float)
    offsets = (table[["group_y", "group_x"]] - patches[["y", "x"]].to_numpy()) / patches[["size"]].to_numpy() - 0.5
    is_centered = (np.abs(offsets) <= _MAX_GROUP_OFFSET).all(axis=1)
    has_single_cells = table["group_y"].isna() & ~(table["nucleus_count"] < _MIN_SINGLE_CELL_COUNT)
    masks = is_centered | has_single_cells, flag_possible_nuclei(patches)
    return next((patches[mask] for mask in masks if mask.any()), patches)


def rank_for_review(probabilities: Floats, embeddings: Floats, stained_fractions: Floats, count: int) -> list[int]:
    """Return the indices of up to `count` patches, in order of priority.

    Each step greedily selects the patch with the highest product of margin uncertainty and embedding distance to the
    nearest patch already selected.

    Args:
        probabilities: Class probabilities, (N, C).
        embeddings: Patch embeddings, (N, D).
        stained_fractions: The fraction of each patch that is stained, (N,).
        count: The maximum number of patches.
    """
    second_probabilities, top_probabilities = np.sort(probabilities, axis=1)[:, -2:].T
    weights = np.sqrt(np.minimum(stained_fractions / _FULL_WEIGHT_STAINED_FRACTION, 1))
    uncertainties = (1 - (top_probabilities - second_probabilities)) * weights
    centered = embeddings - embeddings.mean(axis=0)
    unit_vectors = centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-12)
    min_distances = np.full(len(uncertainties), _MAX_UNIT_VECTOR_DISTANCE)
    selected: list[int] = []
    for _ in range(min(count, len(uncertainties))):
        scores = uncertainties * min_distances
        scores[selected] = -1
        selected.append(int(scores.argmax()))
        min_distances = np.minimum(min_distances, np.linalg.norm(unit_vectors - unit_vectors[selected[-1]], axis=1))
    return selected
