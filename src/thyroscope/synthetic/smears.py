"""Compose a whole smear, with exact labels, from a grid of Bethesda categories."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import shapely
import shapely.affinity
from numpy.random import Generator

from thyroscope.arrays import Floats, Mask, Pixels
from thyroscope.classes import NONDIAGNOSTIC
from thyroscope.synthetic.acellular import draw_colloid, draw_precipitate
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.groups import BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP, draw_group
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.single_cells import draw_crushed_nucleus, draw_lymphocyte, draw_macrophage, draw_neutrophil
from thyroscope.synthetic.stains import StainName, sample_stain
from thyroscope.synthetic.tiles import CELL_SCALES

SQUARE_SIZE = 768
GROUP_FEATURES = {"II": BENIGN_SHEET, "IV": MICROFOLLICLES, "VI": PAPILLARY_GROUP}
# A group reaches at most `_MAX_EXTENT` radii and `_EXTENT_MARGIN` pixels from its center.
_MAX_EXTENT = 1.3
_EXTENT_MARGIN = 56
_STAIN_VARIATION = 0.25
_POOL_SIZE = 640
_POOL_COUNT = 4
_PIXELS_PER_LEUKOCYTE = 500_000
# The minimum distance from a single cell's center to a group and to the edge of its square.
_SINGLE_CELL_CLEARANCE = 48

type Layout = Sequence[Sequence[str]]
"""The class of each square of a grid: "I", "II", "IV", "VI", or "" for none."""
type Radii = Sequence[Sequence[int]]
"""The radius in pixels of the group in each square of a `Layout`."""


class SmearGroup(NamedTuple):
    """The content of one square. Class I marks an area of blood, colloid and debris, and is not a cell group."""

    label: str
    outline: shapely.Geometry
    """The extent of its cytoplasm without holes, or of its debris, in x, y pixels."""


@dataclass(frozen=True)
class Smear:
    """A smear at 0.5 µm/px and its labels."""

    pixels: Pixels
    groups: list[SmearGroup]
    """In row-major order of the layout."""
    centers: Floats
    """The (N, 2) y, x centers of all nuclei, including those of leukocytes and macrophages."""
    radii: Floats
    """The (N, RAY_COUNT) outlines of the nuclei."""


def draw_smear(
    layout: Layout,
    seed: int,
    radii: Radii | None = None,
    *,
    stain_name: StainName = "romanowsky",
    square_size: int = SQUARE_SIZE,
    has_blood: bool = True,
) -> Smear:
    """Render a smear, one square at a time.

    Args:
        layout: The groups. Each lies wholly inside its square.
        seed: The random seed. The stain and background colors depend on it alone, so they do not reveal the classes.
        radii: The radius of each group, up to `compute_max_radius(square_size)`. Default: random.
        stain_name: The stain.
        square_size: The edge length of a square in pixels, from 256.
        has_blood: Whether there are pools of blood and leukocytes around and between the groups.
    """
    rng = np.random.default_rng(seed)
    stain = sample_stain(stain_name, rng, _STAIN_VARIATION)
    # The drift is sampled for each square, so it would reveal their edges.
    stain = replace(stain, drifts=np.zeros_like(stain.drifts))
    red, green, blue = (rng.integers(238, 246) + rng.integers(-3, 4, 3)).tolist()
    optics = Optics(background=(red, green, blue))
    scale = CELL_SCALES[stain_name]
    labels = np.array(layout, object)
    max_radius = compute_max_radius(square_size)
    group_radii = rng.uniform(0.35, 0.8, labels.shape) * max_radius if radii is None else np.array(radii)
    pixels = np.empty((*np.multiply(labels.shape, square_size), 3), np.uint8)
    blood = _sample_smear_blood(labels != "", square_size, scale, rng) if has_blood else None

    groups, centers, nucleus_radii = [], [], []
    for (row, column), label in np.ndenumerate(labels):
        top, left = row * square_size, column * square_size
        window = np.s_[top : top + square_size, left : left + square_size]
        canvas = Canvas(square_size, square_size, rng)
        outline = _draw_square(canvas, label, group_radii.item(row, column), scale) if label else shapely.Polygon()
        if blood is not None:
            _draw_leukocytes(canvas, outline, scale)
            draw_blood(canvas, blood[window])
        pixels[window] = optics.capture_image(stain.compute_transmittance(canvas), rng)
        if label:
            groups.append(SmearGroup(label, shapely.affinity.translate(outline, left, top)))
        centers.append(canvas.centers + np.array([top, left]))
        nucleus_radii.append(canvas.radii)
    return Smear(pixels, groups, np.concatenate(centers), np.concatenate(nucleus_radii))


def compute_max_radius(square_size: int) -> float:
    """Return the radius of the largest group that fits in a square of `square_size` pixels."""
    return (square_size / 2 - _EXTENT_MARGIN) / _MAX_EXTENT


def _draw_square(canvas: Canvas, label: str, radius: float, scale: float) -> shapely.Geometry:
    """Draw material of the class `label` at a random position, and return its x, y outline."""
    rng = canvas.rng
    size = canvas.shape[0]
    center = size / 2 + _MAX_EXTENT * max(compute_max_radius(size) - radius, 0) * rng.uniform(-1, 1, 2)
    # A pool of colloid reaches over twice its radius, and must fade out before the edge of the square.
    colloid_radius = min(radius, min(*center, *(size - center)) / 2.4)
    if label == NONDIAGNOSTIC:
        draw_colloid(canvas, center, 0.6 * colloid_radius, rng.uniform(0.7, 1.4))
        _draw_debris(canvas, center, radius, scale)
        return shapely.Point(center[::-1]).buffer(radius + _SINGLE_CELL_CLEARANCE, quad_segs=6)
    features = GROUP_FEATURES[label]
    if features is BENIGN_SHEET:
        draw_colloid(canvas, center, colloid_radius, rng.uniform(0.3, 0.5))
    nuclei = replace(features.nuclei, radius=scale * features.nuclei.radius)
    outline = draw_group(canvas, center, radius, replace(features, nuclei=nuclei))
    return shapely.union_all(shapely.polygons(shapely.get_exterior_ring(shapely.get_parts(outline))))


def _draw_debris(canvas: Canvas, center: Floats, radius: float, scale: float) -> None:
    """Draw macrophages, precipitate and crushed nuclei within `radius` of `center`, too far apart to form a group."""
    rng = canvas.rng
    count = 3 * max(round(radius / 70), 1)
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False) + rng.uniform(0, 2 * np.pi)
    offsets = radius * rng.uniform(0.6, 1, (count, 1)) * np.column_stack([np.sin(angles), np.cos(angles)])
    for macrophage, precipitate, crushed_nucleus in (center + offsets).reshape(-1, 3, 2):
        draw_macrophage(canvas, macrophage, scale)
        draw_precipitate(canvas, precipitate, rng.uniform(6, 14))
        draw_crushed_nucleus(canvas, crushed_nucleus)


def _draw_leukocytes(canvas: Canvas, outline: shapely.Geometry, scale: float) -> None:
    """Draw a few lymphocytes and neutrophils away from the x, y `outline`."""
    rng = canvas.rng
    size = canvas.shape[0]
    count = rng.poisson(size**2 / _PIXELS_PER_LEUKOCYTE)
    for center in rng.uniform(_SINGLE_CELL_CLEARANCE, size - _SINGLE_CELL_CLEARANCE, (count, 2)):
        if not shapely.dwithin(outline, shapely.Point(center[::-1]), _SINGLE_CELL_CLEARANCE):
            (draw_lymphocyte if rng.random() < 0.4 else draw_neutrophil)(canvas, center, scale)


def _sample_smear_blood(is_occupied: Mask, square_size: int, scale: float, rng: Generator) -> Floats:
    """Return the (height, width) amount of blood, with a pool in each occupied square and in some of the others."""
    blood = np.zeros(np.multiply(is_occupied.shape, square_size), np.float32)
    for square in np.argwhere(is_occupied | (rng.random(is_occupied.shape) < 0.4)):
        _add_blood_pool(blood, square_size * (square + rng.uniform(0.25, 0.75, 2)), scale, rng)
    return blood


def _add_blood_pool(blood: Floats, center: Floats, scale: float, rng: Generator) -> None:
    """Add a pool in a random orientation to the (height, width) amount `blood`, around the y, x `center`."""
    pool = np.rot90(_sample_blood_pool(int(rng.integers(_POOL_COUNT)), scale), rng.integers(4))
    pool = pool[:: rng.choice([-1, 1])]
    top, left = center.astype(int) - _POOL_SIZE // 2
    target = blood[max(top, 0) : top + _POOL_SIZE, max(left, 0) : left + _POOL_SIZE]
    np.maximum(target, pool[max(-top, 0) :, max(-left, 0) :][: target.shape[0], : target.shape[1]], out=target)


@cache
def _sample_blood_pool(index: int, scale: float) -> Floats:
    """Return the square amount of clumped red cells of pool `index`. Smears share the pools, which are slow to draw."""
    canvas = Canvas(_POOL_SIZE, _POOL_SIZE, np.random.default_rng(index))
    distances = np.hypot(*(np.indices(canvas.shape) - _POOL_SIZE / 2)) / (_POOL_SIZE / 2)
    limits = np.minimum(0.8 + 0.13 * canvas.sample_noise(90) + 0.06 * canvas.sample_noise(12), 0.96)
    features = BloodFeatures(
        radius=scale * BloodFeatures.radius, coverage=0.55, clump_size=14 + 3 * index, is_branching=index % 2 == 1
    )
    return sample_blood(canvas, features, distances < limits)
