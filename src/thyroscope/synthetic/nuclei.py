"""Draw one nucleus with its chromatin, membrane, nucleolus, groove and pseudoinclusion."""

from dataclasses import dataclass

import numpy as np

from thyroscope.arrays import Floats
from thyroscope.nuclei.outlines import RAY_DIRECTIONS, compute_relative_distances
from thyroscope.synthetic.canvas import Canvas, Material

_GROOVE_HALF_WIDTH = 0.8


@dataclass(frozen=True, kw_only=True)
class NuclearFeatures:
    """The distribution of the nuclei of one cell population."""

    radius: float = 8.0
    radius_variation: float = 0.08
    """The standard deviation of the logarithm of the radius."""
    max_aspect_ratio: float = 1.25
    irregularity: float = 0.015
    chromatin: float = 1.0
    """The mean amount of chromatin."""
    chromatin_variation: float = 0.1
    open_fraction: float = 0.5
    """The mean fraction of the chromatin that is `Material.OPEN_CHROMATIN`."""
    granularity: float = 0.12
    membrane: float = 0.1
    """The additional chromatin at the nuclear membrane, relative to the interior."""
    edge_width: float = 1.2
    stacking: float = 0.4
    """The fraction of the amounts that adds up where nuclei overlap."""
    nucleolus_probability: float = 0.0
    groove_probability: float = 0.0
    inclusion_probability: float = 0.0


def draw_nucleus(
    canvas: Canvas, center: Floats, features: NuclearFeatures, *, angle: float | None = None, is_labeled: bool = True
) -> None:
    """Draw a nucleus at the y, x `center`, with its major axis at `angle` radians (default: random)."""
    rng = canvas.rng
    radius = features.radius * rng.lognormal(0, features.radius_variation)
    radii = canvas.sample_outline(radius, rng.uniform(1, features.max_aspect_ratio), features.irregularity, angle)
    window, distances = compute_relative_distances(center, radii, canvas.shape, features.edge_width)
    if not distances.size:
        return
    coverage = np.clip((1 - distances) * (radius / features.edge_width) + 0.5, 0, 1)
    texture = 1 + features.granularity * canvas.sample_noise(rng.uniform(1.3, 4), distances.shape)
    texture += features.membrane * np.clip(1 - (1 - distances) * radius / 2.2, 0, 1)
    texture *= _sample_inclusions(canvas, center, radii, window, features)
    # A smaller nucleus has denser chromatin.
    amount = features.chromatin * rng.lognormal(0, features.chromatin_variation) * (features.radius / radius) ** 0.5
    open_fraction = np.clip(features.open_fraction + rng.normal(0, 1.2 * features.chromatin_variation), 0, 1)
    chromatin = canvas.amounts[(slice(Material.CYTOPLASM), *window)]
    fractions = np.array([1 - open_fraction, open_fraction], np.float32)[:, None, None]
    added = fractions * (amount * coverage * texture.clip(0.05))
    chromatin[:] = np.maximum(chromatin, added) + features.stacking * np.minimum(chromatin, added)
    canvas.cell_mask[window] |= distances < 1
    if is_labeled:
        canvas.add_nucleus_label(center, radii)


def _sample_inclusions(
    canvas: Canvas, center: Floats, radii: Floats, window: tuple[slice, slice], features: NuclearFeatures
) -> Floats | float:
    """Return the factor by which a random nucleolus, groove or pseudoinclusion changes the chromatin in `window`."""
    rng = canvas.rng
    probabilities = features.inclusion_probability, features.groove_probability, features.nucleolus_probability
    has_inclusion, has_groove, has_nucleolus = rng.random(3) < probabilities
    if not (has_inclusion or has_groove or has_nucleolus):
        return 1.0
    origin = center - 0.5 + rng.normal(0, 0.15 * radii.min(), 2)
    y, x = (coordinates - start for coordinates, start in zip(np.ogrid[window], origin, strict=True))
    if has_inclusion:
        return np.asarray(1 - 0.7 * np.clip(rng.uniform(0.4, 0.65) * radii.min() - np.hypot(y, x), 0, 1))
    if has_groove:
        axis_y, axis_x = RAY_DIRECTIONS[radii.argmax()]
        return np.asarray(1 + 0.7 * np.exp(-(((y * axis_x - x * axis_y) / _GROOVE_HALF_WIDTH) ** 2)))
    return np.asarray(1 + rng.uniform(0.4, 1.2) * np.clip(rng.uniform(1.3, 2.5) - np.hypot(y, x), 0, 1))
