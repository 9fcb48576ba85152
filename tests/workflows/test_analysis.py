"""Similarity search, maps, feature exports and cohort reports, on rendered smears."""

import io
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from openslide import OpenSlide
from scipy.spatial.distance import cdist
from typer.testing import CliRunner

import thyroscope
from tests.scanners.multi_file import write_mrxs
from tests.smear_project import SLIDE_COUNT, get_slide_label
from tests.synthetic import create_background, draw_spots
from thyroscope import ThyroscopeError
from thyroscope.cli.app import app
from thyroscope.models.network import convert_to_images


@pytest.fixture
def results(smear_project):
    return smear_project / "results" / "model-1"


@pytest.fixture
def model_path(smear_project):
    return smear_project / "models" / "model-1"


def compute_embeddings(model_path, pixels):
    network = thyroscope.load_model(model_path).network
    with torch.no_grad():
        return network.dense(network.backbone(convert_to_images(torch.from_numpy(np.stack(pixels))))).numpy()


def read_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iterfind(".//{*}text")]


def test_h5_pairs_openslides_coordinates_with_the_networks_features(model, spots, tmp_path):
    write_mrxs(tmp_path / "a.mrxs", draw_spots(create_background(256, 320), spots))
    result = thyroscope.predict(tmp_path / "a.mrxs", model, out=tmp_path / "results", precision="fp32")
    (path,) = thyroscope.export(result.path, "h5", tmp_path)
    assert thyroscope.export(result.path, "h5", tmp_path) == [path]
    with h5py.File(path) as file, OpenSlide(tmp_path / "a.mrxs") as slide:
        level, size = file["coords"].attrs["patch_level"], file["coords"].attrs["patch_size"]
        pixels = [np.asarray(slide.read_region(xy, level, (size, size)))[..., :3] for xy in file["coords"][:].tolist()]
        assert len(pixels) == len(spots)
        assert file["features"][:] == pytest.approx(compute_embeddings(model.path, pixels), abs=0.02)


def test_dataset_exports_hold_every_patch_and_no_names_with_codes(smear_project, model_path, tmp_path):
    dataset = thyroscope.load_dataset(smear_project / "dataset")
    expected = compute_embeddings(model_path, dataset.read_pixels(dataset.patches.index))
    (path,) = thyroscope.export(dataset, "h5ad", tmp_path, model=model_path, codes=True)
    data = anndata.read_h5ad(path)
    assert np.allclose(data.X, expected, atol=1e-3)
    assert data.obs["label"].astype("str").tolist() == dataset.patches["label"].tolist()
    assert (data.obsm["spatial"] == dataset.patches[["x", "y"]].to_numpy() + 64).all()
    assert data.obs["patient"].nunique() == SLIDE_COUNT
    paths = thyroscope.export(dataset.path, "h5", tmp_path / "h5", model=model_path)
    assert [path.name for path in paths] == [f"smear{index}.h5" for index in range(SLIDE_COUNT)]
    with h5py.File(paths[3]) as file:
        assert np.allclose(file["features"], expected[dataset.patches["slide"] == "../smear3.tif"], atol=1e-3)
    assert not re.search(rb"smear\d|Name\d", path.read_bytes())


@pytest.mark.parametrize("file_format", ["csv", "parquet", "h5", "h5ad"])
def test_codes_leave_no_name_in_any_export_of_results(results, tmp_path, file_format):
    for codes in (False, True):
        directory = tmp_path / str(codes)
        directory.mkdir()
        paths = thyroscope.export(results, file_format, directory, codes=codes)
        assert sorted(paths) == sorted(path for path in directory.rglob("*") if path.is_file())
        text = b"".join(path.name.encode() + path.read_bytes() for path in paths)
        assert bool(re.search(rb"smear\d|Name\d", text)) != codes


def test_parquet_has_the_tables_and_a_summary_per_slide(results, tmp_path):
    thyroscope.export(results, "parquet", tmp_path)
    result, summary = thyroscope.load_result(results / "smear2"), pd.read_parquet(tmp_path / "summary.parquet")
    row = summary.set_index("slide").loc["smear2.tif"]
    assert (len(summary), row["patient"], row["nucleus_count"]) == (SLIDE_COUNT, "Name2", len(result.nuclei))
    assert pd.read_parquet(tmp_path / "slides" / "smear2.nuclei.parquet").drop(columns="slide").equals(result.nuclei)
    outlines = shapely.from_wkb(pd.read_parquet(tmp_path / "slides" / "smear2.groups.parquet")["geometry"].to_numpy())
    assert shapely.equals(outlines, result.groups["geometry"].to_numpy()).all()


def test_missing_embeddings_and_extras_are_explained(results, tmp_path, monkeypatch):
    format_1 = Path(__file__).parents[1] / "stored" / "format-1" / "thyroscope-project" / "results" / "model-1" / "1"
    with pytest.raises(ThyroscopeError, match=r"no embeddings\. Predict the slide again, with --overwrite"):
        thyroscope.export(format_1, "h5", tmp_path)
    with pytest.raises(ThyroscopeError, match="There is no group -1"):
        thyroscope.find_similar(results / "smear0", -1)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ThyroscopeError, match=r"napari-thyroscope\[hdf5\]"):
        thyroscope.export(results, "h5", tmp_path)


def test_similar_groups_are_the_nearest_other_groups(results):
    loaded = [thyroscope.load_result(path) for path in sorted(results.glob("smear*"))]
    embeddings = np.concatenate([result.get_embeddings("groups") for result in loaded])
    keys = [(result.manifest.slide, group) for result in loaded for group in result.groups["group"]]
    order = np.argsort(cdist(embeddings[:1], embeddings[1:], "cosine")[0])[:5] + 1
    invocation = CliRunner().invoke(app, f"similar {results / 'smear0'} --group 0 --among {results} --count 5")
    hits = pd.read_csv(io.BytesIO(invocation.stdout_bytes))
    assert list(zip(hits["slide"], hits["group"], strict=True)) == [keys[index] for index in order]
    assert sorted(thyroscope.find_similar(loaded[0], 0)["group"]) == loaded[0].groups["group"].tolist()[1:]


def test_known_examples_are_of_other_patients_and_are_shared_only_on_request(
    smear_project, model_path, results, tmp_path
):
    model_path, dataset = shutil.copytree(model_path, tmp_path / "model"), smear_project / "dataset"
    result, files = thyroscope.load_result(results / "smear1"), sorted(model_path.rglob("*"))
    hits = thyroscope.find_examples(result, 0, model=model_path, dataset=dataset, count=1000)
    assert set(hits["patient"]) == {f"Name{index}" for index in range(SLIDE_COUNT)} - {"Name1"}
    assert sorted(model_path.rglob("*")) == files
    for label in ("II", "VI"):
        slides = [index for index in range(SLIDE_COUNT) if get_slide_label(index) == label]
        nuclei = pd.concat(thyroscope.load_result(results / f"smear{index}").nuclei for index in slides)
        areas = hits.loc[(hits["label"] == label) & (hits["nucleus_count"] > 4), "nuclear_area_um2"]
        assert areas.median() == pytest.approx(nuclei.loc[nuclei["group"] >= 0, "area_um2"].mean(), rel=0.35)

    shared = tmp_path / "shared"
    thyroscope.export(model_path, "model", shared, examples=dataset)
    shared_hits = thyroscope.find_examples(result, 0, model=shared, count=1000)
    assert shared_hits["similarity"].tolist() == hits["similarity"].tolist()
    assert not re.search(r"smear\d|Name\d", shared_hits.to_csv())
    with pytest.raises(ThyroscopeError, match="patients' pixels"):
        thyroscope.export(model_path, "model", shared)
    thyroscope.export(model_path, "model", shared, overwrite=True)
    with pytest.raises(ThyroscopeError, match="no known examples"):
        thyroscope.find_examples(result, 0, model=shared)


def test_maps_have_editable_figures_and_warn_of_a_site(smear_project, model_path, results, tmp_path):
    dataset = thyroscope.load_dataset(smear_project / "dataset")
    embedding_map = thyroscope.map_embeddings(dataset, model=model_path, out=tmp_path, max_points=40)
    table = embedding_map.table
    assert table["slide"].value_counts().size == SLIDE_COUNT
    assert table[["slide", "y", "x"]].equals(dataset.patches.loc[table.index, ["slide", "y", "x"]])
    assert {"A", "B"} <= set(read_svg_texts(tmp_path / "by-site.svg"))
    assert "200 µm" in read_svg_texts(tmp_path / "mosaic.svg")
    assert not replace(embedding_map, separation={"label": 0.6, "site": 0.5}).warnings
    assert "separates by site" in replace(embedding_map, separation={"label": 0.4, "site": 0.5}).format_summary()
    groups = thyroscope.map_embeddings(results, cohort=smear_project / "cohort.csv").table
    assert groups["label"].tolist() == [get_slide_label(int(name[-1])) for name in groups["slide"]]


def test_malignant_nuclei_are_larger(smear_project, results, tmp_path):
    table = thyroscope.compare_measurements(results, cohort=smear_project / "cohort.csv", out=tmp_path)
    benign, malignant = table[table["measurement"] == "nuclear_area_um2"].itertuples()
    assert (benign.category, benign.patient_count, malignant.patient_count) == ("II", 4, 4)
    assert malignant.lower_quartile > benign.upper_quartile
    assert "Nuclear area (µm²)" in read_svg_texts(tmp_path / "measurements.svg")


def test_map_and_measure_read_a_cohort_table_in_another_encoding(smear_project, results, tmp_path):
    cohort = pd.read_csv(smear_project / "cohort.csv")[["slide", "patient", "label"]]
    cohort["site"] = ["Zürich", "Zürich", "Genève", "Genève"] * (SLIDE_COUNT // 4)
    cohort["slide"] = [smear_project / name for name in cohort["slide"]]
    cohort.to_csv(tmp_path / "cohort.csv", index=False, encoding="cp1252")
    options = {"cohort": tmp_path / "cohort.csv", "encoding": "cp1252"}
    assert set(thyroscope.map_embeddings(results, **options).table["site"]) == {"Zürich", "Genève"}
    assert set(thyroscope.compare_measurements(results, **options)["category"]) == {"II", "VI"}


def test_card_has_subgroups_and_no_names_and_the_report_links_each_error_cell(smear_project, model_path, tmp_path):
    page = thyroscope.write_model_card(model_path, smear_project / "dataset", tmp_path).read_text("utf-8")
    assert all(text in page for text in ("By site, patch head", "2 cross-validation folds by patient", "Temperature"))
    assert not re.search(r"smear\d\.tif|>Name\d|image/jpeg", page)
    metrics = thyroscope.evaluate(model_path, smear_project / "dataset", out=tmp_path / "report")
    report = (tmp_path / "report" / "report.html").read_text("utf-8")
    confusion = np.array(metrics["patch"]["confusion"])
    cells = [
        (f"{row}-{column}", str(count)) for (row, column), count in np.ndenumerate(confusion) if count and row != column
    ]
    assert cells
    assert re.findall(r'href="#errors-([\d-]+)">(\d+)', report) == cells
    assert re.findall(r'id="errors-([\d-]+)">\s*<h3>.* of (\d+)', report) == cells
    assert "Sensitivity" in read_svg_texts(tmp_path / "report" / "roc-patch.svg")
