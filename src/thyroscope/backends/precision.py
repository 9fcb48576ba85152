"""Error bounds that identify the predictions that reduced precision may have changed."""

import torch
from torch import Tensor

_MAX_PROBABILITY_ERROR = 0.01
_ERROR_BOUND_MARGIN = 1.25
# Above this fraction, recomputing the unstable patches in fp32 cancels most of the speedup.
_MAX_UNSTABLE_FRACTION = 0.35


def compute_error_bounds(approximate: Tensor, reference: Tensor) -> Tensor:
    """Return the (C, C) maximum error of each logit difference, with a safety margin.

    Args:
        approximate: Reduced-precision logits, (B, C). Non-finite rows are ignored.
        reference: The fp32 logits of the same patches, (B, C).
    """
    errors = (approximate - reference).nan_to_num(0, 0, 0)
    return _ERROR_BOUND_MARGIN * (errors[:, :, None] - errors[:, None]).abs().amax(dim=0)


def flag_unstable_predictions(logits: Tensor, error_bounds: Tensor) -> Tensor:
    """Return a (B,) mask of the rows whose class could change, or a probability by more than 0.01.

    Args:
        logits: Reduced-precision logits, (B, C).
        error_bounds: The maximum error of each logit difference, (C, C).
    """
    max_logits, predictions = logits.max(dim=1, keepdim=True)
    probabilities = logits.softmax(dim=1)
    probability_errors = probabilities * (probabilities @ torch.expm1(error_bounds.clamp(max=20)))
    may_flip = (max_logits - logits < error_bounds[predictions[:, 0]]).any(dim=1)
    return may_flip | ~(probability_errors.amax(dim=1) <= _MAX_PROBABILITY_ERROR)


def is_precision_usable(logits: Tensor, error_bounds: Tensor) -> bool:
    """Return whether few enough rows of `logits` are unstable for reduced precision to be faster than fp32."""
    return bool(flag_unstable_predictions(logits, error_bounds).float().mean() <= _MAX_UNSTABLE_FRACTION)
