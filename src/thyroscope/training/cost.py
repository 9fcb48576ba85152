"""Estimate the time and disk space of training runs, from a sample of the slides and a few steps of each network."""

import copy
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from thyroscope.backends.device import Device, has_fast_bf16
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.extraction import PatchExtractor
from thyroscope.datasets.roles import ROLE_FRACTIONS
from thyroscope.datasets.sources import SlideSource
from thyroscope.datasets.splits import SplitPlan
from thyroscope.inference.pipeline import PatchPipeline, load_pipeline
from thyroscope.models.backbone import Backbone
from thyroscope.models.config import TrainConfig
from thyroscope.models.network import Network
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Job, Progress, format_duration
from thyroscope.recipes import get_recipe
from thyroscope.slides.slide import open_slide
from thyroscope.training.budget import plan_schedule, select_batch_size
from thyroscope.training.frozen_crops import count_crops_per_patch
from thyroscope.training.initialization import Initialization

_SAMPLED_SLIDE_COUNT, _SAMPLED_BAG_COUNT = 12, 48
_CPU_TIMED_BATCH_SIZE, _GPU_TIMED_BATCH_SIZE, _TIMED_STEP_COUNT = 4, 8, 2
# Loading, augmentation and the optimizer, as a fraction of the forward and backward passes.
_STEP_OVERHEAD = 0.25
_COMPRESSION_RATIO, _VALIDATION_FRACTION = 0.75, ROLE_FRACTIONS["tune"]
# A checkpoint holds the weights, the best weights, and Adam's two moments.
_CHECKPOINT_COPIES = 4


@dataclass(frozen=True, kw_only=True)
class NetworkTiming:
    """The cost of one patch."""

    train_seconds: float
    inference_seconds: float
    model_bytes: int
    cpu_patch_size: int | None
    """The patch size if the device is a CPU."""


@dataclass(frozen=True)
class CostEstimate:
    patch_count: int
    seconds: dict[str, float]
    """For tiling, and for each run by name."""
    disk_bytes: int

    def format_text(self) -> str:
        lines = [f"  {name}: {format_duration(seconds)}" for name, seconds in self.seconds.items()]
        total = f"{format_duration(sum(self.seconds.values()))} and {self.disk_bytes / 1e9:.1f} GB"
        return "\n".join([f"About {self.patch_count} patches. If all are labeled, expect {total}:", *lines])


def estimate_cost(
    sources: list[SlideSource],
    extractor: PatchExtractor,
    configs: Mapping[str, TrainConfig],
    device: Device,
) -> Job[CostEstimate]:
    """Estimate the cost of tiling `sources` with `extractor` and its cell detector, and of training `configs`."""
    tiling = extractor.tiling
    pipeline = load_pipeline(extractor.detector, str(device.torch))
    sample, measurements = sources[:: max(1, len(sources) // _SAMPLED_SLIDE_COUNT)][:_SAMPLED_SLIDE_COUNT], []
    for index, source in enumerate(sample):
        yield Progress("Sampling the slides", index, len(sample))
        with open_slide(source.record.path, source.record.mpp) as slide:
            tiler = SlideTiler(slide, tiling, allow_coarse=True)
            measurements.append(estimate_tiling(tiler, extractor.max_patches, pipeline))
    mean_count, mean_seconds = map(statistics.mean, zip(*measurements, strict=True))
    patch_count, seconds = round(mean_count * len(sources)), {"tiling": mean_seconds * len(sources)}
    stored_bytes, temporary_bytes = _COMPRESSION_RATIO * patch_count * 3 * tiling.patch_size**2, 0
    for index, (name, config) in enumerate(configs.items()):
        yield Progress("Timing the networks", index, len(configs))
        backbone = None
        if config.encoder:
            from thyroscope.models.pretrained import load_pretrained  # timm is slow to import

            backbone = load_pretrained(config.encoder, config.encoder_args)
        timing = time_network(config, backbone, tiling.patch_size, device.torch)
        seconds[name] = estimate_run_seconds(config, timing, patch_count, patch_count)
        stored_bytes += timing.model_bytes * (1 + (config.folds or 0))
        temporary_bytes = max(temporary_bytes, timing.model_bytes * (_count_fold_fits(config) + _CHECKPOINT_COPIES))
    return CostEstimate(patch_count, seconds, round(stored_bytes + temporary_bytes))


def estimate_tiling(tiler: SlideTiler, max_patches: int | None, pipeline: PatchPipeline) -> tuple[float, float]:
    """Return one slide's patch count and tiling time in seconds, extrapolated from a random sample of its bags."""
    origins, start_time = tiler.list_shuffled_origins()[:_SAMPLED_BAG_COUNT], time.perf_counter()
    sampled_count = sum(pipeline.map_batches(lambda batch: len(batch.pixels), tiler, origins))
    scale = len(tiler) / len(origins)
    patch_count, seconds = scale * sampled_count, scale * (time.perf_counter() - start_time)
    fraction = min(1, max_patches / patch_count) if max_patches and patch_count else 1
    return fraction * patch_count, fraction * seconds


def estimate_training_seconds(
    initialization: Initialization, dataset: Dataset, plan: SplitPlan, device: torch.device
) -> float:
    """Return the time for which the encoder trains and then encodes `dataset` in all splits, without early stopping."""
    config, patch_size = initialization.config, dataset.manifest.tiling.patch_size
    timing = time_network(config, copy.deepcopy(initialization.backbone), patch_size, device)
    labels = dataset.patches["label"]
    counts = ((labels[split.roles == "train"].count(), len(labels)) for split in (plan.final, *plan.folds))
    return sum(_estimate_fit_seconds(config, timing, *pair) for pair in counts)


def estimate_run_seconds(config: TrainConfig, timing: NetworkTiming, labeled_count: float, patch_count: float) -> float:
    """Return the time to train all splits of a dataset with `patch_count` patches, before they are planned."""
    test_fraction = 1 / config.folds if config.folds else ROLE_FRACTIONS["test"]
    fractions = [1 - test_fraction] * _count_fold_fits(config) + [1 if config.folds else 1 - test_fraction]
    seconds = [
        _estimate_fit_seconds(config, timing, (1 - _VALIDATION_FRACTION) * fraction * labeled_count, patch_count)
        for fraction in fractions
    ]
    # All splits share the features of a frozen encoder.
    return max(seconds) if _is_frozen(config) else sum(seconds)


def _count_fold_fits(config: TrainConfig) -> int:
    return (config.folds or 0) + ((config.folds or 1) if config.split == "patch" else 0)


def _is_frozen(config: TrainConfig) -> bool:
    """Return `config.is_frozen` for a config whose encoder has not been loaded."""
    return bool(config.encoder) and not (config.unfreeze or config.fine_tune)


def _estimate_fit_seconds(config: TrainConfig, timing: NetworkTiming, train_count: float, patch_count: float) -> float:
    """Return the time to train on `train_count` patches of one split, and then to encode all its `patch_count`."""
    if _is_frozen(config):
        return (patch_count + count_crops_per_patch(train_count) * train_count) * timing.inference_seconds
    example_count = max(round(train_count), 1)
    schedule = plan_schedule(config, example_count, select_batch_size(config, example_count, timing.cpu_patch_size))
    # Averaged over the unfreezing stages, half of the encoder trains.
    step_seconds = (timing.train_seconds + timing.inference_seconds) / 2 if config.unfreeze else timing.train_seconds
    validation_seconds = _VALIDATION_FRACTION / (1 - _VALIDATION_FRACTION) * timing.inference_seconds
    epoch_seconds = train_count * (schedule.passes_per_epoch * step_seconds + validation_seconds)
    return schedule.epoch_count * (config.unfreeze + 1) * epoch_seconds + patch_count * timing.inference_seconds


def time_network(
    config: TrainConfig, backbone: Backbone | None, patch_size: int, device: torch.device
) -> NetworkTiming:
    """Time a few steps of a new network. It takes over `backbone`, if there is one."""
    network = Network(config.architecture, 2, backbone).move_to(device).requires_grad_(True)
    batch_size = _CPU_TIMED_BATCH_SIZE if device.type == "cpu" else _GPU_TIMED_BATCH_SIZE
    images = torch.rand(batch_size, 3, patch_size, patch_size, device=device).to(memory_format=torch.channels_last)
    uses_bf16 = get_recipe(config.recipe).uses_mixed_precision and has_fast_bf16(device)

    def time_step(is_training: bool) -> float:
        start_time = time.perf_counter()
        with torch.set_grad_enabled(is_training), torch.autocast(device.type, torch.bfloat16, uses_bf16):
            total = network.backbone(images).sum()
        if is_training:
            total.backward()
        total.item()  # Synchronizes with a GPU.
        return (time.perf_counter() - start_time) / batch_size

    train_seconds, inference_seconds = (
        min(time_step(is_training) for _ in range(_TIMED_STEP_COUNT)) for is_training in (True, False)
    )
    return NetworkTiming(
        train_seconds=train_seconds * (1 + _STEP_OVERHEAD),
        inference_seconds=inference_seconds,
        model_bytes=sum(tensor.nbytes for tensor in network.state_dict().values()),
        cpu_patch_size=patch_size if device.type == "cpu" else None,
    )
