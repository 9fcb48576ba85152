"""Give each cell group one class, from the predictions for the patches that hold its nuclei."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csr_array

from thyroscope.arrays import Indices
from thyroscope.classes import NONDIAGNOSTIC
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.qc.reliability import flag_reliable
from thyroscope.results.columns import get_probability_columns


def count_group_nuclei(cells: Cells, positions: Indices, patch_count: int) -> csr_array:
    """Return the (groups, patches) counts of nuclei. `positions` is the output of `locate_in_patches`."""
    group_numbers = cells.nuclei["group"].to_numpy()
    is_counted = (positions >= 0) & (group_numbers != NO_GROUP)
    indices = group_numbers[is_counted], positions[is_counted]
    return coo_array((np.ones(is_counted.sum()), indices), (len(cells.groups), patch_count)).tocsr()


def classify_groups(cells: Cells, patches: pd.DataFrame, counts: csr_array, classes: Sequence[str]) -> Cells:
    """Return `cells` with the group columns `label`, `p_<class>`, `uncertainty` and `reliable`.

    The probabilities are those of `patches`, averaged over the group's nuclei. They are NaN if no classified patch
    holds any. A group is `reliable` if most of its nuclei are in reliable patches. `counts` is the output of
    `count_group_nuclei`.
    """
    columns = get_probability_columns(classes)
    totals = counts.sum(axis=1)
    probabilities = counts @ patches[columns].to_numpy(np.float64) / np.where(totals, totals, np.nan)[:, None]
    # Nondiagnostic never outvotes another class.
    has_other_class = counts @ (patches["label"] != NONDIAGNOSTIC).to_numpy(np.float64) > 0
    is_excluded = has_other_class[:, None] & (np.array(classes) == NONDIAGNOSTIC)
    class_indices = np.where(is_excluded, -1, probabilities).argmax(axis=1)
    groups = cells.groups.assign(
        label=pd.Series(np.array(classes)[class_indices], dtype="str").where(totals > 0),
        **dict(zip(columns, probabilities.T, strict=True)),
        uncertainty=1 - probabilities[np.arange(len(probabilities)), class_indices],
        reliable=counts @ flag_reliable(patches).to_numpy(np.float64) > cells.groups["nucleus_count"] / 2,
    )
    return replace(cells, groups=groups)
