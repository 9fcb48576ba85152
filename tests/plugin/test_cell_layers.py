"""The nuclei and cell group layers and their hover text, on cells of known geometry and without a window."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from tests.cell_grid import build_cell_grid
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import create_background, write_tiff
from thyroscope import open_slide
from thyroscope.geometry import Point
from thyroscope.nuclei.lookup import CellIndex
from thyroscope.plugin.layers.cell_overlay import GROUPS_LAYER, NUCLEI_LAYER, PROPOSAL_COLOR, CellOverlay
from thyroscope.plugin.layers.cell_renderers import NUCLEUS_COLOR, POORLY_SEEN_COLOR
from thyroscope.results.colors import NOVEL_COLOR, UNCLASSIFIED_COLOR, convert_to_rgb, get_class_colors

# Two groups of 3 × 4 nuclei with a radius of 8 pixels, 24 pixels apart. The second is blurred.
CELLS = build_cell_grid([(60, 60), (300, 300)], (3, 4), mpp=0.5, blurred_groups=[1])


@pytest.fixture
def slide(tmp_path):
    with open_slide(write_tiff(tmp_path / "a.tif", create_background(512, 512))) as opened_slide:
        yield opened_slide


def find_pixels(overlay, name, color, downsample=1, region=0):
    """Return the level-0 centers of a layer's opaque pixels of `color`, as shapely points, on a 512 px region."""
    levels = overlay.create_layer_data(name)[region][0]
    pixels = next(level for level in levels if level.shape[0] == 512 / downsample)[:, :]
    return shapely.points(
        (np.argwhere((pixels == (*convert_to_rgb(color), 255)).all(axis=2))[:, ::-1] + 0.5) * downsample
    )


def measure_coverage(points, boundary):
    """Return the fraction of `boundary` that is within a pixel of `points`."""
    samples = shapely.line_interpolate_point(boundary, np.linspace(0, 1, 200), normalized=True)
    return shapely.dwithin(samples, shapely.multipoints(points), 1).mean()


@pytest.mark.parametrize("downsample", [0.25, 1])
def test_nuclei_are_outlined_at_their_radius_and_poorly_seen_ones_are_dashed(slide, downsample):
    overlay = CellOverlay(slide, CELLS)
    for group, color in enumerate((NUCLEUS_COLOR, POORLY_SEEN_COLOR)):
        points = find_pixels(overlay, NUCLEI_LAYER, color, downsample)
        centers = shapely.points(CELLS.nuclei.loc[CELLS.nuclei["group"] == group, ["x", "y"]])
        assert shapely.distance(points, shapely.multipoints(centers)) == pytest.approx(8, abs=2.5 * downsample)
        coverages = [measure_coverage(points, center.buffer(8).boundary) for center in centers]
        assert min(coverages) > (0.3 if group else 0.9)
        if group and downsample < 1:
            assert max(coverages) < 0.95


def test_only_groups_that_count_toward_adequacy_are_solid(slide):
    points = find_pixels(CellOverlay(slide, CELLS), GROUPS_LAYER, UNCLASSIFIED_COLOR)
    solid, dashed = CELLS.groups["geometry"].map(shapely.boundary)
    assert shapely.distance(points, solid | dashed).max() < 3.5
    assert measure_coverage(points, solid) == 1
    assert 0.4 < measure_coverage(points, dashed) < 0.8


def test_at_low_power_groups_are_drawn_and_nuclei_are_not(slide):
    overlay = CellOverlay(slide, CELLS)
    assert not len(find_pixels(overlay, NUCLEI_LAYER, NUCLEUS_COLOR, 4))
    points = shapely.multipoints(find_pixels(overlay, GROUPS_LAYER, UNCLASSIFIED_COLOR, 4))
    assert shapely.intersects(CELLS.groups["geometry"], points).all()


@pytest.mark.parametrize(
    ("is_reliable", "min_confidence", "proposed_row", "expected_color", "expected_text"),
    [
        (True, 0, None, get_class_colors(["VI"])[0], "\nVI Malignant, uncertainty 0.25"),
        (False, 0, None, NOVEL_COLOR, "\nNeeds review (most probable: VI Malignant)"),
        (True, 0.8, None, UNCLASSIFIED_COLOR, "\nVI Malignant"),
        (True, 0, 0, PROPOSAL_COLOR, "µm²\nWell seen"),
    ],
)
def test_a_group_shows_its_class_only_if_it_is_reliable_confident_and_not_proposed(
    slide, is_reliable, min_confidence, proposed_row, expected_color, expected_text
):
    groups = CELLS.groups.assign(label=["VI", None], uncertainty=[0.25, np.nan], reliable=[is_reliable, False])
    overlay = CellOverlay(slide, replace(CELLS, groups=groups), ["II", "VI"])
    overlay.min_confidence, overlay.proposed_row = min_confidence, proposed_row
    assert measure_coverage(find_pixels(overlay, GROUPS_LAYER, expected_color), groups["geometry"][0].boundary) == 1
    assert (
        measure_coverage(find_pixels(overlay, GROUPS_LAYER, UNCLASSIFIED_COLOR), groups["geometry"][1].boundary) > 0.4
    )
    assert expected_text in overlay.describe_point(Point(0, 72, 72))[0]


def test_hover_describes_the_nucleus_and_the_group_in_micrometers(slide):
    overlay = CellOverlay(slide, CELLS)
    nucleus, group = overlay.describe_point(Point(0, 62, 86))
    assert "50 µm², diameter 8.0 µm" in nucleus
    assert "12 nuclei" in group
    assert "(counts toward adequacy)" in group
    assert overlay.describe_point(Point(0, 72, 72)) == [group]
    nucleus, group = overlay.describe_point(Point(0, 300, 300))
    assert "Poorly seen: blurred" in nucleus
    assert "too few" in group
    assert overlay.describe_point(Point(0, 200, 200)) == []


def test_each_scan_region_has_only_its_own_cells(tmp_path):
    planes = [create_background(512, 512)] * 2
    cells = build_cell_grid([(300, 300), (60, 60)], (3, 4), mpp=0.5, regions=[0, 1])
    with open_slide(write_vsi(tmp_path / "a.vsi", Stack(planes), Stack(planes))) as slide:
        overlay = CellOverlay(slide, cells)
    for region, outline in enumerate(cells.groups["geometry"]):
        for name, color in ((NUCLEI_LAYER, NUCLEUS_COLOR), (GROUPS_LAYER, UNCLASSIFIED_COLOR)):
            assert shapely.distance(find_pixels(overlay, name, color, region=region), outline).max() < 3.5
    assert overlay.describe_point(Point(0, 60, 60)) == []
    assert "focal plane 0" in overlay.describe_point(Point(1, 60, 60))[0]


def test_index_finds_every_nucleus_that_intersects_a_rectangle():
    rng = np.random.default_rng(0)
    cells = build_cell_grid(rng.uniform(0, 3000, (200, 2)), (2, 3), mpp=0.5, regions=rng.integers(3, size=200))
    is_intersecting = shapely.intersects(cells.build_nucleus_outlines(), shapely.box(500, 1000, 2500, 2000))
    expected = set(np.flatnonzero(is_intersecting & (cells.nuclei["region"] == 1)))
    rows = CellIndex(cells).find_nuclei(1, (1000, 500, 2000, 2500), mpp=0.5)
    assert expected <= set(rows)
    assert len(rows) < 1.5 * len(expected)
