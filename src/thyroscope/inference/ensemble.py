"""Average a model's predictions with those of the networks from its cross-validation folds."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import entr, log_softmax, logsumexp
from torch import Tensor

from thyroscope.arrays import Floats, Pixels
from thyroscope.errors import UsageError
from thyroscope.inference.engine import InferenceEngine
from thyroscope.models.backbone import Backbone
from thyroscope.models.model import Model
from thyroscope.models.network import Network
from thyroscope.results.columns import Predictions


class AveragedLogits(NamedTuple):
    logits: Floats
    """(N, C) logarithms of the mean probabilities."""
    disagreement: Floats
    """(N,) the entropy of the mean probabilities, less the mean of each network's entropy, in nats."""


def average_logits(logits: Sequence[Floats]) -> AveragedLogits:
    """Average the probabilities of several networks' (N, C) `logits`."""
    log_probabilities = log_softmax(np.array(logits, np.float64), axis=2)
    log_means = logsumexp(log_probabilities, axis=0) - np.log(len(logits))
    disagreement = (entr(np.exp(log_means)) - entr(np.exp(log_probabilities)).mean(axis=0)).sum(axis=1)
    return AveragedLogits(log_means, disagreement.clip(0))


@dataclass(frozen=True)
class Ensemble:
    engines: Sequence[InferenceEngine]
    """One for each fold."""
    shares_backbone: bool
    """Whether the encoder is frozen, so that the final network's features serve every fold."""

    @classmethod
    def from_model(cls, model: Model, device: torch.device, precision: str) -> Self:
        if not model.manifest.folds:
            raise UsageError("--ensemble needs the networks of a cross-validation. Train the model with --folds.")
        config, engines = model.manifest.training, []
        placeholder = Backbone()
        placeholder.num_features = model.network.backbone.num_features
        for index, fold in enumerate(model.manifest.folds):
            backbone = placeholder if config.is_frozen else copy.deepcopy(model.network.backbone)
            network = Network(config.architecture, len(model.classes), backbone)
            network.load_state_dict(model.load_fold_weights(index), strict=False)
            engines.append(InferenceEngine(network, device, fold.temperatures, precision=precision))
        return cls(engines, config.is_frozen)

    def validate_precision(self, sample_patches: Callable[[], Sequence[Pixels]]) -> Self:
        """Apply `InferenceEngine.validate_precision` to each engine that encodes patches."""
        if self.shares_backbone:
            return self
        return replace(self, engines=[engine.validate_precision(sample_patches) for engine in self.engines])

    def average_predictions(
        self, final: Predictions, pixels: Tensor, features: Tensor, bag_sizes: Sequence[int]
    ) -> tuple[AveragedLogits, AveragedLogits]:
        """Return the averages for patches and for bags, given the `final` network's output and its `features`."""
        members = [
            final,
            *(
                engine.heads.predict_bags(features if self.shares_backbone else engine.encode(pixels), bag_sizes)
                for engine in self.engines
            ),
        ]
        return (
            average_logits([member.patch_logits for member in members]),
            average_logits([member.bag_logits for member in members]),
        )
