"""Test table encodings, skipped files and ICC profiles through the CLI."""

from dataclasses import replace

import imagecodecs
import pytest
from typer.testing import CliRunner

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_tiff
from thyroscope.cli.app import app

PIXELS = draw_spots(create_background(64, 64), {(1, 1): "VI"})


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_tile_and_predict_accept_encoding_option(model, tmp_path):
    write_tiff(tmp_path / "a.tif", PIXELS)
    (table := tmp_path / "cohort.csv").write_text("slide,patient,label\na.tif,최,VI", "cp949")
    assert "--encoding" in str(invoke_cli("tile", table, "--out", tmp_path / "dataset").exception)
    invoke_cli("tile", table, "--out", tmp_path / "dataset", "--encoding", "cp949")
    invoke_cli("predict", table, "--model", model.path, "--out", tmp_path / "out", "--encoding", "cp949")
    assert list(thyroscope.load_dataset(tmp_path / "dataset").slides["patient"]) == ["최"]
    assert thyroscope.load_result(tmp_path / "out" / "a").manifest.patient == "최"


def test_directory_scan_lists_skipped_files(model, tmp_path):
    write_tiff(tmp_path / "slides" / "VI" / "a.tif", PIXELS)
    (tmp_path / "slides" / "VI" / "b.ndpis").write_text("[NanoZoomer Digital Pathology Image Set]")
    for command in (["tile"], ["predict", "--model", model.path]):
        assert "VI/b.ndpis" in invoke_cli(*command, tmp_path / "slides", "--out", tmp_path / command[0]).stderr


def test_model_without_icc_conversion_requires_unconverted_dataset(model, tmp_path):
    write_tiff(tmp_path / "slides" / "VI" / "a.tif", PIXELS, iccprofile=imagecodecs.cms_profile("adobergb"))
    tiling = model.manifest.tiling.model_copy(update={"convert_to_srgb": False})
    model = replace(model, manifest=model.manifest.model_copy(update={"tiling": tiling}))
    converted, unconverted = (
        thyroscope.tile(tmp_path / "slides", tmp_path / str(icc), classes="II,VI", patch_size=PATCH_SIZE, icc=icc)
        for icc in (True, False)
    )
    with pytest.raises(thyroscope.ThyroscopeError, match="--no-icc"):
        thyroscope.evaluate(model, converted)
    assert (unconverted.read_pixels([0])[0] == PIXELS[PATCH_SIZE:, PATCH_SIZE:]).all()
    assert thyroscope.evaluate(model, unconverted)["patch"]["n"] == 1
