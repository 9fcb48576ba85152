"""Run a backbone on patches, in chunks that suit the device."""

import threading
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from thyroscope.backends.batch_kernel import BatchKernel
from thyroscope.backends.factory import Kernel, create_kernel
from thyroscope.backends.profile import select_profile
from thyroscope.models.appearance import APPEARANCE_DIM, measure_appearance
from thyroscope.models.backbone import Backbone, Tensors
from thyroscope.models.network import convert_to_images


class PatchEncoder:
    """A thread-safe wrapper of a `backbone` that is on `device` with its batch norms folded.

    Its inputs are one or more patches, as an (N, size, size, 3) uint8 tensor on the device.
    """

    def __init__(self, backbone: Backbone, device: torch.device, int8: Tensors | None = None) -> None:
        self._profile = select_profile(device)
        self.batch_size = self._profile.batch_size
        """The number of patches that a caller should pass at once."""
        self.output_dim = backbone.num_features + APPEARANCE_DIM
        self._backbone = backbone
        self._device = device
        self._int8 = int8
        self._kernels: dict[tuple[int, str], BatchKernel] = {}
        self._kernel_lock = threading.Lock()
        self._multiscale_kernel = BatchKernel(
            lambda pixels: [backbone.forward_multiscale(convert_to_images(pixels))], self._profile
        )

    def encode(self, patches: Tensor, precision: str = "fp32") -> Tensor:
        """Return (N, `output_dim`) features: the backbone's, followed by the appearance statistics."""
        return self.get_kernel(patches.shape[1], precision)(patches)[0]

    def encode_multiscale(self, patches: Tensor) -> Tensor:
        """Return `Backbone.forward_multiscale` of `patches`."""
        return self._multiscale_kernel(patches)[0]

    def get_kernel(self, patch_size: int, precision: str) -> BatchKernel:
        with self._kernel_lock:
            if (patch_size, precision) not in self._kernels:
                kernel = create_kernel(
                    self._backbone, self._device, patch_size=patch_size, precision=precision, int8=self._int8
                )
                profile = (
                    replace(self._profile, chunk_size=self.batch_size)
                    if getattr(kernel, "takes_batches", False)
                    else self._profile
                )
                function = partial(_encode_chunk, kernel, self._profile.count_images_per_chunk(patch_size**2))
                self._kernels[patch_size, precision] = BatchKernel(function, profile)
                if self._device.type == "cuda":
                    # The weights were written on this thread's stream, and other streams will read them.
                    torch.cuda.synchronize(self._device)
            return self._kernels[patch_size, precision]


def _encode_chunk(kernel: Kernel, appearance_chunk_size: int, pixels: Tensor) -> list[Tensor]:
    appearance = torch.cat([measure_appearance(chunk) for chunk in pixels.split(appearance_chunk_size)])
    return [torch.cat([kernel(pixels), appearance], dim=1)]
