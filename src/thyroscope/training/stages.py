"""Plan the stages of training: which module trains on which task, with which optimizer, and for how long."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thyroscope.datasets.labels import encode_labels, flag_bag_training_patches
from thyroscope.evaluation.history import TaskName
from thyroscope.inference.inputs import Inputs, PixelInputs
from thyroscope.models.config import TrainConfig
from thyroscope.models.network import BagHead, Network
from thyroscope.recipes import get_recipe
from thyroscope.training.budget import Schedule, plan_schedule, select_batch_size
from thyroscope.training.optim import create_attention_optimizer, create_encoder_optimizers, create_paper_optimizer
from thyroscope.training.tasks import CropSource, Task, TaskFactory

_BAG_BATCH_SIZE = 4
_HEAD_BATCH_SIZE, _HEAD_STEP_COUNT, _MAX_HEAD_EPOCHS = 32, 600, 20
_WARMUP_EPOCH_FRACTION, _FINE_TUNING_LR_SCALE = 0.2, 0.3
_MIN_CLASS_FRACTION, _MAX_OVERSAMPLING = 0.25, 20


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: TaskName
    title: str
    """The text for progress reports and plots."""
    module: nn.Module
    """The module to train."""
    train_task: Task
    validation_task: Task | None
    batch_size: int
    epoch_count: int
    passes_per_epoch: int = 1
    stops_early: bool = False
    """Whether the stage ends once the validation set is solved or the network overfits."""
    create_optimizers: Callable[[], list[Optimizer]]
    """Called once when the stage starts or resumes."""
    initial_weights: nn.Module | None = None
    """A module whose weights are copied into `initialized_module` before the first epoch."""
    initialized_module: nn.Module | None = None


class StagePlanner:
    """Plans the stages for `network`. `is_fine_tuning` means that it starts from an earlier model's weights."""

    def __init__(
        self, network: Network, inputs: Inputs, config: TrainConfig, device: torch.device, is_fine_tuning: bool
    ) -> None:
        self._network = network
        self._inputs = inputs
        self._config = config
        self._device = device
        self._is_fine_tuning = is_fine_tuning
        self._recipe = get_recipe(config.recipe)
        self._tasks = TaskFactory(network, inputs, device, self._recipe)
        self._lr_scale = _FINE_TUNING_LR_SCALE if is_fine_tuning and not config.is_frozen else 1.0

    def plan_warmup(self, train: pd.DataFrame) -> list[Stage]:
        """Train a new encoder briefly on copied slide labels, so that its features can identify key instances."""
        head = self._network.patch_head
        if head is None or self._config.architecture.pretrained or self._is_fine_tuning:
            return []
        task = self._tasks.create_patch_task(head, train[train["label"].notna()])
        stage = self._create_encoder_stage(TaskName.SLIDE_LABELS, head, [task], self._select_batch_size(task))
        return [replace(stage, epoch_count=math.ceil(stage.epoch_count * _WARMUP_EPOCH_FRACTION))]

    def plan_encoder(self, train: pd.DataFrame, validation: pd.DataFrame, crops: CropSource | None) -> list[Stage]:
        """Train the encoder through the patch head or else the bag head, with one stage for each unfreezing step."""
        patch_head, bag_head = self._network.patch_head, self._network.bag_head
        if patch_head is not None:
            tables = self._select_patch_examples(train), validation[validation["label"].notna()]
            tasks = [self._tasks.create_patch_task(patch_head, table, crops) for table in tables if len(table)]
            stage = self._create_encoder_stage(TaskName.PATCHES, patch_head, tasks, self._select_batch_size(tasks[0]))
        else:
            assert bag_head is not None
            tasks = [
                self._tasks.create_bag_task(bag_head, table) for table in self.select_bag_patches(train, validation)
            ]
            stage = self._create_encoder_stage(TaskName.BAGS, bag_head, tasks, _BAG_BATCH_SIZE)
        if self._config.fine_tune:
            self._network.backbone.requires_grad_(True)
        elif self._config.architecture.pretrained:
            return self._split_into_unfreezing_stages(stage)
        return [stage]

    def plan_bag_head(self, examples: Sequence[tuple[pd.DataFrame, Tensor]]) -> Stage:
        """Train the bag head on patch embeddings. `examples` holds the training and any validation instances."""
        head = self._network.bag_head
        assert head is not None
        stage = self._create_attention_stage(TaskName.ATTENTION, head, examples)
        if self._is_fine_tuning or not self._recipe.warm_starts_heads:
            return stage
        return replace(stage, initial_weights=self._network.patch_head, initialized_module=head.classifier)

    def plan_slide_head(self, examples: Sequence[tuple[pd.DataFrame, Tensor]]) -> Stage:
        """Train the slide head on bag embeddings. `examples` holds the training and any validation instances."""
        head = self._network.slide_head
        assert head is not None
        stage = self._create_attention_stage(TaskName.SPECIMENS, head, examples)
        if not self._recipe.warm_starts_heads:
            return stage
        # A few dozen specimens cannot train it from scratch, and a bag embedding is a mean of patch embeddings.
        return replace(stage, initial_weights=self._network.bag_head, initialized_module=head)

    def select_bag_patches(self, *tables: pd.DataFrame) -> list[pd.DataFrame]:
        """Return the rows that belong to training bags, for each of `tables` that is not empty."""
        dataset = self._inputs.dataset
        return [
            table[flag_bag_training_patches(table, dataset.slides, dataset.classes)] for table in tables if len(table)
        ]

    def _select_patch_examples(self, train: pd.DataFrame) -> pd.DataFrame:
        labeled = train[train["label"].notna()]
        if "max_label" not in train:
            return labeled
        # An upper bound equal to the most severe class carries no information.
        bounds = encode_labels(train["max_label"], self._inputs.dataset.classes)
        is_bounded = train["label"].isna() & (bounds >= 0) & (bounds < bounds.max())
        return pd.concat([_oversample_rare_classes(labeled), train[is_bounded]])

    def _select_batch_size(self, task: Task) -> int:
        is_cpu_bound = self._device.type == "cpu" and isinstance(self._inputs, PixelInputs)
        patch_size = self._inputs.dataset.manifest.tiling.patch_size if is_cpu_bound else None
        return select_batch_size(self._config, len(task.targets), patch_size)

    def _create_encoder_stage(self, name: TaskName, head: nn.Module, tasks: Sequence[Task], batch_size: int) -> Stage:
        module = nn.ModuleList([self._network.backbone, self._network.dense, head])
        stage = self._create_stage(name, module, tasks, plan_schedule(self._config, len(tasks[0].targets), batch_size))
        return replace(stage, stops_early=self._config.epochs is None)

    def _create_attention_stage(
        self, name: TaskName, head: BagHead, examples: Sequence[tuple[pd.DataFrame, Tensor]]
    ) -> Stage:
        tasks = [self._tasks.create_embedding_task(head, *pair) for pair in examples]
        max_epoch_count = self._config.epochs or _MAX_HEAD_EPOCHS
        if self._recipe.batch_size:
            return self._create_stage(name, head, tasks, Schedule(self._recipe.batch_size, max_epoch_count, 1))
        pass_count = max(3, _HEAD_STEP_COUNT // math.ceil(len(tasks[0].targets) / _HEAD_BATCH_SIZE))
        epoch_count = min(pass_count, _MAX_HEAD_EPOCHS)
        schedule = Schedule(_HEAD_BATCH_SIZE, min(epoch_count, max_epoch_count), pass_count // epoch_count)
        return self._create_stage(name, head, tasks, schedule)

    def _create_stage(self, name: TaskName, module: nn.Module, tasks: Sequence[Task], schedule: Schedule) -> Stage:
        return Stage(
            name=name,
            title=name.value,
            module=module,
            train_task=tasks[0],
            validation_task=tasks[1] if len(tasks) > 1 else None,
            batch_size=self._recipe.batch_size or schedule.batch_size,
            epoch_count=schedule.epoch_count,
            passes_per_epoch=schedule.passes_per_epoch,
            create_optimizers=partial(self._create_optimizers, module),
        )

    def _create_optimizers(self, module: nn.Module) -> list[Optimizer]:
        if self._recipe.optimizer == "adam":
            return [create_paper_optimizer(module, self._network.backbone, self._lr_scale)]
        if isinstance(module, BagHead):
            return [create_attention_optimizer(module, self._lr_scale)]
        return create_encoder_optimizers(module, self._network.backbone, self._config, self._lr_scale)

    def _split_into_unfreezing_stages(self, stage: Stage) -> list[Stage]:
        """Return `stage` with a frozen backbone, followed by one copy for each further group of unfrozen layers."""
        layers = self._network.backbone.group_parameters_by_layer()
        step_count = min(self._config.unfreeze, len(layers))

        def unfreeze_and_create_optimizers(unfrozen_count: int) -> list[Optimizer]:
            for index, layer in enumerate(reversed(layers)):
                for parameter in layer:
                    parameter.requires_grad_(index < unfrozen_count)
            return stage.create_optimizers()

        return [
            replace(
                stage,
                title=f"{stage.title}, last {count} of {len(layers)} layers unfrozen" if step_count else stage.title,
                create_optimizers=partial(unfreeze_and_create_optimizers, count),
            )
            for count in (math.ceil(step * len(layers) / max(step_count, 1)) for step in range(step_count + 1))
        ]


def _oversample_rare_classes(patches: pd.DataFrame) -> pd.DataFrame:
    """Repeat rare classes up to a quarter of the largest. With loss weights alone, most batches would lack them."""
    counts = patches["label"].value_counts()
    repeats = (_MIN_CLASS_FRACTION * counts.max() / counts).map(math.ceil).clip(upper=_MAX_OVERSAMPLING)
    return patches.loc[patches.index.repeat(patches["label"].map(repeats))]
