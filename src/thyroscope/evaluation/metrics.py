"""Classification metrics. Throughout, `targets` is (N,) class indices and `probabilities` is (N, C)."""

from typing import Any, TypedDict

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

from thyroscope.arrays import Floats, Indices, Mask

type Json = dict[str, Any]

METRIC_TITLES = {
    "accuracy": "accuracy",
    "macro_precision": "precision",
    "macro_recall": "recall",
    "macro_f1": "F1",
    "macro_auc": "AUC",
    "ece": "ECE",
}
CALIBRATION_BINS = 15
# Without a lower bound, a small validation set with no errors would drive the temperature to zero.
_TEMPERATURE_RANGE = (0.5, 20.0)


class Metrics(TypedDict):
    n: int
    accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float
    macro_auc: float | None
    ece: float


def compute_metrics(targets: Indices, probabilities: Floats) -> Metrics:
    """Return the overall metrics.

    Precision, recall and F1 are averaged over the classes that occur or are predicted. The one-vs-rest AUC is
    averaged over the classes that occur, and is None if only one does.
    """
    predicted = probabilities.argmax(axis=1)
    precision, recall, f1, _ = precision_recall_fscore_support(targets, predicted, average="macro", zero_division=0)
    present = np.unique(targets)
    aucs = [roc_auc_score(targets == index, probabilities[:, index]) for index in present if len(present) > 1]
    return Metrics(
        n=len(targets),
        accuracy=float((predicted == targets).mean()),
        macro_precision=float(precision),
        macro_recall=float(recall),
        macro_f1=float(f1),
        macro_auc=float(np.mean(aucs)) if aucs else None,
        ece=compute_calibration_error(predicted == targets, probabilities.max(axis=1)),
    )


def compute_class_metrics(targets: Indices, probabilities: Floats) -> list[dict[str, float | None]]:
    """Return the one-vs-rest metrics of each class. A metric that is undefined for a class is None."""
    labels = range(probabilities.shape[1])
    columns = precision_recall_fscore_support(
        targets, probabilities.argmax(axis=1), labels=labels, average=None, zero_division=0
    )
    class_metrics = []
    for index, (precision, recall, f1, count) in enumerate(zip(*columns, strict=True)):
        is_positive = targets == index
        has_both_outcomes = 0 < count < len(targets)
        class_metrics.append(
            {
                "n": int(count),
                "precision": float(precision),
                "recall": float(recall) if count else None,
                "f1": float(f1) if count else None,
                "auc": float(roc_auc_score(is_positive, probabilities[:, index])) if has_both_outcomes else None,
                "average_precision": float(average_precision_score(is_positive, probabilities[:, index]))
                if has_both_outcomes
                else None,
            }
        )
    return class_metrics


def compute_confusion_matrix(targets: Indices, probabilities: Floats) -> Indices:
    """Return (C, C) counts, with targets in rows and predictions in columns."""
    class_count = probabilities.shape[1]
    flat_indices = targets * class_count + probabilities.argmax(axis=1)
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_risk_coverage(targets: Indices, probabilities: Floats) -> tuple[Floats, Floats]:
    """Return the coverage and the error rate of the covered rows at each confidence threshold, highest first."""
    _, threshold_indices, counts = np.unique(-probabilities.max(axis=1), return_inverse=True, return_counts=True)
    error_counts = np.bincount(threshold_indices, probabilities.argmax(axis=1) != targets)
    return counts.cumsum() / len(targets), error_counts.cumsum() / counts.cumsum()


def compute_calibration_error(is_correct: Mask, confidence: Floats) -> float:
    """Return the expected calibration error (ECE) over equal-width bins of `confidence`."""
    gaps, _ = np.histogram(confidence, CALIBRATION_BINS, (0, 1), weights=confidence - is_correct)
    return float(np.abs(gaps).sum() / len(is_correct))


def fit_temperature(targets: Indices, logits: Floats) -> float:
    """Return the divisor of the (N, C) `logits` that minimizes the negative log-likelihood of `targets`."""

    def compute_nll(temperature: float) -> float:
        return float(-log_softmax(logits / temperature, axis=1)[np.arange(len(targets)), targets].mean())

    return float(minimize_scalar(compute_nll, bounds=_TEMPERATURE_RANGE, method="bounded").x)
