"""Run the cell detector's networks on a device, and decode their maps into nuclei."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from thyroscope.arrays import Floats, Pixels
from thyroscope.backends.batch_kernel import BatchKernel
from thyroscope.backends.device import select_device
from thyroscope.backends.image_ops import adapt_image_function
from thyroscope.backends.profile import select_profile
from thyroscope.backends.tf32 import disable_tf32
from thyroscope.backends.transfer import allocate_buffer, download_tensors, upload_array
from thyroscope.models.detector import DetectorNetwork
from thyroscope.models.network import convert_to_images
from thyroscope.nuclei.channels import MAP_STRIDE, Channel
from thyroscope.nuclei.detections import Detections
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.progress import run_job
from thyroscope.storage import wrap_load_errors

MIN_SCORE = 0.66
"""The lowest peak of the center map that is a nucleus."""
_MIN_DOUBTFUL_SCORE = 0.45
# The windows of a batch of patches have this many pixels per patch, with their margins.
_WINDOW_PIXELS_PER_PATCH = 280**2


class CellDetector:
    """Implements `nuclei.detections.Detector` with `weights` on `device`.

    On CUDA the convolutions run in float16, unless `uses_fp32` is set.
    """

    def __init__(self, weights: DetectorWeights, device: torch.device, uses_fp32: bool = False) -> None:
        profile = select_profile(device)
        self.fingerprint = weights.fingerprint
        self.pads_inputs = profile.is_accelerator
        self.max_batch_pixels = profile.batch_size * _WINDOW_PIXELS_PER_PATCH
        self._device = device
        self._dtype = torch.float16 if device.type == "cuda" and not uses_fp32 else torch.float32
        with wrap_load_errors(weights.path):
            self._network = DetectorNetwork.deserialize(weights.content).fold_batch_norms().move_to(device)
        for name, module in self._network.named_children():
            module.to(torch.float32 if name == "outline_head" else self._dtype)
        self._map_kernel = BatchKernel(self._compute_maps, profile)
        self._resize_kernel = BatchKernel(
            adapt_image_function(lambda ops, patches, size: [ops.resize(patches, size)], profile), profile
        )
        self._screening_kernel = BatchKernel(self._summarize_coarse_maps, profile)

    def allocate_pixels(self, shape: Sequence[int]) -> Pixels:
        return allocate_buffer(shape, self._device)

    def detect(self, pixels: Pixels) -> Detections:
        batch = upload_array(pixels, self._device)
        peak_scores, maps, features = self._map_kernel(batch)
        peaks = peak_scores.nonzero()
        image_indices, points = peaks[:, 0], (peaks[:, 1:] + 0.5) * MAP_STRIDE
        centers, radii = self._outline_points(batch, features, image_indices, points)
        outputs = image_indices, points, peak_scores[peaks.unbind(1)], centers, radii, maps
        indices, peak_points, scores, *outlines, probabilities = download_tensors(*outputs)
        is_nucleus = scores >= MIN_SCORE
        return Detections(
            image_indices=indices[is_nucleus],
            centers=outlines[0][is_nucleus],
            radii=outlines[1][is_nucleus],
            scores=scores[is_nucleus],
            doubtful_indices=indices[~is_nucleus],
            doubtful_points=peak_points[~is_nucleus],
            maps=probabilities,
        )

    def screen_patches(self, patches: Tensor, input_size: int) -> Floats:
        """Return the screener's (N, len(Channel)) summary of `patches`, which it sees at `input_size` pixels.

        The center column is the highest probability of a nucleus, and the others are fractions of the patch's area.
        """
        return download_tensors(*self._screening_kernel(*self._resize_kernel(patches, input_size)))[0]

    def outline_points(self, pixels: Pixels, points: Floats) -> list[Floats]:
        """Return the (N, 2) centers and (N, RAY_COUNT) radii of nuclei at the y, x `points` of (H, W, 3) `pixels`."""
        batch, queries = (upload_array(array, self._device) for array in (pixels[None], points.astype(np.float32)))
        features = self._map_kernel(batch)[-1]
        return download_tensors(*self._outline_points(batch, features, queries.new_zeros(len(queries)), queries))

    def _compute_maps(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the center map's peaks (0 elsewhere), the maps at `AREA_STRIDE`, and the channels-last features."""
        block_logits, features = self._network.forward_blocks(convert_to_images(~pixels, self._dtype))
        block_logits = block_logits.to(torch.float32, memory_format=torch.contiguous_format)
        block_logits = block_logits.unflatten(1, (len(Channel), -1))
        centers = functional.pixel_shuffle(block_logits[:, Channel.CENTER], MAP_STRIDE)[:, 0].sigmoid()
        is_peak = centers >= _compute_neighborhood_maximum(centers).clamp_(min=_MIN_DOUBTFUL_SCORE)
        return centers * is_peak, block_logits.mean(dim=2).sigmoid_(), features.permute(0, 2, 3, 1)

    def _summarize_coarse_maps(self, pixels: Tensor) -> list[Tensor]:
        maps = self._network.screener(convert_to_images(pixels, self._dtype)).float().sigmoid().flatten(2)
        summary = (maps * (maps > 0.5)).mean(dim=2)
        # Red cells cover only part of most map pixels.
        summary[:, Channel.BLOOD] = maps[:, Channel.BLOOD].mean(dim=1)
        summary[:, Channel.CENTER] = maps[:, Channel.CENTER].amax(dim=1)
        return [summary]

    @torch.no_grad()
    @disable_tf32()
    def _outline_points(
        self, pixels: Tensor, features: Tensor, image_indices: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Outline the nuclei at `points` of all images in one call, by stacking the images vertically."""
        offsets = functional.pad(image_indices[:, None] * pixels.shape[1], (0, 1))
        images, stacked_features = convert_to_images(pixels.flatten(0, 1)[None]), features.flatten(0, 1)[None].float()
        queries = (points + offsets)[None]
        centers, _, radii = self._network.outline_head(images, stacked_features.permute(0, 3, 1, 2), queries)
        return centers[0] - offsets, radii[0]


def _compute_neighborhood_maximum(maps: Tensor) -> Tensor:
    """Return the 3 × 3 maximum filter of (B, H, W) `maps`. `max_pool2d` is ten times slower on one channel."""
    padded = functional.pad(maps, (1, 1, 1, 1))
    rows = torch.maximum(torch.maximum(padded[..., :-2, :], padded[..., 2:, :]), padded[..., 1:-1, :])
    return torch.maximum(torch.maximum(rows[..., :-2], rows[..., 2:]), rows[..., 1:-1])


@lru_cache(2)
def load_cell_detector(weights: DetectorWeights, device: str = "auto") -> CellDetector:
    """Return a cached detector for `weights` on the device that the name `device` selects."""
    return CellDetector(weights, run_job(select_device(device), lambda event: None).torch)
