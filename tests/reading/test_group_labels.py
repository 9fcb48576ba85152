"""A class key on a finding becomes label overrides."""

import json

import pytest

from thyroscope.datasets.label_overrides import load_overrides
from thyroscope.errors import UsageError
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.project.cases import Case
from thyroscope.workflows.project.group_labels import label_finding
from thyroscope.workflows.project.tiling import tile_project_job


def list_overrides(project):
    return {(y, x): label for y, x, label in load_overrides(project.overrides_path)[["y", "x", "answer"]].to_numpy()}


def test_a_label_reaches_the_groups_patches_in_the_dataset_and_can_be_removed(grid):
    grid.project.edit_rows({"../a.tif": {"label": "II"}, "../b.tif": None, "../c.tif": None})
    # The detector would not take these squares for nuclei.
    grid.project.update_settings(tiling=TilingConfig(drops_blood=False))
    case = grid.open_case()
    label_finding(case, 6, "VI", None)
    label_finding(case, 0, "IV", None)
    label_finding(case, 0, None, None)
    patches = run_job(tile_project_job(grid.project)).patches
    reviewed = patches[patches["label_source"] == "review"]
    assert reviewed[["y", "x", "label"]].to_numpy().tolist() == [[1024, 0, "VI"], [1024, 256, "VI"]]
    assert set(patches.drop(reviewed.index)["label"]) == {"II"}
    assert grid.open_case().reading.findings["reader_label"].dropna().to_dict() == {6: "VI"}


def test_a_shared_patch_has_the_most_severe_label(grid):
    grid.project.update_settings(tiling=grid.project.settings.tiling.model_copy(update={"patch_size": 1024}))
    case = grid.open_case()
    for row, label, expected in ((0, "VI", "VI"), (1, "II", "VI"), (0, None, "II")):
        label_finding(case, row, label, None)
        assert list_overrides(grid.project) == {(0, 0): expected}


@pytest.mark.parametrize("source", ["table", "numbered folds", "model"])
def test_a_test_patient_is_never_labeled(grid, tmp_path, source):
    model_path = None
    if source == "model":
        (model_path := tmp_path / "model").mkdir()
        (model_path / "model.json").write_text(json.dumps({"roles": {"p-01": "test"}}))
    else:
        folds = ("Test", "") if source == "table" else ("1", "2")
        grid.project.edit_rows({"../b.tif": {"fold": folds[0]}, "../c.tif": {"fold": folds[1]}})
    with pytest.raises(UsageError, match="in the test set"):
        label_finding(grid.open_case(), 0, "VI", model_path)
    assert (list_overrides(grid.project), grid.open_case().reading.saved.marks) == ({}, {})


def test_a_slide_outside_a_project_cannot_be_labeled(grid):
    with pytest.raises(UsageError, match="stored in a project"):
        label_finding(Case.open(grid.slide, None, grid.result, grid.result.cells), 0, "VI", None)
