"""Labeled images for training the cell detector, from the renderer or from annotated fields."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from thyroscope.arrays import Floats, Mask, Pixels
from thyroscope.nuclei.channels import MAP_STRIDE, Channel
from thyroscope.nuclei.outlines import RAY_COUNT, compute_relative_distances
from thyroscope.slides.levels import resize_image
from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.stains import StainName, sample_stain
from thyroscope.synthetic.tiles import draw_random_tile

TILE_SIZE = 256
TARGET_SCALE = 250
"""The stored value of a target of 1."""
UNKNOWN = 255
"""The stored value of a target that is not supervised."""
# Ranges of the standard deviation of the defocus, in pixels.
SHARP_SIGMAS = (0.35, 1.15)
BLURRED_SIGMAS = (2.4, 6.0)
_SOFT_SIGMAS = (1.15, 1.7)
_PLATEAU_LEVEL, _MIN_PEAK = 0.9, 0.5
_PAP_FRACTION = 0.27

type TileDrawer = Callable[[int, StainName, Generator], Canvas]
"""A function of `synthetic/tiles.py`."""


@dataclass(frozen=True)
class DetectorSample:
    """An image at `DETECTOR_MPP` with its targets."""

    pixels: Pixels
    """(H, W, 3), with even H and W."""
    targets: Pixels
    """(H / 2, W / 2, len(Channel)), from 0 to `TARGET_SCALE`, or `UNKNOWN`."""
    centers: Floats
    """(N, 2) y, x of the nuclei whose outlines are known."""
    radii: Floats
    """(N, RAY_COUNT)."""


def create_sample(
    pixels: Pixels, centers: Floats, radii: Floats, masks: dict[Channel, Mask] | None = None
) -> DetectorSample:
    """Return a sample in which `centers` and `radii` are all the nuclei.

    `masks` has full-resolution targets of other channels. Without one, a channel is known only inside the nuclei.
    """
    pixels = pixels[: len(pixels) // MAP_STRIDE * MAP_STRIDE, : pixels.shape[1] // MAP_STRIDE * MAP_STRIDE]
    height, width = (size // MAP_STRIDE for size in pixels.shape[:2])
    center_map = np.zeros((height, width), np.float32)
    for center, outline in zip(centers / MAP_STRIDE, radii / MAP_STRIDE, strict=True):
        window, distances = compute_relative_distances(center, outline, center_map.shape)
        # A small nucleus also reaches 1, although no pixel is at its center.
        peak = max(_PLATEAU_LEVEL * (1 - float(distances.min(initial=1))), _MIN_PEAK)
        np.maximum(center_map[window], np.minimum((1 - distances) / peak, 1), out=center_map[window])
    targets = np.full((height, width, len(Channel)), UNKNOWN, np.uint8)
    targets[center_map > 0] = 0
    targets[center_map > 0, Channel.CELL] = TARGET_SCALE
    targets[..., Channel.CENTER] = TARGET_SCALE * center_map
    targets[..., Channel.UNFAMILIAR] = 0
    for channel, mask in (masks or {}).items():
        scaled = mask[: len(pixels), : pixels.shape[1]] * np.uint8(TARGET_SCALE)
        targets[..., channel] = cv2.resize(scaled, (width, height), interpolation=cv2.INTER_AREA)
    return DetectorSample(pixels, targets, centers.astype(np.float32), radii.astype(np.float32))


def render_sample(
    rng: Generator, draw_tile: TileDrawer = draw_random_tile, unfamiliar_fraction: float = 0.2
) -> DetectorSample:
    """Return a tile of `TILE_SIZE` from `draw_tile`, with a random stain and random optics.

    With the probability `unfamiliar_fraction`, it is altered so that it does not resemble a smear.
    """
    stain_name: StainName = "pap" if rng.random() < _PAP_FRACTION else "romanowsky"
    canvas = draw_tile(TILE_SIZE, stain_name, rng)
    sigmas = (SHARP_SIGMAS, _SOFT_SIGMAS, BLURRED_SIGMAS)[rng.choice(3, p=[0.84, 0.09, 0.07])]
    optics = Optics.sample(rng, rng.uniform(*sigmas))
    pixels = optics.capture_image(sample_stain(stain_name, rng).compute_transmittance(canvas), rng)
    masks = {
        Channel.CELL: canvas.cell_mask,
        Channel.BLOOD: canvas.blood_mask,
        Channel.ACELLULAR: canvas.acellular_mask,
    }
    sample = create_sample(pixels, canvas.centers, canvas.radii, masks)
    has_edges = sample.targets[..., [Channel.CELL, Channel.BLOOD]].any(axis=2)
    sample.targets[..., Channel.BLURRED] = np.where(has_edges, TARGET_SCALE * (sigmas == BLURRED_SIGMAS), UNKNOWN)
    return _make_unfamiliar(sample, rng) if rng.random() < unfamiliar_fraction else sample


def _make_unfamiliar(sample: DetectorSample, rng: Generator) -> DetectorSample:
    """Return `sample` with impossible colors, at a wrong scale, or replaced by a pattern."""
    targets = sample.targets.copy()
    kind = rng.choice(["color", "enlarged", "reduced", "pattern"], p=[0.4, 0.2, 0.2, 0.2])
    if kind == "color":
        # Nuclei become green, brown or gray.
        channel_orders = [(0, 2, 1), (1, 2, 0), (2, 0, 1), (1, 1, 1)]
        pixels = sample.pixels[..., channel_orders[rng.integers(len(channel_orders))]]
        targets[..., Channel.UNFAMILIAR] = np.where(targets[..., Channel.CELL] > 0, TARGET_SCALE, UNKNOWN)
        targets[..., [Channel.BLOOD, Channel.ACELLULAR]] = UNKNOWN
        return replace(sample, pixels=pixels, targets=targets)
    is_material = targets[..., [Channel.CELL, Channel.BLOOD]].any(axis=2)
    image = np.dstack([sample.pixels, 255 * is_material.repeat(MAP_STRIDE, 0).repeat(MAP_STRIDE, 1).astype(np.uint8)])
    if kind == "pattern":
        image = _draw_pattern(rng)
    else:
        scale = rng.uniform(2.6, 4) if kind == "enlarged" else rng.uniform(0.2, 0.38)
        resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        image = np.pad(resized, [(0, TILE_SIZE), (0, TILE_SIZE), (0, 0)], "symmetric")[:TILE_SIZE, :TILE_SIZE]
    targets[:] = UNKNOWN
    targets[image[::MAP_STRIDE, ::MAP_STRIDE, 3] > 127, Channel.UNFAMILIAR] = TARGET_SCALE
    return DetectorSample(image[..., :3].astype(np.uint8), targets, np.empty((0, 2)), np.empty((0, RAY_COUNT)))


def _draw_pattern(rng: Generator) -> Pixels:
    """Return flat shapes or colored noise as (TILE_SIZE, TILE_SIZE, 4) RGB and a mask of what was drawn."""
    if rng.random() < 0.3:
        size = int(rng.integers(6, 128))
        image = resize_image(rng.integers(256, size=(size, size, 4), dtype=np.uint8), TILE_SIZE, TILE_SIZE)
        image[..., 3] = 255
        return image
    image = np.full((TILE_SIZE, TILE_SIZE, 4), (*rng.integers(225, 256, 3), 0), np.uint8)
    for _ in range(rng.integers(5, 40)):
        start = rng.integers(TILE_SIZE, size=2)
        stop = start + rng.integers(-50, 50, 2)
        color = (*rng.integers(220, size=3).tolist(), 255)
        if rng.random() < 0.5:
            cv2.rectangle(image, start.tolist(), stop.tolist(), color, cv2.FILLED)
        else:
            cv2.line(image, start.tolist(), stop.tolist(), color, int(rng.integers(1, 6)))
    return image
