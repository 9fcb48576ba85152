import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from thyroscope.backends.precision import flag_unstable_predictions


@given(st.lists(st.tuples(st.floats(-4, 4), st.floats(0, 1)), min_size=2, max_size=6), st.floats(0.001, 0.5))
def test_stable_prediction_is_unchanged_by_any_error_within_the_bounds(pairs, error):
    logits, perturbations = np.array(pairs).T * [[1], [error]]
    error_bounds = torch.tensor(1.001 * np.abs(perturbations[:, None] - perturbations) + 1e-12).fill_diagonal_(0)
    if not flag_unstable_predictions(torch.tensor(logits[None]), error_bounds):
        assert (logits + perturbations).argmax() == logits.argmax()
        assert np.abs(softmax(logits + perturbations) - softmax(logits)).max() <= 0.01
