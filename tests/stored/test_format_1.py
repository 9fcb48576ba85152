"""Compatibility with a format 1 project of twelve synthetic slides. Never regenerate the files in format-1/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

import thyroscope
from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.progress import run_job
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.readings import list_specimens_job

LOADERS = {
    "dataset/dataset.json": thyroscope.load_dataset,
    "models/model-1/model.json": thyroscope.load_model,
    "results/model-1/1/result.json": thyroscope.load_result,
    "project.json": lambda directory: run_job(open_project_job(directory)),
}


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "lab") / "thyroscope-project"


def test_dataset_loads_pixels_and_labels(directory):
    dataset = thyroscope.load_dataset(directory / "dataset")
    assert dataset.patches["label_source"].value_counts().to_dict() == {"slide": 32, "annotation": 1, "review": 1}
    for patch, pixels in zip(dataset.patches.itertuples(), dataset.read_pixels(range(36)), strict=True):
        assert np.array_equal(
            pixels, tifffile.imread(directory / patch.slide)[patch.y : patch.y + 32, patch.x : patch.x + 32]
        )


def test_dataset_trains_with_the_default_recipe(directory, tmp_path):
    model = thyroscope.train(directory / "dataset", tmp_path / "model", arch="tcs-cnn", widths="8,8")
    assert thyroscope.evaluate(model, directory / "dataset")["patch"]["accuracy"] == 1


def test_model_reproduces_stored_result(directory):
    stored = thyroscope.load_result(directory / "results" / "model-1" / "1")
    recomputed = thyroscope.predict(stored.manifest.slide, stored.manifest.model)
    assert list(stored.patches["label"]) == ["VI"] * 3
    assert (recomputed.category, recomputed.manifest.model_fingerprint) == (
        stored.category,
        stored.manifest.model_fingerprint,
    )
    # Format 1 derived `bloody` from a patch's hue. It now comes from the cell detector, and no prediction uses it.
    assert (list(stored.patches["bloody"]), recomputed.manifest.blood_patch_count) == ([True] * 3, 0)
    for expected, actual in (
        (stored.patches.drop(columns="bloody"), recomputed.patches),
        (stored.bags, recomputed.bags),
    ):
        pd.testing.assert_frame_equal(expected, actual[expected.columns], atol=1e-3, rtol=1e-3)
    assert thyroscope.evaluate(stored.manifest.model, directory / "dataset")["patch"]["accuracy"] == 1


def test_project_loads_annotation_override_reading_and_result(directory):
    project = run_job(open_project_job(directory))
    (annotation,) = thyroscope.load_annotations(project.get_record("../1.tif").annotations[0])
    assert (annotation.label, annotation.geometry.equals(shapely.box(0, 32, 32, 64))) == ("VI", True)
    assert list(load_overrides(project.overrides_path)["answer"]) == ["Ignore"]
    specimens = run_job(list_specimens_job(project, project.resolve_path(project.settings.model))).set_index("patient")
    assert (len(specimens), specimens.loc["P1", "reader"], specimens.loc["P1", "concern"] > 0.5) == (12, "VI", True)


@pytest.mark.parametrize("name", LOADERS)
def test_newer_format_version_is_rejected(directory, name):
    file = directory / name
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"format_version": 99, "new": 1}))
    with pytest.raises(thyroscope.ThyroscopeError, match="made by a newer Thyroscope"):
        LOADERS[name](file.parent)
