import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta

from thyroscope.evaluation.specimen_metrics import compute_histology_metrics, compute_specimen_metrics

CLASSES = ("I", "II", "IV", "VI")
REVIEW = "needs review"
# Each pair is a specimen's label and its predicted category.
CLASSIFIED_PAIRS = [("II", "II")] * 4 + [("VI", "VI")] * 3 + [("VI", "II"), ("IV", "VI")]
SPECIMENS = pd.DataFrame([*CLASSIFIED_PAIRS, ("VI", REVIEW), ("II", REVIEW)], columns=["label", "category"])
EXCLUDED_SPECIMENS = pd.DataFrame([("III", "IV")], columns=["label", "category"])


def test_specimen_metrics_match_their_formulas():
    metrics = compute_specimen_metrics(SPECIMENS, EXCLUDED_SPECIMENS, CLASSES)
    assert list(metrics["table"]) == ["II", "III", "IV", "VI"]
    assert metrics["table"]["VI"] == {"I": 0, "II": 1, "IV": 0, "VI": 3, REVIEW: 1}
    assert metrics["decided"]["share"] == 9 / 11
    assert metrics["sensitivity_without_review"]["count"] == 4
    assert metrics["sensitivity"]["interval"] == pytest.approx([beta.ppf(0.025, 5, 2), beta.ppf(0.975, 6, 1)])
    targets = np.array([CLASSES.index(label) for label, _ in CLASSIFIED_PAIRS])
    predictions = np.array([CLASSES.index(category) for _, category in CLASSIFIED_PAIRS])
    expected_kappa = 1 - np.square(targets - predictions).mean() / np.square(targets[:, None] - predictions).mean()
    assert metrics["weighted_kappa"] == pytest.approx(expected_kappa)


def test_histology_metrics_count_model_and_cytology_separately():
    specimens = pd.concat([SPECIMENS, EXCLUDED_SPECIMENS], ignore_index=True)
    metrics = compute_histology_metrics(specimens, specimens["label"] == "VI", CLASSES)
    sensitivity = metrics["model"]["sensitivity"]
    specificity = metrics["cytology"]["specificity"]
    assert (sensitivity["count"], sensitivity["of"]) == (3, 4)
    assert (specificity["count"], specificity["of"]) == (5, 7)
