"""Detecting, viewing, exporting and labeling cells in a real window, on a rendered smear."""

import shlex

import numpy as np
import pandas as pd
import pytest
import shapely
from napari.components import ViewerModel
from typer.testing import CliRunner

import thyroscope
from tests.plugin.helpers import PLUGIN_NAME, get_layer_names, get_visible_layer_names
from tests.synthetic import write_annotations, write_tiff
from thyroscope.cli.app import app
from thyroscope.geometry import Point
from thyroscope.nuclei.adequacy import ADEQUACY_CAVEAT
from thyroscope.plugin.layers.cell_renderers import NUCLEUS_COLOR
from thyroscope.plugin.layers.preview_overlay import PREVIEW_LEGEND
from thyroscope.results.colors import convert_to_rgb
from thyroscope.synthetic.smears import draw_smear


@pytest.fixture(scope="module")
def smear():
    """Three sheets, from the largest to the smallest."""
    return draw_smear([["II"] * 3], seed=2, radii=[[100, 75, 50]], square_size=384)


@pytest.fixture
def slide(smear, tmp_path):
    return write_tiff(tmp_path / "smear.tif", smear.pixels)


def list_labeled_groups(driver, smear):
    """Return the label of each saved annotation, with the index of the rendered group that contains its centroid."""
    path = driver.panel.project_state.project.get_annotations_path("../smear.tif")
    outlines = [group.outline for group in smear.groups]
    return [
        (annotation.label, shapely.contains(outlines, annotation.geometry.centroid).tolist().index(True))
        for annotation in thyroscope.load_annotations(path)
    ]


def test_detect_needs_no_model_or_project_and_asks_for_the_pixel_size(driver, smear, tmp_path):
    page = driver.panel.predict_page
    driver.open_slide(write_tiff(tmp_path / "smear.tif", smear.pixels, mpp=None))
    driver.show_page("Predict")
    driver.click(page.detect_button)
    driver.enter_pixel_size(0.5)
    driver.wait_until(lambda: "Nuclei" in driver.viewer.layers)
    driver.wait_until_idle()
    card = driver.panel.read_page.card
    assert (card.isVisible(), "Low cellularity: 3 groups" in card.adequacy_label.text()) == (True, True)
    assert ADEQUACY_CAVEAT in card.adequacy_label.toolTip()
    assert [path.name for path in tmp_path.iterdir()] == ["smear.tif"]

    nuclei = driver.panel.viewer_state.detection.nuclei
    nucleus = nuclei[nuclei["group"] == 0].iloc[0]
    driver.send_mouse_event("hover", nucleus["y"], nucleus["x"])
    for expected in (f"Nucleus: {nucleus['area_um2']:.0f} µm²", f"{(nuclei['group'] == 0).sum()} nuclei"):
        assert expected in driver.panel.window_layout.hover_text.text()
    driver.show_page("Predict")
    driver.select_path(page.export_button, tmp_path / "cells.csv")
    driver.wait_until_idle()
    assert len(nuclei) in [len(pd.read_csv(path)) for path in tmp_path.glob("*.csv")]
    driver.click(page.cell_controls.nuclei_checkbox)
    assert get_visible_layer_names(driver.viewer) == ["smear.tif", "Cell groups"]
    driver.press_keys("H")
    assert get_visible_layer_names(driver.viewer) == ["smear.tif"]

    camera = driver.viewer.scene.camera
    camera.center, camera.zoom = ((nucleus["y"] - 0.5) / 2, (nucleus["x"] - 0.5) / 2), 20
    image = driver.capture_canvas("Nuclei")
    rows, columns = (abs(image - convert_to_rgb(NUCLEUS_COLOR)).max(axis=2) < 60).nonzero()
    screen_points = np.column_stack([columns, rows]) / driver.panel.devicePixelRatio()
    points = shapely.multipoints((screen_points - (driver.canvas.width() / 2, driver.canvas.height() / 2)) / 10)
    (outline,) = driver.panel.viewer_state.detection.build_nucleus_outlines([nucleus.name])
    vertices = shapely.points(shapely.get_coordinates(outline) - (nucleus["x"], nucleus["y"]))
    assert shapely.distance(vertices, points).max() < 0.3


def test_cells_are_restored_in_a_project_and_blind_reading_hides_only_their_classes(driver, smear, slide, model):
    write_tiff(slide.with_name("third.tif"), smear.pixels[:64, :64])
    panel = driver.panel
    page = panel.predict_page
    center = smear.groups[0].outline.centroid
    driver.start_blind_reading(slide.parent, model.path)
    driver.click_and_wait(page.detect_button)
    (command,) = (line for line in driver.log_text.splitlines() if line.startswith("$ thyroscope detect"))
    assert "already up to date" in CliRunner().invoke(app, shlex.split(command)[2:]).output
    driver.open_next_slide()
    driver.wait_until_idle()
    assert (get_layer_names(driver.viewer), panel.reading_state.reading.cells) == (["third.tif"], None)
    driver.open_next_slide()
    driver.show_page("Predict")
    driver.click_and_wait(page.predict_button)

    def describe_group():
        return " ".join(panel.viewer_state.describe_point(Point(0, center.y, center.x)))

    for is_blind in (True, False, True):
        panel.project_state.set_blind(is_blind)
        driver.wait_until_idle()
        assert "counts toward adequacy" in describe_group()
        assert (", uncertainty" in describe_group()) != is_blind
        assert get_layer_names(driver.viewer)[-2:] == ["Cell groups", "Nuclei"]
        assert panel.reading_state.reading.findings["label"].isna().all() == is_blind
    assert len(driver.viewer.layers) == 3


def test_reader_and_open_result_accept_the_output_of_detect(driver, slide, tmp_path):
    directory = thyroscope.detect_cells(slide, out=tmp_path / "cells").path
    expected = ["smear.tif", "Cell groups", "Nuclei"]
    viewer = ViewerModel()
    viewer.open(directory / "detection.json", plugin=PLUGIN_NAME)
    assert get_layer_names(viewer) == expected
    driver.viewer.open(directory, plugin=PLUGIN_NAME)
    driver.wait_until_idle()
    assert get_layer_names(driver.viewer) == expected
    assert "3 groups" in driver.panel.read_page.card.adequacy_label.text()
    driver.show_page("Slides", show_advanced=True)
    driver.select_path(driver.panel.slides_page.open_result_button, directory)
    driver.wait_until_idle()
    assert get_layer_names(driver.viewer) == expected


def test_group_tool_asks_for_the_pixel_size_and_then_outlines_the_clicked_group(driver, smear, tmp_path):
    write_tiff(tmp_path / "smear.tif", smear.pixels, mpp=None)
    driver.open_project(tmp_path)
    driver.show_page("Annotate")
    driver.press_keys("G", "2")
    driver.click_slide(*smear.groups[1].outline.centroid.coords[0][::-1])
    driver.enter_pixel_size(0.5)
    driver.wait_until(lambda: driver.panel.project_state.count_annotations())
    assert list_labeled_groups(driver, smear) == [("II", 1)]


def test_only_accepted_proposals_are_saved_and_annotated_groups_are_not_proposed(driver, smear, slide):
    write_annotations(slide.with_suffix(".geojson"), ("IV", smear.groups[1].outline.convex_hull))
    page = driver.panel.annotate_page
    view = page.group_actions.proposals_view
    driver.open_project(slide.parent)
    driver.show_page("Annotate")
    driver.click_and_wait(page.propose_button)
    assert view.title_label.text() == "Proposal 1 of 2"
    assert len(driver.panel.project_state.annotation_store.annotations) == 1
    driver.press_keys("S", "6")
    assert list_labeled_groups(driver, smear) == [("IV", 1), ("VI", 2)]
    driver.press_keys("Ctrl+Z", "Ctrl+Z")
    assert list_labeled_groups(driver, smear) == [("IV", 1)]
    driver.press_keys("2", "Esc")
    assert list_labeled_groups(driver, smear) == [("IV", 1), ("II", 0)]
    assert driver.panel.viewer_state.cell_overlay.proposed_row is None

    driver.viewer.reset_view()
    driver.press_keys("G", "6")
    driver.click_slide(*smear.groups[2].outline.centroid.coords[0][::-1])
    driver.wait_until_idle()
    driver.click_and_wait(page.propose_button)
    assert "already annotated" in driver.log_text
    driver.press_keys("Ctrl+Z", "Ctrl+Z")
    assert list_labeled_groups(driver, smear) == [("IV", 1)]


def test_preview_shows_the_patches_of_blood_that_the_dataset_drops(driver, tmp_path):
    write_tiff(tmp_path / "smear.tif", draw_smear([["", ""]], seed=3, square_size=512).pixels)
    page = driver.panel.tile_page
    driver.open_project(tmp_path)
    driver.show_page("Tile")
    driver.wait_until(lambda: "Keeps" in page.preview.status_label.text())
    blood_code = 1 + [title for title, _ in PREVIEW_LEGEND].index("Dropped: blood")
    is_blood = driver.viewer.layers["Threshold"].data == blood_code
    assert is_blood.any()
    driver.click(page.drop_blood_checkbox)
    driver.wait_until(lambda: (driver.viewer.layers["Threshold"].data[is_blood] == 1).all())
