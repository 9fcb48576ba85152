"""Compatibility with a format 2 project of eight rendered smears. Never regenerate the files in format-2/.

In it, "Reader A" pinned group 0 of smear1.tif, labeled it VI, and signed the case as V.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pypdf import PdfReader

import thyroscope
from thyroscope.progress import run_job
from thyroscope.workflows.project.cases import Case
from thyroscope.workflows.project.opening import open_project_job


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "lab") / "thyroscope-project"


def test_model_reproduces_the_stored_cells_predictions_and_embeddings(directory):
    stored = thyroscope.load_result(directory / "results" / "model-1" / "smear1")
    recomputed = thyroscope.predict(stored.manifest.slide, stored.manifest.model, precision="fp32")
    assert recomputed.manifest.model_fingerprint == stored.manifest.model_fingerprint
    assert recomputed.patches["p_VI"].tolist() == pytest.approx(stored.patches["p_VI"].tolist(), abs=1e-3)
    assert np.allclose(recomputed.get_embeddings(), stored.get_embeddings(), atol=0.02)
    assert (len(stored.groups), len(stored.nuclei)) == (2, pytest.approx(len(recomputed.nuclei), abs=2))


def test_dataset_and_known_examples_load(directory):
    dataset = thyroscope.load_dataset(directory / "dataset")
    assert dataset.slides["label"].tolist() == ["II", "VI"] * 4
    assert np.stack(dataset.read_pixels(dataset.patches.index)).shape == (len(dataset.patches), 32, 32, 3)
    assert {"II", "VI"} <= set(dataset.load_annotations()["label"])
    hits = thyroscope.find_examples(directory / "results" / "model-1" / "smear1", 0, count=1000)
    assert set(hits["patient"]) < set(dataset.slides["patient"]) - {"Name1"}
    assert {"II", "VI"} <= set(hits["label"])


def test_marks_and_the_signed_report_load(directory, tmp_path):
    project = run_job(open_project_job(directory))
    result = thyroscope.load_result(directory / "results" / "model-1" / "smear1")
    with thyroscope.open_slide(result.manifest.slide) as slide:
        finding = Case.open(slide, project, result, result.cells).reading.get_row(0)
    assert (finding["is_pinned"], finding["reader_label"]) == (True, "VI")
    (path,) = thyroscope.export(result, "pdf", tmp_path)
    page = PdfReader(path).pages[0]
    assert all(text in page.extract_text() for text in ("V Suspicious for malignancy", "Reader A"))
    assert len(page.images) == 1
