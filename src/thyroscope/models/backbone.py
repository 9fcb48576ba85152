"""The backbone interface, and the convolutional backbone of TCS-CNN."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from thyroscope.recipes import Pooling

type Tensors = dict[str, Tensor]

# Approximate statistics of stained patches in the range 0–1.
_INPUT_MEAN, _INPUT_STD = 0.7, 0.25


class Backbone(nn.Module):
    """Maps (B, 3, size, size) RGB images in the range 0–1 to (B, `num_features`) features."""

    num_features: int

    def forward_feature_maps(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the last (B, channels, rows, columns) feature maps, and the function that pools them to features."""
        raise NotImplementedError

    def forward_multiscale(self, images: Tensor) -> Tensor:
        """Return (B, D) features pooled from several layers, or the final features if not overridden."""
        features: Tensor = self(images)
        return features

    def group_parameters_by_layer(self) -> list[list[nn.Parameter]]:
        """Return each convolution's or linear layer's weight with the biases and norms after it, input side first."""
        layers: list[list[nn.Parameter]] = []
        for parameter in self.parameters():
            if parameter.ndim > 1 or not layers:
                layers.append([])
            layers[-1].append(parameter)
        return layers


class ConvBlock(nn.Module):
    """Convolution, batch norm, ReLU and max pooling. Pooling runs second, which quarters the cost of norm and ReLU.

    The reordering is exact only while the norm's scale is positive, so that scale is fixed at 1.
    """

    def __init__(self, in_channels: int, out_channels: int, has_norm: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=not has_norm)
        self.norm: nn.BatchNorm2d | nn.Identity = nn.Identity()
        if has_norm:
            self.norm = nn.BatchNorm2d(out_channels)
            self.norm.get_parameter("weight").requires_grad_(False)
        initialize_weights(self.conv)

    def forward(self, feature_maps: Tensor) -> Tensor:
        return torch.relu_(self.norm(torch.max_pool2d(self.conv(feature_maps), 2)))

    def fold_batch_norm(self) -> None:
        """Merge the batch norm into the convolution, in place. The block must be in eval mode."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class TcsCnn(Backbone):
    """One `ConvBlock` for each channel count in `widths`, followed by global `pooling`."""

    def __init__(self, widths: Sequence[int], has_norms: bool, pooling: Pooling) -> None:
        super().__init__()
        self._pools_maximum = pooling == "mean-max"
        self.num_features = widths[-1] * (1 + self._pools_maximum)
        self._normalizes_input = has_norms
        self.blocks = nn.Sequential(*(ConvBlock(*channels, has_norms) for channels in pairwise((3, *widths))))

    def forward(self, images: Tensor) -> Tensor:
        return self.pool_features(self.blocks(self.normalize_images(images)))

    def pool_features(self, feature_maps: Tensor) -> Tensor:
        """Return the (B, `num_features`) features of the last block's (B, channels, rows, columns) output."""
        means = feature_maps.mean(dim=(2, 3))
        return torch.cat([means, feature_maps.amax(dim=(2, 3))], dim=1) if self._pools_maximum else means

    def forward_feature_maps(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the last convolution's output after ReLU and before pooling, and the pooling function."""
        *blocks, last = self.blocks
        assert isinstance(last, ConvBlock)
        feature_maps = torch.relu(last.norm(last.conv(nn.Sequential(*blocks)(self.normalize_images(images)))))
        return feature_maps, lambda feature_maps: self.pool_features(torch.max_pool2d(feature_maps, 2))

    def forward_multiscale(self, images: Tensor) -> Tensor:
        """Return the spatial mean and maximum of every block's output, (B, 2 × sum(widths))."""
        feature_maps, pooled = self.normalize_images(images), []
        for block in self.blocks:
            feature_maps = block(feature_maps)
            pooled += [feature_maps.mean(dim=(2, 3)), feature_maps.amax(dim=(2, 3))]
        return torch.cat(pooled, dim=1)

    def get_convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]

    def normalize_images(self, images: Tensor) -> Tensor:
        """Standardize `images` in the range 0–1, unless the network has no norms."""
        return (images - _INPUT_MEAN) / _INPUT_STD if self._normalizes_input else images


def initialize_weights(module: nn.Module) -> None:
    """Apply He initialization to every convolution and linear layer in `module`, and zero their biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
