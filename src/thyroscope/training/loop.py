"""The training loop: epochs, validation, model selection and checkpoints."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from thyroscope.evaluation.history import EpochMetrics
from thyroscope.models.backbone import Tensors
from thyroscope.models.config import TrainConfig
from thyroscope.models.network import Network
from thyroscope.progress import IntervalTimer, LogMessage, StreamingJob
from thyroscope.recipes import get_recipe
from thyroscope.training.budget import should_stop
from thyroscope.training.checkpoint import Checkpoint, Position, load_checkpoint, save_checkpoint
from thyroscope.training.epoch import EpochRunner
from thyroscope.training.optim import get_optimizer_state
from thyroscope.training.stages import Stage

_CHECKPOINT_INTERVAL_SECONDS = 20.0


class TrainingLoop:
    """Runs stages in order, and skips the steps that the checkpoint at `checkpoint_path` has completed.

    Every step is seeded separately, so a resumed run ends with the same weights as an uninterrupted one.
    """

    def __init__(
        self, network: Network, config: TrainConfig, device: torch.device, checkpoint_path: Path, title_prefix: str
    ) -> None:
        self._network = network
        self._config = config
        self._recipe = get_recipe(config.recipe)
        self._device = device
        self._checkpoint_path = checkpoint_path
        self._title_prefix = title_prefix
        self._checkpoint_timer = IntervalTimer(_CHECKPOINT_INTERVAL_SECONDS)
        self._resumed = load_checkpoint(checkpoint_path)
        network.load_state_dict(self._resumed.groups.get("network", {}), strict=False)
        self._history = list(self._resumed.position.history)
        self._best_weights = self._resumed.groups.get("best", {})
        self._next_stage_index = 0

    def run(self, stages: Sequence[Stage]) -> StreamingJob[EpochMetrics, None]:
        """Run `stages` of one task, then restore the weights with the best validation score.

        The candidates are every epoch if the recipe says so, and otherwise the last epoch of each stage.
        """
        for stage in stages:
            index, self._next_stage_index = self._next_stage_index, self._next_stage_index + 1
            if index >= self._resumed.position.stage_index:
                yield from self._run_stage(stage, index, has_competitors=len(stages) > 1)
        if self._next_stage_index > self._resumed.position.stage_index:
            self._network.load_state_dict(self._best_weights, strict=False)
            self._best_weights = {}

    def finish(self) -> list[EpochMetrics]:
        """Mark every stage as complete, move the network to the CPU in eval mode, and return the history."""
        if self._checkpoint_path.exists():
            position = Position(stage_index=self._next_stage_index, history=self._history)
            save_checkpoint(self._checkpoint_path, Checkpoint(position, {"network": self._get_weights()}))
        self._network.cpu().eval()
        return self._history

    def _run_stage(self, stage: Stage, index: int, has_competitors: bool) -> StreamingJob[EpochMetrics, None]:
        position = self._resumed.position
        is_resumed = index == position.stage_index and bool(position.epoch_count or position.step_count)
        first_epoch, first_step = (position.epoch_count, position.step_count) if is_resumed else (0, 0)
        if not is_resumed and stage.initial_weights and stage.initialized_module:
            stage.initialized_module.load_state_dict(stage.initial_weights.state_dict())
        runner = EpochRunner(
            stage,
            self._device,
            class_count=self._network.class_count,
            title=f"{self._title_prefix}Training on {stage.title}",
            uses_plateau_schedule=self._recipe.lr_schedule == "plateau",
        )

        def save_if_due(epoch_count: int, step_count: int = 0, logits: Tensor | None = None) -> None:
            if self._checkpoint_timer.is_due():
                position = Position(
                    stage_index=index, epoch_count=epoch_count, step_count=step_count, history=self._history
                )
                groups = {
                    "network": self._get_weights(),
                    "best": self._best_weights,
                    "optimizer": get_optimizer_state(runner.optimizers),
                    "epoch": {} if logits is None else {"logits": logits},
                }
                save_checkpoint(self._checkpoint_path, Checkpoint(position, groups))

        if is_resumed:
            completed = self._history[len(self._history) - first_epoch :]
            runner.resume(completed, first_step, self._resumed.groups.get("optimizer", {}))
        yield runner.get_progress()
        for epoch in range(first_epoch, stage.epoch_count):
            completed = self._history[len(self._history) - epoch :]
            if stage.stops_early and should_stop(completed):
                yield LogMessage(f"{self._title_prefix}Training on {stage.title} stopped early, after epoch {epoch}.")
                break
            done_count = first_step if epoch == first_epoch else 0
            train_outputs = yield from runner.train(
                np.random.default_rng([self._config.seed, index, epoch]),
                done_count,
                self._resumed.groups["epoch"]["logits"] if done_count else None,
                on_step=partial(save_if_due, epoch),
            )
            validation_outputs = yield from runner.validate()
            metrics = EpochMetrics.from_logits(stage.name, stage.title, epoch + 1, train_outputs, validation_outputs)
            runner.end_epoch(metrics)
            is_last = epoch + 1 == stage.epoch_count
            if stage.stops_early and not has_competitors:
                # The best epoch is restored only after an early stop, as the last has the annealed learning rate.
                self._record_epoch(metrics, is_candidate=True, always_wins=is_last)
            else:
                is_final = is_last or (stage.stops_early and should_stop([*completed, metrics]))
                self._record_epoch(
                    metrics, is_candidate=self._recipe.keeps_best_epoch or (has_competitors and is_final)
                )
            yield runner.get_progress(self._history[-1])
            save_if_due(epoch + 1)

    def _record_epoch(self, metrics: EpochMetrics, is_candidate: bool, always_wins: bool = False) -> None:
        best = next((epoch for epoch in self._history if epoch.is_kept and epoch.task == metrics.task), None)
        if (
            is_candidate
            and metrics.tune_recall is not None
            and (always_wins or best is None or metrics.score > best.score)
        ):
            self._history = [
                epoch.model_copy(update={"is_kept": False}) if epoch is best else epoch for epoch in self._history
            ]
            metrics = metrics.model_copy(update={"is_kept": True})
            self._best_weights = {name: tensor.clone() for name, tensor in self._get_weights().items()}
        self._history.append(metrics)

    def _get_weights(self) -> Tensors:
        """Return the part of the state dict that training can change."""
        constant = ("novelty.", "backbone.") if self._config.is_frozen else ("novelty.",)
        return {name: tensor for name, tensor in self._network.state_dict().items() if not name.startswith(constant)}
