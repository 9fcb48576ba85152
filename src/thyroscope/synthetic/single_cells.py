"""Draw cells outside groups: leukocytes, macrophages, squamous cells, and bare and crushed nuclei."""

import numpy as np

from thyroscope.arrays import Floats
from thyroscope.synthetic.canvas import Canvas, Material
from thyroscope.synthetic.nuclei import NuclearFeatures, draw_nucleus


def draw_cytoplasm(canvas: Canvas, center: Floats, radii: Floats, amount: float, texture: float = 0.1) -> None:
    """Draw `amount` of cytoplasm inside the outline `radii`, with relative noise of `texture`."""
    window, coverage = canvas.rasterize(center, radii, edge_width=canvas.rng.uniform(1, 3))
    if coverage.size:
        noise = canvas.sample_noise(canvas.rng.uniform(1.5, 6), coverage.shape)
        canvas.amounts[Material.CYTOPLASM][window] += amount * coverage * (1 + texture * noise).clip(0)
        canvas.cell_mask[window] |= coverage > 0.5


def draw_lymphocyte(canvas: Canvas, center: Floats, scale: float = 1.0) -> None:
    """Draw a small, dense, round nucleus with a rim of cytoplasm. `scale` is below 1 for alcohol-fixed smears."""
    radius = scale * canvas.rng.uniform(5.2, 8)
    draw_cytoplasm(canvas, center, canvas.sample_outline(1.2 * radius, 1.2), canvas.rng.uniform(0.2, 1))
    draw_nucleus(canvas, center, NuclearFeatures(radius=radius, chromatin=1.35, open_fraction=0.25))


def draw_neutrophil(canvas: Canvas, center: Floats, scale: float = 1.0) -> None:
    """Draw a lobed nucleus in pale cytoplasm. Its lobes are labeled as one nucleus."""
    rng = canvas.rng
    radius = scale * rng.uniform(6.5, 8.5)
    draw_cytoplasm(canvas, center, canvas.sample_outline(1.45 * radius, 1.2), rng.uniform(0.1, 0.6), 0.25)
    lobe = NuclearFeatures(radius=0.45 * radius, max_aspect_ratio=1.7, chromatin=1.3, open_fraction=0.2, stacking=0)
    for angle in rng.uniform(0, 2 * np.pi) + rng.uniform(1, 1.6) * np.arange(rng.integers(3, 5)):
        draw_nucleus(canvas, center + 0.58 * radius * np.array([np.sin(angle), np.cos(angle)]), lobe, is_labeled=False)
    canvas.add_nucleus_label(center, canvas.sample_outline(radius))


def draw_macrophage(canvas: Canvas, center: Floats, scale: float = 1.0) -> None:
    """Draw foamy cytoplasm with pigment granules and an eccentric nucleus."""
    rng = canvas.rng
    radius = scale * rng.uniform(16, 30)
    draw_cytoplasm(canvas, center, canvas.sample_outline(radius, 1.3, 0.05), rng.uniform(0.5, 1.3), 0.4)
    for offset in rng.normal(0, 0.35 * radius, (rng.integers(0, 14), 2)):
        window, coverage = canvas.rasterize(center + offset, canvas.sample_outline(rng.uniform(0.8, 2)))
        canvas.amounts[Material.PRECIPITATE][window] += 0.8 * coverage
    features = NuclearFeatures(radius=8.5 * scale, max_aspect_ratio=1.6, chromatin=0.8)
    draw_nucleus(canvas, center + rng.uniform(-0.35, 0.35, 2) * radius, features)


def draw_squamous_cell(canvas: Canvas, center: Floats, scale: float = 1.0) -> None:
    """Draw a large, flat, folded cell with a small nucleus."""
    rng = canvas.rng
    radius = rng.uniform(25, 55)
    draw_cytoplasm(canvas, center, canvas.sample_outline(radius, 1.4, 0.08), rng.uniform(0.3, 1.1))
    for offset in rng.normal(0, 0.4 * radius, (rng.integers(0, 3), 2)):
        draw_cytoplasm(canvas, center + offset, canvas.sample_outline(0.22 * radius, 9, 0.1), rng.uniform(0.3, 0.9))
    features = NuclearFeatures(radius=8 * scale, radius_variation=0.3, max_aspect_ratio=1.5, chromatin_variation=0.3)
    draw_nucleus(canvas, center + rng.normal(0, 0.1 * radius, 2), features)


def draw_crushed_nucleus(canvas: Canvas, center: Floats) -> None:
    """Draw a smudge of chromatin with a streak. It is labeled as acellular stain, as it cannot be assessed."""
    rng = canvas.rng
    angle = rng.uniform(0, 2 * np.pi)
    step = rng.uniform(3, 7) * np.array([np.sin(angle), np.cos(angle)])
    radius, amount = rng.uniform(4, 9), rng.uniform(0.15, 0.45)
    for index in range(rng.integers(3, 12)):
        radii = canvas.sample_outline(max(radius * 0.75**index, 2.2), rng.uniform(1.5, 4), 0.25, angle)
        window, coverage = canvas.rasterize(center + index * step + rng.normal(0, 1, 2), radii, edge_width=3)
        if coverage.size:
            texture = (1 + 0.35 * canvas.sample_noise(2, coverage.shape)).clip(0)
            canvas.amounts[Material.OPEN_CHROMATIN][window] += amount * coverage * texture
            canvas.acellular_mask[window] |= coverage > 0.5
