"""Operations on batches of images, with which the threshold and the quality checks are written once for all devices.

An `Array` is a NumPy array for `OpenCvOps`, and a tensor for `backends.image_ops.TorchOps`. Code that takes an
`ImageOps` uses only its methods, indexing and Python's operators. Images are (N, H, W) or (N, H, W, 3), and filters
reflect them at their borders.
"""

from collections.abc import Callable
from typing import Any, Protocol

import cv2
import numpy as np

type Array = Any


class ImageOps(Protocol):
    def convert_to_gray(self, images: Array) -> Array:
        """Return the uint8 BT.601 luma of uint8 RGB `images`."""

    def convert_to_float(self, values: Array) -> Array:
        """Return `values` in float32."""

    def split_channels(self, images: Array) -> list[Array]:
        """Return the three (N, H, W) channels of `images`."""

    def blur(self, images: Array, size: int) -> Array:
        """Return the mean over a square of odd `size`, which is rounded for uint8 `images`."""

    def dilate(self, images: Array, size: int) -> Array:
        """Return the maximum of one-channel uint8 `images` over a square of odd `size`."""

    def open_masks(self, masks: Array, size: int) -> Array:
        """Return the union of all squares of odd `size` that lie wholly inside boolean `masks`."""

    def resize(self, images: Array, size: int) -> Array:
        """Return square uint8 RGB `images` resampled to `size`, by area when they shrink."""

    def multiply(self, images: Array, factor: Array) -> Array:
        """Return uint8 `images` times the scalar `factor`, rounded and saturated."""

    def minimum(self, first: Array, second: Array) -> Array: ...

    def maximum(self, first: Array, second: Array) -> Array: ...

    def count_pixels(self, masks: Array) -> Array:
        """Return the (N,) float32 number of True pixels in each of `masks`."""

    def may_have_any(self, masks: Array) -> bool:
        """Return False only if `masks` are all False. On a GPU it is always True, as a check would synchronize."""

    def measure_gradient_energy(self, images: Array) -> Array:
        """Return the (N,) sum of squared Sobel gradients of one-channel uint8 `images`, after a 3 × 3 Gaussian blur."""


class OpenCvOps:
    """`ImageOps` on the CPU, where OpenCV is several times faster than torch."""

    def convert_to_gray(self, images: Array) -> Array:
        return _map_images(lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), images)

    def convert_to_float(self, values: Array) -> Array:
        return values.astype(np.float32)

    def split_channels(self, images: Array) -> list[Array]:
        return [channel.reshape(images.shape[:3]) for channel in cv2.split(images.reshape(-1, *images.shape[2:]))]

    def blur(self, images: Array, size: int) -> Array:
        return _map_images(lambda image: cv2.blur(image, (size, size)), images)

    def dilate(self, images: Array, size: int) -> Array:
        return _map_images(lambda image: cv2.dilate(image, np.ones((size, size), np.uint8)), images)

    def open_masks(self, masks: Array, size: int) -> Array:
        kernel = np.ones((size, size), np.uint8)

        def open_mask(mask: Array) -> Array:
            return cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))

        return _map_images(open_mask, masks.view(np.uint8)).view(bool)

    def resize(self, images: Array, size: int) -> Array:
        interpolation = cv2.INTER_AREA if size < images.shape[1] else cv2.INTER_LINEAR
        return _map_images(lambda image: cv2.resize(image, (size, size), interpolation=interpolation), images)

    def multiply(self, images: Array, factor: Array) -> Array:
        return _map_images(lambda image: cv2.convertScaleAbs(image, alpha=factor), images)

    def minimum(self, first: Array, second: Array) -> Array:
        return np.minimum(first, second)

    def maximum(self, first: Array, second: Array) -> Array:
        return np.maximum(first, second)

    def count_pixels(self, masks: Array) -> Array:
        return np.array([np.count_nonzero(mask) for mask in masks], np.float32)

    def may_have_any(self, masks: Array) -> bool:
        return bool(masks.any())

    def measure_gradient_energy(self, images: Array) -> Array:
        gradients = (cv2.spatialGradient(cv2.GaussianBlur(image, (3, 3), 0)) for image in images)
        return np.array(
            [sum(cv2.norm(gradient, cv2.NORM_L2SQR) for gradient in pair) for pair in gradients], np.float32
        )


OPENCV_OPS = OpenCvOps()


def _map_images(function: Callable[[Array], Array], images: Array) -> Array:
    return function(images[0])[None] if len(images) == 1 else np.stack([function(image) for image in images])
