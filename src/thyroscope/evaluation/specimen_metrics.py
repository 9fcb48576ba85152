"""Specimen-level metrics of suggested categories, in which "needs review" is a separate outcome."""

from collections.abc import Sequence

import pandas as pd
from scipy.stats import binomtest
from sklearn.metrics import cohen_kappa_score

from thyroscope.classes import BETHESDA, NEEDS_REVIEW, get_benign_index, get_label_scale
from thyroscope.evaluation.metrics import Json


def estimate_proportion(successes: "pd.Series[bool]") -> Json:
    """Return the count, total and fraction of true values in `successes`, with a Clopper-Pearson 95% interval."""
    count = int(successes.sum())
    total = len(successes)
    interval = [float(bound) for bound in binomtest(count, total).proportion_ci()] if total else None
    return {"count": count, "of": total, "share": count / total if total else None, "interval": interval}


def compute_weighted_kappa(first: pd.Series, second: pd.Series, classes: Sequence[str]) -> float | None:
    """Return the quadratic-weighted kappa over pairs with both ratings in `classes`, or None if it is undefined."""
    is_rated = first.isin(classes) & second.isin(classes)
    if len({*first[is_rated], *second[is_rated]}) < 2:
        return None
    return float(cohen_kappa_score(first[is_rated], second[is_rated], labels=list(classes), weights="quadratic"))


def compute_specimen_metrics(specimens: pd.DataFrame, excluded: pd.DataFrame, classes: Sequence[str]) -> Json:
    """Compare suggested categories with cytology labels. A class more severe than benign is positive.

    Args:
        specimens: One row per specimen, with its `label` and suggested `category`.
        excluded: The same for specimens whose label is not in `classes`. They appear only in the contingency table.
        classes: The model's classes, from least to most severe.
    """
    labels = specimens["label"]
    predicted = specimens["category"]
    positive_classes = classes[get_benign_index(classes) + 1 :]
    is_positive = labels.isin(positive_classes)
    is_auto_classified = predicted != NEEDS_REVIEW
    is_flagged = predicted.isin([*positive_classes, NEEDS_REVIEW])
    combined = pd.concat([specimens, excluded])
    row_names = [name for name in (BETHESDA if len(excluded) else classes) if name in set(combined["label"])]
    return {
        "n": len(specimens),
        "table": _count_pairs(combined["label"], combined["category"], row_names, [*classes, NEEDS_REVIEW]),
        "decided": estimate_proportion(is_auto_classified),
        "right_of_decided": estimate_proportion((labels == predicted)[is_auto_classified]),
        "weighted_kappa": compute_weighted_kappa(labels, predicted, classes),
        "sensitivity": estimate_proportion(is_flagged[is_positive]),
        "sensitivity_without_review": estimate_proportion(predicted[is_positive].isin(positive_classes)),
        "specificity": estimate_proportion(~is_flagged[~is_positive]),
    }


def compute_histology_metrics(specimens: pd.DataFrame, is_malignant: "pd.Series[bool]", classes: Sequence[str]) -> Json:
    """Compare both the model's categories and the cytology labels of `specimens` with histology (`is_malignant`).

    A category more severe than benign is positive. Nondiagnostic and "needs review" specimens appear in the
    contingency table, but count toward neither sensitivity nor specificity.
    """
    scale = get_label_scale(classes)
    benign_index = get_benign_index(scale)
    histology = is_malignant.map({True: "malignant", False: "benign"})
    metrics = {}
    for rater, categories in (("model", specimens["category"]), ("cytology", specimens["label"])):
        is_diagnostic = categories.isin(scale[benign_index:])
        is_positive = categories.isin(scale[benign_index + 1 :])
        column_names = [name for name in (*scale, NEEDS_REVIEW) if name in {*classes, *categories}]
        metrics[rater] = {
            "table": _count_pairs(histology, categories, ["benign", "malignant"], column_names),
            "decided": estimate_proportion(is_diagnostic),
            "sensitivity": estimate_proportion(is_positive[is_diagnostic & is_malignant]),
            "specificity": estimate_proportion(~is_positive[is_diagnostic & ~is_malignant]),
        }
    return metrics


def _count_pairs(rows: pd.Series, columns: pd.Series, row_names: Sequence[str], column_names: Sequence[str]) -> Json:
    """Return the contingency table of two aligned series as `{row name: {column name: count}}`."""
    return {row: {name: int(((rows == row) & (columns == name)).sum()) for name in column_names} for row in row_names}
