"""Label-preserving data augmentation: orientation, stain density and stain hue."""

from functools import lru_cache

import torch
from torch import Tensor

from thyroscope.arrays import Pixels
from thyroscope.models.network import convert_to_images

_LOG_DENSITY_JITTER, _HUE_JITTER, _ILLUMINATION_JITTER = 0.3, 0.07, 0.04


def augment_images(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Return randomly flipped, rotated and restained copies of (B, 3, size, size) `images` in the range 0–1."""
    count = len(images)

    def sample_uniform(*shape: int) -> Tensor:
        return 2 * torch.rand(count, *shape, generator=generator) - 1

    orientations = torch.randint(8, (count,), generator=generator).to(images.device, non_blocking=images.is_cuda)
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
    sources = _get_orientation_indices(images.shape[2], images.device)[orientations]
    rotated = pixels.gather(1, sources[..., None].expand_as(pixels))
    # Stains are additive in optical density, so mixing its channels changes their hue and not the background.
    mixing = (torch.eye(3) + _HUE_JITTER * sample_uniform(3, 3)) * torch.exp(_LOG_DENSITY_JITTER * sample_uniform(1, 1))
    offset = _ILLUMINATION_JITTER * sample_uniform(1, 3)
    offset, mixing = (tensor.to(images.device, non_blocking=images.is_cuda) for tensor in (offset, mixing))
    density = torch.baddbmm(offset, -torch.log(rotated.clamp_(min=1 / 255)), mixing)
    return density.neg_().exp_().clamp_(max=1).view(count, *images.shape[2:], 3).permute(0, 3, 1, 2)


@lru_cache(4)
def _get_orientation_indices(size: int, device: torch.device) -> Tensor:
    """Return the (8, size²) source pixel of each pixel of a square image, for every flip and quarter turn."""
    indices = torch.arange(size**2).view(size, size)
    oriented = [torch.rot90(indices.flip(1) if turn >= 4 else indices, turn % 4) for turn in range(8)]
    return torch.stack(oriented).flatten(1).to(device)


def augment_patch(patch: Pixels, seed: int) -> Pixels:
    """Apply `augment_images` to one uint8 `patch`, deterministically for a given `seed`."""
    images = augment_images(convert_to_images(torch.tensor(patch[None])), torch.Generator().manual_seed(seed))
    return (255 * images[0]).round().byte().permute(1, 2, 0).numpy()
