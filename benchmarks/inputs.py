"""Synthetic slides and networks, shared by the benchmarks of Thyroscope and of its peers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import tifffile
from torch import Tensor, nn

from thyroscope.arrays import Indices
from thyroscope.classes import DEFAULT_CLASSES
from thyroscope.models.color_baseline import ColorBaseline
from thyroscope.models.config import Architecture, TrainConfig
from thyroscope.models.model import Model, ModelManifest
from thyroscope.models.network import Network
from thyroscope.models.wsinfer import build_wsinfer_files, serialize_torchscript
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.results.decision import SlideRule
from thyroscope.synthetic.smears import draw_smear

MPP = 0.5
TILE_SIZE = 256
PIXELS_PER_GROUP = 1_100_000


def write_smear(path: Path, field_paths: Sequence[Path], height: int, width: int, seed: int) -> Indices:
    """Write a JPEG SVS of noisy background with discs cropped from the cytology images at `field_paths`.

    Returns:
        The y, x and radius of each disc in pixels, (N, 3).
    """
    rng = np.random.default_rng(seed)
    pixels = rng.integers(236, 242, (height, width, 3), np.uint8)
    discs = []
    for _ in range(height * width // PIXELS_PER_GROUP):
        radius = int(np.clip(rng.lognormal(4.9, 0.7), 30, 460))
        field = cv2.imread(str(field_paths[rng.choice(len(field_paths))]), cv2.IMREAD_COLOR_RGB)
        # Crop where the green channel is darkest, which is the most cellular area.
        green = cv2.blur(field[..., 1], (radius, radius))[radius:-radius, radius:-radius]
        top, left = np.unravel_index(green.argmin(), green.shape)
        crop = field[top : top + 2 * radius, left : left + 2 * radius]
        y, x = rng.integers(radius, (height - radius, width - radius))
        mask = np.hypot(*np.ogrid[-radius:radius, -radius:radius]) < radius
        pixels[y - radius : y + radius, x - radius : x + radius][mask] = crop[mask]
        discs.append((y, x, radius))
    description = _format_svs_description(height, width)
    jpeg_options: dict[str, Any] = {"compression": "jpeg", "compressionargs": {"level": 80}}
    tile_shape = TILE_SIZE, TILE_SIZE
    with tifffile.TiffWriter(path) as writer:
        # In an SVS, the second image is an untiled thumbnail.
        for downsample, tile in ((1, tile_shape), (32, None), (4, tile_shape), (16, tile_shape)):
            level = cv2.resize(pixels, (width // downsample, height // downsample), interpolation=cv2.INTER_AREA)
            writer.write(level, tile=tile, description=description, metadata=None, **jpeg_options)
    return np.array(discs)


def write_repeating_slide(path: Path, height: int, width: int, grid_size: int = 4, seed: int = 0) -> None:
    """Write an SVS of any size by repeating a pattern, whose tiles are each compressed only once.

    The pattern is a `grid_size` × `grid_size` grid with eight synthetic groups and their blood in its first 4 × 4.
    """
    smear = draw_smear([["II", "", "VI", ""], ["", "I", "", "II"]] * 2, seed).pixels
    background = draw_smear([[""]], seed, has_blood=False).pixels
    pattern = np.tile(background, (grid_size, grid_size, 1))
    pattern[: len(smear), : len(smear)] = smear
    write_pattern_slide(path, pattern, height, width)


def write_pattern_slide(path: Path, pattern: np.ndarray, height: int, width: int) -> None:
    """Write an SVS that repeats the square RGB `pattern`."""
    description = _format_svs_description(height, width)
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in (1, 4, 16, 64):
            scaled = cv2.resize(pattern, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
            repeat_count = np.lcm(len(scaled), TILE_SIZE) // len(scaled)
            scaled = np.tile(scaled, (repeat_count, repeat_count, 1))
            offsets = range(0, len(scaled), TILE_SIZE)
            encoded = [
                [imagecodecs.jpeg8_encode(scaled[y : y + TILE_SIZE, x : x + TILE_SIZE], 70) for x in offsets]
                for y in offsets
            ]
            shape = height // downsample, width // downsample, 3
            rows, columns = (range(math.ceil(size / TILE_SIZE)) for size in shape[:2])
            writer.write(
                (encoded[row % len(encoded)][column % len(encoded)] for row in rows for column in columns),
                shape=shape,
                dtype="uint8",
                tile=(TILE_SIZE, TILE_SIZE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                description=description,
                metadata=None,
            )
            if downsample == 1:
                writer.write(pattern[::8, ::8], description=description, metadata=None)


def _format_svs_description(height: int, width: int) -> str:
    return f"Aperio Image Library\n{width}x{height}|AppMag = 20|MPP = {MPP}"


def create_untrained_model() -> Model:
    """Return the default network with random weights. It has no int8 weights, so a CPU runs it in fp32."""
    config = TrainConfig(architecture=Architecture(has_slide_head=True))
    network = Network(config.architecture, len(DEFAULT_CLASSES))
    manifest = ModelManifest(
        inputs="untrained",
        dataset="none",
        classes=DEFAULT_CLASSES,
        tiling=TilingConfig(mpp=MPP, drops_blood=True),
        training=config,
        temperatures=None,
        slide_rule=SlideRule.from_validation([], 0, config.sensitivity),
        roles={},
        knows_patients=False,
        used_slides=(),
        inherited_patients=(),
        history=[],
        colour_baseline=ColorBaseline(seen=[], weights=[], biases=[]),
    )
    return Model(manifest, network.eval(), pd.DataFrame())


class GlobalPooling(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self._pool_features = backbone.pool_features

    def forward(self, feature_maps: Tensor) -> Tensor:
        return self._pool_features(feature_maps)


def create_sequential_network(network: Network) -> nn.Sequential:
    """Return the backbone and patch head of `network` as standard PyTorch layers, which share its weights."""
    layers = [
        layer for block in network.backbone.blocks for layer in (block.conv, block.norm, nn.ReLU(), nn.MaxPool2d(2))
    ]
    return nn.Sequential(*layers, GlobalPooling(network.backbone), network.dense, network.patch_head)


def export_for_peers(model: Model, directory: Path) -> Path:
    """Write `model` to `directory` as TorchScript with a WSInfer config.json, and return the TorchScript path."""
    (directory / "config.json").write_bytes(build_wsinfer_files(model, None)["config.json"])
    module = create_sequential_network(model.network.fold_batch_norms()).eval()
    path = directory / "tcs-cnn.pt"
    path.write_bytes(serialize_torchscript(module, model.manifest.tiling.patch_size))
    return path
