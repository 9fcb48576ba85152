"""Folds, the paper's recipe, resuming, reports and comparisons."""

import base64
import re
import shutil
from xml.etree import ElementTree

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from sklearn.metrics import roc_auc_score

import thyroscope
from tests.synthetic import (
    PATCH_SIZE,
    create_background,
    create_texture,
    draw_spots,
    write_annotations,
    write_cohort,
    write_tiff,
)
from thyroscope import ThyroscopeError
from thyroscope.datasets.splits import plan_splits
from thyroscope.models.config import TrainConfig
from thyroscope.progress import LogMessage, Progress, run_job
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.workflows.train import train_job

FAST_OPTIONS = {"widths": "8,8", "epochs": 2}


def tile_cohort(cohort, output_directory, **options):
    return thyroscope.tile(cohort, output_directory, **{"classes": "II,VI", "patch_size": PATCH_SIZE} | options)


def set_columns(cohort, **columns):
    pd.read_csv(cohort).assign(**columns).to_csv(cohort, index=False)
    return cohort


def get_patients(dataset, split, role):
    return set(split.select_patches(dataset, role)["patient"])


@pytest.mark.parametrize("fold_count", [2, 3, 5])
def test_folds_are_patient_disjoint_exhaustive_and_stratified(dataset, fold_count):
    plan = plan_splits(dataset, fold_count, None, {}, set())
    assert (sum(split.roles == "test" for split in plan.folds) == 1).all()
    for split in plan.folds:
        assert sum(len(get_patients(dataset, split, role)) for role in ("train", "tune", "test")) == 10
        assert split.select_patches(dataset, "test").groupby("label")["patient"].nunique().tolist() == pytest.approx(
            [5 / fold_count] * 2, abs=0.7
        )
    assert "test" not in plan.roles.values()


def test_fold_column_is_respected_and_test_patients_are_in_no_fold(tmp_path):
    dataset = tile_cohort(
        set_columns(write_cohort(tmp_path), fold=[0, 0, 7, 7, "", "", "", "", "test", "test"]), tmp_path / "dataset"
    )
    plan = plan_splits(dataset, 2, "patch", {}, set())
    assert [(split.unit, split.fold) for split in plan.folds] == [
        ("patient", 0),
        ("patient", 7),
        ("patch", 1),
        ("patch", 2),
    ]
    assert get_patients(dataset, plan.folds[1], "test") > {"P02", "P03"}
    assert all(split.roles[dataset.patches["patient"].isin(["P08", "P09"])].isna().all() for split in plan.folds)
    assert get_patients(dataset, plan.folds[2], "test") == get_patients(dataset, plan.folds[2], "train")
    with pytest.raises(ThyroscopeError, match="9 folds need 9 labeled patients"):
        plan_splits(dataset, 9, None, {}, set())
    metrics = thyroscope.evaluate(thyroscope.train(dataset, tmp_path / "model", folds=2, **FAST_OPTIONS), dataset)
    assert (metrics["patch"]["n"], metrics["locked"]["patch"]["n"]) == (160, 40)


def test_rare_classes_and_confounders_are_reported_before_training(tmp_path):
    cohort = set_columns(
        write_cohort(tmp_path, 4), label=["II", "VI"] * 3 + ["IV", "II"], stain=["Diff-Quik", "Pap"] * 4
    )
    job = train_job(
        tile_cohort(
            set_columns(
                cohort,
                stain=lambda table: table["stain"].where(table.index != 2, "DIFF-QUIK").where(table.index != 6, "Pap"),
            ),
            tmp_path / "dataset",
            classes="II,IV,VI",
        ),
        tmp_path / "model",
        TrainConfig(folds=3),
    )
    messages = []
    while isinstance(event := next(job), LogMessage):
        messages.append(event.text)
    job.close()
    text = "\n".join(messages)
    assert "IV has too few patients (1) for the split: it is not trained in fold" in text
    assert "Diff-Quik: 3 II, 0 IV, 0 VI" in text
    assert "3 of the 3 slides with stain 'Diff-Quik' are II, against 1 of the other 5" in text


@pytest.fixture(scope="module")
def noise_experiment(tmp_path_factory):
    """Return the dataset, model, metrics and report directory for slides with unique colors and unrelated labels."""
    directory = tmp_path_factory.mktemp("noise")
    rng = np.random.default_rng(0)
    rows = ["slide,patient,label,site"]
    for index, color in enumerate(np.ndindex(2, 2, 2)):
        pixels = create_background(192, 192)
        pixels[:160] = rng.normal(20 + 120 * np.array(color), 5, (160, 192, 3)).clip(0, 255)
        write_tiff(directory / f"{index}.tif", pixels)
        rows.append(f"{index}.tif,=P{index},{'VI' if sum(color) % 2 else 'II'},{'<b>$A$' if index < 4 else 'B'}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    dataset = tile_cohort(directory / "cohort.csv", directory / "dataset")
    with pytest.MonkeyPatch.context() as monkeypatch:
        # The attention heads would take most of the time, and their accuracy does not matter here.
        monkeypatch.setattr("thyroscope.training.stages._HEAD_STEP_COUNT", 10)
        model = thyroscope.train(dataset, directory / "model", folds=4, split="patch", widths="16,16", epochs=6)
    return dataset, model, thyroscope.evaluate(model.path, dataset, out=directory / "report"), directory / "report"


def test_patch_split_inflates_metrics_and_is_flagged(noise_experiment):
    _, _, metrics, report = noise_experiment
    assert metrics["patch"]["macro_auc"] < 0.5 < 0.8 < metrics["leaky"]["patch"]["macro_auc"]
    assert any("leak" in note for note in metrics["notes"])
    assert "split by patch; leaks" in (report / "report.html").read_text("utf-8")


def test_metrics_match_out_of_fold_predictions(noise_experiment):
    dataset, _, metrics, report = noise_experiment
    table = pd.read_csv(report / "predictions.csv").query("split == 'by patient' and level == 'patch'")
    assert len(table) == metrics["counts"]["scored"]["patches"] == len(dataset.patches)
    assert table.groupby("patient")["fold"].nunique().max() == 1
    assert metrics["patch"]["macro_auc"] == pytest.approx(roc_auc_score(table["label"] == "VI", table["p_VI"]))
    is_correct = ((table["p_VI"] > 0.5) == (table["label"] == "VI")).groupby(table["fold"]).mean()
    assert [metrics["patch"][name]["accuracy"] for name in ("fold_mean", "fold_sd")] == pytest.approx(
        [is_correct.mean(), is_correct.std()]
    )
    assert {value: site_metrics["n"] for value, site_metrics in metrics["patch"]["by"]["site"].items()} == {
        "<b>$A$": 120,
        "B": len(table) - 120,
    }
    assert table["patient"].str.startswith("'=").all()


def test_report_embeds_svg_figures_and_escapes_names(noise_experiment):
    page = (noise_experiment[-1] / "report.html").read_text("utf-8")
    figures = dict(re.findall(r'alt="([^"]+)" src="data:image/svg\+xml;base64,([^"]+)"', page))
    for kind in (
        "confusion",
        "roc",
        "precision-recall",
        "reliability",
        "errors",
        "training-loss",
        "grad-cam",
        "attention",
    ):
        assert any(name.startswith(kind) for name in figures)
    assert sum(name.startswith("distribution") for name in figures) == 3
    for name, svg in figures.items():
        assert base64.b64decode(svg) == (noise_experiment[-1] / f"{name}.svg").read_bytes()
        assert ElementTree.fromstring(base64.b64decode(svg)).tag.endswith("svg")
    assert ("&lt;b&gt;$A$" in page, "<b>" in page, "color-only baseline" in page) == (True, False, True)


def test_compare_requires_identical_folds(noise_experiment, tmp_path):
    dataset, model, metrics, _ = noise_experiment
    other = thyroscope.train(dataset, tmp_path / "other", arch="tcs-cnn", folds=4, **FAST_OPTIONS)
    rows = thyroscope.compare([model, other], dataset, out=tmp_path / "table.csv")["rows"]
    assert [(row["model"], row["level"]) for row in rows] == [
        ("model", "patch"),
        ("model", "bag"),
        ("model", "slide"),
        ("other", "patch"),
        ("colour only", "patch"),
    ]
    assert rows[3]["lead"]["macro_auc"] == pytest.approx(
        thyroscope.evaluate(other, dataset)["patch"]["macro_auc"] - metrics["patch"]["macro_auc"]
    )
    assert len(pd.read_csv(tmp_path / "table.csv")) == 5
    with pytest.raises(ThyroscopeError, match="same --folds"):
        thyroscope.compare([model, thyroscope.train(dataset, tmp_path / "single", **FAST_OPTIONS)], dataset)


def test_paper_recipe_has_no_norms_or_augmentation_and_keeps_best_epoch(noise_experiment, tmp_path, monkeypatch):
    monkeypatch.setattr("thyroscope.training.tasks.augment_images", None)
    model = thyroscope.train(noise_experiment[0], tmp_path / "long", arch="tcs-cnn", recipe="paper", depth=2, epochs=6)
    assert not [module for module in model.network.modules() if "Norm" in type(module).__name__]
    assert [block.conv.out_channels for block in model.network.backbone.blocks] == [64, 64]
    best_epoch = max(model.manifest.history, key=lambda epoch: (epoch.tune_recall, -epoch.tune_loss)).number
    assert best_epoch < 6
    stopped = thyroscope.train(
        noise_experiment[0], tmp_path / "short", arch="tcs-cnn", recipe="paper", depth=2, epochs=best_epoch
    )
    assert stopped.compute_fingerprint() == model.compute_fingerprint()
    assert TrainConfig.from_options(recipe="paper").epochs == 50


@pytest.mark.parametrize("options", [{"folds": 2}, {"recipe": "paper"}])
@pytest.mark.slow
def test_repeatedly_interrupted_training_matches_uninterrupted_run(dataset, tmp_path, monkeypatch, options):
    config = TrainConfig.from_options(widths="8,8", epochs=3, **options)
    uninterrupted = run_job(train_job(dataset, tmp_path / "unbroken", config))
    monkeypatch.setattr("thyroscope.training.loop._CHECKPOINT_INTERVAL_SECONDS", 0)
    starts, stops = [], []
    for stage, fraction in (("on patches", 0.1), ("on patches", 0.4), ("on patches", 0.9), ("on attention", 0.5)):
        job = train_job(dataset, tmp_path / "broken", config)
        steps = (event for event in job if isinstance(event, Progress) and event.stage.endswith(stage))
        starts.append(next(steps).done)
        stops.append(next(step.done for step in steps if step.done > fraction * step.total))
        job.close()
        with pytest.raises(ThyroscopeError, match="unfinished"):
            thyroscope.load_model(tmp_path / "broken")
    resumed = run_job(train_job(dataset, tmp_path / "broken", config))
    # The first interruption is inside the first epoch, and no step is repeated.
    assert starts[:2] == [0, stops[0]]
    assert (resumed.compute_fingerprint(), resumed.manifest.history) == (
        uninterrupted.compute_fingerprint(),
        uninterrupted.manifest.history,
    )
    assert not list((tmp_path / "broken").glob(".checkpoints"))
    assert (
        run_job(train_job(dataset, tmp_path / "seed", config.model_copy(update={"seed": 1}))).compute_fingerprint()
        != resumed.compute_fingerprint()
    )


def test_duplicate_image_under_two_patients_is_detected_after_reencoding(tmp_path, caplog):
    images = [create_texture(256, 256, seed) for seed in range(4)]
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    shutil.copy(tmp_path / "0.png", tmp_path / "4.png")
    Image.fromarray(images[1]).resize((200, 200)).save(tmp_path / "5.jpg", quality=70)
    names = sorted(path.name for path in tmp_path.iterdir())
    pd.DataFrame({"slide": names, "patient": list("abcdef"), "label": ["II", "VI"] * 3}).to_csv(tmp_path / "cohort.csv")
    dataset = tile_cohort(tmp_path / "cohort.csv", tmp_path / "dataset")
    assert "0.png and 4.png, 1.png and 5.jpg" in caplog.text
    test_patients = [get_patients(dataset, split, "test") for split in plan_splits(dataset, 4, None, {}, set()).folds]
    assert sorted(map(sorted, test_patients)) == [["a", "e"], ["b", "f"], ["c"], ["d"]]


def test_ink_unknown_stain_and_blur_are_novel_and_need_review(model, tmp_path):
    pixels = draw_spots(create_background(PATCH_SIZE, 5 * PATCH_SIZE), {(0, 0): "II", (0, 1): "VI", (0, 2): "VI"})
    pixels[:, 2 * PATCH_SIZE : 3 * PATCH_SIZE] = cv2.GaussianBlur(pixels[:, 2 * PATCH_SIZE : 3 * PATCH_SIZE], (0, 0), 4)
    for column, color in ((3, (15, 15, 15)), (4, (150, 130, 20))):
        cv2.circle(pixels, (column * PATCH_SIZE + PATCH_SIZE // 2, PATCH_SIZE // 2), PATCH_SIZE // 3, color, -1)
    result = thyroscope.predict(write_tiff(tmp_path / "a.tif", pixels), model)
    heatmaps = Heatmaps.from_result(result)
    assert [heatmaps.legend[index - 1][0][:5] for index in heatmaps.class_codes[0][0]] == [
        "II Be",
        "VI Ma",
        *["Needs"] * 3,
    ]
    assert "3 of its 5 patches are unlike anything in training" in result.reasons


def test_max_patches_selects_whole_bags_and_annotated_bags_first(tmp_path):
    write_tiff(tmp_path / "a.tif", draw_spots(create_background(512, 512), dict.fromkeys(np.ndindex(16, 16), "II")))
    write_annotations(tmp_path / "a.geojson", ("VI", shapely.MultiPoint([(300, 40), (500, 500)])))
    (tmp_path / "cohort.csv").write_text("slide\na.tif")
    patches = tile_cohort(tmp_path / "cohort.csv", tmp_path / "dataset", max_patches=50).patches
    assert (patches.groupby("bag").size().tolist(), patches["label"].count()) == ([16] * 3, 2)


@pytest.mark.slow
def test_experiment_estimates_cost_and_runs_all_models(encoders, tmp_path, caplog):
    # The paper's threshold keeps only bags that are at least 5% dark.
    cohort = write_cohort(tmp_path, 3, cell_count=40)
    options = {
        "classes": "II,VI",
        "patch_size": PATCH_SIZE,
        "folds": 2,
        "epochs": 1,
        "max_patches": 16,
        "ablation": False,
    }
    options["baselines"] = [str(encoders["cnn"])]
    assert thyroscope.experiment(cohort, tmp_path / "out", estimate=True, **options) is None
    assert "About 96 patches" in caplog.text
    assert not (tmp_path / "out").exists()
    rows = thyroscope.experiment(cohort, tmp_path / "out", **options)["rows"]
    assert [(row["model"], bool(row["leaky"])) for row in rows] == [
        ("tcs-cnn", True),
        ("ad-mil", True),
        ("test_resnet", False),
        ("colour only", True),
    ]
    assert len(list(tmp_path.glob("out/reports/*/report.html"))) == 3
