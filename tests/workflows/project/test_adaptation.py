"""A project's corrections and its choice of detector."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import shapely

import thyroscope
from tests.nuclei.fields import render_field
from tests.synthetic import write_tiff
from thyroscope import Annotation
from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.geometry import Point
from thyroscope.models.model import ModelManifest
from thyroscope.nuclei.weights import load_detector_weights, load_shipped_weights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import LogMessage, run_job
from thyroscope.workflows.project.adaptation import fine_tune_project_job, plan_field
from thyroscope.workflows.project.corrections import CorrectionStore, get_corrections_table_path
from thyroscope.workflows.project.detector import is_dropping_blood, list_detectors, select_detector
from thyroscope.workflows.project.label_editor import LabelEditor
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.tiling import tile_project_job
from thyroscope.workflows.project.training import train_project_job
from thyroscope.workflows.train_detector import read_fields_job

SLIDE = "../a.tif"
AREA = Annotation(None, shapely.box(0, 0, 200, 256), region=0)
OUTLINES = [shapely.Point(x, 100).buffer(8) for x in (50, 100, 300)]


@pytest.fixture
def project(tmp_path):
    for name in ("a.tif", "b.tif"):
        write_tiff(tmp_path / "lab" / name, render_field()[0][:: 1 if name == "a.tif" else -1])
    project = run_job(open_project_job(tmp_path / "lab"))
    project.update_settings(tiling=TilingConfig(patch_size=128))
    return project


@pytest.fixture
def store(project):
    store = CorrectionStore(project)
    store.add_field(SLIDE, AREA, OUTLINES)
    return store


def run_and_log(job):
    """Return the outcome of `job` and the text of its messages."""
    events = []
    outcome = run_job(job, events.append)
    return outcome, "\n".join(event.text for event in events if isinstance(event, LogMessage))


def load_saved_centers(project):
    """Return the x, y centers of the nuclei in each saved field."""
    store = CorrectionStore(project)
    store.reload()
    centers = [[nucleus.geometry.centroid for nucleus in field.nuclei] for field in store.list_fields()]
    return [sorted((round(point.x), round(point.y)) for point in points) for points in centers]


def click(store, y, x):
    store.toggle_nucleus(store.list_fields()[0], Point(0, y, x), 0.5)


def test_clicks_and_undo_are_saved_at_once(project, store):
    click(store, 104, 53)
    click(store, 30, 30)
    click(store, 30, 60)
    click(store, 33, 63)
    assert load_saved_centers(project) == [[(30, 30), (100, 100)]]
    store.delete_field(store.list_fields()[0])
    assert load_saved_centers(project) == []
    assert list(project.directory.rglob("*.geojson")) == []
    for _ in range(5):
        store.undo()
    assert load_saved_centers(project) == [[(50, 100), (100, 100)]]


def test_edits_from_two_windows_are_both_kept(project, store):
    other_store = CorrectionStore(project)
    other_store.reload()
    click(other_store, 30, 30)
    click(store, 100, 50)
    with pytest.raises(thyroscope.ThyroscopeError, match="changed elsewhere"):
        click(other_store, 100, 50)
    assert load_saved_centers(project) == [[(30, 30), (100, 100)]]


def test_only_confirmed_fields_train_and_none_becomes_a_label(project, store, tmp_path):
    with pytest.raises(thyroscope.ThyroscopeError, match="Confirm at least one field"):
        run_job(fine_tune_project_job(project))
    store.set_confirmed(store.list_fields()[0], True)
    store.add_field("../b.tif", AREA, OUTLINES[:1])
    project = run_job(open_project_job(shutil.move(tmp_path / "lab", tmp_path / "moved")))
    (image,) = run_job(read_fields_job(get_corrections_table_path(project)))
    assert (image.geometry.bounds, len(image.nuclei)) == ((0, 0, 200, 256), 2)
    assert [project.get_record(name).annotations for name in project.rows] == [(), ()]


def test_fine_tuning_numbers_its_detectors_and_skips_removed_slides(project, store, monkeypatch):
    monkeypatch.setattr("thyroscope.workflows.project.adaptation.DEFAULT_DETECTOR_STEP_COUNT", 1)
    store.add_field("../b.tif", AREA, OUTLINES)
    for field in store.list_fields():
        store.set_confirmed(field, True)
    first_path, log_text = run_and_log(fine_tune_project_job(project))
    assert "thyroscope train-detector" in log_text
    assert "Fields: 2. Nuclei: 4." in log_text
    assert run_job(fine_tune_project_job(project)) == first_path
    project.remove_slides(["../b.tif"])
    _, log_text = run_and_log(fine_tune_project_job(project))
    assert "Fields: 1. Nuclei: 2." in log_text
    assert "not in the project are not used: b-" in log_text
    assert [path.name for path in list_detectors(project)] == ["detector-1", "detector-2"]


def test_new_field_is_bounded_and_overlaps_no_other(project):
    with thyroscope.open_slide(project.get_record(SLIDE).path, mpp=1.75) as slide:
        area = plan_field(slide, 0, (-50, -50, 900, 900), [])
        assert area.geometry.bounds == (92, 28, 292, 228)  # 350 µm are 200 pixels.
        assert plan_field(slide, 0, (28, 250, 228, 384), [area]).geometry.bounds == (292, 28, 384, 228)
        for bounds, message in (((0, 0, 256, 384), "already in a field"), ((300, 0, 400, 100), "at least 40 µm")):
            with pytest.raises(thyroscope.ThyroscopeError, match=message):
                plan_field(slide, 0, bounds, [area])


def test_tiling_follows_the_selected_detector(project, insensitive_detector):
    select_detector(project, insensitive_detector)
    dataset, log_text = run_and_log(tile_project_job(project))
    assert dataset.load_detector() == load_detector_weights(insensitive_detector)
    assert f"--detector {insensitive_detector}" in log_text
    select_detector(project, None)
    dataset, log_text = run_and_log(tile_project_job(project))
    assert dataset.load_detector() == load_shipped_weights()
    assert f"--detector {load_shipped_weights().path.parent}" in log_text


def test_override_on_a_patch_that_is_dropped_as_blood_is_reported_and_kept(project):
    def tile(drops_blood):
        project.update_settings(tiling=TilingConfig(patch_size=64, drops_blood=drops_blood))
        return run_and_log(tile_project_job(project))

    dataset, log_text = tile(drops_blood=False)
    assert "--keep-blood" in log_text
    blood_rows = dataset.patches.index[dataset.patches["x"] >= 256].tolist()
    LabelEditor(project, dataset).override_label(blood_rows, "I")
    overrides = load_overrides(project.overrides_path)
    dataset, log_text = tile(drops_blood=True)
    dropped_count = len(blood_rows) - (dataset.patches["x"] >= 256).sum()
    assert dropped_count > 0
    assert f"have changed: {dropped_count}." in log_text
    pd.testing.assert_frame_equal(load_overrides(project.overrides_path), overrides)
    assert (tile(drops_blood=False)[0].patches["label"] == "I").sum() == len(blood_rows)


def test_model_is_retrained_from_a_format_1_parent_and_from_one_with_another_detector(tmp_path, insensitive_detector):
    project = run_job(
        open_project_job(shutil.copytree(Path(__file__).parents[2] / "stored/format-1", tmp_path / "lab"))
    )
    assert (is_dropping_blood(project), run_job(tile_project_job(project)).load_detector()) == (False, None)
    training = project.settings.training
    default_architecture = type(training.architecture)()
    project.update_settings(training=training.model_copy(update={"epochs": 1, "architecture": default_architecture}))
    for detector_path in (insensitive_detector, None):
        select_detector(project, detector_path)
        project.update_settings(start_from=project.format_path(project.list_models()[-1]))
        model_path, log_text = run_and_log(train_project_job(project))
        assert thyroscope.load_model(model_path).detector == load_detector_weights(detector_path)
        assert ModelManifest.read(model_path).tiling.drops_blood is False
        assert "thyroscope compare" in log_text
        assert "incomplete" not in log_text
