import numpy as np
import pytest
import torch

from thyroscope.training.losses import compute_class_weights, compute_partial_label_loss


def test_loss_is_cross_entropy_and_an_upper_bound_allows_every_less_severe_class():
    logits = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([0, 1, 2, 3, 2, 1])
    weights = torch.tensor([0.5, 1, 2, 4])
    exact_loss, bounded_loss = (
        compute_partial_label_loss(logits, targets, torch.full((6,), is_exact), weights) for is_exact in (True, False)
    )
    torch.testing.assert_close(
        exact_loss, torch.nn.functional.cross_entropy(logits, targets, weights, reduction="none").mean()
    )
    torch.testing.assert_close(bounded_loss, -logits.softmax(dim=1).cumsum(dim=1)[range(6), targets].log().mean())


def test_class_weights_are_inversely_proportional_to_class_counts():
    assert compute_class_weights(np.array([0] * 6 + [2] * 2), 3).tolist() == pytest.approx([8 / 12, 0, 8 / 4])
