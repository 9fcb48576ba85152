"""The default overlay paints only cell groups, and only at low power."""

import numpy as np
import pytest
import shapely

from tests.cell_grid import build_cell_grid, build_grid_result
from tests.plugin.helpers import create_viewer_state, get_visible_layer_names
from tests.synthetic import create_background, write_tiff
from thyroscope.plugin.layers.result_overlay import OverlayShape
from thyroscope.results.colors import convert_to_rgb, get_class_colors

# A benign group with a malignant neighbor, and a benign group alone.
CELLS = build_cell_grid([(100, 100), (100, 270), (1400, 1400)], (3, 4), mpp=0.5)
BLOOD_PATCHES = [{"y": 512, "x": 512, "label": "VI"}, {"y": 512, "x": 768, "label": "I"}]
BENIGN, MALIGNANT = map(convert_to_rgb, get_class_colors(["II", "VI"]))


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    state = create_viewer_state(write_tiff(tmp_path_factory.mktemp("heat") / "a.tif", create_background(2048, 8192)))
    state.show_result(state.slide, build_grid_result(state.slide, CELLS, ["II", "VI", "II"], BLOOD_PATCHES))
    return state


def read_level(state, level):
    size = 2048 >> level
    return state.viewer.layers["Heat map"].data[level][:size, :size]


@pytest.mark.parametrize(("layer_name", "level"), [("Class", 2), ("Uncertainty", 2), ("Uncertainty", 0)])
def test_nothing_is_painted_away_from_the_groups(state, layer_name, level):
    state.update_style(layer_name=layer_name, shape=OverlayShape.SMOOTH)
    alpha = read_level(state, level)[..., 3]
    rows, columns = (alpha[::2, ::2] > 20).nonzero()
    points = shapely.points(2 * columns << level, 2 * rows << level)
    assert shapely.distance(shapely.union_all(CELLS.groups["geometry"]), points).max() * 0.5 < 12
    assert 0.25 * 255 < alpha[1424 >> level, 1436 >> level] < 0.6 * 255


def test_classes_are_filled_at_low_power_and_only_outlined_at_high_power(state):
    state.update_style(layer_name="Class", shape=OverlayShape.SMOOTH)
    assert get_visible_layer_names(state.viewer) == ["a.tif", "Heat map", "Cell groups"]
    pixels = read_level(state, 2)
    assert [tuple(pixels[124 // 4, x // 4, :3]) for x in (136, 306)] == [BENIGN, MALIGNANT]
    assert not read_level(state, 0).any()
    # From far away, the two neighbors merge, and the more severe class prevails.
    color = read_level(state, 6)[124 // 64, 306 // 64, :3]
    assert np.linalg.norm(color - np.array(MALIGNANT)) < np.linalg.norm(color - np.array(BENIGN)) / 4


def test_the_grid_omits_patches_without_diagnostic_cells(state):
    state.update_style(layer_name="Class", shape=OverlayShape.GRID)
    assert np.sign(state.viewer.layers["Class"].data[2, 2:4]).tolist() == [1, 0]
