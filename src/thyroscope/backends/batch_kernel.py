"""Run a function on a batch of images, in chunks that suit the device."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thyroscope.backends.batch_size import AdaptiveBatchSize
from thyroscope.backends.profile import BatchProfile
from thyroscope.backends.tf32 import disable_tf32

_MIN_PADDED_SIZE = 8
# The largest difference between compiled and eager outputs, relative to the largest output. fp16 rounds to 5e-4.
_MAX_COMPILED_ERROR = 0.01

type ChunkFunction = Callable[..., Sequence[Tensor]]
"""Maps (B, H, W, 3) images and any constants to tensors whose B rows each depend on one image only."""


class BatchKernel:
    """A thread-safe wrapper of `function`. Chunks are halved whenever the device runs out of memory."""

    def __init__(self, function: ChunkFunction, profile: BatchProfile) -> None:
        self._function = function
        self._profile = profile
        self._max_chunk_size = AdaptiveBatchSize(profile.batch_size)
        self._compiled: dict[tuple[int, ...], ChunkFunction] = {}

    def __call__(self, images: Tensor, *constants: Any) -> list[Tensor]:
        """Return the outputs of the function for one or more `images`."""
        return self._max_chunk_size.call_with_retry(partial(self._run_chunks, images, constants))

    def compile(self, images: Tensor, *constants: Any) -> None:
        """Use `torch.compile` from now on for images of this size, unless it fails or changes their outputs.

        Call it on a worker thread while no other runs, because tracing patches `torch.nn.Module` for all threads.
        """
        chunk_size = self._get_chunk_size(images, self._max_chunk_size.size)
        if (shape := (chunk_size, *images.shape[1:])) in self._compiled:
            return
        expected = self(images[:chunk_size], *constants)
        try:
            self._compiled[shape] = torch.compile(self._function, fullgraph=True, dynamic=False)
            for actual, reference in zip(self(images[:chunk_size], *constants), expected, strict=True):
                tolerance = _MAX_COMPILED_ERROR * float(reference.float().abs().max())
                torch.testing.assert_close(actual, reference, rtol=0, atol=tolerance)
        except Exception as error:
            # Compilation needs Triton and a C compiler, which many machines lack.
            cause = str(error).strip().partition("\n")[0]
            logging.getLogger("thyroscope").info("Running without torch.compile: %s", cause)
            self._compiled[shape] = self._function

    def _get_chunk_size(self, images: Tensor, max_size: int) -> int:
        return min(max_size, self._profile.count_images_per_chunk(math.prod(images.shape[1:3])))

    def _run_chunks(self, images: Tensor, constants: Sequence[Any], max_size: int) -> list[Tensor]:
        chunk_size = self._get_chunk_size(images, max_size)
        function = self._compiled.get((chunk_size, *images.shape[1:]), self._function)
        outputs = []
        with torch.no_grad(), disable_tf32():
            for chunk in images.split(chunk_size):
                if self._profile.is_accelerator and (count := len(chunk)) < chunk_size:
                    size = max(_MIN_PADDED_SIZE, 2 ** (count - 1).bit_length())
                    size = min(size, chunk_size) if function is self._function else chunk_size
                    padded = torch.cat([chunk, chunk[:1].expand(size - count, *chunk.shape[1:])])
                    outputs.append([output[:count] for output in function(padded, *constants)])
                else:
                    outputs.append(list(function(chunk, *constants)))
        return outputs[0] if len(outputs) == 1 else [torch.cat(parts) for parts in zip(*outputs, strict=True)]
