"""Simulate the scanner: illumination, defocus, sharpening, color processing, noise and compression."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator

from thyroscope.arrays import Floats, Pixels
from thyroscope.synthetic.canvas import blur

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True, kw_only=True)
class Optics:
    background: tuple[float, float, float] = (243, 242, 244)
    """The red, green and blue levels of the bare slide. They are clipped at 255."""
    blur_sigma: float = 0.65
    flare: float = 0.01
    """The fraction of the light that reaches the sensor without passing through the specimen."""
    color_shift: tuple[float, ...] = (0, 0)
    """The lateral chromatic aberration: the x, y displacement of blue, and the opposite of that of red, in pixels."""
    sharpening: float = 0.0
    saturation: float = 1.0
    noise: float = 1.0
    """The standard deviation of the sensor noise, in gray levels."""
    jpeg_quality: int | None = None

    @classmethod
    def sample(cls, rng: Generator, blur_sigma: float) -> Self:
        """Return the optics of a random scanner or microscope camera."""
        is_photograph = rng.random() < 0.15
        level = rng.uniform(130, 240) if is_photograph else rng.uniform(230, 280)
        red, green, blue = level * rng.lognormal(0, 0.09 if is_photograph else 0.02, 3)
        return cls(
            background=(red, green, blue),
            blur_sigma=blur_sigma,
            flare=0.12 * rng.random() ** 4,
            color_shift=tuple(rng.normal(0, 0.45, 2) * (rng.random() < 0.5)),
            sharpening=1.2 * rng.random() ** 2,
            saturation=rng.uniform(0.6, 1.0) if rng.random() < 0.25 else rng.uniform(0.9, 1.15),
            noise=3.5 * rng.random() ** 2,
            jpeg_quality=int(rng.integers(55, 100)) if rng.random() < 0.6 else None,
        )

    def capture_image(self, transmittance: Floats, rng: Generator) -> Pixels:
        """Return the RGB pixels of a specimen with the (height, width, 3) float32 `transmittance`."""
        light = blur(transmittance, self.blur_sigma)
        if any(self.color_shift):
            for channel, sign in ((0, -1), (2, 1)):
                matrix = np.column_stack([np.eye(2), np.multiply(sign, self.color_shift)])
                size = light.shape[1::-1]
                light[..., channel] = cv2.warpAffine(light[..., channel], matrix, size, borderMode=cv2.BORDER_REFLECT)
        if self.sharpening:
            light += self.sharpening * (light - blur(light, 2))
        color_matrix = self.saturation * np.eye(3) + (1 - self.saturation) * _LUMA_WEIGHTS
        gains = np.array(self.background)[:, None]
        levels = cv2.transform(light, gains * np.column_stack([(1 - self.flare) * color_matrix, [self.flare] * 3]))
        levels += self.noise * rng.standard_normal(levels.shape[:2], np.float32)[..., None]
        pixels = np.asarray(levels.clip(0, 255).round(), np.uint8)
        if self.jpeg_quality is None:
            return pixels
        _, encoded = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality])
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
