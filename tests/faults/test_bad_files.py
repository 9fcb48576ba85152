import json
import pickle
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile

import thyroscope
from tests.scanners.multi_file import write_zarr
from tests.synthetic import create_background, create_texture
from thyroscope import ThyroscopeError
from thyroscope.slides.formats.compression import decode_jpeg, decode_jpeg_2000


def test_fuzzed_files_cause_no_crash_hang_or_unexpected_exception():
    command = [sys.executable, "-m", "tests.faults.damage", "12"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count(": 0 of 12") < process.stdout.count("of 12") / 4


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 2_000_000}, "along one axis"),
        ({"ImageWidth": 900_000, "ImageLength": 900_000}, "810,000,000,000 pixels"),
        ({"TileWidth": 32_768, "TileLength": 32_768}, "in one tile"),
    ],
)
def test_slide_over_size_limit_is_rejected(tmp_path, tags, message):
    tifffile.imwrite(
        path := tmp_path / "a.tif", create_background(64, 64), tile=(32, 32), compression="zlib", metadata=None
    )
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value, dtype=4)
    with pytest.raises(ThyroscopeError, match=f"{message}.*the limit is"):
        thyroscope.open_slide(path)


def test_tile_with_oversized_header_is_not_decoded():
    jpeg = bytearray(imagecodecs.jpeg8_encode(create_background(16, 16)))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    jpeg_2000 = bytearray(imagecodecs.jpeg2k_encode(create_background(16, 16), codecformat="j2k"))
    struct.pack_into(">II", jpeg_2000, 8, 60_000, 60_000)
    for decode, data in ((decode_jpeg, jpeg), (decode_jpeg_2000, jpeg_2000)):
        with pytest.raises(ValueError, match="declares 60000"):
            decode(bytes(data))


POINT = '{"type": "Point", "coordinates": [1, 2]}'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.geojson", lambda: f"[{','.join([POINT] * 200_001)}]", "200,001 annotations"),
        (
            "a.geojson",
            lambda: '{"properties": {"children": [' * 40 + POINT + ']}, "geometry": null}' * 40,
            "nested over 32",
        ),
        ("a.geojson", lambda: "[" * 100_000, "not GeoJSON"),
        ("a.geojson", lambda: POINT.replace("1", "1e999"), "coordinates"),
        ("a.xml", lambda: '<!DOCTYPE a [<!ENTITY b SYSTEM "secret.txt">]><Annotations>&b;</Annotations>', "entities"),
        (
            "a.xml",
            lambda: '<!DOCTYPE a [<!ENTITY b "b"><!ENTITY c "&b;&b;">]><Annotations>&c;</Annotations>',
            "entities",
        ),
    ],
)
def test_annotations_over_limit_or_with_xml_entities_are_rejected(tmp_path, name, text, message):
    (tmp_path / name).write_text(text())
    with pytest.raises(ThyroscopeError, match=message):
        thyroscope.load_annotations(tmp_path / name)


class PicklePayload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_zarr_with_pickle_codec_runs_no_code(tmp_path):
    write_zarr(path := tmp_path / "a.zarr", [create_texture(64, 64)], "0.4")
    for metadata in path.rglob(".zarray"):
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "pickle"}}))
        for chunk in filter(Path.is_file, metadata.parent.rglob("[0-9]*")):
            chunk.write_bytes(pickle.dumps(PicklePayload(tmp_path / "ran")))
    with pytest.raises(ThyroscopeError, match="Python pickles"), thyroscope.open_slide(path) as slide:
        slide.read(0, 0, 8, 8)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "encoder",
    [
        {"architecture": "hf-hub:someone/model"},
        {"architecture": "local-dir:."},
        {"arguments": {"pretrained": True}},
        {"arguments": {"checkpoint_path": "trap.pt"}},
        {"arguments": {"pretrained_cfg_overlay": {"file": "trap.pt"}}},
        None,
    ],
)
def test_untrusted_model_runs_no_code_and_opens_no_connection(model, tmp_path, monkeypatch, encoder):
    directory = shutil.copytree(model.path, tmp_path / "model")
    connections = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address: connections.append(address) or [])
    payload_path = tmp_path / "trap.pt" if encoder else directory / "weights.safetensors"
    payload_path.write_bytes(pickle.dumps(PicklePayload(tmp_path / "ran")))
    if encoder:
        metadata = json.loads((directory / "model.json").read_text())
        defaults = {"architecture": "test_resnet", "arguments": {}, "side": None, "mean": [0] * 3, "spread": [1] * 3}
        metadata["training"]["architecture"]["pretrained"] = defaults | encoder
        (directory / "model.json").write_text(json.dumps(metadata))
    with pytest.raises(ThyroscopeError, match="not allowed|has no model" if encoder else "damaged"):
        thyroscope.load_model(directory)
    assert (connections, (tmp_path / "ran").exists()) == ([], False)


def test_untrusted_dataset_cannot_reference_paths_outside_its_directory(dataset, tmp_path):
    directory = shutil.copytree(dataset.path, tmp_path / "dataset")
    pd.read_parquet(directory / "patches.parquet").assign(part="../..").to_parquet(directory / "patches.parquet")
    with pytest.raises(ThyroscopeError, match="outside its directory"):
        thyroscope.load_dataset(directory)


def test_exported_model_has_no_identifiers_and_predicts_identically(model, dataset, slide, tmp_path):
    (directory,) = thyroscope.export(model, "model", tmp_path / "shared")
    exported = thyroscope.load_model(directory)
    text = (directory / "model.json").read_text()
    assert not [name for name in (*dataset.slides["slide"], *dataset.slides["patient"]) if name in text]
    assert exported.predictions.empty
    assert np.array_equal(*(thyroscope.predict(slide, candidate).patches["p_VI"] for candidate in (model, exported)))
    assert thyroscope.evaluate(exported, dataset)["patch"]["n"] == thyroscope.evaluate(model, dataset)["patch"]["n"]
