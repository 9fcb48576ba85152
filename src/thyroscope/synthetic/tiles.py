"""Compose random smear tiles, which vary more than real smears do, for training the detector."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from thyroscope.arrays import Floats, Mask
from thyroscope.synthetic.acellular import draw_colloid, draw_debris, draw_ink, draw_precipitate, draw_specks
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.canvas import Canvas, Material, blur, sample_lattice, sample_log_uniform, soften_mask
from thyroscope.synthetic.groups import GroupFeatures, Pattern, draw_group
from thyroscope.synthetic.nuclei import NuclearFeatures, draw_nucleus
from thyroscope.synthetic.single_cells import (
    draw_crushed_nucleus,
    draw_cytoplasm,
    draw_lymphocyte,
    draw_macrophage,
    draw_neutrophil,
    draw_squamous_cell,
)
from thyroscope.synthetic.stains import StainName

_PATTERNS: tuple[Pattern, ...] = ("sheet", "sheet", "sheet", "papillary", "papillary", "microfollicles")
# Alcohol fixation shrinks cells, and air drying flattens them.
CELL_SCALES: dict[StainName, float] = {"romanowsky": 1.0, "pap": 0.8}


def draw_random_tile(size: int, stain_name: StainName, rng: Generator, blood: Floats | None = None) -> Canvas:
    """Return a square canvas with random cells, blood and artifacts.

    Args:
        size: The edge length in pixels.
        stain_name: The stain that will be applied, which determines the cells' size and texture.
        rng: The source of randomness.
        blood: A (size, size) amount of red cells, such as from a photograph. Default: rendered blood.
    """
    canvas = Canvas(size, size, rng)
    nuclei = _sample_nuclear_features(rng, stain_name)
    for _ in range(rng.choice(4, p=[0.24, 0.5, 0.2, 0.06])):
        radius = sample_log_uniform(rng, 25, 150)
        if canvas.cell_mask.mean() < 0.35:
            center = canvas.sample_point()
            if not soften_mask(canvas.cell_mask, 12)[tuple(center.astype(int))]:
                draw_group(canvas, center, radius, _sample_group_features(rng, nuclei))
    _draw_single_cells(canvas, nuclei, stain_name)
    if blood is not None:
        draw_blood(canvas, blood)
    elif rng.random() < (0.92 if stain_name == "romanowsky" else 0.6):
        _draw_random_blood(canvas, CELL_SCALES[stain_name])
    _draw_artifacts(canvas)
    return canvas


def draw_blood_tile(size: int, stain_name: StainName, rng: Generator) -> Canvas:
    """Return a square canvas without cell groups, whose blood lies in islands that can resemble them."""
    canvas = Canvas(size, size, rng)
    _draw_single_cells(canvas, _sample_nuclear_features(rng, stain_name), stain_name)
    is_island = canvas.sample_noise(rng.uniform(18, 70)) < rng.uniform(-0.8, 0.6)
    _draw_random_blood(canvas, CELL_SCALES[stain_name], is_island)
    _draw_artifacts(canvas)
    return canvas


def draw_dispersed_tile(size: int, stain_name: StainName, rng: Generator) -> Canvas:
    """Return a square canvas full of similar single cells, as in a lymphoid smear. They can resemble red cells."""
    canvas = Canvas(size, size, rng)
    nuclei = _sample_nuclear_features(rng, stain_name)
    nuclei = replace(
        nuclei,
        radius=CELL_SCALES[stain_name] * rng.uniform(5.5, 11),
        radius_variation=rng.uniform(0, 0.15),
        max_aspect_ratio=rng.uniform(1.1, 1.5),
        chromatin=rng.uniform(0.8, 1.4),
        chromatin_variation=rng.uniform(0, 0.2),
    )
    cell_radius, cytoplasm = nuclei.radius * rng.uniform(1, 1.9), rng.uniform(0.3, 1.3)
    centers = sample_lattice(rng, canvas.shape, cell_radius * rng.uniform(2.1, 4), rng.uniform(0, 0.25))
    for center in centers[rng.random(len(centers)) < rng.uniform(0.5, 1.2)]:
        draw_cytoplasm(canvas, center + rng.normal(0, 0.8, 2), canvas.sample_outline(cell_radius, 1.15), cytoplasm)
        draw_nucleus(canvas, center, nuclei)
    if rng.random() < 0.5:
        _draw_random_blood(canvas, CELL_SCALES[stain_name])
    _draw_artifacts(canvas)
    return canvas


def _sample_nuclear_features(rng: Generator, stain_name: StainName) -> NuclearFeatures:
    is_pap = stain_name == "pap"
    is_papillary = rng.random() < 0.4
    return NuclearFeatures(
        radius=CELL_SCALES[stain_name] * float(np.clip(rng.lognormal(np.log(8.8), 0.25), 5.5, 17)),
        radius_variation=rng.uniform(0.06, 0.22),
        max_aspect_ratio=rng.uniform(1.2, 2.0),
        irregularity=rng.uniform(0.01, 0.07),
        chromatin=rng.uniform(0.4 if is_pap else 0.62, 1.35),
        chromatin_variation=rng.uniform(0.05, 0.28),
        open_fraction=rng.random(),
        granularity=rng.uniform(0.07, 0.3),
        membrane=rng.uniform(0, 1.1) if is_pap else rng.uniform(-0.25, 0.4),
        edge_width=rng.uniform(1, 2.6),
        stacking=rng.uniform(0.1, 0.9),
        nucleolus_probability=rng.random() * (0.8 if is_pap else 0.2),
        groove_probability=is_papillary * rng.random() * (0.7 if is_pap else 0.3),
        inclusion_probability=is_papillary * 0.08 * rng.random(),
    )


def _sample_group_features(rng: Generator, nuclei: NuclearFeatures) -> GroupFeatures:
    spacing = 1.65 + sample_log_uniform(rng, 0.15, 3.2)
    pattern = _PATTERNS[rng.integers(len(_PATTERNS))]
    return GroupFeatures(
        pattern=pattern,
        nuclei=nuclei,
        spacing=min(spacing, 2.5) if pattern == "microfollicles" else spacing,
        jitter=rng.uniform(0.07, 0.12 + 0.04 * spacing),
        cell_radius=max(1.15, spacing * rng.uniform(0.5, 0.85)),
        cytoplasm=rng.uniform(0.4, 1.5),
        thickness=3.5 * rng.random() ** 2 * min(1, 2.4 / spacing) ** 2,
        cytoplasm_texture=rng.uniform(0.04, 0.28),
    )


def _draw_single_cells(canvas: Canvas, nuclei: NuclearFeatures, stain_name: StainName) -> None:
    rng = canvas.rng
    is_pap = stain_name == "pap"

    def sample_centers(probability: float, max_count: int) -> list[Floats]:
        count = int(sample_log_uniform(rng, 1, max_count + 1)) * (rng.random() < probability)
        return [canvas.sample_point() for _ in range(count)]

    for draw_cell, centers in [
        (draw_squamous_cell, sample_centers(0.35 if is_pap else 0.03, 7)),
        (draw_macrophage, sample_centers(0.15, 5)),
        (draw_lymphocyte, sample_centers(0.45, 14)),
        (draw_neutrophil, sample_centers(0.3, 30 if is_pap else 6)),
    ]:
        for center in centers:
            draw_cell(canvas, center, CELL_SCALES[stain_name])
    bare_nuclei = replace(nuclei, radius_variation=0.2)
    for center in sample_centers(0.6, 12):
        if not canvas.cell_mask[tuple(center.astype(int))]:
            if rng.random() < 0.4:
                outline = canvas.sample_outline(nuclei.radius * rng.uniform(1.3, 2.6), rng.uniform(1, 2), 0.1)
                draw_cytoplasm(canvas, center + rng.normal(0, 2, 2), outline, rng.uniform(0.3, 1.2))
            draw_nucleus(canvas, center, bare_nuclei)
    for center in sample_centers(0.15, 4):
        draw_crushed_nucleus(canvas, center)


def _draw_random_blood(canvas: Canvas, scale: float, is_covered: Mask | bool = True) -> None:
    rng = canvas.rng
    is_clumped = rng.random() < 0.75
    features = BloodFeatures(
        radius=scale * rng.uniform(4.8, 8.8),
        coverage=rng.uniform(0.2, 0.99) if rng.random() < 0.75 else rng.uniform(0.01, 0.2),
        clump_size=sample_log_uniform(rng, 7, 40) if is_clumped else rng.uniform(3, 8),
        is_branching=rng.random() < 0.4,
        variation=rng.uniform(0.06, 0.3),
        spacing=rng.uniform(1.0, 1.9) if is_clumped else rng.uniform(1.6, 2.6),
        max_aspect_ratio=rng.uniform(1.1, 1.5) if rng.random() < 0.8 else rng.uniform(1.5, 2.4),
        pallor=rng.uniform(-0.3, 0.75) * (rng.random() < 0.6),
        stacking=rng.uniform(0.02, 0.55),
        fusion=rng.uniform(0.3, 1) * (is_clumped and rng.random() < 0.5),
        texture=rng.uniform(0, 0.18),
    )
    # Red cells retract from cell groups as the smear dries.
    is_allowed = soften_mask(canvas.cell_mask, rng.uniform(1, 9)) < rng.uniform(0.1, 0.6)
    is_allowed &= is_covered
    if rng.random() < 0.45:
        is_allowed &= canvas.sample_noise(rng.uniform(35, 110)) < rng.uniform(-0.7, 0.8)
    amount = sample_blood(canvas, features, is_allowed)
    if rng.random() < 0.3:
        amount += sample_blood(canvas, replace(features, coverage=0.3, clump_size=6), is_allowed) * rng.uniform(
            0.2, 0.7
        )
    amount *= (rng.uniform(0.6, 1.15) + rng.uniform(0, 0.2) * canvas.sample_noise(70)).clip(0.45)
    draw_blood(canvas, amount)
    if rng.random() < 0.4:
        # Stained plasma collects at the edges of the clumps.
        surroundings = blur(amount.clip(max=1), rng.uniform(1.5, 5))
        canvas.amounts[Material.COLLOID] += rng.uniform(0, 2.5) * surroundings * (1 - surroundings)
    if rng.random() < 0.2:
        is_obscured = canvas.cell_mask & (canvas.sample_noise(45) > 0.7)
        draw_blood(canvas, sample_blood(canvas, features, is_obscured), overlap=1)


def _draw_artifacts(canvas: Canvas) -> None:
    rng = canvas.rng
    if rng.random() < 0.45:
        film = rng.uniform(0, 0.4) * np.clip(
            1 + rng.uniform(0.1, 0.9) * canvas.sample_noise(rng.uniform(20, 120)), 0, 1.4
        )
        canvas.amounts[Material.COLLOID] += film
    if rng.random() < 0.15:
        draw_colloid(canvas, canvas.sample_point(), rng.uniform(40, 200), rng.uniform(0.5, 1))
    for _ in range(rng.poisson(0.2)):
        draw_colloid(canvas, canvas.sample_point(), sample_log_uniform(rng, 14, 80), rng.uniform(1, 3))
    for material in (Material.PRECIPITATE, Material.OPEN_CHROMATIN):
        if rng.random() < 0.25:
            draw_specks(canvas, sample_log_uniform(rng, 1e-4, 6e-3), material)
        if rng.random() < 0.25:
            for _ in range(int(sample_log_uniform(rng, 1, 12))):
                draw_precipitate(canvas, canvas.sample_point(), sample_log_uniform(rng, 3, 18), material)
    if rng.random() < 0.15:
        for _ in range(int(sample_log_uniform(rng, 1, 10))):
            draw_debris(canvas, canvas.sample_point(), sample_log_uniform(rng, 2, 10))
    if rng.random() < 0.02:
        draw_ink(canvas, canvas.sample_point(), rng.uniform(60, 200))
