import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from thyroscope.models.config import TrainConfig
from thyroscope.models.network import BagHead, Network


def test_paper_recipe_has_the_layer_shapes_of_the_paper():
    network = Network(TrainConfig.from_options(arch="tcs-cnn", recipe="paper").architecture, 4).fold_batch_norms()
    shapes = [tuple(tensor.shape) for name, tensor in network.named_parameters() if name.endswith("weight")]
    convolution_shapes = [(64, 3, 3, 3), (64, 64, 3, 3), (128, 64, 3, 3), (256, 128, 3, 3), (512, 256, 3, 3)]
    assert shapes == [*convolution_shapes, (512, 512), (256, 512), (4, 256)]


@given(st.lists(st.integers(1, 16), min_size=1, max_size=5), st.integers(0, 99))
def test_bag_head_matches_the_gated_attention_formula_for_any_padding_order_or_batch(bag_sizes, seed):
    torch.manual_seed(seed)
    head = BagHead(4).eval().requires_grad_(False)
    embeddings = 3 * torch.randn(sum(bag_sizes), 256)
    logits, attention, *_ = head(embeddings, bag_sizes)
    v, u, w, weight, bias = (parameter.numpy() for parameter in head.parameters())
    for bag_index, rows in enumerate(np.split(np.arange(sum(bag_sizes)), np.cumsum(bag_sizes)[:-1])):
        rows = np.random.default_rng(seed).permutation(rows)
        bag_embeddings = embeddings.numpy()[rows]
        expected_attention = softmax((np.tanh(bag_embeddings @ v.T) * expit(bag_embeddings @ u.T)) @ w[0])
        assert attention.numpy()[rows] == pytest.approx(expected_attention, abs=1e-5)
        assert logits[bag_index].numpy() == pytest.approx(
            weight @ (expected_attention @ bag_embeddings) + bias, abs=1e-4
        )
