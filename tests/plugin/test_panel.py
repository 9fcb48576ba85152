"""The panel in a real window, driven by the mouse and keyboard."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from napari.components import ViewerModel
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QScrollBar
from shapely import Point, box

import thyroscope
from tests.plugin.driver import list_job_threads
from tests.plugin.helpers import CELL_LAYERS, RESULT_LAYERS, get_layer_names, get_visible_layer_names
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import (
    PATCH_SIZE,
    REAL_DATA_DIRECTORY,
    create_background,
    draw_spots,
    needs_real_data,
    write_annotations,
    write_tiff,
)
from thyroscope import load_annotations, load_result
from thyroscope.plugin.launch import SWITCH_INTERVAL_SECONDS, dock_panel
from thyroscope.plugin.panel import Panel
from thyroscope.results.colors import NOVEL_COLOR
from thyroscope.results.result import ResultManifest


def start_prediction(driver, model, output_directory):
    driver.show_page("Predict", show_advanced=True)
    driver.select_path(driver.panel.predict_page.browse_model_button, model.path)
    driver.enter_text(driver.panel.predict_page.output_field, output_directory)
    driver.click(driver.panel.predict_page.predict_button)


def run_prediction(driver, model, output_directory):
    start_prediction(driver, model, output_directory)
    driver.wait_until_idle()


def wait_for_eta(driver):
    driver.wait_until(lambda: "left" in driver.panel.job_bar.stage_label.text())


def wait_for_progress(driver):
    """Wait until the panel has handled more of the running job's partial results."""
    progress_bar = driver.panel.job_bar.progress_bar
    initial_value = progress_bar.value()
    driver.wait_until(lambda: progress_bar.value() > initial_value)


def get_mask_bounds(mask):
    """Return the [top, left, bottom, right] of the true pixels, inclusive."""
    rows, columns = np.nonzero(mask)
    return [rows.min(), columns.min(), rows.max(), columns.max()]


def test_overlays_align_with_the_slide_at_every_pyramid_level(driver, model, tmp_path):
    # At half the model's pixel size, and with dimensions that are not multiples of any downsample.
    pixels = create_background(3001, 4003)
    top, left = 1984, 2944
    size = 2 * PATCH_SIZE
    pixels[top : top + size, left : left + size] = 190, 40, 60
    driver.open_slide(write_tiff(tmp_path / "marked.tif", pixels, mpp=0.25, downsamples=(2,)))
    panel = driver.panel
    viewer = driver.viewer
    assert viewer.canvas.overlays.scale_bar.visible
    run_prediction(driver, model, tmp_path / "results")
    assert "Error" not in driver.log_text
    assert panel.device_selector.name_label.text().startswith(("Device: CPU", "Device: CUDA", "Device: MPS"))
    assert get_layer_names(viewer) == ["marked.tif", *RESULT_LAYERS, *CELL_LAYERS]
    driver.show_page("Predict")
    driver.select_option(panel.predict_page.overlay_controls.shape_combo_box, "Grid outlines")
    assert get_visible_layer_names(viewer) == ["marked.tif", "Outlines", "Cell groups"]

    viewer.canvas.background_color_override = "white"
    # A solid square is novel, because the model was trained on disks.
    assert load_result(tmp_path / "results" / "marked").patches["novelty"].item() > 1
    levels = set()
    for zoom, layer_names in ((0.7, ["Uncertainty"]), (1.6, ["Attention"]), (4, ["Outlines"]), (20, ["Outlines"])):
        viewer.scene.camera.center, viewer.scene.camera.zoom = (top * 0.25 + 3, left * 0.25 + 3), zoom
        marker_bounds = get_mask_bounds(driver.capture_canvas("marked.tif")[..., 1] < 138)
        levels.add(viewer.layers[0].data_level)
        assert marker_bounds[2] - marker_bounds[0] == pytest.approx(
            size * 0.25 * zoom * panel.devicePixelRatio(), abs=2
        )
        for name in (*layer_names, "Class"):
            image = driver.capture_canvas(name)
            assert get_mask_bounds(image.min(axis=2) < 230) == pytest.approx(marker_bounds, abs=1), (name, zoom)
            color = image[(marker_bounds[0] + marker_bounds[2]) // 2, (marker_bounds[1] + marker_bounds[3]) // 2]
            assert (color.min() == 255) == (name == "Outlines")
        assert color == pytest.approx(255 * np.array(to_rgb(NOVEL_COLOR)), abs=2)
    assert len(levels) >= 3


def test_preview_updates_when_the_threshold_changes(driver, tmp_path):
    tile_page = driver.panel.tile_page
    pixels = create_background(512, 512)
    pixels[50:150, 50:150] = 60, 30, 120
    pixels[300:400, 300:400] = 170, 150, 200
    driver.open_slide(write_tiff(tmp_path / "a.tif", pixels))
    driver.show_page("Tile", show_advanced=True)
    driver.wait_until(lambda: "Keeps 2 of 4" in tile_page.preview.status_label.text())
    assert driver.viewer.layers["Threshold"].data.tolist() == [[1, 3], [3, 1]]
    tile_page.threshold_fields.cutoff_field.value = 50
    driver.wait_until(lambda: "Keeps 1 of 4" in tile_page.preview.status_label.text())
    driver.enter_text(tile_page.threshold_fields.min_stained_field, 50)
    driver.wait_until(
        lambda: "Keeps 0 of 4 patches, in 0 bags. Drops 100.00% of the stain" in tile_page.preview.status_label.text()
    )
    assert driver.viewer.layers["Threshold"].data.tolist() == [[2, 3], [3, 3]]
    driver.show_page("Train")
    assert len(driver.viewer.layers) == 1


def test_prediction_follows_the_view_and_cancel_leaves_the_result_unfinished(driver, large_slide, model, tmp_path):
    driver.open_slide(large_slide)
    start_prediction(driver, model, tmp_path / "results")
    wait_for_eta(driver)
    classes = driver.panel.viewer_state.result_overlay.heatmaps.class_codes[0]
    driver.wait_until(lambda: classes[100, 100])
    driver.viewer.scene.camera.center = 0, 0
    driver.wait_until(lambda: classes[0, 0])
    assert not driver.panel.predict_page.predict_button.isEnabled()
    driver.click_and_wait(driver.panel.job_bar.cancel_button)
    assert not list_job_threads()
    assert (classes > 0).mean() < 0.5
    assert "Canceled" in driver.log_text
    assert "Unfinished" in driver.panel.predict_page.summary_label.text()
    with pytest.raises(thyroscope.ThyroscopeError, match="unfinished"):
        thyroscope.load_result(next((tmp_path / "results").iterdir()))


def test_result_is_displayed_when_its_directory_is_locked(driver, slide, model, tmp_path):
    driver.open_slide(slide)
    with ResultManifest.claim_directory(tmp_path / "results" / slide.stem):
        start_prediction(driver, model, tmp_path / "results")
        driver.wait_until_idle()
    assert len(driver.panel.viewer_state.result_overlay.finished_result.patches) == 5
    assert "another job is writing this result" in driver.log_text


def test_removing_layers_or_switching_slides_during_prediction_adds_no_stale_layers(
    driver, large_slide, slide, model, tmp_path
):
    driver.open_slide(large_slide)
    start_prediction(driver, model, tmp_path / "results")
    wait_for_eta(driver)
    driver.viewer.layers.remove("Heat map")
    wait_for_progress(driver)
    driver.open_slide(slide)
    wait_for_progress(driver)
    assert driver.panel.job_bar.is_busy
    assert get_layer_names(driver.viewer) == ["unseen.tif"]
    driver.viewer.layers.clear()
    wait_for_progress(driver)
    driver.click_and_wait(driver.panel.job_bar.cancel_button)
    assert not driver.viewer.layers
    assert "Error" not in driver.log_text


def test_closing_the_panel_cancels_jobs_and_leaves_the_viewer_usable(driver, large_slide, slide, model):
    driver.open_slide(large_slide)
    start_prediction(driver, model, slide.parent / "results")
    wait_for_eta(driver)
    driver.panel.parent().destroyOnClose()
    driver.wait_until(lambda: not list_job_threads())
    driver.panel = None
    assert not (slide.parent / "results").joinpath("large", "result.json").exists()
    driver.viewer.layers.clear()
    driver.viewer.open(slide, plugin="napari-thyroscope")
    assert dock_panel(driver.viewer).viewer_state.slide.path == slide


CLOSE_DURING_PREDICTION_SCRIPT = """
import sys, napari
from pathlib import Path
from qtpy.QtCore import QTimer
from thyroscope.plugin.launch import dock_panel
from thyroscope.workflows.view import open_for_viewing

slide, model, output_directory = map(Path, sys.argv[1:])
panel = dock_panel(napari.Viewer())
panel.open_inputs(open_for_viewing(slide), model, None)
panel.predict_page.output_field.value = output_directory
panel.predict_page.predict_button.click()

def close_if_predicting():
    if "left" in panel.job_bar.stage_label.text():
        timer.stop()
        print("closing")
        panel.window().close()

timer = QTimer()
timer.timeout.connect(close_if_predicting)
timer.start(20)
napari.run()
"""


def test_closing_the_window_during_prediction_exits_cleanly(large_slide, model, tmp_path):
    command = [sys.executable, "-c", CLOSE_DURING_PREDICTION_SCRIPT, large_slide, model.path, tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (process.returncode, process.stdout.strip(), "Traceback" in process.stderr) == (0, "closing", False), (
        process.stderr
    )
    assert not list(tmp_path.rglob("result.json"))


def test_creating_a_panel_does_not_change_the_switch_interval(qtbot):
    sys.setswitchinterval(0.005)
    expected = sys.getswitchinterval()
    try:
        qtbot.addWidget(Panel(ViewerModel()))
        assert sys.getswitchinterval() == expected
    finally:
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)


def test_errors_are_shown_in_a_notification_and_the_log(driver, slide, model, tmp_path, monkeypatch):
    run_prediction(driver, model, tmp_path)
    assert "Open a slide first" in driver.log_text
    (tmp_path / "empty.svs").touch()
    driver.open_slide(tmp_path / "empty.svs")
    notification = driver.panel.window_layout.notification
    assert (notification.isVisible(), "empty.svs is empty" in notification.label.text()) == (True, True)
    assert not driver.panel.message_log.isVisible()
    driver.click(notification.close_button)
    driver.click(driver.panel.log_button)
    assert (notification.isVisible(), driver.panel.message_log.isVisible()) == (False, True)

    def raise_out_of_memory(*arguments):
        raise RuntimeError("CUDA out of memory")

    monkeypatch.setattr("thyroscope.models.backbone.TcsCnn.normalize_images", raise_out_of_memory)
    driver.open_slide(slide)
    driver.show_page("Predict")
    driver.click_and_wait(driver.panel.predict_page.predict_button)
    assert "CUDA out of memory" in driver.log_text
    assert driver.panel.predict_page.predict_button.isEnabled()
    driver.show_page("Annotate")
    driver.press_keys("O")
    driver.click_slide(16, 16)
    assert "Annotations are stored in a project" in driver.log_text


def test_missing_pixel_size_is_prompted_for_and_overwriting_needs_confirmation(driver, model, tmp_path):
    driver.open_slide(write_tiff(tmp_path / "a.tif", draw_spots(create_background(128, 128), {(1, 1): "II"}), mpp=None))
    run_prediction(driver, model, tmp_path / "results")
    driver.enter_pixel_size(0.5)
    driver.wait_until(lambda: "Predicted a.tif" in driver.log_text)
    driver.wait_until_idle()
    assert driver.viewer.layers["Class"].data.shape == (4, 4)
    driver.show_page("Slides", show_advanced=True)
    driver.enter_text(driver.panel.slides_page.mpp_field, 0.25)
    driver.wait_until(lambda: driver.panel.viewer_state.slide and driver.panel.viewer_state.slide.mpp == 0.25)
    driver.show_page("Predict")
    driver.click_and_wait(driver.panel.predict_page.predict_button)
    assert "Class" not in driver.viewer.layers
    driver.click_and_wait(driver.panel.job_bar.replace_button)
    assert driver.viewer.layers["Class"].data.shape == (2, 2)


def test_slider_and_wheel_select_focal_planes_under_the_same_overlay(driver, model, tmp_path):
    planes = [draw_spots(create_background(128, 128, 230 + 10 * z), {(1, 1): "II"}) for z in range(3)]
    driver.open_slide(write_vsi(tmp_path / "a.vsi", Stack(planes)))
    run_prediction(driver, model, tmp_path)
    (slider,) = (bar for bar in driver.viewer.window._qt_viewer.dims.findChildren(QScrollBar) if bar.isVisible())
    assert slider.value() == 1
    for key, gray in ((Qt.Key.Key_Home, 230), (Qt.Key.Key_End, 250)):
        QTest.keyClick(slider, key)
        image = driver.capture_canvas("a.vsi")
        assert image[len(image) // 2 + 40, image.shape[1] // 2 + 40].tolist() == [gray] * 3
        assert driver.capture_canvas("Class").max() > 100
    assert str(driver.viewer.layers.units[-1]) == "micrometer"
    zoom = driver.viewer.scene.camera.zoom
    driver.turn_wheel(1, Qt.KeyboardModifier.ControlModifier)
    assert (driver.panel.toolbar.plane_label.text(), driver.viewer.scene.camera.zoom) == ("Focal plane 2 of 3", zoom)


def test_annotations_are_imported_and_exported_and_overwriting_needs_confirmation(driver, slide):
    shapes = ("PTC", box(10, 10, 90, 60).difference(box(20, 20, 30, 30))), ("II", Point(900, 5))
    path = write_annotations(slide.with_suffix(".geojson"), *shapes)
    original_bytes = path.read_bytes()
    file_buttons = driver.panel.annotate_page.file_buttons
    driver.open_slide(slide)
    driver.show_page("Annotate", show_advanced=True)
    for button in (file_buttons.import_button, file_buttons.export_button):
        driver.select_path(button, path)
    assert "outside the slide: 'II' at x 900, y 5" in driver.log_text
    assert path.read_bytes() == original_bytes
    driver.click(driver.panel.loader.job_bar.replace_button)
    driver.wait_until(lambda: "Annotations saved: 2" in driver.log_text)
    assert [(annotation.label, annotation.geometry.area) for annotation in load_annotations(path)] == [
        ("PTC", 3900),
        ("II", 0),
    ]


def test_sample_opens_immediately_and_starts_the_demo_in_the_panel(driver, tmp_path, monkeypatch):
    monkeypatch.setattr("thyroscope.workflows.demo.run.user_cache_path", lambda name: tmp_path)
    driver.viewer.open_sample("napari-thyroscope", "demo")
    assert driver.panel.viewer_state.slide.path == tmp_path / "demo" / "unseen.ome.tif"
    driver.wait_until(lambda: "Drawing the cohort" in driver.panel.job_bar.stage_label.text())
    driver.click_and_wait(driver.panel.job_bar.cancel_button)


@needs_real_data
@pytest.mark.slow
def test_a_real_slide_is_predicted_from_the_panel(driver, model, tmp_path):
    driver.open_slide(REAL_DATA_DIRECTORY / "slides" / "cmu-1.svs")
    run_prediction(driver, model, tmp_path)
    is_predicted = driver.viewer.layers["Class"].data > 0
    # Dermis in the lower middle, whose collagen the detector may drop as blood, and background to its left.
    assert is_predicted[2400 // PATCH_SIZE : 2600 // PATCH_SIZE, 1000 // PATCH_SIZE : 1200 // PATCH_SIZE].any()
    assert not is_predicted[2500 // PATCH_SIZE, 200 // PATCH_SIZE]
    assert (tmp_path / "cmu-1" / "result.json").exists()
