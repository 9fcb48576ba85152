"""How work is batched on each kind of device."""

import math
from dataclasses import dataclass, replace

import torch

from thyroscope.backends.workers import get_torch_thread_count
from thyroscope.parallel import get_reader_count

_PATCH_PIXELS = 256**2
# The peak of a batch's tensors with cell detection, and a margin for the allocator.
_CUDA_BYTES_PER_WORKER = 2 * 2**30
_MIN_CUDA_WORKER_COUNT = 2
_RESIDENT_FRACTION = 0.5
# On an H100, compiling TCS-CNN takes 7 s and saves 18 µs per patch. A cached compilation takes less.
_MIN_COMPILED_PATCH_COUNT = 300_000


@dataclass(frozen=True, kw_only=True)
class BatchProfile:
    batch_size: int
    """The number of 256 px patches that a worker takes at once."""
    chunk_size: int
    """The number of 256 px patches in one call of a kernel."""
    worker_count: int
    is_accelerator: bool
    """Whether image operations use tensors, and inputs are padded to a few shapes, as each shape has a setup cost."""
    min_compiled_patch_count: float = math.inf
    """The number of patches from which `torch.compile` saves more time than it takes."""

    def count_patches_per_batch(self, pixels_per_patch: int) -> int:
        """Return `batch_size`, reduced for larger patches so that a batch needs the same memory."""
        return max(1, min(self.batch_size, self.batch_size * _PATCH_PIXELS // pixels_per_patch))

    def count_images_per_chunk(self, pixels_per_image: int) -> int:
        return max(1, min(self.batch_size, self.chunk_size * _PATCH_PIXELS // pixels_per_image))


# On a CPU, the activations of one patch fill a core's cache.
CPU_PROFILE = BatchProfile(batch_size=8, chunk_size=1, worker_count=1, is_accelerator=False)
GPU_PROFILE = BatchProfile(batch_size=256, chunk_size=64, worker_count=1, is_accelerator=True)


def select_profile(device: torch.device) -> BatchProfile:
    if device.type == "cpu":
        return replace(CPU_PROFILE, worker_count=get_torch_thread_count())
    if device.type == "cuda":
        max_count = _get_free_bytes(device) // _CUDA_BYTES_PER_WORKER
        worker_count = max(_MIN_CUDA_WORKER_COUNT, min(get_reader_count(), max_count))
        return replace(GPU_PROFILE, worker_count=worker_count, min_compiled_patch_count=_MIN_COMPILED_PATCH_COUNT)
    return GPU_PROFILE


def get_resident_byte_limit(device: torch.device) -> int:
    """Return how many bytes of training patches may stay on `device`. It is 0 unless that has its own memory."""
    return int(_RESIDENT_FRACTION * _get_free_bytes(device)) if device.type == "cuda" else 0


def _get_free_bytes(device: torch.device) -> int:
    """Return the unused memory of a CUDA `device`, including what torch has cached."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
