"""Train the cell detector on batches of random crops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from thyroscope.models.detector import DetectorNetwork, Screener
from thyroscope.models.network import convert_to_images
from thyroscope.nuclei.channels import MAP_STRIDE, SCREENING_DOWNSAMPLE, SCREENING_STRIDE, Channel
from thyroscope.nuclei.outlines import RAY_COUNT
from thyroscope.progress import Job, Progress
from thyroscope.slides.levels import resize_image
from thyroscope.training.detector_samples import TARGET_SCALE, UNKNOWN, DetectorSample
from thyroscope.training.optim import ConvMuon, create_warmup_cosine_scheduler

CROP_SIZE = 128
_SCREENER_CROP_SIZE = 192
_OUTLINES_PER_CROP = 12
# The standard deviation of the distance between a peak of the center map and its nucleus's center, in pixels.
_POINT_JITTER = 1.3
_SLIDE_EDGE_FRACTION = 0.15
_MUON_LR, _ADAMW_LR = 0.012, 3e-3
_CHANNEL_WEIGHTS = {
    Channel.CENTER: 10.0,
    Channel.CELL: 1.0,
    Channel.BLOOD: 0.5,
    Channel.ACELLULAR: 0.5,
}
_OUTLINE_WEIGHT = 0.25
# One false peak keeps a whole patch, so the screener is also trained on the maxima of blocks of this many map pixels.
_SCREENER_BLOCK_SIZE = 4


class SampleSource(NamedTuple):
    samples: Sequence[DetectorSample]
    crop_count: int
    """The number of crops that each batch takes from `samples`."""


def train_detector_network(
    network: DetectorNetwork | Screener,
    sources: Sequence[SampleSource],
    device: torch.device,
    *,
    step_count: int,
    lr_scale: float = 1.0,
    faded_fraction: float = 0.0,
    quality_weight: float = 3.0,
    seed: int = 0,
) -> Job[None]:
    """Train `network` in place on `device`, and leave it in eval mode. A detector's screener is trained separately.

    `faded_fraction` of the crops are faded. `quality_weight` is the loss weight of the blur and unfamiliarity maps.
    """
    rng = np.random.default_rng(seed)
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    stage = "Training the screener" if isinstance(network, Screener) else "Training the detector"
    crop_size = _SCREENER_CROP_SIZE if isinstance(network, Screener) else CROP_SIZE
    convolutions = dict.fromkeys(weight for weight in network.parameters() if weight.ndim == 4 and weight.shape[-1] > 1)
    optimizers = [
        ConvMuon(convolutions, lr_scale * _MUON_LR),
        torch.optim.AdamW([item for item in network.parameters() if item not in convolutions], lr_scale * _ADAMW_LR),
    ]
    schedulers = [create_warmup_cosine_scheduler(optimizer, step_count) for optimizer in optimizers]
    for step in range(step_count):
        crops = [
            _sample_crop(samples[index], crop_size, rng)
            for samples, crop_count in sources
            for index in rng.integers(len(samples), size=crop_count).tolist()
        ]
        if isinstance(network, Screener):
            size = crop_size // SCREENING_DOWNSAMPLE
            crops = [(resize_image(crop[0], size, size), *crop[1:]) for crop in crops]
        pixels, targets, outlines = [
            torch.from_numpy(np.stack(arrays)).to(device) for arrays in zip(*crops, strict=True)
        ]
        if faded_fraction:
            pixels = _fade_colors(pixels, faded_fraction, rng)
        network.zero_grad()
        _compute_loss(network, pixels, targets, outlines, rng, quality_weight).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        yield Progress(stage, step + 1, step_count)
    network.eval()


def _sample_crop(sample: DetectorSample, crop_size: int, rng: Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pixels, targets and outlines of a randomly flipped and transposed crop.

    The outlines are (_OUTLINES_PER_CROP, 2 + RAY_COUNT) centers and radii, padded with zeros.
    """
    size = crop_size // MAP_STRIDE
    top, left = rng.integers(np.maximum(np.subtract(sample.targets.shape[:2], size), 0) + 1)
    origin = MAP_STRIDE * np.array([top, left])
    pixels = sample.pixels[origin[0] : origin[0] + crop_size, origin[1] : origin[1] + crop_size]
    targets = sample.targets[top : top + size, left : left + size]
    if targets.shape[:2] != (size, size):
        padding = np.array([(0, size - targets.shape[0]), (0, size - targets.shape[1]), (0, 0)])
        pixels = np.pad(pixels, MAP_STRIDE * padding, "symmetric")
        targets = np.pad(targets, padding, constant_values=UNKNOWN)
    centers = sample.centers - origin
    is_inside = (np.abs(centers - crop_size / 2) < crop_size / 2 - 4).all(axis=1)
    if rng.random() < _SLIDE_EDGE_FRACTION:
        # Beyond the edge of a slide, the detector sees the background color.
        edge = rng.integers(size // 4, 7 * size // 8)
        pixels, targets = pixels.copy(), targets.copy()
        pixels[MAP_STRIDE * edge :] = np.percentile(sample.pixels[::8, ::8], 97, axis=(0, 1))
        targets[edge:] = 0
        is_inside &= centers[:, 0] < MAP_STRIDE * edge
    selected = rng.permutation(np.flatnonzero(is_inside))[:_OUTLINES_PER_CROP]
    centers, rays = centers[selected], np.arange(RAY_COUNT)
    for _ in range(rng.integers(4)):
        # A counterclockwise quarter turn maps (y, x) to (size - x, y).
        pixels, targets = np.rot90(pixels), np.rot90(targets)
        centers, rays = np.column_stack([crop_size - centers[:, 1], centers[:, 0]]), np.roll(rays, -RAY_COUNT // 4)
    if rng.random() < 0.5:
        pixels, targets = pixels[::-1], targets[::-1]
        centers, rays = np.column_stack([crop_size - centers[:, 0], centers[:, 1]]), np.roll(rays[::-1], 1)
    outlines = np.zeros((_OUTLINES_PER_CROP, 2 + RAY_COUNT), np.float32)
    outlines[: len(selected)] = np.column_stack([centers, sample.radii[selected][:, rays]])
    return pixels, targets, outlines


def _fade_colors(pixels: Tensor, fraction: float, rng: Generator) -> Tensor:
    """Return (B, H, W, 3) `pixels` with a random `fraction` of them paler and less saturated, as old stains are."""
    strengths = rng.random((3, len(pixels), 1, 1, 1), np.float32) * (rng.random((len(pixels), 1, 1, 1)) < fraction)
    desaturation, flare, thinning = torch.from_numpy(strengths).to(pixels.device)
    images = torch.lerp(pixels / 255, pixels.float().mean(dim=3, keepdim=True) / 255, 0.45 * desaturation)
    return 255 * torch.pow(images + 0.16 * flare * (1 - images), 1 - 0.35 * thinning)


def _compute_loss(
    network: DetectorNetwork | Screener,
    pixels: Tensor,
    targets: Tensor,
    outlines: Tensor,
    rng: Generator,
    quality_weight: float,
) -> Tensor:
    def sample_normal(std: float, *shape: int) -> Tensor:
        return torch.from_numpy(std * rng.standard_normal(shape, np.float32)).to(pixels.device)

    gammas = torch.exp(sample_normal(0.15, len(pixels), 1, 1, 1) + sample_normal(0.06, len(pixels), 3, 1, 1))
    images = (convert_to_images(pixels) ** gammas).contiguous(memory_format=torch.channels_last)
    channel_weights = images.new_tensor([_CHANNEL_WEIGHTS.get(channel, quality_weight) for channel in Channel])
    weights = ((targets != UNKNOWN) * channel_weights).permute(0, 3, 1, 2)
    expected_maps = (targets / TARGET_SCALE).clamp(max=1).permute(0, 3, 1, 2)
    if isinstance(network, Screener):
        return _compute_screening_loss(network(images), expected_maps, weights)
    logits, features = network(images)
    map_loss = functional.binary_cross_entropy_with_logits(logits, expected_maps, weights)
    expected_centers, expected_radii = outlines[..., :2], outlines[..., 2:]
    points = expected_centers + sample_normal(_POINT_JITTER, *expected_centers.shape)
    centers, initial_radii, radii = network.outline_head(images, features, points)
    errors = (centers - expected_centers).abs().mean(dim=2) + (initial_radii - expected_radii).abs().mean(dim=2)
    # The final radii start at the estimated center, so their targets shift with it.
    shifts = (expected_centers - centers.detach()) @ network.outline_head.directions.T
    errors = errors + (radii - expected_radii - shifts).abs().mean(dim=2)
    is_valid = expected_radii[..., 0] > 0
    outline_loss: Tensor = (errors * is_valid).sum() / is_valid.sum().clamp(min=1)
    return len(Channel) * map_loss + _OUTLINE_WEIGHT * outline_loss


def _compute_screening_loss(logits: Tensor, expected_maps: Tensor, weights: Tensor) -> Tensor:
    """Return the loss of a screener's `logits`. The other arguments are (B, len(Channel), H, W) at `MAP_STRIDE`."""
    step = SCREENING_STRIDE // MAP_STRIDE
    mean_weights = functional.avg_pool2d(weights, step)
    expected = functional.avg_pool2d(expected_maps * weights, step) / mean_weights.clamp(min=1e-6)
    is_known = weights[:, Channel.CENTER] > 0
    expected[:, Channel.CENTER] = functional.max_pool2d(expected_maps[:, Channel.CENTER] * is_known, step)
    map_loss = functional.binary_cross_entropy_with_logits(logits, expected, mean_weights)
    block_logits, expected_blocks, negated_weights = (
        functional.max_pool2d(maps[:, Channel.CENTER], _SCREENER_BLOCK_SIZE)
        for maps in (logits, expected, -mean_weights)
    )
    block_loss = functional.binary_cross_entropy_with_logits(block_logits, expected_blocks, -negated_weights)
    return len(Channel) * map_loss + 0.5 * block_loss
