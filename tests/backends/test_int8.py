import numpy as np
import pytest
import torch

from tests.synthetic import create_texture
from thyroscope.backends.int8 import ERROR_BOUNDS_KEY, ActivationStats, Int8Cnn, has_fast_int8, quantize_weights
from thyroscope.inference.engine import InferenceEngine
from thyroscope.models.config import Architecture
from thyroscope.models.network import Network, convert_to_images

CPU = torch.device("cpu")
needs_vnni = pytest.mark.skipif(not has_fast_int8(), reason="this CPU has no VNNI")


def create_pale_patches(count, patch_size):
    return torch.from_numpy(
        np.stack([160 + create_texture(patch_size, patch_size, seed) // 4 for seed in range(count)])
    )


def create_quantized_network(patch_size, has_norms=True):
    """Return a network and its int8 tensors, calibrated on all but the first 8 of `create_pale_patches`."""
    torch.manual_seed(0)
    network = Network(Architecture(widths=(16, 24, 32), has_norms=has_norms), 3).fold_batch_norms().move_to(CPU)
    stats = ActivationStats(network.backbone)
    stats.update(create_pale_patches(64, patch_size)[8:])
    return network, quantize_weights(stats)


@needs_vnni
@pytest.mark.parametrize(("patch_size", "has_norms"), [(64, True), (75, False)])
@torch.no_grad()
def test_int8_features_match_pytorch_on_patches_outside_the_calibration_set(patch_size, has_norms):
    network, tensors = create_quantized_network(patch_size, has_norms)
    pixels = create_pale_patches(8, patch_size)
    expected = network.backbone(convert_to_images(pixels))
    actual = Int8Cnn(network.backbone, tensors, patch_size)(pixels)
    in_range = actual.isfinite().all(dim=1)
    assert in_range.sum() >= 6
    assert actual[in_range] == pytest.approx(expected[in_range].numpy(), abs=0.005 * float(expected.max()))


@needs_vnni
def test_out_of_range_and_unstable_patches_fall_back_to_fp32():
    network, tensors = create_quantized_network(64)
    bag = [create_pale_patches(1, 64)[0].numpy(), np.zeros((64, 64, 3), np.uint8)]
    fp32_features = InferenceEngine(network, CPU).encode(bag)
    stable_features, unstable_features = (
        InferenceEngine(
            network, CPU, precision="auto", int8=tensors | {ERROR_BOUNDS_KEY: torch.full((3, 3), error)}
        ).encode(bag)
        for error in (0.0, 99.0)
    )
    assert [torch.equal(*pair) for pair in zip(stable_features, fp32_features, strict=True)] == [False, True]
    assert torch.equal(unstable_features, fp32_features)
