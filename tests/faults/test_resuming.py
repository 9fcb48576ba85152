import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import shapely

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_cohort, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.inference.pipeline import PatchPipeline
from thyroscope.models.config import TrainConfig
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import IntervalTimer, run_job
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.workflows.detect import detect_job
from thyroscope.workflows.predict import predict_job
from thyroscope.workflows.project.annotation_store import AnnotationStore
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.readings import list_specimens_job
from thyroscope.workflows.tile import tile_job
from thyroscope.workflows.train import train_job

BAG_COUNT = 36
DENSE_CELLS = [(row, column) for row, column in np.ndindex(24, 24) if row % 5 < 4 and column % 5 < 4]


def write_dense_slide(path, name="II"):
    noise = np.random.default_rng(0).integers(6, size=(24 * PATCH_SIZE, 24 * PATCH_SIZE, 3), dtype=np.uint8)
    return write_tiff(
        path,
        noise + draw_spots(create_background(*noise.shape[:2]), dict.fromkeys(DENSE_CELLS, name), is_cohesive=True),
    )


def assert_same_cells(actual, expected):
    # The 25 groups of 4 × 4 cells cross the borders of the bags.
    assert (expected.summary.nucleus_count, expected.summary.group_count) == (len(DENSE_CELLS), 25)
    assert actual.summary == expected.summary
    pd.testing.assert_frame_equal(actual.nuclei, expected.nuclei, check_exact=True)
    pd.testing.assert_frame_equal(actual.groups, expected.groups, check_exact=True)
    assert np.array_equal(actual.radii, expected.radii)


def run_until_halfway(job, stage):
    next(event for event in job if getattr(event, "stage", "").startswith(stage) and event.done >= event.total / 2)
    return job


@pytest.fixture
def bags_read(monkeypatch):
    reads = []
    analyze_batch = PatchPipeline._analyze_batch

    def record_bags(pipeline, tiler, plan):
        reads.extend(plan.bag_origins)
        return analyze_batch(pipeline, tiler, plan)

    monkeypatch.setattr(PatchPipeline, "_analyze_batch", record_bags)
    monkeypatch.setattr(IntervalTimer, "default_seconds", 0)
    return reads


def test_predict_resumes_within_a_slide_unless_it_changed(model, tmp_path, bags_read):
    slide = write_dense_slide(tmp_path / "a.tif")
    output_directory = tmp_path / "results"
    expected = thyroscope.predict(slide, model)
    run_until_halfway(predict_job(SlideInput(slide), model, output_directory), "Predicting").close()
    shutil.copytree(output_directory, tmp_path / "copy")
    bags_read.clear()
    resumed = thyroscope.predict(slide, model, out=output_directory)
    pd.testing.assert_frame_equal(resumed.patches, expected.patches, check_exact=True)
    assert_same_cells(resumed.cells, expected.cells)
    assert len(bags_read) == BAG_COUNT / 2
    changed = thyroscope.predict(write_dense_slide(slide, "VI"), model, out=tmp_path / "copy")
    pd.testing.assert_frame_equal(changed.patches, thyroscope.predict(slide, model).patches, check_exact=True)
    assert changed.patches["p_VI"].min() > expected.patches["p_VI"].max()
    assert not list(changed.path.glob(".journal*"))


def test_detect_resumes_within_a_slide(tmp_path, bags_read, monkeypatch):
    monkeypatch.setattr("thyroscope.inference.cell_finder.TilingConfig", partial(TilingConfig, patch_size=PATCH_SIZE))
    slide = write_dense_slide(tmp_path / "a.tif")
    expected = thyroscope.detect_cells(slide)
    run_until_halfway(detect_job(SlideInput(slide), tmp_path / "cells"), "Detecting").close()
    bags_read.clear()
    resumed = thyroscope.detect_cells(slide, out=tmp_path / "cells")
    assert len(bags_read) == BAG_COUNT / 2
    assert_same_cells(resumed, expected)
    assert not list(resumed.path.glob(".journal*"))


@pytest.mark.parametrize("max_patches", [None, 280])
def test_tile_resumes_within_a_slide(tmp_path, bags_read, monkeypatch, max_patches):
    monkeypatch.setattr("thyroscope.datasets.patch_store._SHARD_BYTES", 50 * 3 * PATCH_SIZE**2)
    source = write_dense_slide(tmp_path / "slides" / "II" / "a.tif").parents[1]
    expected = thyroscope.tile(source, tmp_path / "whole", patch_size=PATCH_SIZE, max_patches=max_patches)
    run_until_halfway(
        tile_job(source, tmp_path / "out", TilingConfig(patch_size=PATCH_SIZE), max_patches=max_patches), "Tiling"
    ).close()
    bags_read.clear()
    resumed = thyroscope.tile(source, tmp_path / "out", patch_size=PATCH_SIZE, max_patches=max_patches)
    assert 0 < len(bags_read) <= BAG_COUNT / 2
    pd.testing.assert_frame_equal(resumed.patches, expected.patches)
    assert set(resumed.patches["nucleus_count"]) == {1}
    assert resumed.manifest.cells == expected.manifest.cells
    assert [summary.nucleus_count for summary in resumed.manifest.cells.values()] == [len(resumed.patches)]
    assert np.array_equal(*(dataset.read_pixels(dataset.patches.index) for dataset in (resumed, expected)))


def test_io_error_needs_review_and_rerun_reads_only_missing_bags(model, tmp_path, bags_read):
    slide = write_dense_slide(tmp_path / "a.tif")
    output_directory = tmp_path / "results"
    read_file = SharedFile.read
    expected = thyroscope.predict(slide, model)

    def read_or_fail(*arguments):
        if len(bags_read) > 20:
            raise OSError(errno.EIO, "Input/output error")
        return read_file(*arguments)

    bags_read.clear()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(SharedFile, "read", read_or_fail)
        monkeypatch.setattr("thyroscope.slides.levels._CACHE_BYTES", 0)
        incomplete = thyroscope.predict(slide, model, out=output_directory)
    assert (incomplete.category, "could not be read" in incomplete.reasons[0]) == ("needs review", True)
    bags_read.clear()
    pd.testing.assert_frame_equal(
        thyroscope.predict(slide, model, out=output_directory).patches, expected.patches, atol=1e-6
    )
    assert len(bags_read) < BAG_COUNT * 2 / 3


def test_unreadable_slide_is_skipped_and_added_once_readable(tmp_path, caplog):
    cohort = write_cohort(tmp_path, 2)
    output_directory = tmp_path / "dataset"
    content = (tmp_path / "slide-3.tif").read_bytes()
    (tmp_path / "slide-3.tif").write_bytes(content[:900])
    dataset = thyroscope.tile(cohort, output_directory, patch_size=PATCH_SIZE)
    assert (len(dataset.slides), dataset.manifest.failed) == (3, ("slide-3.tif",))
    assert "slide-3.tif is truncated" in caplog.text
    (tmp_path / "slide-3.tif").write_bytes(content)
    assert len(thyroscope.tile(cohort, output_directory, patch_size=PATCH_SIZE).patches) == 80


@pytest.mark.parametrize("stage", ["Tiling", "Training", "Predicting"])
def test_concurrent_command_on_same_output_is_rejected(stage, cohort, dataset, model, tmp_path):
    slide = write_dense_slide(tmp_path / "a.tif")
    output_directory = tmp_path / "out"
    create_job = {
        "Tiling": lambda: tile_job(cohort, output_directory, TilingConfig(patch_size=PATCH_SIZE)),
        "Training": lambda: train_job(
            dataset, output_directory, TrainConfig.from_options(arch="tcs-cnn", epochs=1, widths=[4])
        ),
        "Predicting": lambda: predict_job(SlideInput(slide), model, output_directory),
    }[stage]
    first = run_until_halfway(create_job(), stage)
    with pytest.raises(ThyroscopeError, match="another window or command"):
        run_job(create_job())
    assert run_job(first).manifest == run_job(create_job()).manifest.model_copy(
        update={"folder": None} if stage == "Predicting" else {}
    )


def test_concurrent_project_edits_are_all_kept(tmp_path):
    for name in ("a.tif", "b.tif"):
        write_tiff(tmp_path / name, create_background(64, 64))

    def annotate_slide(project, name):
        with thyroscope.open_slide(tmp_path / name) as slide:
            store = AnnotationStore(project, f"../{name}", slide)
            for x in range(12):
                store.add_annotation("VI", 0, 0, shapely.Point(x, 1))
                project.edit_rows({f"../{name}": {f"note {x}": name}})

    projects = [run_job(open_project_job(tmp_path)) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(annotate_slide, projects, ("a.tif", "b.tif")))
    project = run_job(open_project_job(tmp_path))
    for name, row in project.rows.items():
        assert len(thyroscope.load_annotations(project.get_record(name).annotations[0])) == 12
        assert {row[f"note {x}"] for x in range(12)} == {name[3:]}


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_or_copied_project_keeps_its_results(model, slide, tmp_path, transfer):
    shutil.copy(slide, write_tiff(tmp_path / "lab" / "세포 1.tif", create_background(8, 8)))
    project = run_job(open_project_job(tmp_path / "lab"))
    model_path = shutil.copytree(model.path, project.get_next_model_path())
    thyroscope.predict_all(project.table_path, model_path, project.get_results_directory(model_path))
    transfer(tmp_path / "lab", moved := tmp_path / "검사실 2")
    project = run_job(open_project_job(moved))
    (model_path,) = project.list_models()
    assert "slide-level prediction" in run_job(list_specimens_job(project, model_path))["reasons"].item()
    result = thyroscope.load_result(project.get_results_directory(model_path) / "세포 1")
    assert (result.manifest.slide, result.manifest.model) == (str(moved / "세포 1.tif"), str(model_path))
    assert thyroscope.export(result, "html", tmp_path / "a.html")
    thyroscope.predict_all(project.table_path, model_path, project.get_results_directory(model_path))
    assert list(pd.read_csv(project.get_results_directory(model_path) / "worklist.csv")["slide"]) == [
        result.manifest.slide
    ]
