from dataclasses import replace

import numpy as np
import pytest
import torch
from captum.attr import LayerAttribution, LayerGradCam
from torch import nn

import thyroscope
from tests.reference_layers import MeanAndMaxPooling
from tests.synthetic import PATCH_SIZE, create_background, create_texture
from thyroscope.models.config import Architecture
from thyroscope.models.grad_cam import compute_grad_cams
from thyroscope.models.network import Network

BLUE, RED = (40, 110, 200), (190, 40, 60)


def compute_captum_heatmap(module, layer, images, target):
    heatmap = LayerGradCam(module.eval(), layer).attribute(images, target, relu_attributions=True)
    heatmap = LayerAttribution.interpolate(heatmap, (PATCH_SIZE, PATCH_SIZE), "bilinear")[0, 0].detach()
    return (heatmap / heatmap.max().clamp(min=1e-30)).numpy()


@pytest.mark.parametrize("target", [0, 1])
def test_grad_cam_matches_captum_on_an_equivalent_sequential_network(dataset, tmp_path, target):
    model = thyroscope.train(dataset, tmp_path, arch="tcs-cnn", epochs=2, widths="8,16")
    network = model.network
    patch = create_background(PATCH_SIZE, PATCH_SIZE)
    patch[2:12, 2:12], patch[20:30, 20:30] = BLUE, RED
    layers = [
        layer for block in network.backbone.blocks for layer in (block.conv, block.norm, nn.ReLU(), nn.MaxPool2d(2))
    ]
    reference = nn.Sequential(*layers, MeanAndMaxPooling(), network.dense, network.patch_head)
    images = (torch.tensor(patch).permute(2, 0, 1)[None] / 255 - 0.7) * 4
    heatmap = thyroscope.grad_cam(model, patch, ["Benign", "6"][target])
    assert heatmap == pytest.approx(compute_captum_heatmap(reference, layers[-2], images, target), abs=1e-4)
    assert heatmap.max() == 1
    patches = [create_texture(PATCH_SIZE, PATCH_SIZE), patch, patch]
    batch = compute_grad_cams(model, network, patches, [None, model.classes[target], model.classes[1 - target]])
    assert batch[1] == pytest.approx(heatmap, abs=1e-4)
    assert batch[2] == pytest.approx(compute_captum_heatmap(reference, layers[-2], images, 1 - target), abs=1e-4)


@pytest.mark.parametrize(("label", "expected_center"), [("II", (7, 7)), ("VI", (25, 25))])
def test_grad_cam_peaks_on_the_stain_that_determines_the_class(model, label, expected_center):
    """The weights are constructed: where a trained network's map peaks depends on the seed and the CPU's rounding."""
    network = Network(Architecture(arch="tcs-cnn", widths=(2,), pooling="mean"), 2).eval()
    patch = create_background(PATCH_SIZE, PATCH_SIZE)
    patch[2:12, 2:12], patch[20:30, 20:30] = BLUE, RED
    # Channel 0 is blue minus red and channel 1 its negative. Each passes unchanged to one logit.
    blue_minus_red = torch.tensor([-1.0, 0, 1])[:, None, None].expand(3, 3, 3)
    network.backbone.blocks[0].conv.weight.data = torch.stack([blue_minus_red, -blue_minus_red])
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.eye_(layer.weight)
    heatmap = thyroscope.grad_cam(replace(model, network=network), patch, label)
    assert np.argwhere(heatmap > 0.99).mean(axis=0) + 0.5 == pytest.approx(expected_center, abs=0.5)


def test_grad_cam_matches_captum_on_a_timm_encoder(dataset, encoders, tmp_path):
    model = thyroscope.train(dataset, tmp_path, arch="tcs-cnn", epochs=2, encoder=encoders["cnn"])
    network = model.network
    patch = create_texture(PATCH_SIZE, PATCH_SIZE)
    reference = nn.Sequential(network.backbone, network.dense, network.patch_head)
    images = (torch.tensor(patch).permute(2, 0, 1)[None] / 255).requires_grad_()
    expected = [compute_captum_heatmap(reference, network.backbone.model.layer4, images, target) for target in (0, 1)]
    assert np.max(expected) == 1
    actual = [thyroscope.grad_cam(model, patch, name) for name in model.classes]
    assert np.array(actual) == pytest.approx(np.array(expected), abs=1e-4)
