"""Project workflows in a real window, driven by the mouse and keyboard."""

import math
import shlex
from itertools import islice

import napari
import pandas as pd
import pytest
import shapely
from qtpy.QtWidgets import QApplication
from typer.testing import CliRunner

from tests.plugin.driver import WINDOW_SIZE, PanelDriver
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, render_cell, write_annotations, write_tiff
from thyroscope import load_annotations, load_dataset, load_model
from thyroscope.cli.app import app
from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.models.config import TrainConfig
from thyroscope.plugin.state.project import PageName
from thyroscope.reports.plots import create_plots
from thyroscope.workflows.project.presets import Preset

KEYS_BY_CLASS = {"II": "2", "VI": "6"}
# The (row, column) of each stained patch. The first four are in the same bag.
STAINED_CELLS = [(0, 0), (0, 2), (2, 1), (3, 3), (1, 5), (5, 5), (6, 1)]


def get_patch_center(cell):
    """Return the level-0 (y, x) of the center of the patch at (row, column) `cell`."""
    return tuple((index + 0.5) * PATCH_SIZE for index in cell)


def get_slide_class(filename):
    """Return VI for an odd-numbered slide such as "case 3.tif", and II otherwise."""
    return "VI" if int(filename[-5]) % 2 else "II"


def get_metrics(results_view):
    items = map(results_view.table.topLevelItem, range(results_view.table.topLevelItemCount()))
    return {item.text(0): item.text(1) for item in items}


def accept_patients_dialog(driver):
    dialog = QApplication.activeModalWidget()
    driver.click(dialog.rule_buttons["One patient per slide"])
    assert "Patients: 7." in dialog.preview_label.text()
    driver.click(dialog.apply_button)
    driver.activate_window()


def test_project_is_annotated_trained_reviewed_retrained_and_restored(driver, tmp_path, monkeypatch):
    # Figures are slow to render, and the report tests cover them.
    monkeypatch.setattr("thyroscope.workflows.evaluate.create_galleries", lambda *_: [])
    monkeypatch.setattr("thyroscope.workflows.evaluate.create_plots", lambda *args: islice(create_plots(*args), 4))
    for number in range(8):
        spots = dict.fromkeys(STAINED_CELLS, get_slide_class(f"{number}.tif"))
        write_tiff(
            tmp_path / f"case {number}.tif", draw_spots(create_background(8 * PATCH_SIZE, 8 * PATCH_SIZE), spots)
        )
    panel = driver.panel
    project_directory = tmp_path / "thyroscope-project"
    assert panel.next_action_button.text() == "Next: Open a folder of slides."
    driver.show_page("Slides", show_advanced=True)
    driver.enter_text(panel.slides_page.classes_field, "II,VI")
    driver.open_project(tmp_path)
    assert all(status.thumbnail.shape == (96, 96, 3) for status in panel.project_state.slide_statuses.values())
    driver.edit_table_cell(0, "patient", "=Hana")
    driver.show_page("Tile", show_advanced=True)
    driver.select_option(panel.tile_page.patch_size_field, "32")
    driver.click(panel.next_action_button)
    driver.press_keys("A")
    for number in range(8):
        driver.press_keys(KEYS_BY_CLASS[get_slide_class(f"{number}.tif")])
        driver.click_slide(*get_patch_center((1, 1)))
        driver.open_next_slide()
    assert [panel.annotate_page.class_buttons.buttons[name].text()[-3:] for name in KEYS_BY_CLASS] == ["(4)", "(4)"]

    # A narrow network trains faster. The Train page preserves the project's widths.
    panel.project_state.project.update_settings(training=TrainConfig.from_options(widths="16,32,32"))
    driver.show_page("Train", show_advanced=True)
    driver.wait_until_idle()
    assert panel.train_page.epochs_field.native.text() == "Automatic"
    preset_buttons = panel.train_page.preset_selector.buttons
    assert all(", about " in button.text() for button in preset_buttons.values())
    # There are too few labeled patches for a whole network.
    assert preset_buttons[Preset.QUICK].isChecked()
    driver.click(preset_buttons[Preset.STANDARD])
    driver.enter_text(panel.train_page.epochs_field, 4)
    driver.wait_until_idle()
    assert preset_buttons[Preset.STANDARD].isChecked()
    driver.click(panel.train_page.train_button)
    accept_patients_dialog(driver)
    driver.wait_until_idle()
    assert panel.train_page.curves.epochs
    results = panel.train_page.results_view
    assert (results.isVisible(), get_metrics(results)["Test patients"], get_metrics(results)["Test patches"]) == (
        True,
        "2",
        "8",
    )
    assert results.confusion_matrix.isVisible()
    driver.select_option(results.figure_combo_box, "ROC patch")
    assert results.svg_widget.renderer().isValid()
    assert not driver.needs_scrolling()
    table = pd.read_csv(project_directory / "cohort.csv")
    test_slides = set(table.loc[table["fold"] == "test", "slide"])
    assert (len(test_slides), table["patient"][0]) == (2, "'=Hana")

    driver.show_page("Review")
    driver.click_and_wait(panel.review_page.start_button)
    queue = panel.review_page.queue_view.queue
    assert (len(queue), test_slides & set(queue["slide"])) == (6 * 3, set())
    labels = [get_slide_class(slide) for slide in queue["slide"][1:]]
    driver.press_keys("S", "Return", "0", "Ctrl+Z", "Ctrl+Z", *(KEYS_BY_CLASS[label] for label in labels))
    assert list(load_overrides(project_directory / "cohort.answers.csv")["answer"]) == ["", *labels]
    driver.click_and_wait(panel.review_page.retrain_button)
    assert results.comparison_label.text().startswith("model-1 → model-2, on the same 2 test patients")
    assert (load_dataset(project_directory / "dataset").patches["label_source"] == "review").sum() == 17
    first_roles, second_roles = (
        load_model(project_directory / "models" / f"model-{number}").manifest.roles for number in (1, 2)
    )
    assert first_roles == second_roles
    command = [line for line in driver.log_text.splitlines() if line.startswith("$ thyroscope train")][-1]
    assert "already up to date" in CliRunner().invoke(app, shlex.split(command)[2:]).output

    driver.show_page("Predict")
    driver.click(panel.predict_page.predict_all_button)
    driver.show_page("Annotate")
    driver.open_next_slide()
    driver.press_keys("O", "0")
    driver.click_slide(*get_patch_center((7, 7)))
    driver.wait_until_idle()
    assert "Error" not in driver.log_text
    expected_annotations = panel.project_state.annotation_store.annotations
    expected_texts = get_metrics(results), panel.read_page.card.category_label.text()

    viewer = napari.Viewer()
    try:
        driver = PanelDriver(viewer)
        panel = driver.panel
        driver.open_project(tmp_path)
        assert panel.viewer_state.slide.path.name == "case 1.tif"
        assert panel.predict_page.model_combo_box.currentText() == "model-2"
        assert [
            (annotation.label, annotation.geometry) for annotation in panel.project_state.annotation_store.annotations
        ] == [(annotation.label, annotation.geometry) for annotation in expected_annotations]
        driver.show_page("Train")
        driver.wait_until(panel.train_page.results_button.isEnabled)
        assert (
            get_metrics(panel.train_page.results_view),
            panel.read_page.card.category_label.text(),
        ) == expected_texts
        assert viewer.layers["Class"].data[5, 5] > 0
        assert [panel.project_state.describe_slide_status(f"../case {number}.tif") for number in (0, 1)] == [
            "1 annotation, predicted",
            "2 annotations, predicted",
        ]
        assert panel.project_state.project.rows["../case 0.tif"]["patient"] == "=Hana"
        assert panel.tile_page.patch_size_field.value == 32
        for theme in ("light", "dark"):
            viewer.theme = theme
            for page_name in PageName:
                driver.show_page(page_name)
                assert not driver.needs_scrolling(), page_name
        assert (driver.window.width(), driver.window.height()) == WINDOW_SIZE
    finally:
        viewer.close()


def test_each_tool_saves_immediately_and_the_imported_file_is_unchanged(driver, slide):
    imported_path = write_annotations(slide.with_suffix(".geojson"), (None, shapely.box(200, 10, 260, 40)))
    original_bytes = imported_path.read_bytes()
    saved_path = slide.parent / "thyroscope-project" / "annotations" / "unseen.geojson"

    def load_last_annotation():
        return load_annotations(saved_path)[-1].label, load_annotations(saved_path)[-1].geometry

    driver.open_project(slide.parent)
    driver.show_page("Annotate")
    driver.press_keys("P", "6")
    for vertex in ((100, 100), (100, 160), (90, 90), (140, 160)):
        driver.click_slide(*vertex)
        if vertex == (90, 90):
            driver.press_keys("Ctrl+Z")
    driver.press_keys("Return")
    assert load_last_annotation()[0] == "VI"
    assert (
        shapely.hausdorff_distance(load_last_annotation()[1], shapely.Polygon([(100, 100), (160, 100), (160, 140)])) < 1
    )

    driver.press_keys("B", "2")
    camera = driver.viewer.scene.camera
    width = 30 / camera.zoom / 0.5
    initial_center = camera.center
    driver.drag_on_slide((200, 120), (200, 150), (200, 180))
    driver.drag_on_slide((200, 180), (200, 200), (200, 220))
    assert (len(load_annotations(saved_path)), camera.center) == (3, initial_center)
    assert load_last_annotation()[1].area == pytest.approx(100 * width + math.pi * width**2 / 4, rel=0.05)

    driver.press_keys("G", "4")
    driver.click_slide(*get_patch_center((5, 9)))
    driver.wait_until_idle()
    assert load_last_annotation()[1].contains(shapely.Point(get_patch_center((5, 9))[::-1]).buffer(PATCH_SIZE // 3))
    assert load_last_annotation()[1].area < 1.5 * PATCH_SIZE**2
    driver.click_slide(*get_patch_center((3, 8)))
    driver.wait_until_idle()
    assert "no cells under the pointer" in driver.log_text

    driver.press_keys("R", "0")
    driver.click_slide(20, 220)
    relabeled = load_annotations(saved_path)[0]
    assert (relabeled.label, relabeled.geometry) == ("Ignore", shapely.box(200, 10, 260, 40))
    driver.press_keys("E")
    driver.click_slide(110, 150)
    assert [annotation.label for annotation in load_annotations(saved_path)] == ["Ignore", "II", "IV"]
    driver.press_keys("Ctrl+Z", "Ctrl+Z", "Ctrl+Shift+Z")
    assert [annotation.label for annotation in load_annotations(saved_path)] == ["Ignore", "VI", "II", "IV"]
    driver.drag_on_slide((60, 60), (60, 80), (60, 100))
    assert camera.center != initial_center
    assert imported_path.read_bytes() == original_bytes
    assert (abs(driver.capture_canvas("Annotations") - (213, 94, 0)).max(axis=2) < 20).sum() > 300
    driver.press_keys("H")
    assert not driver.viewer.layers["Annotations"].visible


def test_curation_drops_and_relabels_patches_and_whole_bags(driver, slide):
    (slide.parent / "cohort.csv").write_text(f"File;Patient;label\n{slide.name};A;PTC")
    panel = driver.panel
    view = driver.panel.tile_page.curation_view
    driver.show_page("Slides", show_advanced=True)
    driver.enter_text(panel.slides_page.aliases_field, "PTC = VI; File=slide")
    driver.open_project(slide.parent)
    driver.show_page("Tile", show_advanced=True)
    driver.select_option(panel.tile_page.patch_size_field, "32")
    driver.click_and_wait(panel.tile_page.curate_button)
    assert view.group_combo_box.currentText() == "VI (5)"
    driver.press_keys("Delete", "2", "Right", "W", "4")
    driver.show_page("Tile")
    driver.click_and_wait(panel.tile_page.build_button)
    patches = load_dataset(slide.parent / "thyroscope-project" / "dataset").patches
    assert list(patches["label"].fillna("")) == ["", "II", "IV", "IV", "VI"]
    assert "I: 0, II: 1, IV: 2, VI: 1, none: 1" in panel.tile_page.summary_label.text()


def test_hover_text_grad_cam_and_inspector_show_the_result(driver, slide, spots, model):
    panel = driver.panel
    viewer = driver.viewer
    predict_page = panel.predict_page
    driver.open_slide(slide)
    driver.show_page("Predict", show_advanced=True)
    driver.select_path(predict_page.browse_model_button, model.path)
    driver.enter_text(predict_page.output_field, "")
    driver.click_and_wait(predict_page.predict_button)
    driver.show_page("Predict")
    hover_text = panel.window_layout.hover_text
    patch = panel.viewer_state.result_overlay.finished_result.patches.query("y == 32 and x == 64").iloc[0]
    driver.send_mouse_event("hover", *get_patch_center((1, 2)))
    for expected_text in ("VI Malignant", f"VI {patch['p_VI']:.0%}", f"Attention {patch['attention']:.0%}"):
        assert expected_text in hover_text.text()
    driver.send_mouse_event("hover", *get_patch_center((3, 3)))
    assert not hover_text.isVisible()

    driver.select_option(predict_page.overlay_controls.layer_combo_box, "Grad-CAM")
    driver.wait_until(lambda: len(panel.viewer_state.result_overlay.grad_cams) == len(spots))
    alpha = viewer.layers["Grad-CAM"].data[0][:, :][PATCH_SIZE // 2 :: PATCH_SIZE, PATCH_SIZE // 2 :: PATCH_SIZE, 3]
    assert set(zip(*alpha.nonzero(), strict=True)) == set(spots)

    driver.click_slide(*get_patch_center((1, 2)))
    driver.wait_until(predict_page.inspector_view.isVisible)
    center_color = predict_page.inspector_view.patch_image.pixmap().toImage().pixelColor(100, 100).getRgb()[:3]
    assert center_color == pytest.approx(render_cell("VI")[0][15:17, 15:17].mean(axis=(0, 1)), abs=8)
    assert not any(
        label.pixmap().isNull()
        for label in (predict_page.inspector_view.grad_cam_image, predict_page.inspector_view.attention_image)
    )
    assert not driver.needs_scrolling()
    driver.press_keys("Esc")
    assert predict_page.isVisible()


def test_blind_reading_hides_a_specimen_until_its_category_is_recorded(driver, slide, model, tmp_path):
    write_tiff(tmp_path / "second.tif", draw_spots(create_background(64, 64), {(1, 1): "II"}))
    write_tiff(tmp_path / "third.tif", draw_spots(create_background(64, 64), {(0, 1): "VI"}))
    (tmp_path / "cohort.csv").write_text("slide,patient,specimen\nunseen.tif,A,1\nsecond.tif,A,1\nthird.tif,A,2")
    panel = driver.panel
    view = driver.panel.worklist_view

    def get_column_texts(column_index):
        return [
            view.specimen_list.topLevelItem(row).text(column_index)
            for row in range(view.specimen_list.topLevelItemCount())
        ]

    driver.start_blind_reading(tmp_path, model.path)
    driver.click_and_wait(panel.predict_page.predict_button)
    assert panel.read_page.card.category_label.text().startswith("Blind reading")
    driver.show_page("Predict")
    driver.click_and_wait(panel.predict_page.predict_all_button)
    driver.click_and_wait(panel.toolbar.worklist_button)
    assert (get_column_texts(2), panel.viewer_state.result_overlay) == (["Hidden"] * 2, None)
    driver.select_option(view.category_combo_box, "V Suspicious for malignancy")
    driver.click_and_wait(view.record_button)
    assert [get_column_texts(column) for column in (1, 2, 3)] == [
        ["2\nA", "1\nA"],
        ["Hidden", "Needs review"],
        ["Not signed", "Not signed\nRecorded V"],
    ]
    assert "Class" in driver.viewer.layers
    driver.click_item(view.specimen_list, view.specimen_list.model().index(0, 1))
    driver.wait_until_idle()
    assert (panel.viewer_state.slide.path.name, panel.viewer_state.result_overlay) == ("third.tif", None)
    driver.select_path(view.agreement_button, tmp_path / "agreement.csv")
    assert pd.read_csv(tmp_path / "agreement.csv").iloc[:, :4].to_numpy().tolist() == [["A", 1, "V", "needs review"]]

    driver.click_and_wait(view.blind_checkbox)
    driver.show_page("Predict")
    driver.select_path(panel.predict_page.export_button, tmp_path / "for qupath.geojson")
    driver.wait_until_idle()
    assert len(load_annotations(tmp_path / "for qupath.geojson", include_predictions=True)) == 2


def test_predicting_all_slides_explains_how_to_replace_the_result_of_a_rescanned_slide(driver, model, tmp_path):
    slide_path = write_tiff(tmp_path / "a.tif", draw_spots(create_background(64, 64), {(1, 1): "II"}))
    page = driver.panel.predict_page
    driver.open_project(tmp_path)
    driver.show_page("Predict")
    driver.select_path(page.browse_model_button, model.path)
    driver.click_and_wait(page.predict_all_button)
    write_tiff(slide_path, draw_spots(create_background(64, 64), {(2, 2): "VI"}))
    driver.click_and_wait(page.predict_all_button)
    assert "replace it with the Predict button, with that slide open" in driver.log_text
