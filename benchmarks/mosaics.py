"""Dense slides with a chosen fraction of blood, assembled from rendered or photographed patches."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from benchmarks.cells import build_blood_mosaic
from benchmarks.fields import FIELD_MPP, load_fields
from benchmarks.inputs import MPP, TILE_SIZE, write_pattern_slide
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.groups import BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP, draw_group
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.stains import sample_stain

RENDERED_PATCH_COUNT = 24
MIN_NUCLEUS_COUNT = 10
# Cells lie in squares of this many patches, and a pattern has this many squares along each edge.
ISLAND_SIDE, PATTERN_SIDE = 2, 10


class PatchLibrary(NamedTuple):
    cells: list[np.ndarray]
    """Patches with a cell group, and usually some blood."""
    blood: list[np.ndarray]


def render_patches(seed: int = 0) -> PatchLibrary:
    rng = np.random.default_rng(seed)
    stain = sample_stain("romanowsky", rng, 0)

    def render_patch(group_features: object | None) -> np.ndarray:
        canvas = Canvas(TILE_SIZE, TILE_SIZE, rng)
        if group_features:
            draw_group(canvas, np.full(2, TILE_SIZE / 2), rng.uniform(50, 100), group_features)
        draw_blood(canvas, sample_blood(canvas, BloodFeatures(coverage=rng.uniform(0.3, 0.8)), ~canvas.cell_mask))
        return Optics().capture_image(stain.compute_transmittance(canvas), rng)

    kinds = [BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP] * (RENDERED_PATCH_COUNT // 3)
    return PatchLibrary(list(map(render_patch, kinds)), [render_patch(None) for _ in kinds])


def crop_patches(field_directory: Path) -> PatchLibrary:
    """Return patches of the scoring fields. Those of blood touch no nuclear outline, but some hold a leukocyte."""
    fields, scale, cells = load_fields(field_directory, is_scoring_set=True), FIELD_MPP / MPP, []

    def split_image(pixels: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        origins = TILE_SIZE * np.array(list(np.ndindex(*np.floor_divide(pixels.shape[:2], TILE_SIZE))))
        return {(y, x): pixels[y : y + TILE_SIZE, x : x + TILE_SIZE] for y, x in origins.tolist()}

    for field in fields:
        origins = scale * shapely.get_coordinates(shapely.centroid(field.outlines))[:, ::-1] // TILE_SIZE * TILE_SIZE
        patches = split_image(field.read_pixels()).items()
        cells += [patch for origin, patch in patches if (origins == origin).all(axis=1).sum() >= MIN_NUCLEUS_COUNT]
    return PatchLibrary(cells, list(split_image(build_blood_mosaic(fields)).values()))


def build_pattern(library: PatchLibrary, blood_fraction: float, seed: int = 0) -> np.ndarray:
    """Return a square image of patches, none of them background."""
    rng = np.random.default_rng(seed)
    is_blood = rng.permutation(PATTERN_SIDE**2).reshape(PATTERN_SIDE, -1) < blood_fraction * PATTERN_SIDE**2
    sources = [[library[int(flag)] for flag in row] for row in is_blood.repeat(ISLAND_SIDE, 0).repeat(ISLAND_SIDE, 1)]
    return np.vstack([np.hstack([patches[rng.integers(len(patches))] for patches in row]) for row in sources])


def write_mosaic(path: Path, library: PatchLibrary, blood_fraction: float, side: int, seed: int = 0) -> Path:
    """Write a JPEG SVS of `side` × `side` patches that repeats `build_pattern`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_pattern_slide(path, build_pattern(library, blood_fraction, seed), side * TILE_SIZE, side * TILE_SIZE)
    return path
