import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import shapely

import thyroscope
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_annotations, write_cohort, write_tiff
from thyroscope.datasets.label_overrides import OVERRIDE_KEY
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.project.annotation_store import AnnotationStore
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.patients import PATIENT_RULES, suggest_patients
from thyroscope.workflows.project.tiling import tile_project_job


def open_project(source, **options):
    project = run_job(open_project_job(source, **options))
    project.update_settings(tiling=TilingConfig(patch_size=PATCH_SIZE))
    return project


def add_annotation(project, name, label, geometry, region=0):
    with thyroscope.open_slide(project.get_record(name).path) as slide:
        AnnotationStore(project, name, slide).add_annotation(label, region, 0, geometry)


def test_project_for_read_only_slides_is_created_in_the_documents_directory(slide, tmp_path_factory, monkeypatch):
    documents = tmp_path_factory.mktemp("documents")
    original_files = list(slide.parent.iterdir())
    monkeypatch.setattr("thyroscope.workflows.project.opening.user_documents_path", lambda: documents)
    original_mkdir = os.mkdir

    def mkdir_or_deny(path, *mode):
        if slide.parent in Path(path).parents:
            raise PermissionError(13, "Permission denied")
        original_mkdir(path, *mode)

    monkeypatch.setattr(os, "mkdir", mkdir_or_deny)
    project = open_project(slide.parent)
    add_annotation(project, slide.as_posix(), "VI", shapely.Point(80, 48))
    assert list(run_job(tile_project_job(open_project(slide.parent))).patches["label"].dropna()) == ["VI"]
    assert project.directory.is_relative_to(documents)
    assert list(slide.parent.iterdir()) == original_files


def test_moved_project_adds_new_slides_and_skips_generated_files_and_removed_slides(tmp_path):
    for name in ("a/x.tif", "b/x.tif", "Benign/y.tif"):
        write_tiff(tmp_path / "lab" / name, draw_spots(create_background(64, 64), {(1, 1): "II"}))
    project = open_project(tmp_path / "lab")
    add_annotation(project, "../a/x.tif", "II", shapely.Point(48, 48))
    add_annotation(project, "../b/x.tif", "VI", shapely.Point(48, 48))
    assert list(run_job(tile_project_job(project)).patches["label"]) == ["II", "II", "VI"]
    project.remove_slides(["../Benign/y.tif"])
    moved_directory = shutil.move(tmp_path / "lab", tmp_path / "검사실 2")
    write_tiff(moved_directory / "z.tif", draw_spots(create_background(64, 64), {(0, 1): "II"}))
    patches = run_job(tile_project_job(open_project(moved_directory))).patches
    assert list(patches["slide"]) == ["../a/x.tif", "../b/x.tif", "../z.tif"]
    assert list(patches["label"].dropna()) == ["II", "VI"]


def test_annotations_keep_their_scan_regions(tmp_path):
    pixels = draw_spots(create_background(64, 64), {(1, 1): "II"})
    write_vsi(tmp_path / "a.vsi", Stack([pixels]), Stack([pixels]))
    write_annotations(tmp_path / "a.region-0.geojson", ("II", shapely.Point(48, 48)))
    project = open_project(tmp_path)
    add_annotation(project, "../a.vsi", "VI", shapely.Point(48, 48), region=1)
    patches = thyroscope.tile(project.table_path, tmp_path / "out", patch_size=PATCH_SIZE).patches
    assert patches[["region", "label"]].to_numpy().tolist() == [[0, "II"], [1, "VI"]]


def test_edit_is_not_applied_if_saving_fails(slide):
    project = open_project(slide.parent)
    (project.directory / "annotations").touch()
    with thyroscope.open_slide(slide) as opened_slide:
        store = AnnotationStore(project, "../unseen.tif", opened_slide)
        with pytest.raises(thyroscope.ThyroscopeError, match="annotations"):
            store.add_annotation("II", 0, 0, shapely.Point(5, 5))
    assert not store.annotations


def test_stale_store_cannot_overwrite_another_stores_annotations(slide):
    with thyroscope.open_slide(slide) as opened_slide:
        first_store, second_store = (
            AnnotationStore(open_project(slide.parent), "../unseen.tif", opened_slide) for _ in range(2)
        )
        first_store.add_annotation("II", 0, 0, shapely.Point(5, 5))
        with pytest.raises(thyroscope.ThyroscopeError, match="changed elsewhere"):
            second_store.add_annotation("VI", 0, 0, shapely.Point(9, 9))
        first_store.add_annotation("IV", 0, 0, shapely.Point(7, 7))
        reloaded = AnnotationStore(open_project(slide.parent), "../unseen.tif", opened_slide)
        assert [annotation.label for annotation in reloaded.annotations] == ["II", "IV"]


def test_result_resolves_its_slide_after_both_are_moved(slide, model, tmp_path_factory):
    thyroscope.predict(slide, model, out=slide.parent / "results")
    moved_directory = shutil.copytree(slide.parent, tmp_path_factory.mktemp("moved") / "lab")
    thyroscope.predict(moved_directory / slide.name, model, out=moved_directory / "results")
    assert thyroscope.load_result(moved_directory / "results" / "unseen").manifest.slide == str(
        moved_directory / slide.name
    )


@pytest.mark.parametrize("text", ["=1+1", "-3", "'=a", "007", "김, 민수", 'a"b', "NA"])
def test_cells_round_trip_and_concurrent_edits_are_preserved(slide, text):
    first_project, second_project = (open_project(slide.parent) for _ in range(2))
    first_project.edit_rows({"../unseen.tif": {"patient": text}})
    second_project.edit_rows({"../unseen.tif": {"label": "II"}})
    record = open_project(slide.parent).get_record("../unseen.tif")
    assert (record.patient, record.label) == (text, "II")
    assert pd.read_csv(first_project.table_path, dtype=str, keep_default_na=False)["patient"][0][0] not in "=-"


def test_patients_are_suggested_from_file_names_or_directories(tmp_path):
    for name in ("a/C24-1_1.tif", "a/C24-1_2.tif", "b/C24-2_1.tif"):
        write_tiff(tmp_path / name, create_background(64, 64))
    project = open_project(tmp_path)
    assert [list(suggest_patients(project, rule).values()) for rule in PATIENT_RULES] == [
        ["a/C24-1_1", "a/C24-1_2", "b/C24-2_1"],
        ["C24-1", "C24-1", "C24-2"],
        ["a", "a", "b"],
    ]


def test_review_queue_excludes_test_patients_and_overridden_patches(dataset, model, tmp_path):
    test_patients = {patient for patient, role in model.manifest.roles.items() if role == "test"}
    queue = thyroscope.review(model, dataset, count=1000)
    assert set(queue.index) == set(dataset.patches.index[~dataset.patches["patient"].isin(test_patients)])
    queue[OVERRIDE_KEY][:5].assign(answer="").to_csv(tmp_path / "answers.csv", index=False)
    remaining_queue = thyroscope.review(model, dataset, count=1000, answers=tmp_path / "answers.csv")
    assert set(remaining_queue.index) == set(queue.index[5:])


def test_overrides_that_match_no_patch_are_reported(tmp_path, caplog):
    cohort = write_cohort(tmp_path, patients_per_class=1)
    first_patch = thyroscope.tile(cohort, tmp_path / "a", patch_size=PATCH_SIZE).patches[OVERRIDE_KEY][:1]
    first_patch.assign(answer="malignant").to_csv(tmp_path / "cohort.answers.csv", index=False, sep=";")
    patches = thyroscope.tile(cohort, tmp_path / "a", patch_size=PATCH_SIZE, overwrite=True).patches
    assert patches[["label", "label_source"]][:2].to_numpy().tolist() == [["VI", "review"], ["II", "slide"]]
    thyroscope.tile(cohort, tmp_path / "b", patch_size=2 * PATCH_SIZE)
    assert "Label overrides that match no patch" in caplog.text
