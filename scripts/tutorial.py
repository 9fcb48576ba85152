"""Follow docs/tutorial.md in a real window, and save its screenshots: python -m scripts.tutorial"""

import os
import sys
import tempfile
from pathlib import Path

import shapely
from qtpy.QtWidgets import QApplication

from tests.plugin.driver import PanelDriver
from thyroscope.plugin.launch import open_window
from thyroscope.progress import run_job
from thyroscope.synthetic.smears import draw_smear
from thyroscope.workflows.demo.run import list_practice_smears, practice_job
from thyroscope.workflows.project.presets import Preset

SCREENSHOT_DIRECTORY = Path(__file__).parents[1] / "docs" / "tutorial"
KEYS_BY_CLASS = {"I": "1", "II": "2", "VI": "6"}


def save_screenshot(driver, name):
    driver.process_events(1)
    driver.panel.window_layout.notification.hide()  # Some messages contain local paths.
    driver.window.grab().save(str(SCREENSHOT_DIRECTORY / f"{name}.jpg"), quality=80)
    print(name, "needs scrolling" * driver.needs_scrolling(), flush=True)


def get_true_groups(name):
    """Return the ground-truth (class, outline) of each cell group on the practice slide `name`."""
    groups = draw_smear(*list_practice_smears()[Path(name).name]).groups
    return [(label, outline.convex_hull) for label, outline in groups]


def annotate_slides(driver):
    driver.show_page("Annotate")
    for slide_index in range(len(list_practice_smears())):
        for label, outline in get_true_groups(driver.panel.project_state.get_slide_name())[:4]:
            # Blood is not a cell group, so it needs a polygon.
            is_blood = label == "I"
            driver.press_keys("P" if is_blood else "G", KEYS_BY_CLASS[label])
            for x, y in outline.simplify(15).exterior.coords[:-1] if is_blood else outline.centroid.coords:
                driver.click_slide(y, x)
            driver.press_keys("Return")
            driver.wait_until_idle()
        if slide_index == 1:
            save_screenshot(driver, "annotate")
        driver.open_next_slide()


def review_patches(driver):
    view = driver.panel.review_page.queue_view
    driver.show_page("Review")
    driver.click_and_wait(driver.panel.review_page.start_button, timeout=600)
    driver.press_keys("F")
    driver.wait_until_idle()
    save_screenshot(driver, "review")
    while driver.panel.navigator.open_views:
        patch = view.queue.iloc[view.queue_position]
        patch_box = shapely.box(patch["x"], patch["y"], patch["x"] + patch["size"], patch["y"] + patch["size"])
        labels = [label for label, outline in get_true_groups(patch["slide"]) if outline.intersects(patch_box)]
        driver.press_keys(KEYS_BY_CLASS[labels[0]] if labels else "S")


def inspect_predictions(driver):
    page = driver.panel.predict_page
    driver.open_next_slide()
    driver.show_page("Predict")
    driver.click_and_wait(page.predict_all_button, timeout=600)
    driver.select_option(page.overlay_controls.layer_combo_box, "Uncertainty")
    _, outline = get_true_groups(driver.panel.project_state.get_slide_name())[0]
    driver.click_slide(outline.centroid.y, outline.centroid.x)
    driver.wait_until_idle()
    driver.send_mouse_event("hover", outline.centroid.y, outline.centroid.x)
    save_screenshot(driver, "inspect")
    driver.show_page("Predict")
    driver.select_option(page.overlay_controls.layer_combo_box, "Class")


def read_and_sign(driver):
    worklist = driver.panel.worklist_view
    driver.click_and_wait(driver.panel.toolbar.worklist_button)
    driver.click_item(worklist.specimen_list, worklist.specimen_list.model().index(0, 1))
    driver.wait_until_idle()
    save_screenshot(driver, "worklist")
    driver.click_and_wait(worklist.read_button)
    assert "malignant" in driver.panel.project_state.get_slide_name()
    driver.press_keys("Right", "P", "Right", "P", "F")
    driver.wait_until_idle()
    save_screenshot(driver, "read")
    driver.sign_case("First reader", "VI", "Crowded groups with enlarged, oval nuclei.")
    save_screenshot(driver, "sign")


def run_tutorial(driver, slide_directory):
    panel = driver.panel
    driver.open_project(slide_directory)
    for row, name in enumerate(list_practice_smears()):
        driver.edit_table_cell(row, "label", "II" if "benign" in name else "VI")
    driver.click_item(panel.slides_page.table, panel.slides_page.table.get_cell_index(0, "slide"))
    driver.wait_until_idle()
    save_screenshot(driver, "slides")
    annotate_slides(driver)
    driver.show_page("Tile")
    driver.click(panel.tile_page.curate_button)
    dialog = QApplication.activeModalWidget()
    driver.click(next(iter(dialog.rule_buttons.values())))
    driver.click(dialog.apply_button)
    driver.activate_window()
    driver.wait_until_idle()
    group_combo_box = panel.tile_page.curation_view.group_combo_box
    driver.select_option(group_combo_box, group_combo_box.itemText(3))
    save_screenshot(driver, "curate")
    driver.show_page("Tile")
    driver.process_events(1)
    driver.wait_until_idle()
    save_screenshot(driver, "tile")
    driver.show_page("Train")
    driver.wait_until_idle()
    driver.click(panel.train_page.preset_selector.buttons[Preset.QUICK])
    driver.click_and_wait(panel.train_page.train_button, timeout=1200)
    save_screenshot(driver, "train")
    inspect_predictions(driver)
    read_and_sign(driver)
    review_patches(driver)
    driver.click_and_wait(panel.review_page.retrain_button, timeout=1200)
    save_screenshot(driver, "retrain")
    print(driver.log_text)


def main():
    os.environ["NAPARI_CONFIG"] = ""
    SCREENSHOT_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        os.environ["XDG_CONFIG_HOME"] = temporary_directory
        viewer, _ = open_window()
        driver = PanelDriver(viewer)
        parent_directory = Path(sys.argv[1] if sys.argv[1:] else temporary_directory)
        run_tutorial(driver, run_job(practice_job(parent_directory / "practice")))
        viewer.close()


if __name__ == "__main__":
    main()
