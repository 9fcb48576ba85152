"""Draw groups of follicular cells: flat sheets, microfollicles and papillary groups."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
import shapely

from thyroscope.arrays import Floats
from thyroscope.nuclei.outlines import build_polygons
from thyroscope.synthetic.canvas import Canvas, Material, blur, sample_lattice, soften_mask
from thyroscope.synthetic.nuclei import NuclearFeatures, draw_nucleus

type Pattern = Literal["sheet", "microfollicles", "papillary"]


@dataclass(frozen=True, kw_only=True)
class GroupFeatures:
    """The architecture of a cell group. Lengths are multiples of the nuclear radius."""

    pattern: Pattern
    nuclei: NuclearFeatures
    spacing: float
    """The distance between neighboring nuclei. They overlap below 2."""
    jitter: float = 0.1
    """The standard deviation of a nucleus's displacement, as a fraction of `spacing`."""
    cell_radius: float = 1.9
    cytoplasm: float = 1.0
    """The amount of cytoplasm in a single layer of cells."""
    thickness: float = 0.0
    """The additional cytoplasm where the group is thickest, relative to a single layer."""
    cytoplasm_texture: float = 0.12


BENIGN_SHEET = GroupFeatures(pattern="sheet", nuclei=NuclearFeatures(radius=7.2, open_fraction=0.3), spacing=3.3)
MICROFOLLICLES = GroupFeatures(
    pattern="microfollicles",
    nuclei=NuclearFeatures(radius=8.6, granularity=0.2, nucleolus_probability=0.3),
    spacing=2.05,
    cell_radius=1.7,
)
PAPILLARY_GROUP = GroupFeatures(
    pattern="papillary",
    nuclei=NuclearFeatures(
        radius=11.5,
        radius_variation=0.13,
        max_aspect_ratio=1.7,
        irregularity=0.05,
        chromatin=0.6,
        open_fraction=0.8,
        granularity=0.07,
        membrane=0.45,
        groove_probability=0.6,
        inclusion_probability=0.1,
    ),
    spacing=2.1,
    jitter=0.13,
    cell_radius=1.5,
    thickness=0.5,
)


def draw_group(canvas: Canvas, center: Floats, radius: float, features: GroupFeatures) -> shapely.Geometry:
    """Draw a cell group whose nuclei lie within about `radius` of the y, x `center`, and return its x, y outline."""
    rng = canvas.rng
    irregularity = 0.2 if features.pattern == "papillary" else 0.1
    limits = canvas.sample_outline(radius, rng.uniform(1, 1.6), irregularity).clip(max=1.3 * radius)
    boundary = build_polygons(center[None], limits[None])[0]
    sample_centers = _sample_follicles if features.pattern == "microfollicles" else _sample_sheet
    centers = sample_centers(canvas, boundary, features)
    nuclear_radius = features.nuclei.radius
    cell_radii = features.cell_radius * nuclear_radius * rng.uniform(0.8, 1.2, len(centers))
    _draw_shared_cytoplasm(canvas, centers, cell_radii, features)
    for nucleus_center in rng.permutation(centers):
        # The nuclei of a papillary group stream around its core.
        angle = np.arctan2(*(nucleus_center - center)) + rng.normal(np.pi / 2, 0.5)
        draw_nucleus(canvas, nucleus_center, features.nuclei, angle=angle if features.pattern == "papillary" else None)
    return shapely.union_all(shapely.buffer(shapely.points(centers[:, ::-1]), cell_radii, quad_segs=3))


def _sample_points_inside(canvas: Canvas, boundary: shapely.Polygon, spacing: float, jitter: float) -> Floats:
    """Return the (N, 2) y, x lattice points inside `boundary`, or its centroid if there is none."""
    left, top, right, bottom = boundary.bounds
    points = sample_lattice(canvas.rng, (int(bottom - top), int(right - left)), spacing, jitter) + np.array([top, left])
    points = points[shapely.contains_xy(boundary, points[:, 1], points[:, 0])]
    return points if len(points) else shapely.get_coordinates(boundary.centroid)[:, ::-1]


def _sample_sheet(canvas: Canvas, boundary: shapely.Polygon, features: GroupFeatures) -> Floats:
    spacing = features.spacing * features.nuclei.radius
    points = _sample_points_inside(canvas, boundary, spacing, features.jitter)
    # A smooth warp varies the crowding within the group.
    frequencies = canvas.rng.normal(0, 0.5 / spacing, (2, 2))
    return np.asarray(points + 3 * features.jitter * spacing * np.sin(points @ frequencies))


def _sample_follicles(canvas: Canvas, boundary: shapely.Polygon, features: GroupFeatures) -> Floats:
    """Draw the colloid of each follicle inside `boundary`, and return the centers of the nuclei around it."""
    rng = canvas.rng
    spacing = features.spacing * features.nuclei.radius
    rings = []
    for center in _sample_points_inside(canvas, boundary, 3.9 * spacing, 0.04):
        nucleus_count = int(rng.integers(7, 11))
        ring_radius = spacing * nucleus_count / (2 * np.pi)
        angles = np.linspace(0, 2 * np.pi, nucleus_count, endpoint=False) + rng.uniform(0, 1)
        ring = center + ring_radius * np.column_stack([np.sin(angles), np.cos(angles)])
        rings.append(ring + rng.normal(0, 0.6 * features.jitter * spacing, ring.shape))
        window, coverage = canvas.rasterize(center, canvas.sample_outline(0.6 * ring_radius), edge_width=5)
        canvas.amounts[Material.COLLOID][window] += rng.uniform(0.2, 0.8) * coverage
        canvas.cell_mask[window] |= coverage > 0
    return np.concatenate(rings)


def _draw_shared_cytoplasm(canvas: Canvas, centers: Floats, cell_radii: Floats, features: GroupFeatures) -> None:
    rng = canvas.rng
    margin = cell_radii.max() + 16
    start = np.clip(centers.min(axis=0) - margin, 0, canvas.shape).astype(int)
    stop = np.clip(centers.max(axis=0) + margin, 0, canvas.shape).astype(int)
    if (stop - start).min() < 1:
        return
    window = slice(start[0], stop[0]), slice(start[1], stop[1])
    cells = np.zeros(stop - start, np.float32)
    cell_centers = centers - start + rng.normal(0, 0.12, centers.shape) * cell_radii[:, None]
    for (y, x), cell_radius in zip(cell_centers.astype(int).tolist(), cell_radii.tolist(), strict=True):
        cv2.circle(cells, (x, y), round(cell_radius), rng.uniform(0.8, 1.2), cv2.FILLED)
    is_inside = soften_mask(cells > 0, 3) + 0.08 * canvas.sample_noise(7, cells.shape) > 0.45
    interior = np.minimum(cv2.distanceTransform(is_inside.astype(np.uint8), cv2.DIST_L2, 3) / rng.uniform(15, 70), 1)
    folds = np.clip(0.6 + 0.6 * canvas.sample_noise(rng.uniform(25, 70), cells.shape), 0, 2)
    amount = blur(np.maximum(cells, 0.8) * is_inside, rng.uniform(0.8, 3.5))
    amount *= 0.6 + (0.4 + features.thickness * folds) * interior
    amount *= 1 + features.cytoplasm_texture * canvas.sample_noise(rng.uniform(1.5, 9), cells.shape)
    canvas.amounts[Material.CYTOPLASM][window] += features.cytoplasm * amount.clip(0)
    canvas.cell_mask[window] |= is_inside
