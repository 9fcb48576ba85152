"""Draw red cells: dispersed, in rouleaux, in fused clumps, and as a thick film."""

from dataclasses import dataclass

import cv2
import numpy as np

from thyroscope.arrays import Floats, Mask
from thyroscope.synthetic.canvas import Canvas, Material, blur, sample_lattice, soften_mask

_SHAPE_COUNT = 5
_MIN_LABELED_AMOUNT = 0.3


@dataclass(frozen=True, kw_only=True)
class BloodFeatures:
    radius: float = 6.5
    coverage: float = 0.4
    """The approximate fraction of the area that has red cells."""
    clump_size: float = 14.0
    """The scale of the clumps. Below `radius`, cells are dispersed."""
    is_branching: bool = False
    """Whether the clumps form a network of chains instead of compact masses."""
    variation: float = 0.13
    """The standard deviation of the logarithm of a cell's amount."""
    spacing: float = 1.5
    """The distance between the cells of a clump, in radii."""
    max_aspect_ratio: float = 1.25
    pallor: float = 0.2
    """The fraction by which the center of a cell is paler than its rim. It is negative for a dense center."""
    stacking: float = 0.25
    """The fraction of the amounts that adds up where cells overlap."""
    fusion: float = 0.0
    """From 0 to 1: how far the cells of a clump merge into one smooth mass."""
    texture: float = 0.05


def sample_blood(canvas: Canvas, features: BloodFeatures, is_allowed: Mask) -> Floats:
    """Return the (height, width) amount of a layer of red cells whose centers lie in the mask `is_allowed`."""
    rng = canvas.rng
    field = canvas.sample_noise(features.clump_size)
    if features.is_branching:
        field = 2.5 * np.abs(canvas.sample_noise(2 * features.clump_size)) + 0.4 * field
    field += 0.4 * canvas.sample_noise(6 * features.clump_size)
    y, x = sample_lattice(rng, canvas.shape, features.spacing * features.radius, 0.22).astype(int).T
    is_present = (field[y, x] <= np.quantile(field[y, x], features.coverage)) & is_allowed[y, x]
    shape_indices = rng.integers(_SHAPE_COUNT, size=len(y))
    total, maximum = np.zeros((2, *canvas.shape), np.float32)
    for shape_index in range(_SHAPE_COUNT):
        is_selected = is_present & (shape_indices == shape_index)
        impulses = np.zeros(canvas.shape, np.float32)
        impulses[y[is_selected], x[is_selected]] = rng.lognormal(0, features.variation, is_selected.sum())
        cells = cv2.filter2D(impulses, -1, _sample_red_cell(canvas, features), borderType=cv2.BORDER_CONSTANT)
        total += cells
        maximum = np.maximum(maximum, np.minimum(cells, 1 + 1.5 * features.variation))
    amount = maximum + features.stacking * (total - maximum)
    if features.fusion:
        fused = np.clip(7 * soften_mask(amount > _MIN_LABELED_AMOUNT, 0.4 * features.radius) - 2.7, 0, 1)
        amount += features.fusion * (fused * (0.75 + 0.3 * blur(amount, features.radius)) - amount)
    return np.asarray((amount * (1 + features.texture * canvas.sample_noise(rng.uniform(2, 6)))).clip(0))


def draw_blood(canvas: Canvas, amount: Floats, overlap: float = 0.0) -> None:
    """Add a (height, width) `amount` of red cells. Only the fraction `overlap` of it remains over nucleated cells."""
    amount = amount * (1 - (1 - overlap) * soften_mask(canvas.cell_mask, 1))
    canvas.amounts[Material.BLOOD] += amount
    canvas.blood_mask |= amount > _MIN_LABELED_AMOUNT


def _sample_red_cell(canvas: Canvas, features: BloodFeatures) -> Floats:
    """Return a square kernel with the amount of one red cell."""
    rng = canvas.rng
    radius = features.radius * rng.uniform(0.85, 1.12)
    radii = canvas.sample_outline(radius, rng.uniform(1, features.max_aspect_ratio), 0.03)
    size = 2 * int(radii.max()) + 5
    kernel = Canvas(size, size, rng)
    center = np.full(2, size / 2)
    window, coverage = kernel.rasterize(center, radii, edge_width=1.3)
    cell = np.zeros(kernel.shape, np.float32)
    cell[window] = coverage
    window, coverage = kernel.rasterize(center, rng.uniform(0.35, 0.6) * radii, edge_width=0.5 * radius)
    cell[window] *= 1 - features.pallor * rng.uniform(0.4, 1.2) * coverage
    return cell
