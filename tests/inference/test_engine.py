from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from tests.reference_layers import MeanAndMaxPooling
from tests.synthetic import create_texture
from thyroscope.backends.workers import get_torch_thread_count
from thyroscope.inference.engine import InferenceEngine
from thyroscope.models.config import Architecture
from thyroscope.models.network import Network

CPU = torch.device("cpu")


def test_engine_matches_a_sequential_conv_norm_relu_pool_network(model):
    network = model.network
    layers = [
        layer for block in network.backbone.blocks for layer in (block.conv, block.norm, nn.ReLU(), nn.MaxPool2d(2))
    ]
    reference = nn.Sequential(*layers, MeanAndMaxPooling(), network.dense, network.patch_head)
    pixels = np.random.default_rng(0).integers(256, size=(5, 64, 64, 3), dtype=np.uint8)
    images = torch.tensor((pixels.transpose(0, 3, 1, 2) / 255 - 0.7) * 4).float().contiguous()
    expected = reference.eval()(images).detach().numpy()
    actual = InferenceEngine(network, CPU).predict_bags([list(pixels)]).patch_logits
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_running_prediction_does_not_change_the_thread_count_of_other_threads():
    thread_count = torch.get_num_threads()
    engine = InferenceEngine(Network(Architecture(widths=(4,)), 2), CPU)
    with (
        closing(engine.map(lambda _: torch.get_num_threads(), range(100))) as worker_thread_counts,
        ThreadPoolExecutor() as pool,
    ):
        assert {next(worker_thread_counts) for _ in range(20)} == {1}
        assert pool.submit(get_torch_thread_count).result() == thread_count


def test_features_that_overflow_fp16_are_recomputed_in_fp32():
    torch.manual_seed(0)
    network = Network(Architecture(widths=(4, 4), has_norms=False), 2)
    for convolution in network.backbone.get_convolutions():
        convolution.weight.data *= 1000
    patches = [create_texture(32, 32, seed) for seed in (10, 11)]
    fp16_features, fp32_features = (
        InferenceEngine(network, CPU, precision=precision).encode(patches) for precision in ("fp16", "fp32")
    )
    assert fp32_features.max() > np.finfo(np.float16).max.item()
    assert torch.equal(fp16_features, fp32_features)
