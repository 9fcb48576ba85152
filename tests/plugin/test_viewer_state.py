"""Slide and result layers, on a viewer without a window."""

import dask.array as da
import numpy as np
import pytest
import tifffile
from napari.components import ViewerModel

import thyroscope
from tests.plugin.helpers import CELL_LAYERS, PLUGIN_NAME, RESULT_LAYERS, get_layer_names
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import PATCH_SIZE, corrupt_tile, create_background, draw_spots, write_tiff
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.plugin.layers.result_overlay import OverlayShape
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.progress import run_job
from thyroscope.workflows.predict import predict_job
from thyroscope.workflows.view import open_for_viewing


@pytest.fixture
def viewer_state(slide):
    viewer_state = ViewerState(ViewerModel())
    viewer_state.viewer.open(slide, plugin=PLUGIN_NAME)
    viewer_state.update_style(shape=OverlayShape.GRID, shows_nuclei=True)
    return viewer_state


def collect_partials(slide, model):
    """Predict `slide`, and return the job's `ResultSpec` followed by each `PartialResult`."""
    events = []
    run_job(predict_job(SlideInput(slide), model), events.append)
    return [event.partial for event in events if getattr(event, "partial", None)]


def test_reader_returns_a_lazy_pyramid_in_micrometers(tmp_path):
    viewer = ViewerModel()
    (layer,) = viewer.open(write_tiff(tmp_path / "a.tif", create_background(512, 4096), mpp=0.25), plugin=PLUGIN_NAME)
    assert [(type(level), level.shape[1]) for level in layer.data] == [
        (da.Array, width) for width in (4096, 2048, 1024)
    ]
    assert (list(layer.scale), str(layer.units[0])) == ([0.25, 0.25], "micrometer")


def test_each_overlay_pixel_spans_exactly_its_patch(viewer_state, slide, model):
    viewer_state.show_result(viewer_state.slide, thyroscope.predict(slide, model))
    image, *overlays = viewer_state.viewer.layers
    assert get_layer_names(viewer_state.viewer)[1:] == [*RESULT_LAYERS[1:], *CELL_LAYERS]
    for layer in overlays[:4]:
        corner = image.world_to_data(layer.data_to_world((4.5, 8.5)))
        assert corner == pytest.approx((5 * PATCH_SIZE - 0.5, 9 * PATCH_SIZE - 0.5))
        assert layer.units == image.units
    assert viewer_state.viewer.canvas.overlays.scale_bar.visible


def test_class_layer_and_summary_exclude_novel_patches_from_a_class(viewer_state, slide, spots, model):
    result = thyroscope.predict(slide, model)
    result.patches["novelty"] = 0.0
    result.patches.loc[result.patches["label"].eq("VI").idxmax(), "novelty"] = 2.0
    viewer_state.show_result(viewer_state.slide, result)
    expected = list(spots.values()).count("VI") - 1
    assert (viewer_state.viewer.layers["Class"].data == 1 + model.classes.index("VI")).sum() == expected
    assert f"VI Malignant: {expected}" in result.format_summary()


def test_layers_update_incrementally_and_are_marked_unfinished(viewer_state, slide, spots, model):
    spec, *partial_results = collect_partials(slide, model)
    viewer_state.update_result(viewer_state.slide, [spec])
    classes = viewer_state.viewer.layers["Class"].data
    assert not classes.any()
    viewer_state.update_result(viewer_state.slide, partial_results)
    assert {cell: model.classes[classes[cell] - 1] for cell in zip(*classes.nonzero(), strict=True)} == spots
    viewer_state.update_style(layer_name="Uncertainty")
    assert np.array_equal(np.isnan(viewer_state.viewer.layers["Uncertainty"].data), classes == 0)
    assert viewer_state.finished_result is None


@pytest.mark.parametrize("opens_with_panel", [True, False])
def test_result_is_not_displayed_after_the_slide_changes(viewer_state, slide, model, tmp_path, opens_with_panel):
    first_slide = viewer_state.slide
    spec, *partial_results = collect_partials(slide, model)
    viewer_state.update_result(first_slide, [spec])
    other_path = write_tiff(tmp_path / "other.tif", create_background(64, 64))
    if opens_with_panel:
        viewer_state.open_slide(open_for_viewing(other_path))
    else:
        viewer_state.viewer.open(other_path, plugin=PLUGIN_NAME)
    viewer_state.update_result(first_slide, partial_results)
    viewer_state.show_result(first_slide, thyroscope.predict(slide, model))
    assert get_layer_names(viewer_state.viewer) == (["other.tif"] if opens_with_panel else ["unseen.tif", "other.tif"])


def test_result_opens_its_slide_and_rejects_another(viewer_state, slide, model, tmp_path):
    result_path = thyroscope.predict(slide, model, out=tmp_path).path
    viewer_state.open_slide(open_for_viewing(None, result_path))
    assert get_layer_names(viewer_state.viewer) == [
        "unseen.tif",
        "Class",
        "Uncertainty",
        "Attention",
        "Novelty",
        *CELL_LAYERS,
    ]
    with pytest.raises(thyroscope.ThyroscopeError, match="not a result of"):
        open_for_viewing(write_tiff(tmp_path / "other.tif", create_background(64, 64)), result_path)


def test_result_of_a_corrupt_slide_shows_the_unreadable_area(viewer_state, slide, model, tmp_path):
    expected = tifffile.imread(slide)
    corrupt_tile(slide, 0)
    with pytest.warns(UserWarning, match="y 0, x 0.*shown black"):
        viewer_state.open_slide(open_for_viewing(slide, thyroscope.predict(slide, model, out=tmp_path).path))
    pixels = np.asarray(viewer_state.viewer.layers[0].data)
    assert pixels[:64, :64].max() == 0
    assert np.array_equal(pixels[128:], expected[128:])
    assert (
        viewer_state.result_overlay.heatmaps.legend[viewer_state.viewer.layers["Class"].data[1, 1] - 1][0]
        == "Could not be read"
    )


def test_without_a_patch_head_each_patch_shows_its_bags_class(viewer_state, slide, dataset, tmp_path):
    model = thyroscope.train(dataset, tmp_path / "model", arch="ad-mil", epochs=8, widths="16,32,32")
    viewer_state.update_result(viewer_state.slide, collect_partials(slide, model))
    classes = viewer_state.viewer.layers["Class"].data
    assert (classes[6, 1], classes[6, 2], classes[5, 9], classes[3, 3]) == (1, 1, 2, 0)


def test_scan_regions_are_laid_out_in_a_row_with_separate_overlays(viewer_state, model, tmp_path):
    coarse_region = draw_spots(create_background(128, 192), {(2, 2): "II"})
    fine_region = draw_spots(create_background(128, 128), {(3, 1): "VI"}).repeat(2, 0).repeat(2, 1)
    path = write_vsi(tmp_path / "a.vsi", Stack([coarse_region]), Stack([fine_region], mpp=0.25))
    viewer_state.open_slide(open_for_viewing(None, thyroscope.predict(path, model, out=tmp_path).path))
    layers = viewer_state.viewer.layers
    assert layers["a.vsi, region 0"].extent.world[1, 1] < layers["a.vsi, region 1"].extent.world[0, 1]
    for region, (center, label) in enumerate([((80, 80), "II"), ((224, 96), "VI")]):
        point = layers[f"a.vsi, region {region}"].data_to_world(center)
        classes = layers[f"Class, region {region}"]
        assert model.classes[classes.get_value(point, world=True) - 1] == label
        assert classes.world_to_data(point) % 1 == pytest.approx([0, 0], abs=0.02)
        viewer_state.viewer.scene.camera.center = point
        assert viewer_state.camera.get_view_center(viewer_state.slide) == pytest.approx(
            (region, center[0] + 0.5, center[1] + 0.5)
        )


def test_each_layer_shows_its_column_and_min_confidence_hides_uncertain_classes(viewer_state, slide, model):
    result = thyroscope.predict(slide, model)
    viewer_state.show_result(viewer_state.slide, result)
    patches = result.patches
    layers = viewer_state.viewer.layers
    cells = tuple((patches[["y", "x"]].to_numpy() // PATCH_SIZE).T)
    columns = {"Probability of VI": "p_VI", "Entropy": "entropy", "Embedding norm": "embedding_norm"}
    for name, column in columns.items():
        viewer_state.update_style(layer_name=name)
        assert [layer.name for layer in layers[1:] if layer.visible] == [name, *CELL_LAYERS]
        assert layers[name].data[cells] == pytest.approx(patches[column])
    low_brightness, high_brightness = layers["Embedding norm"].colormap.map([0, 1])[:, :3].sum(axis=1)
    assert low_brightness > high_brightness
    viewer_state.update_style(layer_name="Bag class")
    bag_cells = tuple((result.bags[["y", "x"]].to_numpy() // (4 * PATCH_SIZE)).T)
    assert [model.classes[code - 1] for code in layers["Bag class"].data[bag_cells]] == list(result.bags["label"])
    min_confidence = 1 - patches["uncertainty"].mean()
    viewer_state.update_style(layer_name="Class", min_confidence=min_confidence)
    assert list(layers["Class"].data[cells] > 0) == list(1 - patches["uncertainty"] >= min_confidence)
    assert 0 < np.count_nonzero(layers["Class"].data) < len(patches)
    viewer_state.update_style(is_hidden=True)
    assert not any(layer.visible for layer in layers[1:])
