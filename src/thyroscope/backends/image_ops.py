"""`ImageOps` on tensors. None of them synchronizes with the device, and `torch.compile` fuses them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from thyroscope.backends.batch_kernel import ChunkFunction
from thyroscope.backends.profile import BatchProfile
from thyroscope.image_ops import OPENCV_OPS, Array

# OpenCV's fixed-point luma weights. Their sums with 8-bit values are exact in float32.
_LUMA_WEIGHTS = (9798 / 2**15, 19235 / 2**15, 3735 / 2**15)
_SPATIAL_DIMS = (1, 2)


class TorchOps:
    """Its integer results equal those of `OpenCvOps`, except that `resize` can differ by a rounding error."""

    def convert_to_gray(self, images: Tensor) -> Tensor:
        red, green, blue = images.unbind(3)
        luma = (red * _LUMA_WEIGHTS[0]).add(green, alpha=_LUMA_WEIGHTS[1]).add(blue, alpha=_LUMA_WEIGHTS[2])
        return (luma + 0.5).byte()

    def convert_to_float(self, values: Tensor) -> Tensor:
        return values.float()

    def split_channels(self, images: Tensor) -> list[Tensor]:
        return list(images.unbind(3))

    def blur(self, images: Tensor, size: int) -> Tensor:
        padded = _reflect(images, size // 2)
        if images.is_floating_point():
            return _reduce_windows(padded, size, torch.add) / size**2
        return ((_reduce_windows(padded.short(), size, torch.add) + size**2 // 2) // size**2).byte()

    def dilate(self, images: Tensor, size: int) -> Tensor:
        return _reduce_windows(functional.pad(images, (size // 2,) * 4), size, torch.maximum)

    def open_masks(self, masks: Tensor, size: int) -> Tensor:
        eroded = _reduce_windows(functional.pad(masks.byte(), (size // 2,) * 4), size, torch.minimum)
        return self.dilate(eroded, size) > 0

    def resize(self, images: Tensor, size: int) -> Tensor:
        channels_first = images.permute(0, 3, 1, 2).float()
        if images.shape[1] % size == 0:
            resized = functional.avg_pool2d(channels_first, images.shape[1] // size)
        else:
            resized = functional.interpolate(channels_first, size, mode="bilinear", antialias=True)
        return (resized.permute(0, 2, 3, 1) + 0.5).byte()

    def multiply(self, images: Tensor, factor: Tensor | float) -> Tensor:
        return (images * factor).round().clamp(max=255).byte()

    def minimum(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.minimum(first, second)

    def maximum(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.maximum(first, second)

    def count_pixels(self, masks: Tensor) -> Tensor:
        return masks.sum(dim=_SPATIAL_DIMS, dtype=torch.float32)

    def may_have_any(self, masks: Tensor) -> bool:
        return True

    def measure_gradient_energy(self, images: Tensor) -> Tensor:
        blurred = _reflect((_smooth(_smooth(_reflect(images, 1).short(), 1), 2) + 8) // 16, 1)
        gradients = _smooth(blurred[:, 2:] - blurred[:, :-2], 2), _smooth(blurred[:, :, 2:] - blurred[:, :, :-2], 1)
        return (gradients[0].float().square() + gradients[1].float().square()).sum(dim=_SPATIAL_DIMS)


TORCH_OPS = TorchOps()


def adapt_image_function(function: Callable[..., Sequence[Array]], profile: BatchProfile) -> ChunkFunction:
    """Return `function(ops, images, *constants)` as a function of tensors, with the faster `ops` for `profile`."""

    def call_with_opencv(images: Tensor, *constants: Any) -> list[Tensor]:
        return [torch.from_numpy(output) for output in function(OPENCV_OPS, images.numpy(), *constants)]

    return partial(function, TORCH_OPS) if profile.is_accelerator else call_with_opencv


def _reflect(images: Tensor, width: int) -> Tensor:
    """Pad `images` by `width` on all sides with their mirror images, without repeating the border pixels."""
    for dim in _SPATIAL_DIMS:
        before, after = images.narrow(dim, 1, width), images.narrow(dim, images.shape[dim] - width - 1, width)
        images = torch.cat([before.flip(dim), images, after.flip(dim)], dim)
    return images


def _reduce_windows(images: Tensor, size: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply the associative `combine` over each `size` × `size` window, in about log2(size) steps per axis."""
    for dim in _SPATIAL_DIMS:
        output_length = images.shape[dim] - size + 1
        parts, offset = [], 0
        # `images` holds the windows of `width` pixels. Each set bit of `size` contributes one of them.
        for bit in range(size.bit_length()):
            width = 1 << bit
            if size & width:
                parts.append(images.narrow(dim, offset, output_length))
                offset += width
            if 2 * width <= size:
                length = images.shape[dim] - width
                images = combine(images.narrow(dim, 0, length), images.narrow(dim, width, length))
        images = parts[0]
        for part in parts[1:]:
            images = combine(images, part)
    return images


def _smooth(images: Tensor, dim: int) -> Tensor:
    """Convolve `images` with (1, 2, 1) along `dim`, without padding."""
    for _ in range(2):
        length = images.shape[dim] - 1
        images = images.narrow(dim, 0, length) + images.narrow(dim, 1, length)
    return images
