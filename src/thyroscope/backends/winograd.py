"""TCS-CNN on the CPU through ncnn, arranged so that its activations and weights stay in the caches."""

import numpy as np
import torch
from torch import Tensor, nn

from thyroscope.backends.ncnn_graph import NcnnGraph
from thyroscope.models.backbone import TcsCnn
from thyroscope.models.network import convert_to_images

# Large feature maps are convolved and pooled in horizontal strips that fit the core's cache.
# Their heights are multiples of the sizes of Winograd's tiles, 4 and 6.
_STRIP_PIXELS, _STRIP_ROW_MULTIPLE = 1536, 12
# ncnn's feature mask that disables its GEMM and Winograd kernels, which are slower for three input channels.
_DIRECT_CONVOLUTION = "31=96"
_MAX_POOLING = "0=0 1=2 2=2 5=1"


class WinogradCnn:
    """Runs a `backbone` whose batch norms are folded. It is thread-safe, and each call uses one core.

    Patches pass one at a time up to the last block. That has the most weights, so it takes all of a call's patches.
    """

    takes_batches = True
    """Whether a caller should pass a whole batch, instead of chunks that fit the cache."""

    def __init__(self, backbone: TcsCnn, patch_size: int) -> None:
        self._backbone = backbone
        self._body, self._head = NcnnGraph(), NcnnGraph()
        *convolutions, last = backbone.get_convolutions()
        blob = self._body.input
        for index, convolution in enumerate(convolutions):
            blob = _add_block(self._body, blob, convolution, patch_size >> index)
        self._body.load(blob)
        convolved = self._head.add_convolution(self._head.input, last)
        self._head.load(*self._head.add_layer("Pooling", convolved, parameters=_MAX_POOLING))
        self._channel_count, self._size = last.in_channels, patch_size >> len(convolutions)

    def __call__(self, pixels: Tensor) -> Tensor:
        # The feature maps are stacked vertically, with rows of zeros as the padding between them.
        pooled_size = self._size // 2
        stack = np.zeros((self._channel_count, len(pixels), 2 * pooled_size + 2, self._size), np.float32)
        # The channels are separated while the pixels are still bytes, which is three times as fast.
        planar_pixels = pixels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
        for index, patch in enumerate(planar_pixels.split(1)):
            (image,) = self._backbone.normalize_images(convert_to_images(patch)).contiguous().numpy()
            stack[:, index, : self._size] = self._body.run(image)
        pooled = self._head.run(stack.reshape(self._channel_count, -1, self._size))
        feature_maps = pooled.reshape(len(pooled), len(pixels), -1, pooled_size)[:, :, :pooled_size]
        return self._backbone.pool_features(torch.from_numpy(feature_maps).transpose(0, 1))


def _add_block(graph: NcnnGraph, blob: str, convolution: nn.Conv2d, size: int) -> str:
    """Add convolution, ReLU and max pooling of the `size` × `size` input `blob`, and return the output blob."""
    # ncnn returns wrong values for strips of a feature map whose size is odd.
    row_count = size if size % 2 else _STRIP_ROW_MULTIPLE * max(1, _STRIP_PIXELS // size // _STRIP_ROW_MULTIPLE)
    tops, pooled = range(0, size, row_count), []
    for top, strip in zip(tops, graph.split_blob(blob, len(tops)), strict=True):
        if len(tops) > 1:
            # The start and end along the row axis, with one row of overlap.
            crop = f"-23309=1,{max(top - 1, 0)} -23310=1,{min(top + row_count + 1, size)} -23311=1,1"
            (strip,) = graph.add_layer("Crop", strip, parameters=crop)
        # The top and bottom are padded only at the edges of the whole feature map.
        parameters = f"14={top == 0:d} 16={top + row_count >= size:d}"
        parameters += f" {_DIRECT_CONVOLUTION}" if convolution.in_channels == 3 else ""
        convolved = graph.add_convolution(strip, convolution, parameters)
        pooled += graph.add_layer("Pooling", convolved, parameters=_MAX_POOLING)
    return graph.add_layer("Concat", *pooled, parameters="0=1")[0] if len(pooled) > 1 else pooled[0]
