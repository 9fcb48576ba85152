"""How long the encoder trains: a budget of optimizer steps, and the rule that ends it early."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thyroscope.evaluation.history import EpochMetrics
from thyroscope.models.config import TrainConfig

_MIN_BATCH_SIZE, _MIN_FINE_TUNING_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 32, 128
# The batch size grows with the dataset once a pass has this many steps.
_TARGET_STEPS_PER_PASS = 500
# On a frozen encoder's features, a step takes about the same time at any of these batch sizes.
_FROZEN_STEPS_PER_PASS, _MAX_FROZEN_BATCH_SIZE = 10, 64
# Larger batches are no faster on a CPU.
_MAX_CPU_BATCH_PIXELS = 16 * 256**2
_MIN_STEP_COUNT, _MIN_PRETRAINED_STEP_COUNT, _MAX_STEP_COUNT = 2400, 420, 12_000
# Between those limits, the budget is this many passes over the training set.
_TYPICAL_PASS_COUNT, _MAX_PASS_COUNT = 15, 120
_MAX_EPOCH_COUNT = 30
# Early stopping compares means over this many epochs, because a few validation patients give noisy scores.
_WINDOW_SIZE = 5
_MAX_AUC_DECREASE, _MAX_SOLVED_LOSS, _MIN_OVERFITTING_RECALL = 0.04, 0.05, 0.9


class Schedule(NamedTuple):
    """An epoch is the training between two validations: one or more passes over the examples."""

    batch_size: int
    epoch_count: int
    passes_per_epoch: int


def select_batch_size(config: TrainConfig, patch_count: int, cpu_patch_size: int | None) -> int:
    """Return the patches per step. `cpu_patch_size` is their size if their pixels train on a CPU, else None."""
    size = min(patch_count // _TARGET_STEPS_PER_PASS, _MAX_BATCH_SIZE)
    if config.is_frozen:
        size = max(size, min(patch_count // _FROZEN_STEPS_PER_PASS, _MAX_FROZEN_BATCH_SIZE))
    if cpu_patch_size:
        size = min(size, _MAX_CPU_BATCH_PIXELS // cpu_patch_size**2)
    return max(size, _MIN_FINE_TUNING_BATCH_SIZE if config.fine_tune else _MIN_BATCH_SIZE)


def plan_schedule(config: TrainConfig, example_count: int, batch_size: int) -> Schedule:
    """Return the encoder's schedule: `config.epochs` passes if that is set, and otherwise a budget of steps."""
    if config.epochs:
        return Schedule(batch_size, config.epochs, 1)
    steps_per_pass = math.ceil(example_count / batch_size)
    min_step_count = _MIN_PRETRAINED_STEP_COUNT if config.encoder else _MIN_STEP_COUNT
    if config.is_frozen:
        min_step_count = min_step_count * _MIN_BATCH_SIZE // max(batch_size, _MIN_BATCH_SIZE)
    step_count = min(max(_TYPICAL_PASS_COUNT * steps_per_pass, min_step_count), _MAX_STEP_COUNT)
    pass_count = min(math.ceil(step_count / steps_per_pass), _MAX_PASS_COUNT)
    passes_per_epoch = math.ceil(pass_count / _MAX_EPOCH_COUNT)
    return Schedule(batch_size, math.ceil(pass_count / passes_per_epoch), passes_per_epoch)


def should_stop(epochs: Sequence[EpochMetrics]) -> bool:
    """Return whether a stage that has run `epochs` should end early."""
    return _is_solved(epochs) or _is_overfitting(epochs)


def _is_solved(epochs: Sequence[EpochMetrics]) -> bool:
    """Return whether the latest of a stage's `epochs` all classify the validation set correctly and confidently."""
    recent = epochs[-_WINDOW_SIZE:]
    return len(recent) == _WINDOW_SIZE and all(
        epoch.tune_recall == 1 and (epoch.tune_loss or 0) < _MAX_SOLVED_LOSS for epoch in recent
    )


def _is_overfitting(epochs: Sequence[EpochMetrics]) -> bool:
    """Return whether the validation AUC of the latest of a stage's `epochs` is clearly below that of earlier ones."""
    aucs = [epoch.tune_auc for epoch in epochs if epoch.tune_auc is not None]
    # While the training set is not fitted either, a decline is noise from the high learning rate.
    if len(aucs) < 2 * _WINDOW_SIZE or epochs[-1].train_recall < _MIN_OVERFITTING_RECALL:
        return False
    means = np.convolve(aucs, np.full(_WINDOW_SIZE, 1 / _WINDOW_SIZE), "valid")
    return bool(means[-1] < means[:-_WINDOW_SIZE].max() - _MAX_AUC_DECREASE)
