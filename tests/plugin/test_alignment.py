"""No transform or axis change separates a slide from its overlays or displaces an annotation."""

from contextlib import closing

import napari
import numpy as np
import pytest
from napari.components import ViewerModel
from napari.components._viewer_key_bindings import rotate_layers
from shapely import Point, box

from tests.plugin.helpers import PLUGIN_NAME, create_viewer_state
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import PATCH_SIZE, create_background, write_tiff
from thyroscope import Annotation, load_annotations
from thyroscope.geometry import Grid
from thyroscope.plugin.layers.result_overlay import OverlayShape
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.results.result import ResultSpec

MPP = 0.5
TRANSFORMS = {
    "translate": (150, 0),
    "scale": (2, 3),
    "rotate": 30,
    "shear": (0.5,),
    "affine": [[1, 0, 150], [0, 1, 0], [0, 0, 1]],
    "units": ("mm", "mm"),
}


@pytest.fixture
def viewer_state(tmp_path):
    """A slide, a Class overlay, and annotations as a Shapes layer and a Points layer."""
    viewer_state = create_viewer_state(write_tiff(tmp_path / "a.tif", create_background(128, 192), mpp=MPP))
    spec = ResultSpec(
        grids=(Grid(128, 192, PATCH_SIZE, 4),), classes=("II", "VI"), has_patch_head=True, has_bag_head=False
    )
    viewer_state.update_style(shape=OverlayShape.GRID)
    viewer_state.update_result(viewer_state.slide, [spec])
    annotations = [Annotation("II", box(32, 64, 40, 70)), Annotation("VI", Point(32, 64))]
    viewer_state.show_annotations(viewer_state.slide, "annotations", annotations)
    return viewer_state


def assert_aligned(viewer_state):
    """Assert that each layer maps the corner of the patch at y 64, x 32 to the same world position."""
    corners = [(63.5, 31.5), (64 / PATCH_SIZE - 0.5, 32 / PATCH_SIZE - 0.5), (64, 32), (64, 32)]
    for layer, corner in zip(viewer_state.viewer.layers[:4], corners, strict=True):
        assert layer.data_to_world(corner) == pytest.approx((63.5 * MPP, 31.5 * MPP)), layer.name
        assert str(layer.units[-1]) == "micrometer"
    annotations = viewer_state.collect_annotations()
    assert [annotation.geometry.bounds for annotation in annotations] == [(32, 64, 40, 70), (32, 64, 32, 64)]


@pytest.mark.parametrize("attribute", TRANSFORMS)
def test_transform_changes_are_reverted(viewer_state, attribute):
    for layer in viewer_state.viewer.layers:
        setattr(layer, attribute, TRANSFORMS[attribute])
        assert_aligned(viewer_state)


def test_the_rotate_button_and_transform_mode_affect_only_unrelated_layers(viewer_state):
    unrelated_layer = viewer_state.viewer.add_image(np.zeros((8, 8)), units=("µm", "µm"))
    viewer_state.viewer.layers["Class"].data = viewer_state.viewer.layers["Class"].data.copy()
    rotate_layers(viewer_state.viewer)
    assert_aligned(viewer_state)
    assert unrelated_layer.affine.linear_matrix == pytest.approx(np.array([[0, -1], [1, 0]]))
    for layer in viewer_state.viewer.layers:
        layer.mode = "transform"
    assert [layer.mode for layer in viewer_state.viewer.layers] == [*["pan_zoom"] * 4, "transform"]
    viewer_state.viewer.layers["annotations"].mode = "add_polygon"
    assert viewer_state.viewer.layers["annotations"].mode == "add_polygon"


def test_a_slide_moved_before_the_viewer_state_exists_is_restored(slide):
    viewer = ViewerModel()
    (layer,) = viewer.open(slide, plugin=PLUGIN_NAME)
    layer.translate, layer.rotate = (150, 0), 90
    ViewerState(viewer)
    assert layer.data_to_world((10, 20)) == pytest.approx((10 * MPP, 20 * MPP))


def test_axes_are_fixed_only_while_the_slide_is_visible(tmp_path):
    viewer = create_viewer_state(write_vsi(tmp_path / "a.vsi", Stack([create_background(64, 128)] * 3))).viewer
    for change in (viewer.dims.roll, viewer.dims.transpose, lambda: setattr(viewer.dims, "ndisplay", 3)):
        change()
        assert viewer.dims.displayed == (1, 2)
    viewer.layers[0].visible = False
    viewer.dims.order, viewer.dims.ndisplay = (2, 0, 1), 3
    assert viewer.dims.displayed == (2, 0, 1)
    viewer.layers[0].visible = True
    assert viewer.dims.displayed == (1, 2)


def test_a_point_drawn_on_a_focal_plane_is_exported_on_that_plane(tmp_path):
    viewer_state = create_viewer_state(write_vsi(tmp_path / "a.vsi", Stack([create_background(64, 128)] * 3)))
    viewer_state.viewer.add_points([(2, 10, 20)], scale=viewer_state.viewer.layers[0].scale)
    assert [(annotation.plane, annotation.geometry) for annotation in viewer_state.collect_annotations()] == [
        (2, Point(20.5, 10.5))
    ]


def test_a_layer_in_nanometers_displaces_no_annotation(driver, slide):
    driver.open_project(slide.parent)
    # The center of the pixel at y 100, x 200.
    position = (100 * MPP * 1000, 200 * MPP * 1000)
    driver.viewer.add_points([position], units=("nm", "nm"))
    assert driver.panel.viewer_state.collect_annotations()[0].geometry == Point(200.5, 100.5)
    driver.show_page("Annotate")
    driver.press_keys("O")
    driver.viewer.reset_view()
    driver.viewer.scene.camera.center = position
    driver.process_events(0.1)
    driver.click(driver.canvas, driver.canvas.rect().center())
    assert driver.panel.project_state.annotation_store.annotations[0].geometry.distance(Point(200.5, 100.5)) < 2


def test_pressing_2_and_dragging_pans_and_a_later_annotation_is_saved_at_the_pointer(driver, slide):
    driver.open_project(slide.parent)
    driver.show_page("Predict")
    layer = driver.viewer.layers.selection.active = driver.viewer.layers[slide.name]
    center = driver.viewer.scene.camera.center
    driver.canvas.setFocus()
    driver.press_keys("2")
    driver.drag_on_slide((100, 100), (100, 120), (100, 140))
    assert driver.viewer.scene.camera.center != center
    driver.viewer.dims.transpose()
    driver.viewer.dims.ndisplay = 3
    driver.show_page("Annotate")
    driver.press_keys("O")
    driver.click_slide(100, 200)
    (saved,) = load_annotations(slide.parent / "thyroscope-project" / "annotations" / "unseen.geojson")
    y, x = layer.world_to_data(driver.viewer.cursor.position)
    assert saved.geometry.distance(Point(x + 0.5, y + 0.5)) < 0.02
    assert saved.geometry.distance(Point(200, 100)) < 1


def test_a_slide_opened_without_the_panel_is_locked(qtbot, slide):
    with closing(napari.Viewer(show=False)) as viewer:
        (layer,) = viewer.open(slide, plugin=PLUGIN_NAME)
        layer.translate = (150, 0)
        assert layer.data_to_world((10, 20)) == pytest.approx((10 * MPP, 20 * MPP))
