"""The color of each material in Romanowsky and Papanicolaou stains."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from thyroscope.arrays import Floats
from thyroscope.geometry import Color
from thyroscope.synthetic.canvas import Canvas, Material

type StainName = Literal["romanowsky", "pap"]

_INK_COLORS: list[Color] = [(20, 20, 25), (15, 110, 70), (15, 60, 160), (190, 25, 40)]
# A color is sampled on the line between two of a material's colors. The first is the typical one.
_PALETTES: dict[StainName, dict[Material, list[Color]]] = {
    "romanowsky": {
        Material.CONDENSED_CHROMATIN: [(45, 25, 160), (12, 14, 150), (18, 45, 180), (50, 15, 125), (75, 45, 140)],
        Material.OPEN_CHROMATIN: [(115, 40, 185), (75, 25, 185), (145, 45, 200), (50, 50, 195), (135, 65, 160)],
        Material.CYTOPLASM: [(160, 165, 235), (110, 145, 242), (190, 165, 242), (135, 115, 240), (160, 160, 205)],
        Material.BLOOD: [
            (160, 125, 170),
            (135, 90, 100),
            (32, 32, 100),
            (95, 60, 120),
            (62, 62, 98),
            (70, 60, 150),
            (115, 105, 190),
            (60, 52, 80),
            (155, 115, 200),
            (100, 80, 175),
            (80, 55, 130),
            (45, 35, 112),
            (80, 70, 170),
            (190, 150, 210),
            (140, 155, 160),
            (215, 150, 150),
        ],
        Material.COLLOID: [(165, 125, 225), (225, 150, 230), (95, 95, 215), (75, 130, 205), (205, 160, 240)],
        Material.PRECIPITATE: [(35, 25, 110), (15, 15, 60), (70, 30, 140), (20, 50, 120)],
        Material.INK: _INK_COLORS,
    },
    "pap": {
        Material.CONDENSED_CHROMATIN: [(75, 70, 130), (45, 55, 110), (85, 55, 115), (60, 85, 125), (100, 90, 155)],
        Material.OPEN_CHROMATIN: [(115, 105, 160), (95, 115, 160), (135, 100, 155), (125, 125, 170)],
        Material.CYTOPLASM: [(165, 200, 210), (120, 180, 195), (175, 185, 220), (160, 200, 190), (230, 165, 180)],
        Material.BLOOD: [(225, 125, 110), (205, 70, 70), (235, 160, 120), (220, 110, 150), (140, 180, 165)],
        Material.COLLOID: [(150, 195, 195), (230, 160, 165), (235, 170, 120), (160, 175, 210)],
        Material.PRECIPITATE: [(70, 55, 70), (110, 80, 45), (40, 40, 60)],
        Material.INK: _INK_COLORS,
    },
}
# The fraction of the cytoplasm's amount that is displaced by a nucleus.
_DISPLACED_CYTOPLASM = 0.55
_DRIFT_SCALE = 50
_MAX_DRIFT = 0.6


@dataclass(frozen=True)
class Stain:
    densities: Floats
    """(len(Material), 3): the red, green and blue optical density (natural logarithm) of a unit amount."""
    drifts: Floats
    """(len(Material), 3): the change in `densities` at the other end of the stain's local variation."""

    def compute_transmittance(self, canvas: Canvas) -> Floats:
        """Return the (height, width, 3) fraction of light that passes through `canvas`, by the Beer-Lambert law."""
        amounts = canvas.amounts.copy()
        chromatin = amounts[Material.CONDENSED_CHROMATIN] + amounts[Material.OPEN_CHROMATIN]
        amounts[Material.CYTOPLASM] *= 1 - _DISPLACED_CYTOPLASM * np.minimum(chromatin, 1)
        densities = np.tensordot(amounts, self.densities, (0, 0))
        drift_weights = np.clip(0.4 + 0.4 * canvas.sample_noise(_DRIFT_SCALE), 0, 1)
        densities += drift_weights[..., None] * np.tensordot(amounts, self.drifts, (0, 0))
        return np.asarray(cv2.exp(-densities))


def sample_stain(name: StainName, rng: Generator, variation: float = 1.0) -> Stain:
    """Return random colors. `variation` ranges from 0 for the typical colors to 1 for those of any laboratory."""
    densities, alternatives = (_sample_densities(name, rng, variation) for _ in range(2))
    return Stain(densities, rng.uniform(0, _MAX_DRIFT) * (alternatives - densities))


def _sample_densities(name: StainName, rng: Generator, variation: float) -> Floats:
    colors = []
    for palette in map(np.array, _PALETTES[name].values()):
        first, second = palette[rng.integers(len(palette), size=2)]
        color = first + rng.random() ** 2 * (second - first) + rng.normal(0, 5, 3)
        colors.append(palette[0] + variation * (color - palette[0]))
    return np.asarray(-np.log(np.clip(colors, 6, 250) / 255), np.float32)
