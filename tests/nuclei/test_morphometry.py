import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from thyroscope.nuclei.morphometry import measure_chromatin_density, measure_shapes
from thyroscope.nuclei.outlines import RAY_ANGLES, RAY_COUNT, build_polygons, compute_relative_distances, fit_radii


def compute_ellipse_radii(major, minor, angle):
    return major * minor / np.hypot(minor * np.cos(RAY_ANGLES - angle), major * np.sin(RAY_ANGLES - angle))


@given(st.floats(2, 8), st.floats(1, 2.5), st.floats(0, np.pi))
def test_ellipse_measurements_match_the_formulas(minor, ratio, angle):
    major = ratio * minor
    shapes = measure_shapes(compute_ellipse_radii(major, minor, angle)[None])
    ramanujan_perimeter = np.pi * (3 * (major + minor) - np.sqrt((3 * major + minor) * (major + 3 * minor)))
    assert shapes["area_um2"] == pytest.approx(np.pi * major * minor, rel=0.035)
    assert shapes["perimeter_um"] == pytest.approx(ramanujan_perimeter, rel=0.025)
    assert shapes["elongation"] == pytest.approx(ratio)
    assert shapes["eccentricity"] == pytest.approx(np.sqrt(1 - ratio**-2), abs=1e-6)
    assert (shapes["solidity"], shapes["irregularity"]) == (pytest.approx(1), pytest.approx(0, abs=1e-6))


@given(st.lists(st.lists(st.floats(1, 9), min_size=RAY_COUNT, max_size=RAY_COUNT), min_size=1, max_size=4))
def test_area_perimeter_and_solidity_match_shapely(rows):
    shapes, polygons = measure_shapes(np.array(rows)), build_polygons(np.zeros((len(rows), 2)), np.array(rows))
    assert shapes["area_um2"] == pytest.approx(shapely.area(polygons))
    assert shapes["perimeter_um"] == pytest.approx(shapely.length(polygons))
    assert shapes["solidity"] == pytest.approx(shapely.area(polygons) / shapely.area(shapely.convex_hull(polygons)))


def test_irregularity_is_the_rms_deviation_from_an_ellipse():
    shapes = measure_shapes(5 * (1 + 0.1 * np.cos(6 * RAY_ANGLES))[None])
    assert shapes["irregularity"] == pytest.approx(0.1 / np.sqrt(2), rel=0.05)


def test_solidity_of_a_star_is_its_area_over_that_of_its_tips():
    # 24 triangles with sides 2 and 1 at 15°, inside a regular 12-gon of radius 2.
    expected = 24 * 2 * np.sin(np.pi / 12) / (12 * 4 * np.sin(np.pi / 6))
    assert measure_shapes(np.resize([2.0, 1.0], (1, RAY_COUNT)))["solidity"] == pytest.approx(expected)


def test_chromatin_density_is_the_optical_density_relative_to_the_background():
    pixels = np.full((40, 40, 3), 200, np.uint8)
    pixels[10:30, 10:30] = 20
    images, centers = np.stack([255 - pixels, pixels]), np.array([[20.0, 20.0]])
    density = measure_chromatin_density(images, np.array([1]), centers, np.full((1, RAY_COUNT), 9.0), (200, 200, 200))
    assert density == pytest.approx([1])


@given(st.floats(4, 12), st.floats(1, 2), st.floats(0, np.pi))
def test_polygons_radii_and_rasters_agree(minor, ratio, angle):
    center, radii = np.array([30.3, 41.7]), compute_ellipse_radii(ratio * minor, minor, angle)
    (polygon,) = build_polygons(center[None], radii[None])
    fitted_center, fitted_radii = fit_radii(polygon)
    assert np.allclose(fitted_center, center)
    assert np.allclose(fitted_radii, radii, rtol=0.02)
    window, distances = compute_relative_distances(center, radii, (60, 80))
    y, x = np.mgrid[window] + 0.5
    is_inside = shapely.contains_xy(polygon, x, y)
    assert is_inside[distances < 0.95].all()
    assert not is_inside[distances > 1.01].any()
