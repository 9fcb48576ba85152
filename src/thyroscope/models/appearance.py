"""Stain and focus statistics of a patch, computed without the network."""

import torch
from torch import Tensor

APPEARANCE_DIM = 5
# The units of the three channels' fractions of optical density, of log density, and of log sharpness.
_APPEARANCE_UNITS = (0.06, 0.6, 0.25)
# A linear ramp has the minimum log sharpness, log(1/4) = −1.39.
_MIN_LOG_SHARPNESS = -1.2


def measure_appearance(pixels: Tensor) -> Tensor:
    """Return the (B, 5) statistics of (B, size, size, 3) uint8 `pixels`, in `_APPEARANCE_UNITS`.

    Dense pixels have the greatest weight, so the background area does not affect the result.
    """
    row_sums = (pixels[:, :-1:2].short() + pixels[:, 1::2]).permute(0, 3, 1, 2)
    block_sums = row_sums[..., :-1:2].contiguous() + row_sums[..., 1::2].contiguous()
    density = (block_sums / (4 * 255)).clamp_(min=0.02).log_().neg_()
    mean_density = density.mean(dim=1, keepdim=True)
    weights = (mean_density - mean_density.amin(dim=(2, 3), keepdim=True)).square() + 1e-8
    stain = (density * weights).sum(dim=(2, 3)) / weights.sum(dim=(2, 3)) + 0.01
    log_sharpness = torch.log(_measure_contrast(mean_density, 1) / _measure_contrast(mean_density, 4)) / 4
    columns = stain / stain.sum(dim=1, keepdim=True), stain.mean(dim=1, keepdim=True).log(), log_sharpness
    return torch.cat([values / unit for values, unit in zip(columns, _APPEARANCE_UNITS, strict=True)], dim=1)


def _measure_contrast(images: Tensor, offset: int) -> Tensor:
    """Return the mean fourth power of the differences between pixels `offset` apart, summed over both axes."""
    differences = images[..., offset:, :] - images[..., :-offset, :], images[..., offset:] - images[..., :-offset]
    vertical, horizontal = (values.square_().square_().mean(dim=(2, 3)) for values in differences)
    return 1e-9 + vertical + horizontal


def flag_blurred(appearance: Tensor) -> Tensor:
    """Return a (B,) mask of out-of-focus patches, from the output of `measure_appearance`."""
    return appearance[:, 4] * _APPEARANCE_UNITS[-1] < _MIN_LOG_SHARPNESS
