"""The Group tool's outline, against the renderer's labels."""

import numpy as np
import pytest
import shapely

from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import create_background, draw_spots, write_tiff
from thyroscope import open_slide
from thyroscope.errors import MissingPixelSizeError, UsageError
from thyroscope.geometry import Point
from thyroscope.inference.detector import load_cell_detector
from thyroscope.nuclei.weights import load_shipped_weights
from thyroscope.preprocessing.cell_groups import outline_cell_group
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.smears import draw_smear
from thyroscope.synthetic.stains import sample_stain


@pytest.fixture(scope="module")
def smear():
    """A sheet of over 200 µm in blood, which is wider than the area that is analyzed first."""
    return draw_smear([["II"]], seed=1, radii=[[240]])


def outline_at(path, y, x, region=0, plane=0):
    with open_slide(path) as slide:
        return outline_cell_group(slide, Point(region, y, x), plane, load_cell_detector(load_shipped_weights(), "cpu"))


def compute_iou(first, second):
    return (first & second).area / (first | second).area


@pytest.mark.parametrize("distance_outside", [-20, 8])
def test_a_click_at_the_edge_of_a_group_outlines_all_of_it(smear, tmp_path, distance_outside):
    expected = smear.groups[0].outline
    x, y = min(shapely.get_coordinates(expected.buffer(distance_outside)).tolist())
    assert compute_iou(outline_at(write_tiff(tmp_path / "a.tif", smear.pixels), y, x), expected) > 0.8


def test_the_outline_is_in_the_pixels_of_the_clicked_region_and_plane(smear, tmp_path):
    pixels = smear.pixels.repeat(2, 0).repeat(2, 1)
    blank = create_background(*pixels.shape[:2])
    path = write_vsi(tmp_path / "a.vsi", Stack([blank[:64, :64]]), Stack([blank, pixels], mpp=0.25))
    expected = shapely.transform(smear.groups[0].outline, lambda xy: 2 * xy)
    center = expected.representative_point()
    assert compute_iou(outline_at(path, center.y, center.x, region=1, plane=1), expected) > 0.8
    with pytest.raises(UsageError, match="There are no cells"):
        outline_at(path, center.y, center.x, region=1, plane=0)


def test_a_click_on_a_single_cell_outlines_that_cell(tmp_path):
    path = write_tiff(tmp_path / "a.tif", draw_spots(create_background(128, 128), {(1, 2): "VI", (3, 0): "VI"}))
    outline = outline_at(path, 48, 80)
    assert shapely.Point(80, 48).buffer(8).within(outline)
    assert outline.within(shapely.Point(80, 48).buffer(20))


def test_a_click_on_blood_says_so(tmp_path):
    rng = np.random.default_rng(0)
    canvas = Canvas(256, 256, rng)
    amount = sample_blood(canvas, BloodFeatures(), np.ones((256, 256), bool))
    draw_blood(canvas, amount)
    pixels = Optics().capture_image(sample_stain("romanowsky", rng, variation=0).compute_transmittance(canvas), rng)
    y, x = np.unravel_index(amount.argmax(), amount.shape)
    with pytest.raises(UsageError, match="This is blood"):
        outline_at(write_tiff(tmp_path / "a.tif", pixels), y, x)


def test_a_missing_pixel_size_and_a_click_outside_the_slide_are_errors(tmp_path):
    with pytest.raises(MissingPixelSizeError, match="no pixel size"):
        outline_at(write_tiff(tmp_path / "a.tif", create_background(64, 64), mpp=None), 30, 30)
    with pytest.raises(UsageError, match="outside the slide"):
        outline_at(write_tiff(tmp_path / "b.tif", create_background(64, 64)), -900, 30)
