"""Loss functions.

To add a loss, write it here and call it from `epoch.py`, which computes each batch's loss. If it differs between
recipes, select it with a field of `Recipe` in `thyroscope.recipes`. The validation loss that breaks ties between
epochs is always cross-entropy, in `thyroscope.evaluation.history`.
"""

import numpy as np
import torch
from torch import Tensor

from thyroscope.arrays import Indices


def compute_class_weights(targets: Indices, class_count: int) -> Tensor:
    """Return (C,) weights that are inversely proportional to class size and average 1 over `targets`."""
    counts = np.bincount(targets, minlength=class_count)
    return torch.tensor((counts > 0) * len(targets) / np.count_nonzero(counts) / np.maximum(counts, 1)).float()


def compute_partial_label_loss(logits: Tensor, targets: Tensor, is_exact: Tensor, class_weights: Tensor) -> Tensor:
    """Return the mean cross-entropy, where an inexact target allows its class or any less severe one.

    Args:
        logits: (B, C), with the classes in order of severity.
        targets: (B,) class indices.
        is_exact: (B,) mask. Where it is False, the target is an upper bound and has weight 1.
        class_weights: (C,) weights of the exact targets.
    """
    offsets = torch.arange(logits.shape[1], device=logits.device) - targets[:, None]
    is_allowed = (offsets == 0) | ((offsets < 0) & ~is_exact[:, None])
    nll = -logits.log_softmax(dim=1).masked_fill(~is_allowed, -torch.inf).logsumexp(dim=1)
    return (torch.where(is_exact, class_weights[targets], 1) * nll).mean()
