"""Draw acellular material: colloid, stain precipitate, platelets and pen ink."""

import cv2
import numpy as np

from thyroscope.arrays import Floats
from thyroscope.synthetic.canvas import Canvas, Material, blur

# A thinner film is indistinguishable from background staining.
_MIN_LABELED_COLLOID = 0.4


def draw_colloid(canvas: Canvas, center: Floats, radius: float, amount: float) -> None:
    """Draw a pool of colloid. It is a thin film with a soft edge if `amount` is below 1, or else dense and cracked."""
    rng = canvas.rng
    edge_width = rng.uniform(1, 5) if amount >= 1 else rng.uniform(0.1, 0.6) * radius
    window, coverage = canvas.rasterize(center, canvas.sample_outline(radius, rng.uniform(1, 2), 0.16), edge_width)
    if not coverage.size:
        return
    colloid = amount * coverage * (1 + 0.18 * canvas.sample_noise(rng.uniform(8, 40), coverage.shape)).clip(0)
    canvas.acellular_mask[window] |= colloid > _MIN_LABELED_COLLOID
    if amount >= 1 or rng.random() < 0.3:
        crack_distances = np.abs(canvas.sample_noise(rng.uniform(20, 45), coverage.shape))
        colloid *= 1 - rng.uniform(0, 0.8) * np.clip(1 - crack_distances / 0.07, 0, 1)
    canvas.amounts[Material.COLLOID][window] += colloid


def draw_precipitate(canvas: Canvas, center: Floats, radius: float, material: Material = Material.PRECIPITATE) -> None:
    """Draw a ragged, granular clump of `material`. With `Material.OPEN_CHROMATIN`, it resembles platelets."""
    rng = canvas.rng
    window, coverage = canvas.rasterize(center, canvas.sample_outline(radius, rng.uniform(1, 2.5), 0.25), radius)
    if coverage.size:
        granules = np.clip(3 * coverage - 1.5 + canvas.sample_noise(rng.uniform(1.5, 3.5), coverage.shape), 0, 1.5)
        amount = rng.uniform(0.7, 1.6) if material == Material.PRECIPITATE else rng.uniform(0.1, 0.35)
        canvas.amounts[material][window] += amount * granules * (coverage > 0)
        canvas.acellular_mask[window] |= coverage > 0.5


def draw_debris(canvas: Canvas, center: Floats, radius: float) -> None:
    """Draw a solid, angular fragment of stain."""
    window, coverage = canvas.rasterize(center, canvas.sample_outline(radius, canvas.rng.uniform(1, 2.5), 0.2), 1.5)
    canvas.amounts[Material.PRECIPITATE][window] += canvas.rng.uniform(0.9, 1.8) * coverage
    canvas.acellular_mask[window] |= coverage > 0.5


def draw_specks(canvas: Canvas, density: float, material: Material = Material.PRECIPITATE) -> None:
    """Scatter granules of `material` that are too small to label, with `density` of them per pixel."""
    rng = canvas.rng
    specks = np.zeros(canvas.shape, np.float32)
    for y, x in rng.integers(canvas.shape, size=(rng.poisson(density * specks.size), 2)).tolist():
        cv2.circle(specks, (x, y), min(int(rng.exponential(0.9)), 3), rng.uniform(0.2, 1.2), cv2.FILLED)
    canvas.amounts[material] += blur(specks, 0.6)


def draw_ink(canvas: Canvas, center: Floats, radius: float) -> None:
    """Draw a pen mark. It lies on the coverslip, so its edge is far out of focus."""
    window, coverage = canvas.rasterize(center, canvas.sample_outline(radius, 2, 0.05), edge_width=0.4 * radius)
    canvas.amounts[Material.INK][window] += coverage
    canvas.acellular_mask[window] |= coverage > 0.3
