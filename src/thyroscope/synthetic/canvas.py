"""The amount of each material at each pixel of a smear, and the labels of what was drawn."""

from enum import IntEnum

import cv2
import numpy as np
from numpy.random import Generator

from thyroscope.arrays import Floats, Mask
from thyroscope.nuclei.outlines import RAY_ANGLES, RAY_COUNT, compute_relative_distances

_IRREGULARITY_HARMONICS = np.arange(3, 8)


class Material(IntEnum):
    CONDENSED_CHROMATIN = 0
    OPEN_CHROMATIN = 1
    CYTOPLASM = 2
    BLOOD = 3
    COLLOID = 4
    PRECIPITATE = 5
    INK = 6


class Canvas:
    """A smear of `height` × `width` pixels before staining. `rng` is the source of all its randomness."""

    def __init__(self, height: int, width: int, rng: Generator) -> None:
        self.shape = height, width
        self.rng = rng
        self.amounts = np.zeros((len(Material), height, width), np.float32)
        """Indexed by `Material`. An amount of 1 has the color that the stain gives to that material."""
        self.cell_mask = np.zeros(self.shape, bool)
        """The nuclei and cytoplasm of all nucleated cells."""
        self.blood_mask = np.zeros(self.shape, bool)
        self.acellular_mask = np.zeros(self.shape, bool)
        """Colloid, precipitate, crushed nuclei and ink."""
        self._centers: list[Floats] = []
        self._radii: list[Floats] = []

    @property
    def centers(self) -> Floats:
        """The (N, 2) y, x centers of the nuclei. Some may lie outside the canvas."""
        return np.reshape(self._centers, (-1, 2))

    @property
    def radii(self) -> Floats:
        """The (N, RAY_COUNT) outlines of the nuclei."""
        return np.reshape(self._radii, (-1, RAY_COUNT))

    def add_nucleus_label(self, center: Floats, radii: Floats) -> None:
        self._centers.append(center)
        self._radii.append(radii)

    def sample_point(self) -> Floats:
        return np.asarray(self.rng.uniform(0, self.shape))

    def sample_noise(self, scale: float, shape: tuple[int, ...] | None = None) -> Floats:
        """Return smooth noise of about unit variance, with features of `scale` pixels. Default shape: the canvas's."""
        height, width = shape or self.shape
        coarse = self.rng.standard_normal((int(height / scale) + 3, int(width / scale) + 3), np.float32)
        smooth = cv2.resize(coarse, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        return np.asarray(1.15 * smooth[-height:, -width:])

    def sample_outline(
        self, radius: float, aspect_ratio: float = 1.0, irregularity: float = 0.02, angle: float | None = None
    ) -> Floats:
        """Return the (RAY_COUNT,) radii of a perturbed ellipse with the area of a circle of `radius`.

        Args:
            radius: The geometric mean of the semi-axes.
            aspect_ratio: The ratio of the major to the minor axis.
            irregularity: The expected root mean square deviation from the ellipse, as a fraction of the radius.
            angle: The direction of the major axis in radians. Default: random.
        """
        angles = RAY_ANGLES - (self.rng.uniform(0, np.pi) if angle is None else angle)
        ellipse = radius / np.sqrt(np.cos(angles) ** 2 / aspect_ratio + np.sin(angles) ** 2 * aspect_ratio)
        amplitudes = self.rng.normal(0, 1, len(_IRREGULARITY_HARMONICS)) / _IRREGULARITY_HARMONICS
        phases = self.rng.uniform(0, 2 * np.pi, len(_IRREGULARITY_HARMONICS))
        deviations = 2.8 * np.cos(angles[:, None] * _IRREGULARITY_HARMONICS + phases) @ amplitudes
        return np.asarray(ellipse * np.exp(irregularity * deviations))

    def rasterize(self, center: Floats, radii: Floats, edge_width: float = 1.0) -> tuple[tuple[slice, slice], Floats]:
        """Return the window around an outline and its coverage, which falls from 1 to 0 over `edge_width` pixels."""
        window, distances = compute_relative_distances(center, radii, self.shape, edge_width)
        return window, np.clip((1 - distances) * (radii.mean() / edge_width) + 0.5, 0, 1)


def blur(image: Floats, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))


def soften_mask(mask: Mask, sigma: float) -> Floats:
    return blur(mask.astype(np.float32), sigma)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_lattice(rng: Generator, shape: tuple[int, int], spacing: float, jitter: float) -> Floats:
    """Return the (N, 2) y, x points of a randomly rotated hexagonal lattice that covers `shape`.

    `jitter` is the standard deviation of each point's displacement, as a fraction of `spacing`.
    """
    count = int(0.62 * np.hypot(*shape) / spacing) + 2
    rows, columns = np.mgrid[-count:count, -count:count].reshape(2, -1)
    points = 0.866j * rows + columns + rows % 2 / 2 + complex(*rng.random(2))
    points = points * np.exp(1j * rng.uniform(0, np.pi))
    lattice = np.column_stack([points.imag, points.real]) + rng.normal(0, jitter, (len(points), 2))
    lattice = spacing * lattice + np.divide(shape, 2)
    return np.asarray(lattice[((lattice >= 0) & (lattice < shape)).all(axis=1)])
