import copy

import pytest
import torch

from thyroscope.training.optim import (
    ConvMuon,
    create_paper_optimizer,
    create_plateau_scheduler,
    create_warmup_cosine_scheduler,
)


@pytest.fixture
def optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)


@pytest.mark.parametrize("shape", [(64, 3, 3, 3), (32, 32, 3, 3)])
def test_muon_step_has_the_gradients_singular_vectors_with_equal_singular_values(shape):
    torch.manual_seed(0)
    initial_weight = torch.randn(shape)
    weight = torch.nn.Parameter(initial_weight.clone())
    weight.grad = (torch.randn(shape).flatten(1) * torch.linspace(1, 20, initial_weight[0].numel())).view(shape)
    ConvMuon([weight], lr=0.1).step()
    update = (initial_weight - weight.detach()).flatten(1)
    assert update.norm().item() == pytest.approx(0.1 * initial_weight.norm().item(), rel=1e-4)
    left_vectors, _, right_vectors = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    singular_values = left_vectors.T @ update @ right_vectors.T / update.norm() * min(update.shape) ** 0.5
    assert singular_values.numpy() == pytest.approx(torch.diag(singular_values.diag()).numpy(), abs=1e-3)
    assert singular_values.diag().numpy() == pytest.approx(1, abs=0.35)


def test_learning_rate_rises_linearly_and_anneals_to_zero(optimizer):
    scheduler = create_warmup_cosine_scheduler(optimizer, 600)
    learning_rates = []
    for _ in range(600):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [learning_rates[step] for step in (49, 100, 350, 599)] == pytest.approx([0.5, 1, 0.5, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("recalls", "expected"),
    [([5, 5, 4], 1), ([5, 5, 4, 5], 0.5), ([5, 4, 4, 6, 6, 6], 1), ([5, 4, 4, 4, 4, 4, 4], 0.25)],
)
def test_learning_rate_halves_after_three_epochs_without_a_higher_recall(optimizer, recalls, expected):
    scheduler = create_plateau_scheduler(optimizer)
    for recall in recalls:
        scheduler.step(recall)
    assert optimizer.param_groups[0]["lr"] == expected


def test_paper_optimizer_is_adam_on_the_loss_plus_l2_of_the_dense_weights():
    torch.manual_seed(0)
    actual = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(2, 1))
    expected = copy.deepcopy(actual)
    images = torch.randn(4, 1, 3, 3)
    optimizer = create_paper_optimizer(actual, actual[0], 1)
    adam = torch.optim.Adam(expected.parameters(), 1e-4)
    for _ in range(5):
        optimizer.zero_grad()
        (1e-4 * actual(images).square().mean()).backward()
        optimizer.step()
        adam.zero_grad()
        (1e-4 * expected(images).square().mean() + 1e-4 * expected[2].weight.square().sum()).backward()
        adam.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)
