"""Measurements of single nuclei."""

import cv2
import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Indices, Pixels
from thyroscope.geometry import Color
from thyroscope.nuclei.outlines import RAY_ANGLES, RAY_DIRECTIONS

SHAPE_COLUMNS = ["area_um2", "perimeter_um", "eccentricity", "elongation", "solidity", "irregularity"]
# Fractions of the radius that divide a nucleus into rings of about equal area, without its blurred edge.
_SAMPLED_RADII = (0.3, 0.55, 0.72)


def measure_shapes(radii: Floats) -> dict[str, Floats]:
    """Return the `SHAPE_COLUMNS` of outlines with (N, RAY_COUNT) `radii` in µm."""
    points = radii * np.exp(1j * RAY_ANGLES)
    areas = (np.roll(points, 1, axis=1).conj() * points).imag.sum(axis=1) / 2
    # An ellipse about the origin satisfies 1 / r² = a + b cos 2θ + c sin 2θ. The first harmonic absorbs an offset.
    harmonics = np.exp(1j * np.outer(RAY_ANGLES, (1, 2)))
    inverse_squares = radii**-2.0
    means = inverse_squares.mean(axis=1)
    coefficients = 2 * inverse_squares @ harmonics.conj() / len(RAY_ANGLES)
    amplitudes = np.minimum(np.abs(coefficients[:, 1]), 0.98 * means)
    elongations = np.sqrt((means + amplitudes) / (means - amplitudes))
    fitted = np.maximum(means[:, None] + (coefficients @ harmonics.T).real, inverse_squares / 4)
    return {
        "area_um2": areas,
        "perimeter_um": np.abs(points - np.roll(points, 1, axis=1)).sum(axis=1),
        "eccentricity": np.sqrt(1 - elongations**-2),
        "elongation": elongations,
        "solidity": areas / _measure_hull_areas(points),
        "irregularity": np.sqrt(np.mean((radii * np.sqrt(fitted) - 1) ** 2, axis=1)),
    }


def _measure_hull_areas(points: NDArray[np.complexfloating]) -> Floats:
    """Return the areas of the convex hulls of star-shaped polygons, without creating a Python object for each.

    A concave vertex is not on the hull, so all are unlinked at once, and their neighbors are tested again.
    """
    vertices, indices = points.ravel(), np.arange(points.size).reshape(points.shape)
    previous, following = np.roll(indices, 1, axis=1).ravel(), np.roll(indices, -1, axis=1).ravel()
    is_linked, tested = np.ones(points.size, bool), indices.ravel()
    while len(tested):
        incoming, outgoing = (
            vertices[tested] - vertices[previous[tested]],
            vertices[following[tested]] - vertices[tested],
        )
        concave = tested[(incoming.conj() * outgoing).imag < 0]
        is_linked[concave] = False
        # Each run of concave vertices is skipped from its first to its last.
        starts = previous[concave][is_linked[previous[concave]]]
        stops = following[starts]
        while (is_skipped := ~is_linked[stops]).any():
            stops[is_skipped] = following[stops[is_skipped]]
        following[starts], previous[stops] = stops, starts
        tested = np.union1d(starts, stops)
    return np.asarray(((vertices.conj() * vertices[following]).imag * is_linked).reshape(points.shape).sum(axis=1) / 2)


def measure_chromatin_density(
    images: Pixels, image_indices: Indices, centers: Floats, radii: Floats, background_color: Color
) -> Floats:
    """Return the mean optical density, log10(background / gray level), of nuclei in (B, H, W, 3) `images`.

    Each nucleus has an index in `images`, a y, x center, and radii in pixels.
    """
    if not len(centers):
        return np.empty(0)
    height, width = images.shape[1:3]
    distances = radii[:, None] * np.array(_SAMPLED_RADII, np.float32)[:, None]
    rows, columns = (
        (centers[:, axis, None, None] + distances * RAY_DIRECTIONS[:, axis].astype(np.float32))
        .astype(int)
        .clip(0, size - 1)
        for axis, size in enumerate((height, width))
    )
    offsets = ((image_indices[:, None, None] * height + rows) * width + columns).reshape(len(centers), -1)
    gray = cv2.cvtColor(images.reshape(-1, 3).take(offsets, axis=0), cv2.COLOR_RGB2GRAY)
    background_gray = cv2.cvtColor(np.array([[background_color]], np.uint8), cv2.COLOR_RGB2GRAY).item()
    return np.asarray(np.log10(max(background_gray, 1) / np.maximum(gray, 1), dtype=np.float32).mean(axis=1))
