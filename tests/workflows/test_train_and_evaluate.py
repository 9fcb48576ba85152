import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import torch

import thyroscope
from tests.synthetic import (
    MODEL_OPTIONS,
    PATCH_SIZE,
    create_background,
    draw_spots,
    write_annotations,
    write_cohort,
    write_tiff,
)
from thyroscope import ThyroscopeError
from thyroscope.models.config import TrainConfig
from thyroscope.workflows.train import train_job

METRIC_NAMES = {"n", "accuracy", "macro_precision", "macro_recall", "macro_f1", "macro_auc", "ece"}


def tile_cohort(cohort, output_directory, **options):
    return thyroscope.tile(cohort, output_directory, **{"classes": "II,VI", "patch_size": PATCH_SIZE} | options)


def test_both_heads_train_and_only_test_patients_are_evaluated(model, dataset, tmp_path):
    metrics = thyroscope.evaluate(model.path, dataset.path, out=tmp_path)
    for level in ("patch", "bag", "colour_baseline"):
        assert set(metrics[level]) > METRIC_NAMES
        assert metrics[level]["accuracy"] > 0.95
    assert (metrics["patients"], metrics["patch"]["n"]) == (2, 40)
    assert "copied from their slide" in metrics["notes"][0]
    assert json.loads((tmp_path / "scores.json").read_text()) == metrics
    assert thyroscope.evaluate(model, dataset, all=True)["patch"]["n"] == 200


@pytest.mark.parametrize(("arch", "head", "absent_head"), [("tcs-cnn", "patch", "bag"), ("ad-mil", "bag", "patch")])
def test_each_architecture_trains_alone(dataset, slide, tmp_path, arch, head, absent_head):
    model = thyroscope.train(dataset, tmp_path / "model", arch=arch, epochs=8, widths="16,32,32")
    metrics = thyroscope.evaluate(model, dataset)
    assert metrics[head]["accuracy"] > 0.9
    assert absent_head not in metrics
    result = thyroscope.predict(slide, model)
    tables = {"patch": result.patches, "bag": result.bags}
    assert tables[head][["label", "p_II"]].notna().all(axis=None)
    assert tables[absent_head][["label", "p_II", "uncertainty"]].isna().all(axis=None)
    assert result.patches["attention"].isna().all() == (arch == "tcs-cnn")


def test_test_set_has_no_effect_on_the_model(cohort, model, tmp_path):
    copy = shutil.copytree(cohort.parent, tmp_path / "cohort")
    table = pd.read_csv(cohort)
    for name in table.loc[table["patient"].map(model.manifest.roles) == "test", "slide"]:
        write_tiff(copy / name, draw_spots(create_background(99, 99), {(1, 1): "II", (0, 1): "VI"}))
    other = thyroscope.train(tile_cohort(copy / cohort.name, tmp_path / "dataset"), tmp_path / "model", **MODEL_OPTIONS)
    assert other.compute_fingerprint() == model.compute_fingerprint()
    assert other.manifest.colour_baseline == model.manifest.colour_baseline


def test_renamed_training_slide_is_not_evaluated(cohort, model, tmp_path):
    copy = shutil.copytree(cohort.parent, tmp_path / "cohort") / cohort.name
    copy.write_text(copy.read_text().replace(",P", ",renamed"))
    assert thyroscope.evaluate(model, tile_cohort(copy, tmp_path / "dataset"))["patients"] == 2


def test_new_patients_are_evaluated_and_missing_ids_are_flagged(model, tmp_path):
    cohort = write_cohort(tmp_path, 2, seed=1)
    pd.read_csv(cohort).drop(columns="patient").to_csv(cohort, index=False)
    metrics = thyroscope.evaluate(model, tile_cohort(cohort, tmp_path / "dataset"))
    assert metrics["patch"]["n"] == 80
    assert "split by slide; may leak" in metrics["notes"]


def test_dataset_at_different_scale_is_rejected(cohort, model, tmp_path):
    with pytest.raises(ThyroscopeError, match=r"--model-mpp 0\.5"):
        thyroscope.evaluate(model, tile_cohort(cohort, tmp_path, model_mpp=1))


@pytest.mark.parametrize("arch", [None, "ad-mil"])
def test_key_instance_of_each_bag_gets_highest_attention(tmp_path, arch):
    rng = np.random.default_rng(0)

    def write_slide(name, is_malignant, bags):
        key_instances = {(0, bag): rng.integers(4, size=2) for bag in range(bags * is_malignant)}
        cells = {(row, 4 * bag + column) for (_, bag), (row, column) in key_instances.items()}
        spots = {cell: "VI" if cell in cells else "II" for cell in np.ndindex(4, 4 * bags)}
        pixels = draw_spots(create_background(4 * PATCH_SIZE, 4 * PATCH_SIZE * bags), spots) * rng.uniform(0.85, 1, 3)
        write_tiff(tmp_path / f"{name}.tif", rng.normal(pixels, 4).clip(0, 255).astype(np.uint8))
        if arch is None:
            points = [
                (label, shapely.Point(PATCH_SIZE * column, PATCH_SIZE * row)) for (row, column), label in spots.items()
            ]
            write_annotations(tmp_path / f"{name}.geojson", *points)
        return cells

    for index in range(10):
        write_slide(index, index % 2, bags=4)
    (tmp_path / "cohort.csv").write_text(
        "slide,label\n" + "".join(f"{n}.tif,{'VI' if n % 2 else 'II'}\n" for n in range(10))
    )
    dataset = tile_cohort(tmp_path / "cohort.csv", tmp_path / "dataset")
    # AD-MIL alone trains on bag labels only.
    model = thyroscope.train(dataset, tmp_path / "model", arch=arch, epochs=15 if arch else 3, widths="16,32,32")
    key_instances = write_slide("new", True, bags=40)
    patches = thyroscope.predict(tmp_path / "new.tif", model).patches
    top_attention_cells = patches.loc[patches.groupby("bag")["attention"].idxmax(), ["y", "x"]].to_numpy() // PATCH_SIZE
    assert np.mean([tuple(cell) in key_instances for cell in top_attention_cells]) >= 0.9


def test_existing_model_is_kept_until_overwritten(model, dataset, tmp_path):
    output_directory = shutil.copytree(model.path, tmp_path / "model")
    assert (
        thyroscope.train(dataset, output_directory, **MODEL_OPTIONS).compute_fingerprint()
        == model.compute_fingerprint()
    )
    with pytest.raises(ThyroscopeError, match="--overwrite"):
        thyroscope.train(dataset, output_directory, epochs=1)
    job = train_job(dataset, output_directory, TrainConfig.from_options(widths="8,8", epochs=1), overwrite=True)
    next(event for event in job if getattr(event, "done", 0) == 2)
    job.close()
    assert thyroscope.load_model(output_directory).compute_fingerprint() == model.compute_fingerprint()


def test_two_patients_train_uncalibrated_model_with_caveats(tmp_path):
    dataset = tile_cohort(write_cohort(tmp_path, 1), tmp_path / "dataset", classes="I,II,VI")
    model = thyroscope.train(dataset, tmp_path / "model", arch="tcs-cnn", epochs=1, widths="16,32,32")
    assert [("not calibrated" in text, "no example of I" in text) for text in model.list_caveats()] == [(1, 0), (0, 1)]
    with pytest.raises(ThyroscopeError, match="no labeled patient"):
        thyroscope.evaluate(model, dataset)


@pytest.mark.parametrize("pixels", [create_background(64, 64), draw_spots(create_background(64, 64), {(0, 0): "II"})])
def test_fewer_than_two_classes_are_rejected(tmp_path, pixels):
    write_tiff(tmp_path / "images" / "II" / "a.tif", pixels)
    with pytest.raises(ThyroscopeError, match="two classes"):
        thyroscope.train(tile_cohort(tmp_path / "images", tmp_path / "dataset"), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_pickled_weights_are_rejected(model, tmp_path):
    output_directory = shutil.copytree(model.path, tmp_path / "model")
    torch.save(model.network.state_dict(), output_directory / "weights.safetensors")
    with pytest.raises(ThyroscopeError, match="damaged"):
        thyroscope.load_model(output_directory)
