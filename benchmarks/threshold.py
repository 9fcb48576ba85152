"""Measure how many annotated nuclei each recipe's threshold keeps, and how much background it drops.

Usage: python -m benchmarks.threshold FIELDS

FIELDS is a directory of JPEGs, each with a GeoJSON file next to it that has its nuclei as points.
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely
import tifffile

from tests.batches import list_batches
from thyroscope import load_annotations, open_slide
from thyroscope.arrays import Floats
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.recipes import RECIPES

PATCH_SIZE = 256
BACKGROUND_PATCH_COUNT = 20


def find_kept_origins(image: Floats, threshold: Threshold) -> set[tuple[int, int]]:
    """Return the y, x of each patch of `image`, which is RGB from 0 to 255, that `threshold` keeps."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "field.tif")
        tifffile.imwrite(path, np.rint(image).clip(0, 255).astype(np.uint8), tile=(PATCH_SIZE, PATCH_SIZE))
        with open_slide(path) as slide:
            batches = list_batches(slide, TilingConfig(threshold=threshold))
            return {(y, x) for batch in batches for y, x in batch.locations[batch.kept, 2:4].tolist()}


def flag_kept_nucleus_patches(field_directory: Path, threshold: Threshold, density_factor: float) -> Iterator[bool]:
    """Yield whether each patch with a nucleus is kept, after scaling the optical density by `density_factor`."""
    for path in sorted(field_directory.glob("*.jpg")):
        with open_slide(path) as slide:
            kept_origins = find_kept_origins(255 * (slide.read(0, 0, *slide.shape) / 255) ** density_factor, threshold)
        annotations = load_annotations(path.with_suffix(".geojson"))
        points = shapely.get_coordinates([annotation.geometry for annotation in annotations])
        nucleus_origins = {(y - y % PATCH_SIZE, x - x % PATCH_SIZE) for x, y in points}
        yield from (origin in kept_origins for origin in nucleus_origins)


def flag_dropped_background_patches(threshold: Threshold) -> Iterator[bool]:
    """Yield whether each patch of synthetic empty fields is dropped.

    The fields combine three tints, three noise levels, and vignettes and gradients of up to 45%.
    """
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-1:1:1024j, -1:1:1280j]
    tints = (240, 240, 240), (235, 220, 185), (175, 185, 200)
    shadings = (x**2 + y**2) / 2, (x + 1) / 2
    for tint, noise_std, shading, strength in itertools.product(tints, (2, 8, 15), shadings, (0.15, 0.3, 0.45)):
        image = rng.normal((1 - strength * shading)[..., None] * tint, noise_std)
        yield from np.arange(BACKGROUND_PATCH_COUNT) >= len(find_kept_origins(image, threshold))


def main(field_directory: Path) -> None:
    for recipe_name in RECIPES:
        threshold = Threshold.from_recipe(recipe_name)
        measurements = {
            "patches with a nucleus kept": flag_kept_nucleus_patches(field_directory, threshold, 1),
            "the same at half the stain density": flag_kept_nucleus_patches(field_directory, threshold, 0.5),
            "background patches dropped": flag_dropped_background_patches(threshold),
        }
        for title, flag_iterator in measurements.items():
            flags = list(flag_iterator)
            print(f"{recipe_name}: {title}: {sum(flags)} of {len(flags)} ({np.mean(flags):.1%})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
