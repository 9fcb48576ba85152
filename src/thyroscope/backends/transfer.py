"""Copies between the host and a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def allocate_buffer(shape: Sequence[int], device: torch.device, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Return an uninitialized host array. For CUDA it is pinned memory, which torch reuses once the array is freed."""
    torch_dtype = torch.from_numpy(np.empty(0, dtype)).dtype
    return torch.empty(shape, dtype=torch_dtype, pin_memory=device.type == "cuda").numpy()


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Start copying `array` to `device`. An array from `allocate_buffer` must be kept until the next download."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def download_tensors(*tensors: Tensor) -> list[NDArray[Any]]:
    """Return `tensors` as arrays of the same types, in one transfer. Their values must be exact in float32."""
    values = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = values.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype).numpy() for part, tensor in zip(parts, tensors, strict=True)]


def stack_on_device(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Stack equally shaped `arrays` into one tensor on `device`, keeping their dtype to minimize the transfer."""
    buffer = allocate_buffer((len(arrays), *arrays[0].shape), device, arrays[0].dtype)
    tensor = torch.from_numpy(np.stack(arrays, out=buffer)).to(device)
    if device.type == "cuda":
        # The training loop consumes the tensor on the default stream.
        tensor.record_stream(torch.cuda.default_stream(device))
    return tensor
