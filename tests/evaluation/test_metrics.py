import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from thyroscope.evaluation.metrics import (
    compute_calibration_error,
    compute_class_metrics,
    compute_confusion_matrix,
    compute_metrics,
    compute_risk_coverage,
    fit_temperature,
)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    targets = rng.choice(4, 200, p=[0.5, 0.3, 0.1, 0.1])
    probabilities = softmax(rng.normal(size=(200, 4)) + np.eye(4)[targets], axis=1)
    report = metrics.classification_report(targets, probabilities.argmax(axis=1), output_dict=True)
    actual = compute_metrics(targets, probabilities)
    assert [actual[f"macro_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(
        [report["macro avg"][name] for name in ("precision", "recall", "f1-score")]
    )
    assert actual["accuracy"] == pytest.approx(report["accuracy"])
    assert actual["macro_auc"] == pytest.approx(metrics.roc_auc_score(targets, probabilities, multi_class="ovr"))
    assert np.array_equal(
        compute_confusion_matrix(targets, probabilities),
        metrics.confusion_matrix(targets, probabilities.argmax(axis=1)),
    )
    average_precisions = metrics.average_precision_score(np.eye(4)[targets], probabilities, average=None)
    for index, class_metrics in enumerate(compute_class_metrics(targets, probabilities)):
        expected = [
            *(report[str(index)][name] for name in ("precision", "recall", "f1-score", "support")),
            average_precisions[index],
        ]
        assert [
            class_metrics[name] for name in ("precision", "recall", "f1", "n", "average_precision")
        ] == pytest.approx(expected)


def test_risk_coverage_matches_worked_example():
    class_0_probabilities = np.array([0.9, 0.6, 0.9, 0.2])
    coverage, error_rates = compute_risk_coverage(
        np.array([0, 1, 1, 1]), np.column_stack([class_0_probabilities, 1 - class_0_probabilities])
    )
    assert (coverage.tolist(), error_rates.tolist()) == ([0.5, 0.75, 1], [1 / 2, 1 / 3, 2 / 4])


def test_auc_is_none_for_single_class():
    assert compute_metrics(np.zeros(2, int), np.array([[0.9, 0.1], [0.4, 0.6]]))["macro_auc"] is None


def test_calibration_error_matches_worked_example():
    is_correct, confidence = np.array([True, False, True, True]), np.array([0.9, 0.9, 0.55, 1.0])
    assert compute_calibration_error(is_correct, confidence) == pytest.approx((2 * 0.4 + 0.45 + 0) / 4)


def test_fit_temperature_recovers_logit_scale():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (20_000, 3))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(targets, 3 * logits) == pytest.approx(3, rel=0.05)
