"""TCS-CNN on CUDA, with its operations reordered to move less memory."""

import torch
from torch import Tensor
from torch.nn import functional

from thyroscope.models.backbone import TcsCnn

# Tensor cores need at least this many input channels.
_INPUT_CHANNEL_COUNT = 4


class FusedCnn:
    """Runs a `backbone` whose batch norms are folded, in `dtype`.

    Pooling uses `amax`, which computes no indices, and the bias is added after it, to a quarter as many values.
    """

    def __init__(self, backbone: TcsCnn, dtype: torch.dtype) -> None:
        self._backbone = backbone
        self._dtype = dtype
        self._layers: list[tuple[Tensor, Tensor]] = []
        for index, convolution in enumerate(backbone.get_convolutions()):
            assert convolution.bias is not None
            padding = 0 if index else _INPUT_CHANNEL_COUNT - convolution.in_channels
            weight = functional.pad(convolution.weight.detach(), (0, 0, 0, 0, 0, padding)).to(dtype)
            bias = convolution.bias.detach().to(dtype)
            self._layers.append((weight.contiguous(memory_format=torch.channels_last), bias))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the (B, num_features) float32 features of (B, size, size, 3) uint8 `pixels`."""
        images = self._backbone.normalize_images(pixels.to(self._dtype) / 255)
        feature_maps = functional.pad(images, (0, _INPUT_CHANNEL_COUNT - 3))
        for weight, bias in self._layers:
            convolved = functional.conv2d(feature_maps.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1)
            size = convolved.shape[1] // 2
            blocks = convolved[:, : 2 * size, : 2 * size].unflatten(2, (size, 2)).unflatten(1, (size, 2))
            feature_maps = blocks.amax(dim=(2, 4)).add_(bias).relu_()
        return self._backbone.pool_features(feature_maps.permute(0, 3, 1, 2).float())
