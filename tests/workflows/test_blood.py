"""Patches of blood alone are dropped from new datasets and predictions, and nothing else is."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import thyroscope
from tests.nuclei.scenes import capture_canvas, create_canvas
from tests.synthetic import PATCH_SIZE, create_background, write_cohort, write_tiff
from thyroscope.synthetic.acellular import draw_colloid
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.groups import BENIGN_SHEET, draw_group
from thyroscope.synthetic.single_cells import draw_lymphocyte, draw_macrophage

SIZE = 256
MARGIN = 16
# What lies in the blood of each patch of the first row.
CONTENTS = ["nothing", "colloid", "lymphocyte", "macrophage", "group"]


@cache
def render_patch(content):
    canvas = create_canvas(SIZE, SIZE)
    center = np.full(2, SIZE / 2)
    match content:
        case "colloid":
            draw_colloid(canvas, center, 45, amount=1.5)
            # Red cells are displaced by dense colloid, as they are by cells.
            canvas.cell_mask |= canvas.acellular_mask
        case "lymphocyte":
            draw_lymphocyte(canvas, center)
        case "macrophage":
            draw_macrophage(canvas, center)
        case "group":
            draw_group(canvas, center, 55, BENIGN_SHEET)
    # No red cell is cut by the edge of the patch.
    is_allowed = np.pad(~canvas.cell_mask[MARGIN:-MARGIN, MARGIN:-MARGIN], MARGIN)
    draw_blood(canvas, sample_blood(canvas, BloodFeatures(coverage=0.5), is_allowed))
    return capture_canvas(canvas)


def write_bloody_slide(path, contents=CONTENTS):
    pixels = create_background(2 * SIZE, len(contents) * SIZE)
    pixels[:SIZE] = np.hstack([render_patch(content) for content in contents])
    return write_tiff(path, pixels)


def list_contents(patches):
    return [CONTENTS[x // SIZE] for x in sorted(patches["x"])]


@pytest.mark.parametrize(
    ("options", "expected_contents"),
    [
        ({}, CONTENTS[1:]),
        ({"drop_blood": False}, CONTENTS),
        # The paper's own threshold would drop blood this pale.
        ({"recipe": "paper", "cutoff": 0.7, "min_stained": 0.002}, CONTENTS),
    ],
)
def test_dataset_and_its_model_drop_blood_alone_only_by_default(cohort, tmp_path, options, expected_contents):
    slide = write_bloody_slide(tmp_path / "slides" / "II" / "a.tif")
    dataset = thyroscope.tile(tmp_path / "slides", tmp_path / "bloody", **options)
    dropped_count = len(CONTENTS) - len(expected_contents)
    assert list_contents(dataset.patches) == expected_contents
    assert dataset.slides["blood_patches"].item() == dropped_count

    training_dataset = thyroscope.tile(cohort, tmp_path / "dataset", classes="II,VI", **options)
    model = thyroscope.train(training_dataset, tmp_path / "model", arch="tcs-cnn", widths="4", epochs=1)
    result = thyroscope.predict(slide, model.path)
    assert list_contents(result.patches) == expected_contents
    assert result.manifest.blood_patch_count == dropped_count
    assert list_contents(result.patches[result.patches["bloody"]]) == ["nothing"] * (1 - dropped_count)
    # The blood is measured whether or not it is classified. It covers about 40% of each patch.
    assert result.cells.summary.blood_area_mm2 == pytest.approx(0.4 * len(CONTENTS) * (SIZE * 0.5e-3) ** 2, rel=0.5)


def test_papers_recipe_refuses_to_drop_blood(cohort, tmp_path):
    with pytest.raises(thyroscope.ThyroscopeError, match="never drops blood"):
        thyroscope.tile(cohort, tmp_path / "dataset", recipe="paper", drop_blood=True)


def test_single_patch_crop_of_blood_is_kept_and_a_slide_of_blood_is_reported(tmp_path, caplog):
    write_tiff(tmp_path / "images" / "I" / "crop.tif", render_patch("nothing"))
    write_bloody_slide(tmp_path / "images" / "I" / "slide.tif", ["nothing"] * 2)
    dataset = thyroscope.tile(tmp_path / "images", tmp_path / "dataset")
    assert [Path(name).name for name in dataset.patches["slide"]] == ["crop.tif"]
    assert "Only blood was found on" in caplog.text


def test_tiling_again_keeps_the_datasets_choice(tmp_path):
    write_bloody_slide(tmp_path / "slides" / "II" / "a.tif", CONTENTS[:2])
    arguments = tmp_path / "slides", tmp_path / "dataset"
    thyroscope.tile(*arguments, drop_blood=False)
    assert list_contents(thyroscope.tile(*arguments).patches) == CONTENTS[:2]
    with pytest.raises(thyroscope.ThyroscopeError, match="--overwrite"):
        thyroscope.tile(*arguments, drop_blood=True)


@pytest.fixture
def format_1_project(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "lab") / "thyroscope-project"


def test_format_1_model_keeps_blood(format_1_project, tmp_path):
    slide = write_bloody_slide(tmp_path / "a.tif", ["nothing"])
    result = thyroscope.predict(slide, format_1_project / "models" / "model-1")
    assert result.manifest.blood_patch_count == 0
    assert result.patches["bloody"].mean() > 0.5
    assert result.category == "needs review"


def test_format_1_dataset_stays_current_and_keeps_blood_until_asked(format_1_project):
    table_path, dataset_path = format_1_project / "cohort.csv", format_1_project / "dataset"

    def tile_project(**options):
        return thyroscope.tile(table_path, dataset_path, classes="II,VI", patch_size=32, **options)

    stored = thyroscope.load_dataset(dataset_path)
    assert tile_project().manifest.inputs == stored.manifest.inputs

    write_bloody_slide(format_1_project / "blood.tif", ["nothing"])
    table_path.write_text(f"{table_path.read_text('utf-8').rstrip()}\nblood.tif,new\n", "utf-8")
    kept, dropped = tile_project(overwrite=True), tile_project(overwrite=True, drop_blood=True)
    kept_count, remaining_count = ((dataset.patches["slide"] == "blood.tif").sum() for dataset in (kept, dropped))
    assert not kept.slides["blood_patches"].any()
    assert remaining_count < kept_count / 2
    assert dropped.slides.set_index("slide").loc["blood.tif", "blood_patches"] == kept_count - remaining_count


def test_evaluate_warns_if_the_dataset_treats_blood_unlike_the_model(model, tmp_path, caplog):
    cohort = write_cohort(tmp_path / "slides", patients_per_class=1, seed=7)
    dataset = thyroscope.tile(cohort, tmp_path / "dataset", classes="II,VI", patch_size=PATCH_SIZE, drop_blood=False)
    thyroscope.evaluate(model, dataset)
    assert "Tile it with --drop-blood" in caplog.text


def test_dropping_blood_from_a_slide_outside_the_detectors_range_warns(tmp_path, caplog):
    green_nuclei = render_patch("group")[..., [0, 2, 1]]
    row = [render_patch("nothing"), create_background(SIZE, SIZE), *[green_nuclei] * 4]
    write_tiff(tmp_path / "slides" / "II" / "a.tif", np.hstack(row))
    assert thyroscope.tile(tmp_path / "slides", tmp_path / "dataset").slides["blood_patches"].item() == 1
    assert "Cell detection is unreliable on" in caplog.text
