"""Correcting nuclei and choosing the detector, in a real window."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.nuclei.fields import render_field
from tests.synthetic import write_tiff
from thyroscope.plugin.state.annotator import Tool
from thyroscope.workflows.project.corrections import CorrectionStore
from thyroscope.workflows.project.detector import get_detector_path
from thyroscope.workflows.project.project import Project


def load_saved_fields(project):
    store = CorrectionStore(Project(project.directory))
    store.reload()
    return store.list_fields()


def test_nuclei_are_corrected_by_clicks_and_fine_tune_a_detector(driver, tmp_path, monkeypatch):
    monkeypatch.setattr("thyroscope.workflows.project.adaptation.DEFAULT_DETECTOR_STEP_COUNT", 1)
    pixels, canvas = render_field()
    for name in ("a.tif", "b.tif"):
        write_tiff(tmp_path / name, pixels)
    driver.open_project(tmp_path)
    state = driver.panel.project_state
    selector = driver.panel.tile_page.detector_selector
    view = selector.correction_view
    double_click_callbacks = list(driver.viewer.mouse_double_click_callbacks)
    driver.show_page("Annotate")
    driver.click(driver.panel.annotate_page.tool_buttons[Tool.POINT])
    driver.show_page("Tile")
    driver.click(selector.correct_button)
    driver.click_slide(128, 300)
    assert "in no field" in driver.log_text
    driver.click_and_wait(view.add_button)
    (detected,) = load_saved_fields(state.project)
    assert len(detected.nuclei) == pytest.approx(len(canvas.centers), rel=0.15)
    assert (detected.is_confirmed, driver.needs_scrolling()) == (False, False)

    removed = detected.nuclei[0].geometry.centroid
    driver.click_slide(removed.y, removed.x)
    driver.click_slide(128, 300)
    driver.click_slide(60, 300)
    driver.press_keys("Ctrl+Z", "C")
    driver.drag_on_slide((200, 300), (200, 310), (200, 320))
    (field,) = load_saved_fields(state.project)
    assert (field.is_confirmed, field.nuclei[:-1]) == (True, detected.nuclei[1:])
    assert field.nuclei[-1].geometry.coords[0] == pytest.approx((300, 128), abs=1)
    assert state.annotation_store.annotations == ()

    driver.open_next_slide()
    driver.wait_until_idle()
    assert not view.delete_button.isEnabled()
    driver.click_item(view.field_list, view.field_list.model().index(0, 0))
    driver.wait_until_idle()
    driver.click(view.delete_button)
    assert (state.get_slide_name(), load_saved_fields(state.project)) == ("../a.tif", [])
    driver.click_and_wait(view.undo_button)
    image = driver.capture_canvas("Corrections")
    assert all((np.abs(image - color).max(axis=2) < 10).any() for color in ((0, 255, 102), (255, 238, 0)))

    driver.click_and_wait(view.fine_tune_button)
    assert "$ thyroscope train-detector" in driver.log_text
    assert get_detector_path(state.project) == state.project.directory / "detectors" / "detector-1"
    driver.show_page("Tile")
    assert selector.combo_box.currentText() == "detector-1 (1 field)"
    driver.select_option(selector.combo_box, "Shipped")
    assert get_detector_path(Project(state.project.directory)) is None

    assert "Corrections" not in driver.viewer.layers
    assert driver.viewer.mouse_double_click_callbacks == double_click_callbacks
    driver.show_page("Annotate")
    driver.click(driver.panel.annotate_page.tool_buttons[Tool.POINT])
    driver.click_slide(60, 200)
    assert (len(state.annotation_store.annotations), load_saved_fields(state.project)) == (1, [field])


def test_format_1_project_drops_blood_only_when_asked_and_never_with_the_papers_rule(driver, tmp_path):
    driver.open_project(shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "lab"))
    project, page = driver.panel.project_state.project, driver.panel.tile_page
    checkbox = page.drop_blood_checkbox
    driver.show_page("Tile", show_advanced=True)
    page.threshold_fields.cutoff_field.value = 75
    assert (checkbox.value, project.settings.tiling.drops_blood) == (False, None)
    driver.click(checkbox)
    page.threshold_fields.cutoff_field.value = 80
    assert (checkbox.value, project.settings.tiling.drops_blood) == (True, True)
    driver.select_option(page.threshold_fields.recipe_field, "Fixed gray level (paper)")
    assert (checkbox.value, checkbox.enabled, project.settings.tiling.drops_blood) == (False, False, None)
