import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import bootstrap

from thyroscope.evaluation.bootstrap import PatientCounts, bootstrap_metrics, compute_confidence_interval
from thyroscope.evaluation.metrics import METRIC_TITLES, compute_metrics
from thyroscope.evaluation.predictions import get_targets_and_probabilities
from thyroscope.evaluation.summary import Evaluation, compute_auc_difference

CLASSES = ("a", "b", "c")


def create_predictions(seed, patient_count=12, patches_per_patient=15, signal=1.0):
    """Return a rng predictions table whose errors are correlated within patches_per_patient patient."""
    rng = np.random.default_rng(seed)
    targets = rng.integers(3, size=patient_count * patches_per_patient)
    logits = signal * np.eye(3)[targets] + np.repeat(rng.normal(size=(patient_count, 3)), patches_per_patient, axis=0)
    table = pd.DataFrame(softmax(logits + rng.normal(size=logits.shape).round(), axis=1), columns=["p_a", "p_b", "p_c"])
    return table.assign(
        label=np.array(CLASSES)[targets], patient=np.repeat(np.arange(patient_count), patches_per_patient), slide="s"
    )


@given(st.integers(0, 99), st.lists(st.integers(0, 3), min_size=12, max_size=12).filter(any))
def test_weighted_metrics_match_repeated_patients(seed, weights):
    table = create_predictions(seed)
    repeated = table.loc[table.index.repeat(np.array(weights)[table["patient"]])]
    expected = compute_metrics(*get_targets_and_probabilities(repeated, CLASSES))
    actual = PatientCounts(table, CLASSES, pd.RangeIndex(12)).compute_metrics(np.array([weights], float))
    assert {name: actual[name][0] for name in METRIC_TITLES} == pytest.approx(
        {name: expected[name] for name in METRIC_TITLES}
    )


def test_confidence_interval_matches_scipy_patient_bootstrap():
    table = create_predictions(0, patient_count=30, patches_per_patient=200)
    targets, probabilities = get_targets_and_probabilities(table, CLASSES)
    patient_accuracies = (probabilities.argmax(axis=1) == targets).reshape(30, 200).mean(axis=1)
    expected = bootstrap([patient_accuracies], np.mean, method="percentile", rng=0).confidence_interval
    assert compute_confidence_interval(
        bootstrap_metrics(table, CLASSES, table["patient"])["accuracy"]
    ) == pytest.approx(expected, abs=0.004)


def test_paired_interval_detects_difference_when_unpaired_intervals_overlap():
    better, worse = create_predictions(1, signal=1.1), create_predictions(1, signal=1.0)
    unpaired_intervals = [
        compute_confidence_interval(bootstrap_metrics(table, CLASSES, table["patient"])["macro_auc"])
        for table in (better, worse)
    ]
    assert unpaired_intervals[0][0] < unpaired_intervals[1][1]
    assert compute_auc_difference(better, worse, CLASSES)["interval"][0] > 0


@pytest.mark.parametrize(
    ("seed", "signal", "expected_text"),
    [(0, 3, "model outperforms"), (0, 0.5, "does not outperform"), (2, 1.4, "not significantly")],
)
def test_baseline_comparison_reflects_sign_and_significance(seed, signal, expected_text):
    table = pd.concat(
        [
            create_predictions(seed, signal=signal).assign(level="patch"),
            create_predictions(0).assign(level="colour_baseline"),
        ]
    )
    evaluation = Evaluation(classes=CLASSES, predictions=table.assign(label_source="annotation"))
    assert expected_text in evaluation.to_dict()["verdict"]
