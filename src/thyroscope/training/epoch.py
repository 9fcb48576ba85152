"""The training and validation passes of one stage."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from thyroscope.arrays import Indices
from thyroscope.backends.batch_size import AdaptiveBatchSize
from thyroscope.backends.tf32 import disable_tf32
from thyroscope.backends.workers import map_on_device
from thyroscope.errors import ThyroscopeError
from thyroscope.evaluation.history import EpochMetrics, TargetsAndLogits
from thyroscope.models.backbone import Tensors
from thyroscope.progress import Job, Progress
from thyroscope.training.losses import compute_class_weights, compute_partial_label_loss
from thyroscope.training.optim import (
    create_plateau_scheduler,
    create_warmup_cosine_scheduler,
    load_optimizer_state,
)
from thyroscope.training.stages import Stage

_BATCH_NORM_MOMENTUM = 0.05
# Each check for divergence synchronizes with the GPU.
_DIVERGENCE_CHECK_INTERVAL = 32
# Batch norm needs two examples.
_MIN_MICRO_BATCH_SIZE = 2

type StepCallback = Callable[[int, Tensor], None]
"""Takes the number of completed steps of an epoch, and the (N, C) logits of their examples."""


class EpochRunner:
    """Holds the optimizers and schedulers of `stage`, and runs its epochs."""

    def __init__(
        self, stage: Stage, device: torch.device, *, class_count: int, title: str, uses_plateau_schedule: bool
    ) -> None:
        task = stage.train_task
        self._stage = stage
        self._device = device
        self._title = title
        self._class_weights = compute_class_weights(task.targets[task.is_exact], class_count).to(device)
        self._micro_batch_size = AdaptiveBatchSize(stage.batch_size, _MIN_MICRO_BATCH_SIZE)
        self._batches_per_pass = math.ceil(len(task.targets) / stage.batch_size)
        self._steps_per_epoch = self._batches_per_pass * stage.passes_per_epoch
        self._step, self._step_count = 0, stage.epoch_count * self._steps_per_epoch
        self.optimizers: list[Optimizer] = stage.create_optimizers()
        self._plateau_schedulers = list(map(create_plateau_scheduler, self.optimizers if uses_plateau_schedule else []))
        self._step_schedulers: list[LRScheduler] = [
            create_warmup_cosine_scheduler(optimizer, self._step_count)
            for optimizer in ([] if uses_plateau_schedule else self.optimizers)
        ]

    def get_progress(self, metrics: EpochMetrics | None = None) -> Progress[EpochMetrics]:
        return Progress(self._title, self._step, self._step_count, metrics)

    def resume(self, completed: Sequence[EpochMetrics], step_count: int, optimizer_state: Tensors) -> None:
        """Replay the schedulers over the `completed` epochs and `step_count` more steps, and restore the optimizers."""
        for optimizer in self.optimizers:
            # Without gradients this changes nothing, and a scheduler warns if it steps first.
            optimizer.zero_grad()
            optimizer.step()
        for metrics in completed:
            for _ in range(self._steps_per_epoch):
                self._end_step()
            self.end_epoch(metrics)
        for _ in range(step_count):
            self._end_step()
        load_optimizer_state(self.optimizers, optimizer_state)

    def train(
        self, rng: np.random.Generator, done_count: int, done_logits: Tensor | None, on_step: StepCallback
    ) -> Job[TargetsAndLogits]:
        """Train for one epoch, and return the targets and logits of the examples with exact labels.

        Args:
            rng: The epoch's generator. Each step has its own child, so that skipping steps does not affect the others.
            done_count: The number of steps that an interrupted run completed.
            done_logits: The logits that `on_step` received after those steps.
            on_step: Called after every step but the last.
        """
        stage, task = self._stage, self._stage.train_task
        orders = (rng.permutation(len(task.targets)) for _ in range(stage.passes_per_epoch))
        # Near-equal batches, because a final batch of one example would break batch norm.
        batches = [indices for order in orders for indices in np.array_split(order, self._batches_per_pass)]
        order = np.concatenate(batches)
        steps = list(zip(batches, rng.integers(2**32, size=len(batches)).tolist(), strict=True))[done_count:]
        norms = [module for module in stage.module.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
        all_logits, offset = torch.empty(len(order), len(self._class_weights), device=self._device), 0
        if done_logits is not None:
            offset = len(done_logits)
            all_logits[:offset] = done_logits
        stage.module.train()

        def load_step(step: tuple[Indices, int]) -> Any:
            return task.load_batch(step[0], np.random.default_rng(step[1]))

        loader = (load_step(step) for step in steps)
        if task.worker_count:
            loader = map_on_device(load_step, steps, self._device, task.worker_count)
        with closing(loader):
            for step_count, ((indices, seed), batch) in enumerate(zip(steps, loader, strict=True), done_count + 1):
                _seed_torch(seed, self._device)
                for norm in norms:
                    # A cumulative average at first, so that a short run does not keep the initial statistics.
                    norm.momentum = max(_BATCH_NORM_MOMENTUM, 1 / (self._step + 1))
                logits = self._micro_batch_size.call_with_retry(partial(self._compute_gradients, indices, batch, seed))
                all_logits[offset : offset + len(indices)] = logits
                offset += len(indices)
                is_check_due = self._step % _DIVERGENCE_CHECK_INTERVAL == 0 or offset == len(order)
                if is_check_due and not logits.isfinite().all():
                    raise ThyroscopeError("Training diverged, so no model was saved. Try another seed.")
                for optimizer in self.optimizers:
                    optimizer.step()
                self._end_step()
                if offset < len(order):
                    on_step(step_count, all_logits[:offset])
                yield self.get_progress()
        is_exact = task.is_exact[order]
        return task.targets[order][is_exact], all_logits.cpu().numpy()[is_exact]

    def validate(self) -> Job[TargetsAndLogits | None]:
        """Return the validation targets and logits, or None if the stage has no validation task."""
        if not (task := self._stage.validation_task):
            return None
        self._stage.module.eval()
        logits, batch_count = [], math.ceil(len(task.targets) / self._micro_batch_size.size)
        for indices in np.array_split(np.arange(len(task.targets)), batch_count):
            with torch.no_grad(), disable_tf32():
                logits.append(task.compute_logits(task.load_batch(indices, None)).cpu())
            yield self.get_progress()
        return task.targets, torch.cat(logits).numpy()

    def end_epoch(self, metrics: EpochMetrics) -> None:
        if metrics.tune_recall is not None:
            for scheduler in self._plateau_schedulers:
                scheduler.step(metrics.tune_recall)

    def _end_step(self) -> None:
        self._step += 1
        for scheduler in self._step_schedulers:
            scheduler.step()

    @disable_tf32()
    def _compute_gradients(self, indices: Indices, batch: Any, seed: int, micro_batch_size: int) -> Tensor:
        """Backpropagate one batch and return its logits. Gradients accumulate if it holds several micro-batches."""
        task, outputs, rng = self._stage.train_task, [], np.random.default_rng(seed)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        micro_batches = np.array_split(indices, max(1, len(indices) // micro_batch_size))
        for micro_batch in micro_batches:
            logits = task.compute_logits(batch if len(micro_batches) == 1 else task.load_batch(micro_batch, rng))
            targets, is_exact = (
                torch.from_numpy(values[micro_batch]).to(logits.device, non_blocking=logits.is_cuda)
                for values in (task.targets, task.is_exact)
            )
            loss = compute_partial_label_loss(logits, targets, is_exact, self._class_weights)
            (loss * (len(micro_batch) / len(indices))).backward()
            outputs.append(logits.detach())
        return torch.cat(outputs)


def _seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and that of `device`."""
    if device.type == "cpu":
        # `torch.manual_seed` also queues a call, with a stack trace, for each uninitialized backend.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
