"""Small rendered smears with exact labels, for the tests of the cell detector."""

import numpy as np

import thyroscope
from tests.synthetic import write_tiff
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.stains import sample_stain


def create_canvas(height, width, seed=0):
    return Canvas(height, width, np.random.default_rng(seed))


def add_blood(canvas, coverage=0.4):
    draw_blood(canvas, sample_blood(canvas, BloodFeatures(coverage=coverage), ~canvas.cell_mask))


def capture_canvas(canvas, stain="romanowsky", **optics):
    rng = np.random.default_rng(0)
    return Optics(**optics).capture_image(sample_stain(stain, rng, variation=0).compute_transmittance(canvas), rng)


def detect_in_pixels(directory, pixels, mpp=0.5):
    return thyroscope.detect_cells(write_tiff(directory / "smear.tif", pixels, mpp))


def match_centers(expected_centers, nuclei, max_distance=4):
    """Return the row of `nuclei` nearest to each of the y, x `expected_centers`, or -1 if it is too far."""
    distances = np.linalg.norm(expected_centers[:, None] - nuclei[["y", "x"]].to_numpy(), axis=2)
    return np.where(distances.min(axis=1) < max_distance, distances.argmin(axis=1), -1)
