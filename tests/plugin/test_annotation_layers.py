"""Round trips of annotations through napari's Shapes and Points layers, without a window."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from napari.components import ViewerModel
from shapely import LineString, MultiPoint, MultiPolygon, Point, box

from tests.plugin.helpers import PLUGIN_NAME, create_viewer_state, get_visible_layer_names
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import REAL_DATA_DIRECTORY, create_background, needs_real_data, write_tiff
from thyroscope import Annotation, load_annotations, save_annotations
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.progress import run_job
from thyroscope.workflows.view import load_annotations_job, open_for_viewing

POLYGON_WITH_HOLES = box(0, 0, 90, 90).difference(
    shapely.union_all([box(10, 10, 20, 30), box(50, 50, 70, 60), box(30, 70, 35, 80)])
)
ANNOTATIONS = [
    Annotation("VI", POLYGON_WITH_HOLES, (213, 94, 0), "holes", plane=2),
    Annotation("유두암: grooves", MultiPolygon([box(100, 0, 110.25, 10), box(120, 0, 130, 10)]), (1, 2, 3)),
    Annotation(None, LineString([(5, 100), (50, 120), (60, 100)]), (255, 255, 0)),
    Annotation("II", MultiPoint([(3, 4), (90_000.37, 7)]), (0, 114, 178)),
    Annotation("II", Point(8, 9), (0, 0, 0), "point"),
]


def assert_annotations_equal(actual, expected, tolerance=0.011):
    assert [replace(annotation, geometry=None) for annotation in actual] == [
        replace(annotation, geometry=None) for annotation in expected
    ]
    for actual_annotation, expected_annotation in zip(actual, expected, strict=True):
        assert actual_annotation.geometry.normalize().equals_exact(expected_annotation.geometry.normalize(), tolerance)


def test_napari_open_and_save_preserve_classes_colors_holes_and_points(tmp_path):
    viewer = ViewerModel()
    viewer.open(save_annotations(ANNOTATIONS, tmp_path / "in.geojson"), plugin=PLUGIN_NAME)
    assert viewer.layers.save(str(tmp_path / "out.geojson"), plugin=PLUGIN_NAME) == [str(tmp_path / "out.geojson")]
    assert_annotations_equal(load_annotations(tmp_path / "out.geojson"), ANNOTATIONS)


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 2), max_size=25))
def test_polygons_with_holes_round_trip_and_are_triangulated_correctly(cells):
    holes = shapely.union_all([box(7 * x + 1, 7 * y + 1, 7 * x + 6, 7 * y + 6) for x, y in cells])
    annotation = Annotation("II", box(0, 0, 91, 91).difference(holes), (9, 9, 9))
    viewer_state = ViewerState(ViewerModel())
    viewer_state.show_annotations(None, "a", [annotation])
    assert_annotations_equal(viewer_state.collect_annotations(), [annotation])
    shape = viewer_state.viewer.layers[0]._data_view.shapes[0]
    triangles = shapely.polygons(shape._face_vertices[shape._face_triangles])
    assert shapely.area(triangles).sum() == pytest.approx(91**2 - 25 * len(set(cells)))


def test_shape_vertices_follow_the_qupath_pixel_convention(slide):
    viewer_state = create_viewer_state(slide)
    viewer_state.show_annotations(viewer_state.slide, "a", [Annotation("II", box(32, 64, 40, 70))])
    image, shapes = viewer_state.viewer.layers
    corners = [image.world_to_data(shapes.data_to_world(vertex)) for vertex in shapes.data[0]]
    assert [*np.min(corners, axis=0), *np.max(corners, axis=0)] == pytest.approx([63.5, 31.5, 69.5, 39.5])
    assert shapes.units == image.units


def test_shapes_drawn_in_a_new_layer_are_saved_in_level_0_pixels(slide):
    viewer_state = create_viewer_state(slide)
    corners = np.array([(10, 20), (10, 60), (30, 60), (30, 20)])
    viewer_state.viewer.add_shapes([corners] * 2, shape_type=["rectangle", "ellipse"], scale=(2, 2), translate=(5, 0))
    rectangle, ellipse = (annotation.geometry for annotation in viewer_state.collect_annotations())
    assert rectangle.bounds == ellipse.bounds == (80.5, 50.5, 240.5, 130.5)
    assert ellipse.area == pytest.approx(np.pi * 80 * 40, rel=1e-3)


def test_annotations_round_trip_to_their_scan_regions(tmp_path):
    viewer_state = create_viewer_state(
        write_vsi(
            tmp_path / "a.vsi", Stack([create_background(128, 192)]), Stack([create_background(256, 256)], mpp=0.25)
        )
    )
    annotations = [replace(ANNOTATIONS[0], region=1), replace(ANNOTATIONS[4], region=0)]
    outside = Annotation("II", Point(210, 5), region=0)
    events = []
    loaded = run_job(
        load_annotations_job(save_annotations([*annotations, outside], tmp_path / "a.geojson"), viewer_state.slide),
        events.append,
    )
    assert "outside the slide, and are not shown: 'II' at x 210, y 5" in str(events)
    viewer_state.show_annotations(viewer_state.slide, "a", loaded)
    assert_annotations_equal(viewer_state.collect_annotations(), annotations)
    second_region, shapes = viewer_state.viewer.layers[1:3]
    corners = [second_region.world_to_data(shapes.data_to_world(vertex)) for vertex in shapes.data[0]]
    assert np.min(corners, axis=0) == pytest.approx([-0.5, -0.5], abs=1e-3)


def test_switching_slides_keeps_each_slides_annotations_separate(slide, tmp_path):
    viewer_state = create_viewer_state(slide)
    viewer_state.show_annotations(viewer_state.slide, "a", ANNOTATIONS)
    viewer_state.open_slide(open_for_viewing(write_tiff(tmp_path / "other.tif", create_background(64, 64))))
    assert viewer_state.collect_annotations() == []
    assert get_visible_layer_names(viewer_state.viewer) == ["other.tif"]
    viewer_state.open_slide(open_for_viewing(slide, mpp=0.3))
    assert_annotations_equal(viewer_state.collect_annotations(), ANNOTATIONS)


@needs_real_data
@pytest.mark.parametrize("name", ["qupath-0.5", "ellipses-and-points", "all-shapes", "bare-list", "hole"])
def test_qupath_exports_round_trip(name):
    annotations = load_annotations(REAL_DATA_DIRECTORY / "annotations" / f"{name}.geojson")
    viewer_state = ViewerState(ViewerModel())
    viewer_state.show_annotations(None, name, annotations)
    annotations.sort(key=lambda annotation: "Point" in annotation.geometry.geom_type)
    expected = [replace(annotation, colour=annotation.colour or (0, 158, 115)) for annotation in annotations]
    # A Shapes layer has a cell's outline, without its nucleus.
    expected = [replace(annotation, nucleus=None) for annotation in expected]
    assert_annotations_equal(viewer_state.collect_annotations(), expected)
