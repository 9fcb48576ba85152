"""Recovery from out-of-memory errors on a GPU."""

from collections.abc import Callable

import torch

from thyroscope.errors import ThyroscopeError

# MPS raises a plain RuntimeError, for an exhausted pool and for one oversized buffer.
_MPS_OUT_OF_MEMORY_MESSAGES = ("MPS backend out of memory", "Invalid buffer size")


class AdaptiveBatchSize:
    """A batch size that is permanently halved whenever the device runs out of memory."""

    def __init__(self, size: int, min_size: int = 1) -> None:
        self.size = size
        self._min_size = min_size

    def call_with_retry[Output](self, function: Callable[[int], Output]) -> Output:
        """Return `function(size)`, retrying with half the size after each out-of-memory error."""
        while True:
            size = self.size
            try:
                return function(size)
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and not str(error).startswith(
                    _MPS_OUT_OF_MEMORY_MESSAGES
                ):
                    raise
                if size <= self._min_size:
                    raise ThyroscopeError(
                        "The GPU's memory is too small or too full. Close other GPU programs, or choose the CPU."
                    ) from None
                self.size = max(self._min_size, size // 2)
