"""Label overrides and annotations apply only to the pixels that they were made on."""

import shutil

import pandas as pd
import pytest
import shapely

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_annotations, write_cohort, write_tiff
from thyroscope.cohorts.specimens import get_specimen_labels
from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.project.label_editor import LabelEditor
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.tiling import tile_project_job

HEADER = "slide,region,y,x,size,answer\n"


def write_slide(path, column=1):
    return write_tiff(
        path, draw_spots(create_background(PATCH_SIZE, 4 * PATCH_SIZE), {(0, 0): "II", (0, column): "II"})
    )


def tile_rows(directory, *rows):
    (directory / "cohort.csv").write_text("\n".join(["slide,label", *rows]))
    return thyroscope.tile(directory / "cohort.csv", directory / "dataset", patch_size=PATCH_SIZE, overwrite=True)


def get_labels(dataset):
    return dataset.patches["label"].fillna("-").tolist()


@pytest.fixture
def directory(tmp_path):
    """Return a directory with a two-patch slide, and an override without a fingerprint for the first."""
    write_slide(tmp_path / "scans" / "a.tif")
    (tmp_path / "cohort.answers.csv").write_text(f"{HEADER}scans/a.tif,0,0,0,{PATCH_SIZE},VI")
    return tmp_path


@pytest.mark.parametrize("spelling", ["./scans/a.tif", "scans\\a.tif", "SCANS/A.tif", "{}/scans/a.tif"])
def test_override_matches_any_path_spelling(directory, spelling):
    spelling = spelling.format(directory)
    assert get_labels(tile_rows(directory, f"{spelling},II")) == ["VI", "II"]
    (directory / "cohort.answers.csv").write_text(f"{HEADER}{spelling},0,0,0,{PATCH_SIZE},IV")
    assert get_labels(tile_rows(directory, "scans/a.tif,II")) == ["IV", "II"]


def test_override_without_fingerprint_follows_renamed_slide(directory):
    tile_rows(directory, "scans/a.tif,II")
    (directory / "scans" / "a.tif").rename(directory / "b.tif")
    for label in ("II", "IV"):
        assert get_labels(tile_rows(directory, f"b.tif,{label}")) == ["VI", label]


def test_override_without_fingerprint_never_labels_a_rescan(directory, caplog):
    tile_rows(directory, "scans/a.tif,II")
    write_slide(directory / "scans" / "a.tif", column=2)
    for _ in range(2):
        caplog.clear()
        assert get_labels(tile_rows(directory, "scans/a.tif,II")) == ["II", "II"]
        assert "their slide has changed since (1): scans/a.tif" in caplog.text
    with (directory / "cohort.answers.csv").open("a") as file:
        file.write(f"\nscans/a.tif,0,0,{2 * PATCH_SIZE},{PATCH_SIZE},IV")
    assert get_labels(tile_rows(directory, "scans/a.tif,II")) == ["II", "IV"]


def test_project_overrides_stay_with_their_scan(tmp_path, caplog):
    slide = write_slide(tmp_path / "a.tif")
    project = run_job(open_project_job(tmp_path))
    project.update_settings(tiling=TilingConfig(patch_size=PATCH_SIZE))
    LabelEditor(project, run_job(tile_project_job(project))).override_label([0], "VI")
    slide.rename(tmp_path / "old.tif")
    write_slide(slide, column=2)
    shutil.rmtree(project.dataset_directory)
    rescanned = run_job(tile_project_job(project))
    assert get_labels(rescanned) == ["-", "-"]
    assert "their slide has changed since (1)" in caplog.text
    LabelEditor(project, rescanned).override_label([0], "IV")
    assert get_labels(run_job(tile_project_job(run_job(open_project_job(tmp_path))))) == ["IV", "-", "VI", "-"]


def test_importing_a_table_keeps_every_override_and_column(directory, caplog):
    (directory / "cohort.csv").write_text("slide,label\n./scans/a.tif,II")
    rows = f"scans/a.tif,0,0,0,{PATCH_SIZE},VI,grooves\nlost.tif,0,0,0,{PATCH_SIZE},IV,"
    (directory / "cohort.answers.csv").write_text(HEADER.replace("\n", ",comment\n") + rows)
    project = run_job(open_project_job(directory))
    project.update_settings(tiling=TilingConfig(patch_size=PATCH_SIZE))
    assert get_labels(run_job(tile_project_job(project))) == ["VI", "II"]
    assert "not among the usable slides (1): ../lost.tif" in caplog.text
    assert load_overrides(project.overrides_path)[["answer", "comment"]].to_numpy().tolist() == [
        ["VI", "grooves"],
        ["IV", ""],
    ]


def test_review_queue_skips_overrides_by_fingerprint(dataset, model, tmp_path):
    queue = thyroscope.review(model, dataset, count=1000)
    queue[:5].assign(slide="renamed.tif", answer="II").to_csv(tmp_path / "answers.csv", index=False)
    remaining = thyroscope.review(model, dataset, count=1000, answers=tmp_path / "answers.csv")
    assert set(remaining.index) == set(queue.index[5:])


def test_overrides_on_category_v_slide_label_its_patches(directory):
    write_slide(directory / "b.tif", column=2)
    dataset = tile_rows(directory, "b.tif,II", "scans/a.tif,V")
    assert get_labels(dataset) == ["II", "II", "VI", "-"]
    assert get_labels(dataset.load_excluded()) == ["V", "V"]


def test_annotations_on_a_category_v_slide_train_while_its_label_does_not(tmp_path):
    table = pd.read_csv(write_cohort(tmp_path, 4)).assign(specimen="A", histology="malignant")
    # One V slide shares a specimen with a benign slide that trains, and the other's patient is in the test set.
    for name, patient, column in (("v0", "P00", 2), ("v1", "P99", 3)):
        write_tiff(
            tmp_path / f"{name}.tif",
            draw_spots(create_background(PATCH_SIZE, 4 * PATCH_SIZE), {(0, 0): "II", (0, 1): "VI", (0, column): "II"}),
        )
        write_annotations(tmp_path / f"{name}.geojson", ("II", shapely.Point(16, 16)), ("VI", shapely.Point(48, 16)))
        table.loc[len(table)] = f"{name}.tif", patient, "V", "A", "malignant"
    table["fold"] = table["patient"].isin(["P06", "P07", "P99"]).map({True: "test", False: ""})
    table.to_csv(tmp_path / "cohort.csv", index=False)
    dataset = thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset", classes="II,VI", patch_size=PATCH_SIZE)
    assert get_labels(dataset)[-6:] == ["II", "VI", "-"] * 2
    assert not {"v0.tif", "v1.tif"} & set(get_specimen_labels(dataset.slides, dataset.classes).index)

    model = thyroscope.train(dataset, tmp_path / "model", widths="8,8", epochs=1)
    assert model.manifest.card.patches == 6 * 20 + 2
    metrics = thyroscope.evaluate(model, dataset, against="histology")
    assert metrics["patch"]["n"] == 2 * 20 + 2
    assert {label: sum(row.values()) for label, row in metrics["specimens"]["table"].items()} == {
        "II": 1,
        "V": 1,
        "VI": 1,
    }
