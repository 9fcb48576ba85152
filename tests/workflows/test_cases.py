"""From slide labels alone to a specimen's category, its report and its files for other tools."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from torch.jit._serialization import load as load_torchscript
from typer.testing import CliRunner

import thyroscope
from tests.nuclei.scenes import add_blood, capture_canvas, create_canvas
from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import (
    PATCH_SIZE,
    corrupt_tile,
    create_background,
    draw_spots,
    write_annotations,
    write_svs,
    write_tiff,
)
from thyroscope.backends.device import CPU
from thyroscope.cli.app import app
from thyroscope.progress import run_job
from thyroscope.workflows.evaluate import gather_predictions

NEEDS_REVIEW = "needs review"


def draw_case(seed, malignant_count, group_count=6):
    """Return a smear with groups of 3 × 4 cells, one per patch, and the (row, column) of each malignant cell."""
    rng = np.random.default_rng(seed)
    # The groups are displaced at random, as slides with the same layout would be taken for duplicates.
    corners = np.argwhere(np.ones((3, 3)))[rng.permutation(9)[:group_count]] * (5, 6) + rng.integers(
        2, size=(group_count, 2)
    )
    cells = [(top + row, left + column) for top, left in corners.tolist() for row, column in np.ndindex(3, 4)]
    focus = {cells[index] for index in rng.permutation(len(cells))[:malignant_count]}
    spots = {cell: "VI" if cell in focus else "II" for cell in cells}
    pixels = draw_spots(create_background(15 * PATCH_SIZE, 18 * PATCH_SIZE), spots, is_cohesive=True)
    pixels = pixels ** rng.uniform(0.98, 1) + rng.normal(0, 2, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8), focus


@pytest.fixture(scope="module")
def dataset_and_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    rows = ["slide,patient,label,Histology"]
    for index, label in enumerate(["II", "VI"] * 10 + ["V"]):
        write_tiff(directory / f"{index}.tif", draw_case(index, 2 * (label != "II"))[0])
        rows.append(f"{index}.tif,P{index},{label},{'benign' if label == 'II' else 'PTC'}")
    (directory / "cohort.csv").write_text("\n".join(rows))
    dataset = thyroscope.tile(directory / "cohort.csv", directory / "dataset", classes="II,VI", patch_size=PATCH_SIZE)
    return dataset, thyroscope.train(dataset, directory / "model", widths="16,16,32", epochs=6)


@pytest.fixture(scope="module")
def result(dataset_and_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("case")
    lossless = {"compression": "zlib", "compressionargs": {}}
    write_svs(
        directory / "<b>Kim.svs",
        draw_case(50, 3, group_count=1)[0][:-10],
        description_fields="|MPP = 0.5",
        **lossless,
    )
    (directory / "new.csv").write_text("slide,patient\n<b>Kim.svs,=Hana")
    CliRunner().invoke(
        app, ["predict", f"{directory}/new.csv", f"--model={dataset_and_model[1].path}", f"--out={directory}/out"]
    )
    return thyroscope.load_result(directory / "out" / "<b>Kim")


@pytest.mark.parametrize(("malignant_count", "category"), [(0, "II"), (1, NEEDS_REVIEW), (2, "VI"), (5, "VI")])
def test_small_malignant_focus_determines_category_and_is_localized(
    dataset_and_model, tmp_path, malignant_count, category
):
    pixels, focus = draw_case(100, malignant_count, group_count=8)
    result = thyroscope.predict(write_tiff(tmp_path / "a.tif", pixels), dataset_and_model[1])
    predicted_malignant = result.patches.loc[result.patches["label"] == "VI", ["y", "x"]] // PATCH_SIZE
    assert set(predicted_malignant.itertuples(index=False, name=None)) == focus
    assert result.category == category, result.reasons
    assert any("too small to support a sensitivity of 95%" in reason for reason in result.reasons)


def draw_blood_smear():
    canvas = create_canvas(256, 256)
    add_blood(canvas)
    return capture_canvas(canvas)


@pytest.mark.parametrize("drops_blood", [True, False])
def test_blood_alone_is_never_benign_even_if_the_model_predicts_it(dataset_and_model, tmp_path, drops_blood):
    model = thyroscope.load_model(dataset_and_model[1].path)
    for head in (model.network.patch_head, model.network.slide_head.classifier):
        [*head.modules()][-1].bias.data[0] = 1000
    tiling = model.manifest.tiling.model_copy(update={"drops_blood": drops_blood})
    model = replace(model, manifest=model.manifest.model_copy(update={"tiling": tiling}))
    result = thyroscope.predict(write_tiff(tmp_path / "a.tif", draw_blood_smear()), model)
    assert set(result.patches["label"]) <= {"II"}
    assert drops_blood or result.manifest.probabilities[0] == pytest.approx(1)
    assert result.category == NEEDS_REVIEW
    assert any("low cellularity: 0 cell groups" in reason for reason in result.reasons)


def test_missed_nuclei_never_give_benign(dataset_and_model, insensitive_detector, tmp_path):
    slide = write_tiff(tmp_path / "a.tif", draw_case(100, 0)[0])
    results = [thyroscope.predict(slide, dataset_and_model[1], detector=path) for path in (None, insensitive_detector)]
    assert [result.category for result in results] == ["II", NEEDS_REVIEW]


def test_evaluate_and_predict_agree_on_each_category(dataset_and_model, tmp_path):
    model = dataset_and_model[1]
    single_cells = {(2 * row, 2 * column): "VI" for row, column in np.ndindex(3, 3)}
    cases = {
        "adequate": (draw_case(200, 0)[0], "II"),
        "five groups": (draw_case(201, 0, group_count=5)[0], NEEDS_REVIEW),
        "one malignant group": (draw_case(202, 4, group_count=1)[0], "VI"),
        "no group": (draw_spots(create_background(256, 256), single_cells, is_cohesive=True), NEEDS_REVIEW),
        "blood": (draw_blood_smear(), NEEDS_REVIEW),
    }
    slides = {name: write_tiff(tmp_path / f"{name}.tif", pixels) for name, (pixels, _) in cases.items()}
    (tmp_path / "new.csv").write_text("\n".join(["slide,patient,label", *(f"{name}.tif,{name},II" for name in cases)]))
    dataset = thyroscope.tile(tmp_path / "new.csv", tmp_path / "dataset", classes="II,VI", patch_size=PATCH_SIZE)
    specimens = run_job(gather_predictions(model, dataset, CPU)).predictions.query("level == 'slide'")
    expected = {name: category for name, (_, category) in cases.items()}
    assert dict(specimens[["patient", "category"]].to_numpy()) == expected
    assert {name: thyroscope.predict(path, model).category for name, path in slides.items()} == expected


def test_specimen_metrics_include_excluded_slides_and_histology(dataset_and_model):
    dataset, model = dataset_and_model
    with pytest.raises(thyroscope.ThyroscopeError, match=r"holds 'PTC'.*--map"):
        thyroscope.evaluate(model, dataset, against="histology")
    metrics = thyroscope.evaluate(model, dataset, against="histology", map={"ptc": "malignant"})
    assert (metrics["slide"]["n"], metrics["slide"]["accuracy"]) == (4, 1)
    assert metrics["specimens"]["table"] == {
        "II": {"II": 2, "VI": 0, NEEDS_REVIEW: 0},
        "V": {"II": 0, "VI": 1, NEEDS_REVIEW: 0},
        "VI": {"II": 0, "VI": 2, NEEDS_REVIEW: 0},
    }
    assert metrics["against"]["cytology"]["table"]["malignant"] == {"II": 0, "V": 1, "VI": 2}
    assert metrics["against"]["model"]["sensitivity"]["count"] == 3


def test_no_specimen_metrics_for_training_patients_or_unlabeled_slides(dataset_and_model, tmp_path):
    model = dataset_and_model[1]
    training_patient = next(patient for patient, role in model.manifest.roles.items() if role == "train")
    for name, malignant_count in (("a", 0), ("b", 3)):
        write_tiff(tmp_path / f"{name}.tif", draw_case(70, malignant_count, group_count=2)[0])
    write_annotations(tmp_path / "a.geojson", ("II", shapely.box(0, 0, 640, 640)))
    (tmp_path / "new.csv").write_text(f"slide,patient,label\na.tif,new,\nb.tif,{training_patient},III")
    metrics = thyroscope.evaluate(model, thyroscope.tile(tmp_path / "new.csv", tmp_path / "d", patch_size=PATCH_SIZE))
    assert (metrics["patch"]["n"], "specimens" in metrics) == (24, False)


def test_worklist_aggregates_specimens_and_keeps_previous_rows(dataset_and_model, tmp_path):
    for name, malignant_count in {"clear": 0, "also": 0, "bad": 3, "torn": 0, "other": 0, "later": 0}.items():
        write_tiff(tmp_path / f"{name}.tif", draw_case(len(name), malignant_count)[0])
    corrupt_tile(tmp_path / "torn.tif", 0)
    rows = [
        "clear.tif,A,left",
        "also.tif,A,right",
        "bad.tif,A,Right",
        "torn.tif,B,left",
        "other.tif,B,left",
        "gone.tif,C,",
    ]
    (tmp_path / "new.csv").write_text("\n".join(["slide,patient,specimen", *rows]))
    for source, exit_code in (("new.csv", 1), ("later.tif", 0)):
        command = ["predict", f"{tmp_path / source}", f"--model={dataset_and_model[1].path}", f"--out={tmp_path}/out"]
        assert CliRunner().invoke(app, command).exit_code == exit_code
    table = pd.read_csv(tmp_path / "out" / "worklist.csv")
    assert list(table["specimen_category"]) == ["VI", "VI", NEEDS_REVIEW, NEEDS_REVIEW, NEEDS_REVIEW, "II", "II"]
    assert [re.search(r"(\w+)\.tif", path)[1] for path in table["slide"][:3]] == ["bad", "also", "gone"]
    (tmp_path / "out" / "worklist.csv").write_text("slide,note\nlater.tif,mine")
    assert "is not a worklist" in CliRunner().invoke(app, command).stderr


def test_html_report_is_self_contained_and_escapes_or_pseudonymizes_names(result, tmp_path, monkeypatch):
    identified_path, pseudonymized_path = (
        thyroscope.export(result, "html", tmp_path / f"{codes}.html", codes=codes)[0] for codes in (False, True)
    )
    page = identified_path.read_text("utf-8")
    for expected_text in ("Suggested: VI Malignant", "97% (range 97", "&lt;b&gt;Kim.svs", "=Hana", 'alt="Grad-CAM"'):
        assert expected_text in page
    assert "Cannot predict: I Nondiagnostic, III Atypia" in page
    assert "Specimens auto-classified: 4 of 4" in page
    stained_area = 3 * (PATCH_SIZE * 0.5e-3) ** 2
    assert float(re.search(r"VI Malignant</th><td>3</td><td>([\d.]+) mm", page)[1]) == pytest.approx(
        stained_area, rel=0.5
    )
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert not re.search("Kim|Hana|Confidential", re.sub('"data:[^"]*', "", pseudonymized_path.read_text("utf-8")))


def test_report_rejects_wrong_slide_and_warns_of_missing_model(dataset_and_model, slide, tmp_path, caplog):
    result = thyroscope.predict(slide, shutil.copytree(dataset_and_model[1].path, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(thyroscope.ThyroscopeError, match="not the slide"):
        thyroscope.export(
            result, "html", tmp_path / "a.html", slide=write_tiff(tmp_path / "b.tif", create_background(64, 64))
        )
    assert "no Grad-CAM" in caplog.text


def test_geojson_has_tiles_and_merged_annotations_per_region(dataset_and_model, tmp_path):
    first, second = (
        draw_spots(create_background(90, 128), spots, is_cohesive=True)
        for spots in ({(0, 0): "II", (0, 1): "II"}, {(2, 3): "VI"})
    )
    result = thyroscope.predict(write_vsi(tmp_path / "a.vsi", Stack([first]), Stack([second])), dataset_and_model[1])
    result.patches["novelty"] = 0
    files = thyroscope.export(result, "GeoJSON", tmp_path / "out.geojson")
    expected_names = [
        f"out{table}.region-{region}.geojson" for region in (0, 1) for table in ("", ".groups", ".nuclei")
    ]
    assert [file.name for file in files] == expected_names
    (merged, *tiles), (_, edge) = (json.loads(file.read_text())["features"] for file in files[::3])
    assert shapely.geometry.shape(merged["geometry"]).equals(shapely.box(0, 0, 64, 32))
    assert merged["properties"] == {
        "objectType": "annotation",
        "classification": {"name": "II", "color": [0, 114, 178]},
        "name": "Predicted: II",
        "metadata": {"thyroscope.prediction": "II"},
    }
    assert [tile["properties"]["objectType"] for tile in tiles] == ["tile"] * 2
    assert shapely.geometry.shape(edge["geometry"]).bounds == (96, 64, 128, 90)
    assert edge["properties"]["measurements"]["p_VI"] == pytest.approx(result.patches["p_VI"].iloc[-1], abs=1e-6)
    with pytest.raises(thyroscope.ThyroscopeError, match="own annotations"):
        thyroscope.export(result, "geojson", tmp_path / "a.geojson")


def test_csv_export_writes_tables_and_does_not_overwrite(result, tmp_path):
    patches, bags, *_ = (pd.read_csv(file) for file in thyroscope.export(result.path, "csv", tmp_path / "a.csv"))
    assert patches["p_VI"].to_numpy() == pytest.approx(result.patches["p_VI"])
    assert len(bags) == len(result.bags)
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(thyroscope.ThyroscopeError, match="already exists"):
        thyroscope.export(result, "csv", tmp_path / "a.csv")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_export_returns_calibrated_probabilities(dataset_and_model, result, tmp_path):
    model = thyroscope.load_model(dataset_and_model[1].path)
    model.manifest.temperatures.__dict__["patch"] = 3.0
    script, config = thyroscope.export(model, "wsinfer", tmp_path / "out")
    patches = thyroscope.predict(result.manifest.slide, model).patches
    with thyroscope.open_slide(result.manifest.slide) as slide:
        pixels = np.stack([slide.read(y, x, PATCH_SIZE, PATCH_SIZE) for y, x in patches[["y", "x"]].to_numpy()])
    probabilities = load_torchscript(script)(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).softmax(dim=1).detach()
    assert probabilities.numpy() == pytest.approx(patches[["p_II", "p_VI"]].to_numpy(), abs=1e-4)
    assert json.loads(config.read_text())["spacing_um_px"] == 0.5
