"""The per-epoch metrics of a training run."""

from enum import StrEnum
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import model_validator
from scipy.special import log_softmax

from thyroscope.arrays import Indices
from thyroscope.settings import Settings

type TargetsAndLogits = tuple[Indices, NDArray[Any]]
"""(N,) class indices and (N, C) logits."""


class TaskName(StrEnum):
    """What a training stage classifies. The values are stored."""

    SLIDE_LABELS = "slide labels"
    PATCHES = "patches"
    BAGS = "bags"
    ATTENTION = "attention"
    SPECIMENS = "specimens"


class EpochMetrics(Settings):
    """One epoch's macro-averaged loss and recall. The stored `tune_` fields are those of the validation set."""

    task: TaskName
    stage: str
    """The stage's title, for display."""
    number: int
    train_loss: float
    train_recall: float
    tune_loss: float | None
    tune_recall: float | None
    tune_auc: float | None = None
    """None if the validation set has fewer than two classes, and in format 1."""
    is_kept: bool = False
    """Whether this epoch's weights were restored at the end of training."""
    fold: int | None = None
    """None for the final model."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Format 1 has no `task`. Its `stage` starts with that value."""
        return {"task": values["stage"].partition(",")[0], **values}

    @classmethod
    def from_logits(
        cls,
        task: TaskName,
        stage: str,
        number: int,
        train_outputs: TargetsAndLogits,
        validation_outputs: TargetsAndLogits | None,
    ) -> Self:
        """Compute the metrics of epoch `number`. `validation_outputs` is None if there is no validation set."""
        train_loss, train_recall = _compute_loss_and_recall(*train_outputs)
        validation_loss, validation_recall = (
            _compute_loss_and_recall(*validation_outputs) if validation_outputs else (None, None)
        )
        return cls(
            task=task,
            stage=stage,
            number=number,
            train_loss=train_loss,
            train_recall=train_recall,
            tune_loss=validation_loss,
            tune_recall=validation_recall,
            tune_auc=_compute_macro_auc(*validation_outputs) if validation_outputs else None,
        )

    @property
    def score(self) -> tuple[float, float]:
        """The key that ranks epochs: validation recall, with lower validation loss breaking ties."""
        return self.tune_recall or 0, -(self.tune_loss or 0)


def _compute_loss_and_recall(targets: Indices, logits: NDArray[Any]) -> tuple[float, float]:
    """Return the macro-averaged cross-entropy and recall."""
    weights = 1 / np.bincount(targets)[targets]
    losses = -log_softmax(logits, axis=1)[np.arange(len(targets)), targets]
    # Rounded, so that equal recalls compare as equal regardless of summation order.
    recall = round(float(np.average(logits.argmax(axis=1) == targets, weights=weights)), 9)
    return float(np.average(losses, weights=weights)), recall


def _compute_macro_auc(targets: Indices, logits: NDArray[Any]) -> float | None:
    """Return the mean one-versus-rest AUC of the classes in `targets`, from the Mann-Whitney rank sum."""
    classes, counts = np.unique(targets, return_counts=True)
    if len(classes) < 2:
        return None
    ranks = pd.DataFrame(log_softmax(logits, axis=1)[:, classes]).rank().to_numpy()
    rank_sums = (ranks * (targets[:, None] == classes)).sum(axis=0)
    return float(np.mean((rank_sums - counts * (counts + 1) / 2) / (counts * (len(targets) - counts))))
