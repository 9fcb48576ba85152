"""Find the labeled patches that a model contradicts without having trained on their patients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from thyroscope.evaluation.predictions import PATCH, get_targets_and_probabilities
from thyroscope.geometry import LOCATION_COLUMNS

_KEY_COLUMNS = ["slide", *LOCATION_COLUMNS]


def find_errors(predictions: pd.DataFrame, patches: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return the labeled `patches` that the patch rows of `predictions` misclassify, with their index.

    The added columns are `prediction`, and `margin`: its probability minus that of the label. The largest is first.
    """
    table = predictions.loc[predictions["level"] == PATCH].drop(columns=["patient", "label", "label_source"])
    labeled = patches.loc[patches["label"].isin(classes), [*_KEY_COLUMNS, "patient", "label", "label_source"]]
    table = labeled.join(table.drop_duplicates(_KEY_COLUMNS).set_index(_KEY_COLUMNS), on=_KEY_COLUMNS, how="inner")
    targets, probabilities = get_targets_and_probabilities(table, classes)
    errors = table[list(labeled)].assign(
        prediction=pd.array(np.array(classes)[probabilities.argmax(axis=1)], "str"),
        margin=probabilities.max(axis=1) - probabilities[np.arange(len(table)), targets],
    )
    return errors[errors["prediction"] != errors["label"]].sort_values("margin", ascending=False, kind="stable")


def rank_label_errors(predictions: pd.DataFrame, patches: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return `find_errors` for the out-of-fold rows of a model's stored `predictions`, which need cross-validation.

    A label that was copied from its slide is not a claim about the patch, so it is ranked after all others.
    """
    if predictions.empty:
        return pd.DataFrame()
    errors = find_errors(predictions[predictions["split"] == "patient"], patches, classes)
    return errors.sort_values("label_source", key=lambda sources: sources == "slide", kind="stable")
