"""Encode in reduced precision, and recompute in fp32 the patches whose prediction that could have changed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from thyroscope.backends.precision import flag_unstable_predictions
from thyroscope.inference.encoder import PatchEncoder
from thyroscope.inference.heads import CalibratedHeads


@dataclass(frozen=True)
class PrecisionFallback:
    encoder: PatchEncoder
    heads: CalibratedHeads
    precision: str
    error_bounds: Tensor | None = None
    """From `compute_error_bounds`. If None, only patches with non-finite features are recomputed."""

    def encode(self, patches: Tensor) -> Tensor:
        """Return `PatchEncoder.encode` of `patches`, with the unstable rows in fp32."""
        features = self.encoder.encode(patches, self.precision)
        if self.precision == "fp32":
            return features
        is_unstable = ~features.isfinite().all(dim=1)
        if self.error_bounds is not None:
            logits = self.heads.compute_patch_logits(features)
            is_unstable |= flag_unstable_predictions(
                logits, self.error_bounds.to(logits.device, non_blocking=logits.is_cuda)
            )
        if len(rows := is_unstable.nonzero()[:, 0]):
            features[rows] = self.encoder.encode(patches[rows])
        return features

    def compare_logits(self, patches: Tensor) -> Tensor:
        """Return (2, N, C) logits on the CPU: in `precision` with no fallback, and in fp32."""
        features = (self.encoder.encode(patches, precision) for precision in (self.precision, "fp32"))
        return torch.stack(list(map(self.heads.compute_patch_logits, features))).cpu()
