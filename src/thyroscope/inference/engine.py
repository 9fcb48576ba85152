"""A network prepared for inference on one device: pixels → encoder → heads → predictions."""

import copy
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from thyroscope.arrays import Pixels
from thyroscope.backends.factory import resolve_precision
from thyroscope.backends.int8 import ERROR_BOUNDS_KEY
from thyroscope.backends.precision import compute_error_bounds, is_precision_usable
from thyroscope.backends.transfer import stack_on_device
from thyroscope.backends.workers import map_on_device
from thyroscope.inference.encoder import PatchEncoder
from thyroscope.inference.fallback import PrecisionFallback
from thyroscope.inference.heads import CalibratedHeads
from thyroscope.models.backbone import Tensors
from thyroscope.models.model import Temperatures
from thyroscope.models.network import Network
from thyroscope.progress import Job, Progress, run_job
from thyroscope.results.columns import Predictions


class InferenceEngine:
    """Holds a copy of `network`. All methods are thread-safe.

    Args:
        network: The trained network.
        device: Where it runs.
        temperatures: The divisor of each head's logits. Default: 1.
        precision: "fp32", "fp16", "bf16", or "auto" for the fastest that `validate_precision` accepts.
        int8: The model's quantized weights, which "auto" uses on a CPU with VNNI.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        temperatures: Temperatures | None = None,
        *,
        precision: str = "fp32",
        int8: Tensors | None = None,
    ) -> None:
        resolved = resolve_precision(precision, device, int8 is not None)
        network = network.fold_batch_norms().move_to(device)
        self.device = device
        self.encoder = PatchEncoder(network.backbone, device, int8)
        self.heads = CalibratedHeads(network, device, temperatures)
        error_bounds = int8.get(ERROR_BOUNDS_KEY) if int8 and resolved == "int8" else None
        self._fallback = PrecisionFallback(self.encoder, self.heads, resolved, error_bounds)
        self._needs_validation = precision.lower() == "auto" and resolved != "fp32"

    @property
    def precision(self) -> str:
        return self._fallback.precision

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Generator[Output, None, None]:
        """Yield `function(item)` for each of `items` in order, on as many threads as suit the device."""
        return map_on_device(function, items, self.device)

    def encode(self, patches: Sequence[Pixels] | Tensor) -> Tensor:
        """Return the (N, F) features of `patches` at the engine's precision. A tensor must be on the device."""
        if not len(patches):
            return torch.empty(0, self.encoder.output_dim, device=self.device)
        return self._fallback.encode(patches if isinstance(patches, Tensor) else stack_on_device(patches, self.device))

    def predict_bags(self, bags: Sequence[Sequence[Pixels]]) -> Predictions:
        """Predict `bags`, each of which has at least one patch."""
        return self.heads.predict_bags(self.encode([patch for bag in bags for patch in bag]), list(map(len, bags)))

    def measure_error_bounds(self, batches: Sequence[Sequence[Pixels]]) -> Job[Tensor | None]:
        """Return the error bounds of the engine's precision on `batches`, or None if too many patches are unstable."""
        logits = []
        outputs = self.map(lambda batch: self._fallback.compare_logits(stack_on_device(batch, self.device)), batches)
        with closing(outputs):
            for output in outputs:
                logits.append(output)
                yield Progress(f"Comparing {self.precision} with fp32", len(logits), len(batches))
        approximate, reference = torch.cat(logits, dim=1)
        error_bounds = compute_error_bounds(approximate, reference)
        if self._fallback.error_bounds is not None:
            error_bounds = torch.maximum(error_bounds, self._fallback.error_bounds)
        return error_bounds if is_precision_usable(approximate, error_bounds) else None

    def validate_precision(self, sample_patches: Callable[[], Sequence[Pixels]]) -> Self:
        """Return an engine for one slide, with error bounds from a sample of its patches.

        The returned engine runs in fp32 if the sample is empty or too unstable. An explicit precision is not checked.
        """
        if not self._needs_validation:
            return self
        engine, patches = copy.copy(self), sample_patches()
        error_bounds = run_job(self.measure_error_bounds([patches[::2], patches[1::2]])) if patches else None
        precision = "fp32" if error_bounds is None else self.precision
        engine._fallback = replace(self._fallback, precision=precision, error_bounds=error_bounds)
        return engine
