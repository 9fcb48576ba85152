"""Lay embeddings out in two dimensions, and measure what they separate by."""

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from thyroscope.arrays import Floats, Indices
from thyroscope.embeddings.index import normalize_rows

MIN_POINT_COUNT = 4
_PERPLEXITY = 30
_ITERATION_COUNT = 500
_COMPONENT_COUNT = 32
_NEIGHBOR_COUNT = 10
_MAX_SEPARATION_POINTS = 3000


def compute_layout(embeddings: Floats) -> Floats:
    """Return seeded (N, 2) t-SNE coordinates from 0 to 1 for at least `MIN_POINT_COUNT` `embeddings`."""
    centered = normalize_rows(embeddings) - normalize_rows(embeddings).mean(axis=0)
    if not centered.std() > 1e-6:
        return np.full((len(embeddings), 2), 0.5)
    components = centered @ np.linalg.eigh(centered.T @ centered)[1][:, -_COMPONENT_COUNT:]
    perplexity = min(_PERPLEXITY, (len(embeddings) - 1) / 3)
    points = TSNE(perplexity=perplexity, max_iter=_ITERATION_COUNT, random_state=0).fit_transform(components)
    return np.asarray((points - points.min(axis=0)) / np.ptp(points, axis=0).clip(1e-12), np.float64)


def measure_separation(embeddings: Floats, values: pd.Series, patients: pd.Series) -> float | None:
    """Return how much more often than by chance a point's nearest neighbors of other patients share its value.

    As with Cohen's kappa, 0 is chance and 1 is perfect. It is None if other patients cannot both share and differ.
    """
    rows = np.flatnonzero(values.notna())
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_SEPARATION_POINTS]
    value_codes, patient_codes = (pd.factorize(column.iloc[rows])[0] for column in (values, patients))
    is_other, is_equal = patient_codes[:, None] != patient_codes, value_codes[:, None] == value_codes
    if not ((is_other & is_equal).any() and (is_other & ~is_equal).any()):
        return None
    vectors = normalize_rows(embeddings[rows])
    count = min(_NEIGHBOR_COUNT, int(is_other.sum(axis=1).min()))
    neighbors = np.argpartition(np.where(is_other, -vectors @ vectors.T, np.inf), count - 1, axis=1)[:, :count]
    observed = np.take_along_axis(is_equal, neighbors, axis=1).mean()
    expected = ((is_other & is_equal).sum(axis=1) / is_other.sum(axis=1)).mean()
    return float((observed - expected) / (1 - expected))


def select_mosaic_rows(points: Floats, side: int) -> tuple[Indices, Indices]:
    """Return the row nearest the center of each occupied cell of a `side` × `side` grid, and the cells' (x, y)."""
    cells = np.minimum(points * side, side - 1).astype(np.int64)
    order = np.argsort(np.linalg.norm(points * side - cells - 0.5, axis=1), kind="stable")
    rows = order[np.unique(cells[order] @ (side, 1), return_index=True)[1]]
    return rows, cells[rows]
