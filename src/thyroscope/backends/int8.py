"""Quantization of TCS-CNN's convolutions to int8, which is four times as fast as float32 on a CPU with VNNI."""

import torch
from torch import Tensor, nn

from thyroscope.models.backbone import TcsCnn, Tensors
from thyroscope.models.network import convert_to_images

ERROR_BOUNDS_KEY = "logit_errors"
"""The name of the (C, C) error bounds that are stored with the int8 weights."""
# The other stored names. "blank" is the input's zero point, and "last_steps" the last layer's activation scales.
_ZERO_POINT_KEY, _OUTPUT_SCALES_KEY, _LAYER_KEYS = "blank", "last_steps", ("filters", "scales", "biases")
# Each channel's range is this multiple of its maximum observed activation.
_RANGE_MARGIN = 1.5
_WINDOWS_PER_PATCH, _HESSIAN_DAMPING = 128, 0.003


def has_fast_int8() -> bool:
    """Return whether the CPU has AVX-512 VNNI. Without it, oneDNN's 16-bit accumulators overflow."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class Int8Cnn:
    """Runs `backbone` with its tensors from `quantize_weights`."""

    def __init__(self, backbone: TcsCnn, tensors: Tensors, patch_size: int) -> None:
        self._backbone = backbone
        self._zero_point, self._output_scales = int(tensors[_ZERO_POINT_KEY]), tensors[_OUTPUT_SCALES_KEY]
        self._layers = []
        for index in range(sum(name.startswith("filters.") for name in tensors)):
            weights, scales, biases = (tensors[f"{name}.{index}"] for name in _LAYER_KEYS)
            # The first layer's input is padded explicitly, because its zero point is not 0.
            padding, input_size = ([1, 1], patch_size >> index) if index else ([0, 0], patch_size + 2)
            geometry = [1, 1], padding, [1, 1], 1  # Stride, padding, dilation and groups.
            input_shape = [1, weights.shape[1], input_size, input_size]
            packed = torch.ops.onednn.qconv_prepack(weights, scales, 1.0, 0, *geometry, input_shape)
            self._layers.append((packed, scales, torch.zeros(len(scales), dtype=torch.long), biases, *geometry))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the (B, num_features) features of (B, size, size, 3) uint8 `pixels`. Saturated patches get NaN."""
        # The weight scales hold all the scaling, so the input and output have a scale of 1 and a zero point of 0.
        quantization = 1.0, 0
        post_op: tuple[str, list[float], str] = "relu", [], ""  # The fused operation, its arguments and its algorithm.
        activations = nn.functional.pad(pixels, (0, 0, 1, 1, 1, 1), value=self._zero_point).permute(0, 3, 1, 2)
        is_saturated = torch.zeros(len(pixels), dtype=torch.bool)
        for layer in self._layers:
            activations = torch.ops.onednn.qconv2d_pointwise(
                activations, *quantization, *layer, *quantization, None, *post_op
            )
            activations = _max_pool(activations)
            is_saturated |= torch.from_numpy(activations.permute(0, 2, 3, 1).numpy().max(axis=(1, 2, 3)) == 255)
        features = self._backbone.pool_features(activations * self._output_scales[:, None, None])
        return features.masked_fill(is_saturated[:, None], torch.nan)


def _max_pool(activations: Tensor) -> Tensor:
    """Apply 2 × 2 max pooling. On uint8, this is ten times as fast as `torch.max_pool2d`."""
    rows = torch.maximum(activations[:, :, :-1:2], activations[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class ActivationStats:
    """Calibration statistics of each convolution of a `backbone` whose batch norms are folded."""

    def __init__(self, backbone: TcsCnn) -> None:
        self.backbone = backbone
        shapes = [convolution.weight.shape for convolution in backbone.get_convolutions()]
        self.output_maxima = [torch.zeros(shape[0]) for shape in shapes]
        self.input_sums = [torch.zeros(shape[1:].numel()) for shape in shapes]
        self.input_products = [torch.zeros(len(sums), len(sums)) for sums in self.input_sums]
        self.window_count = 0
        self._generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def update(self, pixels: Tensor) -> None:
        """Accumulate the output maxima, and the moments of random 3 × 3 input windows, of a batch of `pixels`."""
        activations = self.backbone.normalize_images(convert_to_images(pixels))
        for index, block in enumerate(self.backbone.blocks):
            y, x = torch.randint(activations.shape[-1], (2, _WINDOWS_PER_PATCH), generator=self._generator)
            unfolded = nn.functional.pad(activations, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1)
            windows = unfolded[:, :, y, x].transpose(1, 2).reshape(-1, len(self.input_sums[index]))
            self.input_sums[index] += windows.sum(dim=0)
            self.input_products[index].addmm_(windows.T, windows)
            activations = block(activations)
            self.output_maxima[index] = torch.maximum(self.output_maxima[index], activations.amax(dim=(0, 2, 3)))
        self.window_count += len(pixels) * _WINDOWS_PER_PATCH


@torch.no_grad()
def quantize_weights(stats: ActivationStats) -> Tensors:
    """Return the tensors for `Int8Cnn`. Each layer's `scales` and `biases` map its sums to the next layer's units."""
    black, white = stats.backbone.normalize_images(torch.tensor([0.0, 1.0])).tolist()
    activation_scales, zero_point = torch.full((3,), (white - black) / 255), -255 * black / (white - black)
    tensors = {_ZERO_POINT_KEY: torch.tensor(round(zero_point))}
    for index, convolution in enumerate(stats.backbone.get_convolutions()):
        assert convolution.bias is not None
        input_scales, means = activation_scales.repeat_interleave(9), stats.input_sums[index] / stats.window_count
        covariance = stats.input_products[index] / stats.window_count - means.outer(means)
        weights, means = convolution.weight.flatten(1) * input_scales, means / input_scales
        scales = weights.abs().amax(dim=1).clamp(min=1e-20) / 127
        quantized = _round_with_gptq(weights / scales[:, None], covariance / input_scales.outer(input_scales))
        # Bias correction cancels the mean of the rounding error.
        biases = convolution.bias + weights @ means - scales * (quantized @ (means + (0 if index else zero_point)))
        maxima = stats.output_maxima[index]
        activation_scales = _RANGE_MARGIN * maxima.clamp(min=float(maxima.mean()) / 4 + 1e-6) / 255
        quantized = quantized.to(torch.int8).view(convolution.weight.shape)
        layer = quantized, scales / activation_scales, biases / activation_scales
        tensors |= {f"{name}.{index}": tensor for name, tensor in zip(_LAYER_KEYS, layer, strict=True)}
    return tensors | {_OUTPUT_SCALES_KEY: activation_scales}


def _round_with_gptq(weights: Tensor, covariance: Tensor) -> Tensor:
    """Round (out, in) `weights`, propagating each error to correlated inputs (Frantar et al. 2023)."""
    covariance = covariance.double()
    covariance.diagonal().add_(_HESSIAN_DAMPING * covariance.diagonal().mean() + 1)
    factors = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True).float()
    factors = (factors / factors.diagonal()[:, None]).T.contiguous()
    rounded = weights.T.contiguous()
    errors = torch.zeros_like(rounded)
    for index, row in enumerate(rounded):
        target = row - factors[index, :index] @ errors[:index]
        row.copy_(target.round().clamp(-127, 127))
        errors[index] = target - row
    return rounded.T.contiguous()
