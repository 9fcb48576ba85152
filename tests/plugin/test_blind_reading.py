"""A reading counts as blind only if its specimen's prediction was never shown."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from napari.components import ViewerModel

from tests.synthetic import create_background, draw_spots, write_tiff
from thyroscope import load_result
from thyroscope.errors import UsageError
from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.progress import run_job
from thyroscope.workflows.project.agreement import compute_agreement
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.readings import list_specimens_job, load_readings, record_reading
from thyroscope.workflows.project.unblinding import initialize_unblinding_job, record_unblinding
from thyroscope.workflows.view import open_for_viewing


@pytest.fixture
def project(tmp_path):
    """A format-1 project. Slide 1 has a result, and the reading VI."""
    directory = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "stored")
    return run_job(open_project_job(directory))


def create_project_state(project, slide):
    project_state = ProjectState(ViewerState(ViewerModel()))
    if project:
        project_state.set_project(run_job(open_project_job(project.directory)))
    project_state.viewer_state.open_slide(open_for_viewing(slide))
    return project_state


def get_readings(project):
    return {slide: (reading.category, reading.blinding) for slide, reading in load_readings(project).items()}


def get_agreement(project):
    return compute_agreement(
        project, run_job(list_specimens_job(project, project.resolve_path(project.settings.model)))
    )


@pytest.mark.parametrize("is_project_open", [True, False])
def test_a_shown_result_unblinds_its_whole_specimen_in_later_sessions(project, is_project_open):
    project.readings_path.unlink()
    project.edit_rows({"../1.tif": {"specimen": "A"}, "../2.tif": {"patient": "P1", "specimen": "A"}})
    project_state = create_project_state(project if is_project_open else None, project.resolve_path("../1.tif"))
    project_state.viewer_state.show_result(
        project_state.viewer_state.slide, load_result(project.directory / "results" / "model-1" / "1")
    )
    if not is_project_open:
        project_state.set_project(project)
    project_state.set_blind(True)
    for slide in ("../2.tif", "../3.tif"):
        create_project_state(project, project.resolve_path(slide)).record_reading("II")
    assert get_readings(project) == {"../1.tif": ("II", "no"), "../2.tif": ("II", "no"), "../3.tif": ("II", "yes")}


def test_a_result_older_than_the_record_has_unknown_blinding(project):
    project.readings_path.unlink()
    run_job(initialize_unblinding_job(project))
    assert [record_reading(project, slide, "II").blinding for slide in ("../1.tif", "../2.tif")] == ["unknown", "yes"]


def test_a_format_1_reading_is_kept_with_unknown_blinding(project):
    record_reading(project, "../2.tif", "II")
    record_unblinding(project, ["../2.tif"])
    assert get_readings(project) == {"../1.tif": ("VI", "unknown"), "../2.tif": ("II", "yes")}
    table, summary = get_agreement(project)
    assert table[["patient", "reader", "blind"]].to_numpy().tolist() == [["P1", "VI", "unknown"], ["P2", "II", "yes"]]
    assert summary.startswith("Blind readings: 0")


@pytest.mark.parametrize("prefix", ["./../", "../thyroscope-project/../", "{directory}/"])
def test_respelling_slide_paths_keeps_readings_and_unblinding(project, prefix):
    record_unblinding(project, ["../2.tif"])
    prefix = prefix.format(directory=project.directory.parent.as_posix())
    project.table_path.write_bytes(project.table_path.read_bytes().replace(b"../", prefix.encode()))
    project.reload_rows()
    _, first, second, *_ = project.rows
    with pytest.raises(UsageError, match="already recorded as VI"):
        record_reading(project, first, "II")
    assert record_reading(project, second, "II").blinding == "no"


def test_readings_of_removed_slides_and_merged_specimens_are_reported(project):
    project.readings_path.write_text("slide,reader,comment\n../1.tif,VI,grooves\n")
    record_reading(project, "../2.tif", "II")
    record_reading(project, "../3.tif", "IV")
    project.edit_rows({"../1.tif": {"specimen": "A"}, "../2.tif": {"patient": "", "specimen": "A"}, "../3.tif": None})
    table, _ = get_agreement(project)
    assert list(table["reader"]) == ["VI", "II", "IV"]
    assert list(table["note"][1:]) == ["specimen has an earlier reading", "slide is not in the cohort table"]
    assert pd.read_csv(project.readings_path)["comment"][0] == "grooves"


def test_kappa_is_computed_separately_for_blind_readings(project):
    project.readings_path.unlink()
    blind_pairs = [("II", "II"), ("II", "II"), ("II", "VI"), ("VI", "VI")]
    rows = [(*pair, "yes") for pair in blind_pairs] + [("II", "II", "no"), ("VI", "VI", "no")]
    specimens = pd.DataFrame(rows, columns=["reader", "specimen_category", "blind"])
    table, summary = compute_agreement(project, specimens.assign(is_predicted=True))
    # With two categories in use the weights cancel: (observed 3/4 - chance 1/2) / (1 - chance 1/2).
    assert summary == (
        "Blind readings: 4 (auto-classified: 4, concordant: 3, weighted kappa: 0.50). "
        "Readings after the prediction was shown: 2 (auto-classified: 2, concordant: 2, weighted kappa: 1.00)."
    )
    assert list(table["agrees"]) == [True, True, False, True, True, True]


def test_turning_blind_off_and_on_in_the_worklist_unblinds_the_listed_specimens(driver, model, tmp_path):
    for name in ("a.tif", "b.tif"):
        write_tiff(tmp_path / name, draw_spots(create_background(64, 64), {(1, 1): "II"}))
    panel = driver.panel
    view = driver.panel.worklist_view
    driver.start_blind_reading(tmp_path, model.path)
    driver.click_and_wait(panel.predict_page.predict_all_button)
    driver.click_and_wait(panel.toolbar.worklist_button)
    driver.select_option(view.category_combo_box, "II Benign")
    driver.click_and_wait(view.record_button)
    assert "not as a blind reading" not in driver.log_text
    driver.click_and_wait(view.blind_checkbox)
    driver.click_and_wait(view.blind_checkbox)
    driver.open_next_slide()
    driver.select_option(view.category_combo_box, "II Benign")
    driver.click_and_wait(view.record_button)
    assert "not as a blind reading" in driver.log_text
    assert get_readings(panel.project_state.project) == {"../a.tif": ("II", "yes"), "../b.tif": ("II", "no")}
