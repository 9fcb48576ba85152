"""Select the implementation that runs a backbone on a given device at a given precision."""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from thyroscope.backends.fused import FusedCnn
from thyroscope.backends.int8 import Int8Cnn, has_fast_int8
from thyroscope.defaults import PRECISIONS
from thyroscope.errors import UsageError
from thyroscope.models.backbone import Backbone, TcsCnn, Tensors
from thyroscope.models.network import convert_to_images

type Kernel = Callable[[Tensor], Tensor]
"""Maps (B, size, size, 3) uint8 pixels to (B, F) float32 features."""

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(requested: str, device: torch.device, has_int8: bool) -> str:
    """Return `requested`, or for "auto" the fastest precision on `device`. `has_int8` refers to the model's weights."""
    if (requested := requested.lower()) not in PRECISIONS:
        raise UsageError(f"There is no precision '{requested}'. Choose {', '.join(PRECISIONS)}.")
    if requested != "auto":
        return requested
    if device.type == "cuda":
        return "fp16"
    return "int8" if device.type == "cpu" and has_int8 and has_fast_int8() else "fp32"


def create_kernel(
    backbone: Backbone, device: torch.device, *, patch_size: int, precision: str, int8: Tensors | None
) -> Kernel:
    """Return the fastest kernel for `backbone`, which must be on `device` with its batch norms folded."""
    if int8 and precision == "int8" and isinstance(backbone, TcsCnn):
        return Int8Cnn(backbone, int8, patch_size)
    dtype = _HALF_DTYPES.get(precision)
    if device.type == "cuda" and isinstance(backbone, TcsCnn):
        return FusedCnn(backbone, dtype or torch.float32)
    if dtype:
        return partial(_run_backbone, copy.deepcopy(backbone).to(dtype), dtype)
    # ncnn is a dependency only on Linux x86-64.
    if device.type == "cpu" and isinstance(backbone, TcsCnn) and find_spec("ncnn"):
        from thyroscope.backends.winograd import WinogradCnn

        return WinogradCnn(backbone, patch_size)
    return partial(_run_backbone, backbone, torch.float32)


def _run_backbone(backbone: Backbone, dtype: torch.dtype, pixels: Tensor) -> Tensor:
    features: Tensor = backbone(convert_to_images(pixels).to(dtype)).float()
    return features
