"""Train the detector that ships in the package.

    python -m scripts.train_detector SOURCE_DIRECTORY src/thyroscope/nuclei/detector.safetensors

SOURCE_DIRECTORY has the subdirectories that `scripts/detector_sources.py` names. The prepared photographs and each
round's weights are cached there, so delete those files after changing the code.
"""

import argparse
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from scripts.detector_sources import LOADERS, measure_density
from thyroscope.backends.device import select_device
from thyroscope.models.detector import DetectorNetwork
from thyroscope.models.network import convert_to_images
from thyroscope.nuclei.channels import MAP_STRIDE, Channel
from thyroscope.progress import Progress, run_job
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.tiles import draw_blood_tile, draw_dispersed_tile, draw_random_tile
from thyroscope.training.detector import SampleSource, train_detector_network
from thyroscope.training.detector_samples import (
    BLURRED_SIGMAS,
    TARGET_SCALE,
    TILE_SIZE,
    UNKNOWN,
    DetectorSample,
    render_sample,
)

# The number of crops from each source in a batch.
_RENDERED_CROP_COUNT = 12
_PHOTOGRAPH_CROP_COUNTS = {("cric",): 2, ("zhang",): 1, ("mmdb", "chula", "mpidb"): 1}
_PHOTOGRAPH_CROP_SIZE = 192
_UNCHANGED_FRACTION = 0.35
_MISTAKE_CROP_SIZE = 176
_MIN_MISTAKE_PROBABILITY = 0.45


class Round(NamedTuple):
    """A training run on newly rendered tiles, which starts from the weights of the previous round."""

    step_count: int
    tile_count: int
    photographed_blood_fraction: float
    blood_tile_fraction: float = 0.0
    dispersed_tile_fraction: float = 0.0
    mistake_crop_count: int = 0
    """The number of crops per batch that are centered on red cells that the previous round took for nuclei."""
    faded_fraction: float = 0.0
    unfamiliar_fraction: float = 0.06
    quality_weight: float = 0.3
    lr_scale: float = 1.0
    blend: float = 1.0
    """The fraction of this round's weights in a weighted mean with those of the previous round."""


ROUNDS = (
    Round(step_count=9000, tile_count=8000, photographed_blood_fraction=0.2),
    Round(
        step_count=6000,
        tile_count=7000,
        photographed_blood_fraction=0.3,
        blood_tile_fraction=0.25,
        mistake_crop_count=3,
        faded_fraction=0.35,
        lr_scale=0.6,
    ),
    # Until this round, the blur and unfamiliarity maps have too little weight to be learned well.
    Round(
        step_count=2500,
        tile_count=3500,
        photographed_blood_fraction=0.3,
        blood_tile_fraction=0.15,
        dispersed_tile_fraction=0.14,
        mistake_crop_count=2,
        faded_fraction=0.35,
        unfamiliar_fraction=0.2,
        quality_weight=3.0,
        lr_scale=0.35,
        blend=0.8,
    ),
)

# The screener is trained last, from random weights, on batches that are this many times larger.
_SCREENER_BATCH_SCALE = 2
SCREENER_ROUND = Round(
    step_count=14_000,
    tile_count=12_000,
    photographed_blood_fraction=0.3,
    blood_tile_fraction=0.3,
    dispersed_tile_fraction=0.05,
    mistake_crop_count=2,
    faded_fraction=0.35,
    unfamiliar_fraction=0.1,
    quality_weight=2.0,
)

_blood_amounts: list[np.ndarray] = []


def load_sources(directory: Path) -> dict[str, list[DetectorSample]]:
    """Return the samples of each dataset, which are cached in `directory`."""
    cache_path = directory / "samples.pickle"
    if not cache_path.exists():
        cache_path.write_bytes(pickle.dumps({name: list(load(directory / name)) for name, load in LOADERS.items()}))
    return pickle.loads(cache_path.read_bytes())


def extract_blood_amount(sample: DetectorSample) -> np.ndarray:
    """Return the amount of red cells in a photograph, with its nucleated cells erased."""
    density = measure_density(sample.pixels).sum(axis=2)
    is_blood_or_background = (sample.targets[..., Channel.CENTER] == 0).astype(np.float32)
    weights = cv2.GaussianBlur(cv2.resize(is_blood_or_background, density.shape[::-1]), (0, 0), 2)
    amount = density * weights**3
    return (amount / max(np.percentile(amount, 92), 0.1) - 0.08).clip(0, 1.6)


def initialize_worker(blood_amounts: list[np.ndarray]) -> None:
    cv2.setNumThreads(0)
    threadpool_limits(1)
    _blood_amounts[:] = blood_amounts


def render_seeded_sample(settings: Round, seed: int) -> DetectorSample:
    rng = np.random.default_rng(seed)
    draw = rng.random()
    if draw < settings.photographed_blood_fraction:
        scale = rng.uniform(0.7, 1.05)
        amount = cv2.resize(_blood_amounts[rng.integers(len(_blood_amounts))], None, fx=scale, fy=scale)
        draw_tile = partial(draw_random_tile, blood=np.pad(amount, (0, TILE_SIZE), "symmetric")[:TILE_SIZE, :TILE_SIZE])
    elif draw < settings.photographed_blood_fraction + settings.dispersed_tile_fraction:
        draw_tile = draw_dispersed_tile
    else:
        draw_tile = draw_random_tile if draw < 1 - settings.blood_tile_fraction else draw_blood_tile
    return render_sample(rng, draw_tile, settings.unfamiliar_fraction)


def crop_sample(sample: DetectorSample, map_point: np.ndarray, crop_size: int) -> DetectorSample:
    """Return a square of `crop_size` pixels around the y, x `map_point` of the targets, moved to lie inside them."""
    size = crop_size // MAP_STRIDE
    top, left = origin = np.minimum(map_point - size // 2, np.subtract(sample.targets.shape[:2], size)).clip(0)
    return DetectorSample(
        sample.pixels[MAP_STRIDE * top : MAP_STRIDE * (top + size), MAP_STRIDE * left : MAP_STRIDE * (left + size)],
        sample.targets[top : top + size, left : left + size],
        sample.centers - MAP_STRIDE * origin,
        sample.radii,
    )


def augment_photograph(sample: DetectorSample, seed: int) -> DetectorSample:
    """Return a crop of `sample`, usually around a nucleus. Most get a random stain strength and random optics."""
    rng = np.random.default_rng(seed)
    background = np.percentile(sample.pixels[::4, ::4], 97, axis=(0, 1))
    is_pale = np.percentile(sample.pixels[::4, ::4] / background, 5) > 0.45
    peaks = np.argwhere(sample.targets[..., Channel.CENTER] == TARGET_SCALE)
    center = rng.choice(peaks) if len(peaks) and rng.random() < 0.8 else rng.integers(sample.targets.shape[:2])
    sample = crop_sample(sample, center, _PHOTOGRAPH_CROP_SIZE)
    if rng.random() < _UNCHANGED_FRACTION:
        return sample
    transmittance = (sample.pixels / background).clip(0, 1).astype(np.float32)
    transmittance **= rng.uniform(0.9, 2.6) if is_pale else rng.uniform(0.7, 1.3)
    is_blurred = rng.random() < 0.07
    optics = Optics.sample(rng, rng.uniform(*BLURRED_SIGMAS) if is_blurred else 0.3)
    targets = sample.targets.copy()
    is_stained = transmittance[::MAP_STRIDE, ::MAP_STRIDE].min(axis=2) < 0.7
    targets[..., Channel.BLURRED] = np.where(is_stained, TARGET_SCALE * is_blurred, UNKNOWN)
    return replace(sample, pixels=optics.capture_image(transmittance, rng), targets=targets)


def build_sources(photographs: dict[str, list[DetectorSample]], settings: Round, first_seed: int) -> list[SampleSource]:
    """Return the rendered tiles, followed by the crops of each kind of photograph."""
    blood_amounts = [
        extract_blood_amount(sample) for name in ("mmdb", "chula", "mpidb") for sample in photographs[name]
    ]
    with ProcessPoolExecutor(initializer=initialize_worker, initargs=(blood_amounts,)) as pool:
        seeds = range(first_seed, first_seed + settings.tile_count)
        tiles = list(pool.map(partial(render_seeded_sample, settings), seeds, chunksize=50))
        sources = [SampleSource(tiles, _RENDERED_CROP_COUNT - settings.mistake_crop_count)]
        for names, crop_count in _PHOTOGRAPH_CROP_COUNTS.items():
            originals = [sample for name in names for sample in photographs[name]]
            repeated = originals * (settings.tile_count * crop_count // 5 // len(originals) + 1)
            sources.append(SampleSource(list(pool.map(augment_photograph, repeated, seeds, chunksize=20)), crop_count))
    return sources


@torch.no_grad()
def crop_mistakes(
    network: DetectorNetwork, tiles: Sequence[DetectorSample], device: torch.device
) -> list[DetectorSample]:
    """Return a crop of each of `tiles` in which `network` finds a nucleus in the blood, around the most confident."""
    crops = []
    network.move_to(device).eval()
    for tile in tiles:
        is_blood = (tile.targets[..., Channel.BLOOD] == TARGET_SCALE) & (tile.targets[..., Channel.CELL] == 0)
        if is_blood.any():
            logits, _ = network(convert_to_images(torch.tensor(tile.pixels[None], device=device)))
            mistakes = logits[0, Channel.CENTER].sigmoid().cpu().numpy() * is_blood
            if mistakes.max() > _MIN_MISTAKE_PROBABILITY:
                crops.append(crop_sample(tile, np.argwhere(mistakes == mistakes.max())[0], _MISTAKE_CROP_SIZE))
    return crops


def train_round(network: DetectorNetwork, round_index: int, source_directory: Path, device: torch.device) -> None:
    """Run one of `ROUNDS`, or `SCREENER_ROUND` if `round_index` follows the last of them."""
    settings, start_time = (*ROUNDS, SCREENER_ROUND)[round_index], time.monotonic()

    def print_progress(event: object) -> None:
        if isinstance(event, Progress) and event.done % 200 == 1:
            print(f"Round {round_index + 1}, step {event.done}: {time.monotonic() - start_time:.0f} s", flush=True)

    first_seed = sum(previous.tile_count for previous in ROUNDS[:round_index])
    sources = build_sources(load_sources(source_directory), settings, first_seed)
    if settings.mistake_crop_count:
        mistakes = crop_mistakes(network, sources[0].samples, device)
        print(f"Tiles with a mistake: {len(mistakes)}", flush=True)
        sources.append(SampleSource(mistakes, settings.mistake_crop_count))
    if settings is SCREENER_ROUND:
        sources = [SampleSource(samples, _SCREENER_BATCH_SCALE * crop_count) for samples, crop_count in sources]
    job = train_detector_network(
        network.screener if settings is SCREENER_ROUND else network,
        sources,
        device,
        step_count=settings.step_count,
        lr_scale=settings.lr_scale,
        faded_fraction=settings.faded_fraction,
        quality_weight=settings.quality_weight,
        seed=round_index,
    )
    run_job(job, print_progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device = run_job(select_device(arguments.device)).torch
    torch.manual_seed(0)
    network = DetectorNetwork()
    for round_index, settings in enumerate((*ROUNDS, SCREENER_ROUND)):
        previous = {name: tensor.clone() for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
        round_path = arguments.source_directory / f"round-{round_index + 1}.safetensors"
        if not round_path.exists():
            train_round(network, round_index, arguments.source_directory, device)
            round_path.write_bytes(network.serialize())
        network = DetectorNetwork.deserialize(round_path.read_bytes())
        for name, tensor in previous.items():
            network.state_dict()[name].lerp_(tensor, 1 - settings.blend)
    arguments.output_path.write_bytes(network.serialize())


if __name__ == "__main__":
    main()
