"""Fine-tune the cell detector on a lab's fields, mixed with rendered tiles so that it forgets nothing else."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import logit

from thyroscope.datasets.field_images import FieldImage
from thyroscope.inference.detector import MIN_SCORE, CellDetector
from thyroscope.models.detector import DetectorNetwork
from thyroscope.nuclei.channels import Channel
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.progress import Job, Progress
from thyroscope.synthetic.tiles import draw_blood_tile, draw_dispersed_tile, draw_random_tile
from thyroscope.training.detector import CROP_SIZE, SampleSource, train_detector_network
from thyroscope.training.detector_samples import DetectorSample, render_sample
from thyroscope.training.field_samples import create_field_sample, outline_nuclei

_FIELD_CROP_COUNT, _RENDERED_CROP_COUNT = 6, 10
_LR_SCALE = 0.12
_SCREENER_STEP_DIVISOR = 3
_TILES_PER_STEP = 0.8
_TILE_DRAWERS = (*[draw_random_tile] * 8, draw_blood_tile, draw_dispersed_tile)
# Training on a lab's own fields puts the best threshold of the center map near this value, whatever `MIN_SCORE` is.
_TRAINED_MIN_SCORE = 0.63
_MAX_TILE_COUNT = 2000
_ZOOMS = (1.0, 0.88, 1.13)
# Fields with more pixels than this in total are varied enough without zoomed copies.
_MAX_ZOOMED_PIXEL_COUNT = 20_000_000


def fine_tune_detector(
    parent: DetectorWeights, images: Sequence[FieldImage], device: torch.device, *, step_count: int, seed: int
) -> Job[bytes]:
    """Return the weights of `parent` after `step_count` steps on `images`, in safetensors format."""
    field_samples = yield from _create_field_samples(images, CellDetector(parent, device))
    rng = np.random.default_rng(seed)
    tile_count = min(math.ceil(step_count * _TILES_PER_STEP), _MAX_TILE_COUNT)
    tiles = []
    for index in range(tile_count):
        yield Progress("Rendering tiles", index, tile_count)
        tiles.append(render_sample(rng, _TILE_DRAWERS[index % len(_TILE_DRAWERS)]))
    network = DetectorNetwork.deserialize(parent.content)
    sources = [SampleSource(field_samples, _FIELD_CROP_COUNT), SampleSource(tiles, _RENDERED_CROP_COUNT)]
    _move_threshold(network, MIN_SCORE, _TRAINED_MIN_SCORE)
    yield from train_detector_network(network, sources, device, step_count=step_count, lr_scale=_LR_SCALE, seed=seed)
    _move_threshold(network, _TRAINED_MIN_SCORE, MIN_SCORE)
    screener_job = train_detector_network(
        network.screener,
        sources,
        device,
        step_count=step_count // _SCREENER_STEP_DIVISOR + 1,
        lr_scale=_LR_SCALE,
        seed=seed,
    )
    yield from screener_job
    return network.serialize()


def _move_threshold(network: DetectorNetwork, old_score: float, new_score: float) -> None:
    """Shift the bias of the center map in place, so that a peak of `old_score` becomes one of `new_score`."""
    assert network.map_head.bias is not None
    network.map_head.bias.data.view(len(Channel), -1)[Channel.CENTER] += float(logit(new_score) - logit(old_score))


def _create_field_samples(images: Sequence[FieldImage], detector: CellDetector) -> Job[list[DetectorSample]]:
    """Return the samples of `images`, each repeated in proportion to its field's area."""
    pixel_count = sum(math.prod(image.pixels.shape[:2]) for image in images)
    zooms = _ZOOMS if pixel_count <= _MAX_ZOOMED_PIXEL_COUNT else _ZOOMS[:1]
    samples = []
    for index, image in enumerate(images):
        yield Progress("Preparing the fields", index, len(images))
        centers, radii = outline_nuclei(image, detector)
        repeat_count = math.ceil(image.geometry.area / CROP_SIZE**2)
        samples += [create_field_sample(image, centers, radii, zoom) for zoom in zooms] * repeat_count
    return samples
