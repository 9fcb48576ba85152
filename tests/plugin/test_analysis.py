"""Similar groups, the embedding map, the confusion matrix and extended focus, in a real window."""

import shutil

import numpy as np
import pandas as pd
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest

import thyroscope
from tests.scanners.multi_file import write_zarr
from tests.synthetic import create_background, create_texture
from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.progress import run_job
from thyroscope.workflows.evaluate import evaluate_job


def test_similar_groups_and_a_lasso_are_labeled_and_errors_are_opened(driver, smear_project, tmp_path):
    directory = shutil.copytree(smear_project.parent, tmp_path / "lab") / smear_project.name
    model_path = directory / "models" / "model-1"
    run_job(evaluate_job(model_path, directory / "dataset", directory / "models" / "model-1-scores", has_figures=False))
    panel = driver.panel
    driver.open_project(directory)
    driver.wait_until(lambda: panel.reading_state.reading and panel.reading_state.reading.result)
    project, view = panel.project_state.project, panel.read_page.similar_view
    driver.show_page("Read")
    panel.reading_state.select_finding(0)
    driver.press_keys("S")
    driver.wait_until_idle()
    assert len(view.hits.table) == view.gallery.model().rowCount() > 0
    assert "Name0" not in set(view.hits.table["patient"])
    assert not driver.needs_scrolling()

    driver.select_option(view.scope_combo_box, "More in the project")
    driver.wait_until_idle()
    for button in (view.select_all_button, view.class_buttons.buttons["VI"]):
        driver.click_and_wait(button)
    overrides = load_overrides(project.overrides_path)
    assert set(overrides["answer"]) == {"VI"}
    assert {str(project.resolve_path(name)) for name in overrides["slide"]} == set(view.hits.table["slide"])
    driver.wait_until(lambda: panel.reading_state.reading)
    assert panel.reading_state.reading.findings["reader_label"].tolist()[:2] == [None, "VI"]
    driver.click_and_wait(view.undo_button)
    assert load_overrides(project.overrides_path).empty

    tools, curation = panel.review_page.cohort_tools, panel.tile_page.curation_view
    driver.show_page("Train")
    driver.wait_until_idle()
    driver.click(panel.train_page.results_button)
    matrix = panel.train_page.results_view.confusion_matrix
    count, row, column = max((int(matrix.item(i, j).text()), i, j) for i in range(3) for j in range(3) if i != j)
    driver.click_item(matrix, matrix.model().index(row, column))
    driver.wait_until(curation.isVisible)
    assert curation.gallery.model().rowCount() == count > 0

    driver.show_page("Review")
    driver.select_path(tools.export_button, tmp_path / "tables")
    driver.wait_until_idle()
    assert len(pd.read_csv(tmp_path / "tables" / "summary.csv")) == len(project.rows)
    for button in (tools.measure_button, tools.card_button):
        driver.select_path(button, tmp_path / "analyses")
        driver.wait_until_idle()
    assert len(pd.read_csv(tmp_path / "analyses" / "patients.csv")) == len(project.rows)
    assert "cross-validation folds" in (tmp_path / "analyses" / "model-1-card.html").read_text("utf-8")
    driver.click_and_wait(tools.map_button)
    driver.select_path(tools.map_window.save_button, tmp_path / "map")
    driver.wait_until_idle()
    assert len(pd.read_csv(tmp_path / "map" / "map.csv")) == len(tools.map_window.embedding_map.table)
    canvas, table = tools.map_window.canvas, tools.map_window.embedding_map.table
    driver.click(tools.map_window.mosaic_check_box)
    middle, bottom = canvas.width() // 2, canvas.height() - 1
    QTest.mousePress(canvas, Qt.MouseButton.LeftButton, pos=QPoint(1, 1))
    for x, y in ((middle, 1), (middle, bottom), (1, bottom)):
        QTest.mouseMove(canvas, QPoint(x, y))
    QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=QPoint(1, bottom))
    tools.map_window.close()
    curation.gallery.selectAll()
    driver.click(curation.class_buttons.buttons["II"])
    keys = ["slide", "y", "x"]
    assert sorted(load_overrides(project.overrides_path)[keys].to_numpy().tolist()) == sorted(
        table.loc[table["map_x"] < 0.5, keys].to_numpy().tolist()
    )

    panel.project_state.set_blind(True)
    driver.show_page("Review")
    driver.click_and_wait(tools.map_button)
    assert ("would reveal predictions" in driver.log_text, tools.map_window.isVisible()) == (True, False)


def test_extended_focus_shows_the_detail_of_every_plane(driver, tmp_path):
    texture = np.clip(create_texture(128, 256) + np.random.default_rng(0).normal(0, 20, (128, 256, 1)), 1, 255)
    planes = [create_background(128, 256) for _ in range(2)]
    planes[0][:, :128], planes[1][:, 128:] = texture[:, :128], texture[:, 128:]
    write_zarr(tmp_path / "a.zarr", planes)
    driver.open_slide(tmp_path / "a.zarr")
    driver.click_and_wait(driver.panel.toolbar.extended_focus_button)
    with thyroscope.open_slide(tmp_path / "a.zarr") as slide:
        assert np.array_equal(np.asarray(driver.viewer.layers[-1].data[0]), slide.read_extended_focus(0, 0, 128, 256))
    assert driver.panel.toolbar.plane_label.text() == "Extended focus"
    driver.press_keys("Shift+E")
    assert [layer.name for layer in driver.viewer.layers] == ["a.zarr"]
