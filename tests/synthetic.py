"""Synthetic slides, annotations and cohorts generated for the tests."""

import json
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import tifffile

from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.nuclei import NuclearFeatures, draw_nucleus
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.single_cells import draw_cytoplasm
from thyroscope.synthetic.stains import sample_stain

REAL_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA_DIRECTORY.is_dir(), reason="the real slides are not beside this checkout"
)

BACKGROUND_COLOR = (238, 236, 240)
# Small and dark, or large and purple, which a small network learns to separate in seconds.
NUCLEI_BY_CLASS = {
    "II": NuclearFeatures(radius=6.5, radius_variation=0, chromatin=1.2, chromatin_variation=0, open_fraction=0),
    "VI": NuclearFeatures(radius=9.5, radius_variation=0, chromatin=0.9, chromatin_variation=0, open_fraction=1),
}
PATCH_SIZE = 32
# The training options of the `model` fixture.
MODEL_OPTIONS = {"widths": "16,16,32", "epochs": 4}


def create_background(height, width, color=BACKGROUND_COLOR):
    return np.full((height, width, 3), color, np.uint8)


def create_texture(height, width, seed=0):
    """Return a random (height, width, 3) image that is smooth enough for JPEG and reveals any offset."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 24 + 2, width // 24 + 2, 3), dtype=np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def compute_mean_abs_difference(first, second):
    return np.abs(np.asarray(first, float) - second).mean()


@cache
def render_cell(name, size=PATCH_SIZE, is_cohesive=False):
    """Return a patch of 16 µm and `size` pixels with one cell of the class `name`, and the mask of that cell."""
    rng = np.random.default_rng(0)
    canvas = Canvas(PATCH_SIZE, PATCH_SIZE, rng)
    center = np.full(2, PATCH_SIZE / 2)
    draw_cytoplasm(canvas, center, canvas.sample_outline(24 if is_cohesive else 11), 1.2 if is_cohesive else 0.9)
    draw_nucleus(canvas, center, NUCLEI_BY_CLASS[name])
    transmittance = sample_stain("romanowsky", rng, variation=0).compute_transmittance(canvas)
    pixels = Optics(background=BACKGROUND_COLOR, noise=0).capture_image(transmittance, rng)
    pixels = cv2.resize(pixels, (size, size), interpolation=cv2.INTER_LINEAR)
    return pixels, (pixels != BACKGROUND_COLOR).any(axis=2, keepdims=True)


def draw_spots(pixels, spots, size=PATCH_SIZE, is_cohesive=False):
    """Draw a cell in the center of each patch in `spots`, `{(row, column): class}`, and return `pixels`.

    If `is_cohesive`, the cytoplasm reaches the edges of the patch, so that adjacent cells form a group.
    """
    for (row, column), name in spots.items():
        patch = pixels[row * size : (row + 1) * size, column * size : (column + 1) * size]
        cell, mask = (array[: patch.shape[0], : patch.shape[1]] for array in render_cell(name, size, is_cohesive))
        np.copyto(patch, cell, where=mask)
    return pixels


def write_tiff(path, pixels, mpp=0.5, downsamples=(), **options):
    """Write a tiled OME-TIFF, lossless by default, and return `path`."""
    options = {"tile": (64, 64), "compression": "zlib", "photometric": "rgb"} | options
    metadata = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(pixels, subifds=len(downsamples), metadata=metadata, **options)
        for factor in downsamples:
            size = pixels.shape[1] // factor, pixels.shape[0] // factor
            file.write(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), subfiletype=1, **options)
    return path


def write_svs(path, pixels, description_fields="|AppMag = 20|MPP = 0.2500", **options):
    vendor = "Aperio Image Library v12\n"
    page_options = {"photometric": "rgb", "metadata": None}
    tile_options = (
        {"tile": (240, 240), "compression": "jpeg", "compressionargs": {"level": 95}} | page_options | options
    )
    quarter = cv2.resize(pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    with tifffile.TiffWriter(path) as file:
        file.write(pixels, description=f"{vendor}scan{description_fields}|Patient = Confidential", **tile_options)
        file.write(pixels[::16, ::16], description=f"{vendor}thumbnail", **page_options)
        file.write(quarter, description=f"{vendor}level", **tile_options)
        file.write(create_background(40, 40), description=f"{vendor}label 40x40", subfiletype=1, **page_options)
    return path


def corrupt_tile(path, index, keep_fraction=0.0):
    """Zero the bytes of level-0 tile `index`, except for the leading fraction `keep_fraction`."""
    with tifffile.TiffFile(path) as file:
        offset, byte_count = file.pages[0].dataoffsets[index], file.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + int(keep_fraction * byte_count))
        file.write(bytes(byte_count - int(keep_fraction * byte_count)))


def write_annotations(path, *labeled_shapes):
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"classification": {"name": label}} if label else {},
        }
        for label, shape in labeled_shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_cohort(directory, patients_per_class=5, seed=0, cell_count=20):
    """Write slides of 8 × 8 patches with `cell_count` cells of one class, and return their cohort table's path."""
    rng = np.random.default_rng(seed)
    rows = ["slide,patient,label"]
    for index, name in enumerate(list(NUCLEI_BY_CLASS) * patients_per_class):
        spots = {divmod(int(cell), 8): name for cell in rng.permutation(64)[:cell_count]}
        write_tiff(
            directory / f"slide-{index}.tif", draw_spots(create_background(8 * PATCH_SIZE, 8 * PATCH_SIZE), spots)
        )
        rows.append(f"slide-{index}.tif,P{seed}{index},{name}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    return directory / "cohort.csv"
