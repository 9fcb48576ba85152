"""Data loaders: a task pairs training examples with the forward pass that classifies them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from thyroscope.arrays import Indices, Mask
from thyroscope.backends.device import has_fast_bf16
from thyroscope.datasets.labels import encode_labels, get_bag_targets
from thyroscope.inference.inputs import FeatureInputs, Inputs, PixelInputs
from thyroscope.inference.patches import group_rows_by_bag
from thyroscope.models.network import BagHead, Network, convert_to_images
from thyroscope.models.transforms import augment_images
from thyroscope.parallel import get_reader_count
from thyroscope.recipes import Recipe
from thyroscope.training.crops import CropSampler
from thyroscope.training.frozen_crops import FrozenCrops

type Rng = np.random.Generator | None
type CropSource = CropSampler | FrozenCrops


@dataclass(frozen=True, kw_only=True)
class Task:
    targets: Indices
    """The class index of each example."""
    is_exact: Mask
    """Where False, the example's class is at most as severe as its target."""
    load_batch: Callable[[Indices, Rng], Any]
    """Loads the examples with these indices on a worker thread. It augments them only if given a generator."""
    compute_logits: Callable[[Any], Tensor]
    """Maps the output of `load_batch` to (B, C) logits."""
    worker_count: int = 1
    """The number of loader threads, or 0 to load on the training thread."""


class BagSampler:
    """Looks up the rows of bags. With `mixes_bags`, it adds to each bag random rows from one that is no more severe.

    Mixing preserves the bag's label, and gives attention something to select in a homogeneous bag.
    """

    def __init__(self, bags: list[Indices], targets: Indices, mixes_bags: bool) -> None:
        self._bags = bags
        self._targets = targets
        self._donors = (
            {target: np.flatnonzero(targets <= target) for target in np.unique(targets)} if mixes_bags else {}
        )

    def sample(self, indices: Indices, rng: Rng) -> tuple[Indices, list[int]]:
        """Return the concatenated rows of the bags at `indices`, and each bag's size."""
        bags = [self._mix_bag(index, rng) if rng and self._donors else self._bags[index] for index in indices]
        return np.concatenate(bags), list(map(len, bags))

    def _mix_bag(self, index: int, rng: np.random.Generator) -> Indices:
        donor = self._bags[rng.choice(self._donors[self._targets[index]])]
        return np.append(self._bags[index], rng.permutation(donor)[: rng.integers(len(donor) + 1)])


class TaskFactory:
    """Creates the tasks that train `network` on `inputs`."""

    def __init__(self, network: Network, inputs: Inputs, device: torch.device, recipe: Recipe) -> None:
        self._network = network
        self._inputs = inputs
        self._classes = inputs.dataset.classes
        self._device = device
        self._recipe = recipe
        self._has_features = isinstance(inputs, FeatureInputs)
        self._worker_count = 1 if self._has_features or device.type == "cpu" else get_reader_count()
        if isinstance(inputs, PixelInputs) and inputs.resident_pixels is not None:
            self._worker_count = 0

    def create_patch_task(self, head: nn.Module, patches: pd.DataFrame, crops: CropSource | None = None) -> Task:
        """Classify each of `patches`, or `crops` around them. A row without a `label` must have a `max_label`."""
        rows = patches.index.to_numpy()

        def load_batch(indices: Indices, rng: Rng) -> Tensor:
            if crops and rng:
                return crops.load_batch(rows[indices], self._inputs, self._device, rng)
            return self._inputs.load_batch(rows[indices], self._device, rng)

        return Task(
            targets=encode_labels(patches["label"].fillna(patches.get("max_label", "")), self._classes),
            is_exact=patches["label"].notna().to_numpy(),
            load_batch=load_batch,
            compute_logits=lambda batch: head(self._embed(batch)),
            worker_count=self._worker_count,
        )

    def create_bag_task(self, head: BagHead, patches: pd.DataFrame) -> Task:
        """Classify the bags of `patches`, through the encoder."""
        targets = get_bag_targets(patches, self._classes)
        # Mixing bags of pixels would add half to the backbone's cost.
        sampler = BagSampler(group_rows_by_bag(patches), targets, self._has_features and self._recipe.augments)

        def load_batch(indices: Indices, rng: Rng) -> tuple[Tensor, list[int]]:
            rows, bag_sizes = sampler.sample(indices, rng)
            return self._inputs.load_batch(rows, self._device, rng), bag_sizes

        return Task(
            targets=targets,
            is_exact=targets >= 0,
            load_batch=load_batch,
            compute_logits=lambda batch: head(self._embed(batch[0]), batch[1])[0],
            worker_count=self._worker_count,
        )

    def create_embedding_task(self, head: BagHead, instances: pd.DataFrame, embeddings: Tensor) -> Task:
        """Classify bags of fixed `embeddings`. `instances` gives the `bag` and `label` of each embedding."""
        targets = get_bag_targets(instances, self._classes)
        sampler = BagSampler(group_rows_by_bag(instances.reset_index()), targets, self._recipe.augments)

        def load_batch(indices: Indices, rng: Rng) -> tuple[Tensor, list[int]]:
            rows, bag_sizes = sampler.sample(indices, rng)
            return embeddings[rows], bag_sizes

        return Task(
            targets=targets,
            is_exact=targets >= 0,
            load_batch=load_batch,
            compute_logits=lambda batch: head(batch[0].to(self._device), batch[1])[0],
        )

    def _embed(self, batch: Tensor) -> Tensor:
        network, recipe = self._network, self._recipe
        if self._has_features:
            features = batch[:, : network.backbone.num_features]
        else:
            images = convert_to_images(batch)
            images = augment_images(images) if network.dense.training and recipe.augments else images
            use_bf16 = recipe.uses_mixed_precision and has_fast_bf16(self._device)
            with torch.autocast(self._device.type, torch.bfloat16, use_bf16):
                features = network.backbone(images)
        embeddings: Tensor = network.dense(features.float())
        return embeddings
