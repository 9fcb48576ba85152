"""A specimen's category depends on its slides, not on the commands that predicted them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_tiff
from thyroscope.results.reasons import Reason

NEEDS_REVIEW = "needs review"
TABLES = {
    "cohort": "slide,patient,specimen\na1.tif,P1,A\na2.tif,P1,A\nb1.tif,P2,A",
    "first_row": "slide,patient,specimen\na1.tif,P1,A\na2.tif,,A\nb1.tif,P2,A",
    "only_a1": "slide,patient,specimen\na1.tif,P1,A",
    "only_a2": "slide,patient,specimen\na2.tif,p-01,a",
    "no_names": "slide\na2.tif\nb1.tif",
    "no_patient": "slide,specimen\na2.tif,A",
    "no_specimen": "slide,patient\na2.tif,P1",
}
EXPECTED = {"a1.tif": "VI", "a2.tif": "VI", "b1.tif": "II"}


@pytest.fixture(scope="module", autouse=True)
def decide_by_majority():
    """The small model has too few validation specimens to decide a slide, and these tests concern only specimens."""

    def decide_category(classes, probabilities, rule, patches, cells, unreadable):
        return patches["label"].mode()[0], [Reason(text="majority")]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("thyroscope.inference.predictor.decide_slide_category", decide_category)
        yield


def write_slide(path, label, column=0):
    return write_tiff(path, draw_spots(create_background(2 * PATCH_SIZE, 4 * PATCH_SIZE), {(0, column): label}))


def write_inputs(directory):
    for column, (name, label) in enumerate({"a1": "II", "a2": "VI", "b1": "II"}.items()):
        write_slide(directory / f"{name}.tif", label, column)
    for name, text in TABLES.items():
        (directory / f"{name}.csv").write_text(text)
    return directory


def read_worklist(directory):
    table = pd.read_csv(directory / "out" / "worklist.csv", dtype=str)
    return table.set_index(table["slide"].map(lambda path: Path(path).relative_to(directory).as_posix()))


def read_categories(directory):
    return read_worklist(directory)["specimen_category"].to_dict()


@pytest.fixture
def predict(model, tmp_path):
    def predict_sources(*names, model=model, **options):
        return thyroscope.predict_all([tmp_path / name for name in names], model, tmp_path / "out", **options)

    write_inputs(tmp_path)
    return predict_sources


SOURCES = st.sampled_from(["a1.tif", "a2.tif", "b1.tif", ".", *(f"{name}.csv" for name in TABLES)])


@settings(max_examples=15)
@given(data=st.data(), commands=st.lists(st.lists(SOURCES, min_size=1, max_size=2), max_size=2))
def test_command_order_does_not_change_categories(model, tmp_path_factory, data, commands):
    directory, output_directory = (
        write_inputs(tmp_path_factory.mktemp("order")),
        tmp_path_factory.mktemp("order-results"),
    )
    complete = data.draw(st.sampled_from([["cohort.csv"], ["first_row.csv"], ["cohort.csv", "a2.tif"]]))
    for names in data.draw(st.permutations([complete, *commands])):
        assert not thyroscope.predict_all([directory / name for name in names], model, output_directory)
    table = pd.read_csv(output_directory / "worklist.csv")
    assert (
        dict(zip(table["slide"].map(lambda path: Path(path).name), table["specimen_category"], strict=True)) == EXPECTED
    )


def test_respelled_patient_in_later_run_is_same_patient(predict, tmp_path):
    predict("only_a2.csv")
    predict("only_a1.csv")
    assert read_categories(tmp_path) == {"a1.tif": "VI", "a2.tif": "VI"}


def test_a_malignant_slide_without_a_patient_prevents_benign_for_its_specimen_name(predict, tmp_path):
    predict("only_a1.csv")
    predict("no_patient.csv")
    assert read_categories(tmp_path) == {"a1.tif": NEEDS_REVIEW, "a2.tif": "VI"}


def test_overwriting_one_result_keeps_its_specimen_and_updates_the_worklist(predict, model, tmp_path):
    write_slide(tmp_path / "a2.tif", "II", 3)
    predict("cohort.csv")
    assert set(read_categories(tmp_path).values()) == {"II"}
    result = thyroscope.predict(write_slide(tmp_path / "a2.tif", "VI"), model, out=tmp_path / "out", overwrite=True)
    assert (result.manifest.patient, result.manifest.specimen, read_categories(tmp_path)) == ("P1", "A", EXPECTED)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a1.tif,P1,A\nb1.tif,P2,B\na2.tif,,A", "a2.tif has no patient"),
        ("a2.tif,P2,A", "different values of patient"),
    ],
)
def test_ambiguous_membership_is_an_error(predict, tmp_path, rows, message):
    (tmp_path / "other.csv").write_text(f"slide,patient,specimen\n{rows}")
    with pytest.raises(thyroscope.ThyroscopeError, match=message):
        predict("cohort.csv", "other.csv")


def test_a_missing_slide_prevents_benign_until_its_table_is_corrected(predict, tmp_path):
    write_slide(tmp_path / "p2" / "2.ome.tif", "II", 3)
    (tmp_path / "p1.csv").write_text("slide,patient,specimen\na1.tif,P1,A\np1/2.ome.tif,P1,A")
    assert len(predict("p1.csv")) == 1
    predict("p2/2.ome.tif")
    predict("only_a1.csv")
    assert read_categories(tmp_path) == {"a1.tif": NEEDS_REVIEW, "p1/2.ome.tif": NEEDS_REVIEW, "p2/2.ome.tif": "II"}
    (tmp_path / "p1.csv").write_text("slide,patient,specimen\na1.tif,P1,A\nb1.tif,P1,A")
    predict("p1.csv")
    assert read_categories(tmp_path) == {"a1.tif": "II", "b1.tif": "II", "p2/2.ome.tif": "II"}


def test_rejected_prediction_leaves_worklist_unchanged(predict, tmp_path):
    predict("cohort.csv")
    expected = (tmp_path / "out" / "worklist.csv").read_bytes()
    assert "--overwrite" in predict("cohort.csv", precision="bf16")[0]
    assert (tmp_path / "out" / "worklist.csv").read_bytes() == expected


def test_user_columns_follow_their_slides(predict, tmp_path):
    predict("cohort.csv")
    table = read_worklist(tmp_path)
    table.insert(0, "Reader", pd.Series({"a1.tif": "007", "a2.tif": "Zoë; later"}))
    table[""] = pd.Series({"b1.tif": "unnamed"})
    table.loc["other.tif", ["slide", "Reader"]] = str(tmp_path / "other.tif"), "not a listed slide"
    table.to_csv(tmp_path / "out" / "worklist.csv", index=False, sep=";")
    (tmp_path / "a2.tif").rename(tmp_path / "renamed.tif")
    predict("renamed.tif")
    table = read_worklist(tmp_path)
    assert table.iloc[:, 0].dropna().to_dict() == {
        "a1.tif": "007",
        "renamed.tif": "Zoë; later",
        "other.tif": "not a listed slide",
    }
    assert table.iloc[:, -1].dropna().to_dict() == {"b1.tif": "unnamed"}
    assert table["specimen_category"].dropna().to_dict() == {"a1.tif": "VI", "renamed.tif": "VI", "b1.tif": "II"}


def test_a_directory_without_a_registry_takes_membership_from_its_worklist(predict, tmp_path):
    (tmp_path / "p1.csv").write_text("slide,patient,specimen\na1.tif,P1,A\nmissing.tif,P1,A")
    predict("p1.csv")
    (tmp_path / "out" / "specimens.json").unlink()
    predict("a1.tif")
    assert read_categories(tmp_path) == {"a1.tif": NEEDS_REVIEW, "missing.tif": NEEDS_REVIEW}


def test_slides_and_results_can_move_together(predict, model, tmp_path, tmp_path_factory):
    predict("cohort.csv")
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "lab")
    thyroscope.predict_all(moved / "a2.tif", model, moved / "out")
    assert read_categories(moved) == EXPECTED
