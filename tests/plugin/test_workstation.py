"""Reading a case in Thyroscope's own window, from the start page to the signed report."""

import napari
import numpy as np
import pytest
import shapely
from pypdf import PdfReader
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QDockWidget, QToolBar

from tests.plugin.driver import WINDOW_SIZE, PanelDriver
from tests.reading.grid_case import write_grid_project
from thyroscope import load_annotations
from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.plugin.widgets.annotation_list import NOTE_COLUMN
from thyroscope.workflows.preferences import add_recent_project, load_preferences
from thyroscope.workflows.project.readings import load_readings


@pytest.fixture
def grid(tmp_path):
    case = write_grid_project(tmp_path)
    case.result.save(tmp_path / "result")
    yield case
    case.slide.close()


def open_result(driver, tmp_path):
    driver.panel.loader.open_slide(None, result_path=tmp_path / "result")
    driver.wait_until_idle()
    driver.show_page("Read")


def list_visible_docks(driver):
    return {dock.objectName() for dock in driver.window.findChildren(QDockWidget) if dock.isVisible()}


def get_row_texts(view, row):
    return [view.model().index(row, column).data() for column in range(view.model().columnCount())]


def test_a_case_is_read_corrected_signed_and_restored(driver, grid, tmp_path):
    panel, toolbar, layout = driver.panel, driver.panel.toolbar, driver.panel.window_layout
    page, state, viewer_state = panel.read_page, panel.reading_state, panel.viewer_state
    add_recent_project(grid.project.directory)
    layout.use_workstation_layout()
    driver.wait_until_idle()
    assert driver.canvas.width() >= 0.7 * WINDOW_SIZE[0]
    driver.click_item(layout.start_page.project_list, layout.start_page.project_list.model().index(0))
    driver.wait_until_idle()
    assert not layout.start_page.isVisible()
    open_result(driver, tmp_path)
    assert page.card.category_label.text() == "Needs review"
    assert [bar[:2] for bar in page.card.probability_bars.bars][2] == ("II Benign", 0.97)

    driver.click_link(next(label for label in page.card.reason_labels if "are VI" in label.text()))
    table = page.gallery_pane.table
    assert (state.selected_row, page.gallery_pane.count_label.text()) == (2, "1 of 1 seen")
    assert table.find_index(2).data() == "VI Malignant, 97%\n12 nuclei · Group 2"
    assert viewer_state.camera.get_view_center(viewer_state.slide) == pytest.approx((0, 124, 1136))
    assert toolbar.magnification_label.text() == "40×"
    driver.select_option(page.gallery_pane.filter_combo_box, "All findings")
    driver.press_keys("F", "P", "Right")
    assert viewer_state.camera.get_view_center(viewer_state.slide) == pytest.approx((0, 624, 636))
    assert viewer_state.sketches["finding"].geometry.contains(grid.result.groups["geometry"][4])

    def grab_tile_center():
        driver.wait_until_idle()
        tile = table.visualRect(table.find_index(4))
        return table.viewport().grab(tile.adjusted(30, 40, -30, -70)).toImage()

    selected_tile = grab_tile_center()
    driver.press_keys("Esc")
    assert grab_tile_center() == selected_tile
    driver.press_keys("6")
    assert "Select a cell group first" in layout.notification.label.text()
    driver.click_slide(624, 636)
    driver.press_keys("3")
    assert "No class has the key 3" in driver.log_text
    driver.press_keys("2", "6", "Ctrl+Z", "A")
    assert load_overrides(grid.project.overrides_path)[["y", "x", "answer"]].to_numpy().tolist() == [[512, 512, "II"]]
    assert "Adequate: 6 groups (1 override)" in page.card.adequacy_label.text()
    driver.select_menu_action(page.inspector.tag_button.tag_menu, "Grooves")
    driver.activate_window()
    assert [section.title for section in table.sections][-1] == "Grooves"
    driver.wait_until(lambda: state.reading.coverage.masks[0][624 // 3, 636 // 3])

    view = page.sign_off_view
    driver.click(page.sign_button)
    assert not any(button.isChecked() for button in view.category_buttons.values())
    driver.type_text(view.comment_field, "Half a thought, 2 of H")
    driver.open_next_slide()
    driver.wait_until_idle()
    assert view.comment_field.toPlainText() == ""
    open_result(driver, tmp_path)
    assert view.comment_field.toPlainText() == "Half a thought, 2 of H"
    assert state.reading.findings.query("is_seen and is_flagged and is_pinned").index.tolist() == [2]
    assert state.reading.coverage.masks[0][624 // 3, 636 // 3]
    driver.sign_case("Reader A", "V", "Grooves")
    assert (view.sign_button.text(), load_preferences().reader) == ("Sign amendment", "Reader A")
    assert load_readings(grid.project)["../b.tif"].category == "V"
    driver.select_path(view.export_button, tmp_path / "report")
    driver.wait_until_idle()
    assert "V Suspicious for malignancy" in PdfReader(tmp_path / "report.pdf").pages[0].extract_text()
    assert not view.changes_label.isVisible()
    driver.click(toolbar.pin_button)
    assert view.changes_label.isVisible()

    worklist = panel.worklist_view
    for theme in ("light", "dark"):
        driver.viewer.theme = theme
        for open_screen in (page.sign_button.click, toolbar.worklist_button.click, lambda: driver.show_page("Read")):
            open_screen()
            driver.wait_until_idle()
            assert not driver.needs_scrolling()
    assert (driver.window.width(), driver.window.height()) == WINDOW_SIZE
    driver.click_and_wait(toolbar.worklist_button)
    driver.select_option(worklist.status_combo_box, "Signed")
    items = map(worklist.specimen_list.topLevelItem, range(2))
    (item,) = (item for item in items if not item.isHidden())
    assert (item.text(1), item.text(3), item.icon(1).isNull()) == ("S1\nP1", "Signed\nBethesda V", False)


def test_navigation_works_in_a_users_napari_and_leaves_its_layout(qtbot, grid, tmp_path):
    viewer = napari.Viewer()
    try:
        driver = PanelDriver(viewer)
        toolbar, layout, state = driver.panel.toolbar, driver.panel.window_layout, driver.panel.viewer_state
        docks = list_visible_docks(driver)
        open_result(driver, tmp_path)
        assert (list_visible_docks(driver), driver.window.findChildren(QToolBar)) == (docks, [])
        assert {"layer list", "layer controls"} < docks

        driver.click(toolbar.magnification_buttons[20])
        assert state.camera.get_screen_pixel_size(0) == pytest.approx(1)
        overview = layout.overview_map
        driver.click(overview, QPoint(overview.width() // 2, overview.height() // 5))
        center = state.camera.get_view_center(state.slide)
        assert center == pytest.approx((0, 1536 / 5, 1536 / 2), abs=10)
        driver.press_keys("Shift+R")
        driver.drag_on_slide(center[1:], (center.y + 10, center.x + 10), (center.y + 90, center.x + 120))
        assert float(state.sketches["ruler"].text.removesuffix(" µm")) == pytest.approx(75, abs=1)
        assert state.camera.get_view_center(state.slide) == center

        driver.click_and_wait(toolbar.compare_button)
        second_state = layout.comparison_pane.viewer_state
        driver.select_path(layout.comparison_pane.open_button, tmp_path / "c.tif")
        driver.wait_until_idle()
        assert (second_state.slide.path.name, state.slide.path.name) == ("c.tif", "a.tif")
        driver.press_keys("Ctrl+2")
        assert second_state.camera.get_magnification() == pytest.approx(10)

        driver.click(toolbar.gallery_button)
        layout.gallery_pane.parent().destroyOnClose()
        driver.process_events()
        driver.click(toolbar.gallery_button)
        assert layout.gallery_pane.isVisible()
        driver.panel.parent().destroyOnClose()
        driver.process_events()
        assert list_visible_docks(driver) == {"layer list", "layer controls"}
        assert not overview.isVisible()
    finally:
        viewer.close()


def test_annotations_are_moved_reshaped_tagged_and_undone_after_a_change_of_slide(driver, grid, tmp_path):
    page = driver.panel.annotate_page
    driver.open_project(tmp_path)
    open_result(driver, tmp_path)
    driver.show_page("Annotate")
    driver.viewer.scene.camera.update({"center": (75, 75), "zoom": 2})

    def assert_geometry(expected):
        (annotation,) = load_annotations(grid.project.directory / "annotations" / "a.geojson")
        assert shapely.hausdorff_distance(annotation.geometry, expected) < 2.5
        return annotation

    driver.press_keys("P", "2")
    for vertex in ((50, 50), (50, 135), (200, 135), (200, 50)):
        driver.click_slide(*vertex)
    driver.press_keys("Return", "S")
    class_text, area_text, nucleus_text, _ = get_row_texts(page.annotation_list, 0)
    assert (class_text, nucleus_text) == ("II", "6")
    assert float(area_text.split()[0].replace(",", "")) == pytest.approx(85 * 150 / 4, rel=0.03)

    driver.click_slide(120, 90)
    driver.drag_on_slide((120, 90), (120, 110), (120, 140))
    assert_geometry(shapely.box(100, 50, 185, 200))
    driver.drag_on_slide((200, 185), (210, 195), (240, 215))
    driver.drag_on_slide((125, 100), (125, 80), (125, 60))
    reshaped = shapely.Polygon([(100, 50), (185, 50), (215, 240), (100, 200), (60, 125)])
    assert_geometry(reshaped)
    assert driver.viewer.scene.camera.center[-2:] == pytest.approx((75, 75))
    driver.press_keys("6")
    driver.select_menu_action(page.tag_button.tag_menu, "Colloid")
    driver.activate_window()
    page.annotation_list.edit(page.annotation_list.model().index(0, NOTE_COLUMN))
    QTest.keyClicks(QApplication.focusWidget(), "See 4 and S")
    QTest.keyClick(QApplication.focusWidget(), Qt.Key.Key_Return)
    driver.process_events()
    annotation = assert_geometry(reshaped)
    assert (annotation.label, annotation.tags, annotation.name) == ("VI", ("Colloid",), "See 4 and S")

    driver.press_keys("X")
    driver.drag_on_slide((120, 140), (125, 140), (130, 140))
    (annotation,) = driver.panel.project_state.annotation_store.annotations
    assert shapely.Polygon(annotation.geometry.interiors[0]).area == pytest.approx(np.pi * 15**2 + 300, rel=0.1)
    for _ in range(3):
        driver.open_next_slide()
    driver.press_keys("Ctrl+Z")
    assert not assert_geometry(reshaped).geometry.interiors
