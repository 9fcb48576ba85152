"""Make float32 exact on CUDA, where convolutions otherwise run in TF32 with a 10-bit mantissa."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_saved_precisions: list[list[str]] = []


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32 while any thread is inside this context. torch has only a process-wide setting."""
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    with _lock:
        _saved_precisions.append([backend.fp32_precision for backend in backends])
        for backend in backends:
            backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        # The last thread to leave pops the values that the first one saved.
        with _lock:
            for backend, precision in zip(backends, _saved_precisions.pop(), strict=True):
                backend.fp32_precision = precision
