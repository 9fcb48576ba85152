import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from thyroscope.models.color_baseline import ColorBaseline


@pytest.mark.parametrize("class_indices", [[1, 3], [0, 1, 3]])
def test_stored_coefficients_reproduce_scikit_learn_probabilities(class_indices):
    rng = np.random.default_rng(0)
    targets = rng.choice(class_indices, 100)
    statistics = rng.normal(100, 20, (100, 5)) + 10 * targets[:, None]
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced")).fit(statistics, targets)
    probabilities = softmax(ColorBaseline.fit(statistics, targets).compute_logits(statistics, "abcd"), axis=1)
    assert probabilities[:, class_indices] == pytest.approx(pipeline.predict_proba(statistics))
