"""The predictions table, from which every metric and plot is computed. It has one row per labeled item.

Columns: `level`, `slide`, `patient`, the location, `label`, `label_source`, `p_<class>` and the uncertainties.
Rows predicted during training also have `split` and `fold`. Specimen rows have `category`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats, Indices
from thyroscope.datasets.labels import encode_labels
from thyroscope.results.columns import get_probability_columns

PATCH, BAG, SLIDE, COLOR_BASELINE = LEVELS = "patch", "bag", "slide", "colour_baseline"
"""The values of `level`."""
TEST_SPLIT = "held out"
"""The `split` of the final model's predictions on its test set."""


def get_targets_and_probabilities(table: pd.DataFrame, classes: Sequence[str]) -> tuple[Indices, Floats]:
    """Return the (N,) class indices and the (N, C) probabilities of `table`."""
    return encode_labels(table["label"], classes), table[get_probability_columns(classes)].to_numpy(np.float64)


def split_by_level(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of each level that occurs in `table`, in the order of `LEVELS`."""
    return {level: rows for level in LEVELS if len(rows := table[table["level"] == level])}
