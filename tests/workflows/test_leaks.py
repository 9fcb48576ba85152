"""The training and validation patients of a model, and of its ancestors, are never evaluated."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, create_texture, draw_spots, write_cohort, write_tiff
from thyroscope.datasets.splits import plan_splits
from thyroscope.models.config import TrainConfig
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import run_job
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.training import train_project_job

FAST_OPTIONS = {"arch": "tcs-cnn", "epochs": 1}
# Each format takes the number of a patient. `write_cohort` names patient 3 "P03".
SPELLINGS = ["p-{}", "P  0{}", "\N{FULLWIDTH LATIN CAPITAL LETTER P}00{}", "P_0{}", "P0-{}"]
RESPELLED_IDS = [SPELLINGS[index % len(SPELLINGS)].format(index) for index in range(10)]


def tile_with_columns(cohort, directory, **columns):
    table = pd.read_csv(cohort)
    table = table.assign(slide=[str(cohort.parent / name) for name in table["slide"]], **columns)
    directory.mkdir(exist_ok=True)
    table.to_csv(directory / "edited.csv", index=False)
    return thyroscope.tile(
        directory / "edited.csv", directory / "dataset", classes="II,VI", patch_size=PATCH_SIZE, mpp=0.5
    )


def get_patients(model, *roles):
    return {patient for patient, role in model.manifest.roles.items() if role in roles}


def get_respelled_test_patients(model):
    return {RESPELLED_IDS[int(patient[1:])] for patient in get_patients(model, "test")}


@pytest.fixture(scope="module")
def parent(dataset, tmp_path_factory):
    return thyroscope.train(dataset, tmp_path_factory.mktemp("parent"), widths="8,8", **FAST_OPTIONS)


@pytest.fixture(scope="module")
def exported(parent, tmp_path_factory):
    return thyroscope.export(parent, "model", tmp_path_factory.mktemp("shared"))[0]


@pytest.fixture(scope="module")
def respelled_dataset(tmp_path_factory):
    """Return new slides of the patients in `dataset`, under other spellings of their IDs."""
    directory = tmp_path_factory.mktemp("respelt")
    return tile_with_columns(write_cohort(directory, seed=7), directory, patient=RESPELLED_IDS)


@pytest.mark.parametrize("fold_count", [None, 2])
@pytest.mark.parametrize("fold", ["test", "1"])
def test_start_from_excludes_parent_patients_for_any_fold_column(parent, cohort, tmp_path, fold, fold_count):
    training_patients = get_patients(parent, "train", "tune")
    folds = [fold if patient in sorted(training_patients)[:3] else "2" for patient in pd.read_csv(cohort)["patient"]]
    dataset = tile_with_columns(
        cohort, tmp_path, fold=[value if fold == "1" or value == fold else "" for value in folds]
    )
    child = thyroscope.train(dataset, tmp_path / "child", start_from=parent, folds=fold_count, **FAST_OPTIONS)
    assert set(child.predictions["patient"]) == get_patients(parent, "test")
    if fold == "test":
        assert not set(sorted(training_patients)[:3]) & child.manifest.roles.keys()


def test_project_test_set_excludes_patients_of_start_model(cohort, tmp_path):
    directory = shutil.copytree(cohort.parent, tmp_path / "lab")
    other = tile_with_columns(cohort, tmp_path, fold=["test"] * 2 + [""] * 8)
    parent = thyroscope.train(other, tmp_path / "parent", widths="8,8", **FAST_OPTIONS)
    project = run_job(open_project_job(directory, "II,VI"))
    project.update_settings(
        tiling=TilingConfig(patch_size=PATCH_SIZE),
        training=TrainConfig.from_options(**FAST_OPTIONS),
        start_from=str(parent.path),
    )
    child = thyroscope.load_model(run_job(train_project_job(project)))
    test_patients = {row["patient"] for row in project.rows.values() if row.get("fold") == "test"}
    assert test_patients == set(child.predictions["patient"]) == {"P00", "P01"}


def test_respelled_ids_are_recognized_by_model_and_export(parent, exported, respelled_dataset):
    expected = set(RESPELLED_IDS) - get_respelled_test_patients(parent)
    for model in (parent, thyroscope.load_model(exported)):
        assert model.find_training_patients(respelled_dataset) == expected
        assert thyroscope.evaluate(model, respelled_dataset)["patients"] == 2
        assert set(thyroscope.review(model, respelled_dataset, count=1000)["patient"]) == expected
    assert thyroscope.compare([exported, parent], respelled_dataset)["patients"] == 2


def test_exported_model_stores_salted_scrypt_hashes_and_no_ids(parent, exported):
    text = (exported / "model.json").read_text()
    record = json.loads(text)["used_record"]
    keys = [f"p{int(patient[1:])}" for patient in get_patients(parent, "train", "tune")]
    expected = {hashlib.scrypt(key.encode(), salt=record["salt"].encode(), n=4096, r=8, p=1, dklen=12) for key in keys}
    assert set(map(bytes.fromhex, record["id_hashes"])) == expected
    assert record["salt"]
    assert "P0" not in text


def test_chain_of_exports_recognizes_first_models_patients(parent, exported, respelled_dataset, tmp_path):
    external_dataset = tile_with_columns(write_cohort(tmp_path, 3, seed=5), tmp_path)
    child = thyroscope.train(external_dataset, tmp_path / "child", start_from=exported, **FAST_OPTIONS)
    (exported_child,) = thyroscope.export(child, "model", tmp_path / "shared-child")
    grandchild = thyroscope.train(respelled_dataset, tmp_path / "grandchild", start_from=exported_child, **FAST_OPTIONS)
    assert set(grandchild.predictions["patient"]) == get_respelled_test_patients(parent)


@pytest.mark.parametrize("source", ["model", "shared copy", "output directory"])
def test_retraining_keeps_roles_of_respelled_patients(parent, exported, respelled_dataset, tmp_path, source):
    if source == "output directory":
        shutil.copytree(parent.path, tmp_path / "model")
    roles_from = {"model": parent.path, "shared copy": exported}.get(source)
    model = thyroscope.train(
        respelled_dataset, tmp_path / "model", widths="8,8", roles_from=roles_from, overwrite=True, **FAST_OPTIONS
    )
    assert get_patients(model, "test") == get_respelled_test_patients(parent)


def draw_slide(kind, index):
    if kind == "dense":
        return create_texture(192, 192, index)
    cells = np.random.default_rng(index).permutation(16)[:5] if kind == "sparse" else [index]
    return draw_spots(
        create_background(8 * PATCH_SIZE, 8 * PATCH_SIZE), {(cell // 4 * 2, cell % 4 * 2): "II" for cell in cells}
    )


@pytest.mark.parametrize(("kind", "suffix"), [("dense", "jpg"), ("sparse", "jpg"), ("one object", "png")])
def test_a_reencoded_or_resized_training_slide_is_not_scored_under_a_new_id(tmp_path, kind, suffix):
    for index in range(10):
        write_tiff(tmp_path / f"{index}.tif", draw_slide(kind, index))
    labels = ["II", "VI"] * 5
    pd.DataFrame({"slide": [f"{n}.tif" for n in range(10)], "label": labels}).to_csv(tmp_path / "a.csv", index=False)
    first = tile_with_columns(tmp_path / "a.csv", tmp_path / "a", patient=list("abcdefghij"))
    model = thyroscope.train(first, tmp_path / "model", widths="8,8", **FAST_OPTIONS)
    for index in range(10):
        image = Image.fromarray(tifffile.imread(tmp_path / f"{index}.tif"))
        image = image.resize((160, 160), Image.Resampling.LANCZOS) if index < 5 and suffix == "jpg" else image
        image.save(tmp_path / f"{index}.{suffix}", quality=80)
    pd.DataFrame({"slide": [f"{n}.{suffix}" for n in range(10)], "label": labels}).to_csv(
        tmp_path / "b.csv", index=False
    )
    second = tile_with_columns(tmp_path / "b.csv", tmp_path / "b", patient=[f"new {name}" for name in "abcdefghij"])
    expected = {f"new {name}" for name in get_patients(model, "train", "tune")}
    exported = thyroscope.load_model(thyroscope.export(model, "model", tmp_path / "shared")[0])
    assert model.find_training_patients(second) == exported.find_training_patients(second) == expected
    assert thyroscope.evaluate(model, second)["patients"] == 2


@pytest.fixture
def format_1_dataset(dataset, tmp_path):
    """`dataset` with the columns of format 1, and five patients under two spellings each."""
    directory = shutil.copytree(dataset.path, tmp_path / "format-1")
    spellings = ["P-02", "p_02", "11", "11.0", "12", "\uff11\uff12", "P 01", "P01", "123-456", "123456"]
    patients = dict(zip(dataset.slides["slide"], spellings, strict=True))
    slides = dataset.slides.drop(columns="thumbnail_hash", errors="ignore")
    slides.assign(patient=spellings, person=spellings).to_parquet(directory / "slides.parquet")
    dataset.patches.assign(patient=dataset.patches["slide"].map(patients)).to_parquet(directory / "patches.parquet")
    return thyroscope.load_dataset(directory)


def test_a_format_1_dataset_is_split_by_the_current_identity_rule(format_1_dataset):
    folds = plan_splits(format_1_dataset, 5, None, {}, set()).folds
    actual = sorted(sorted(set(fold.select_patches(format_1_dataset, "test")["slide"])) for fold in folds)
    assert actual == [[f"slide-{index}.tif", f"slide-{index + 1}.tif"] for index in range(0, 10, 2)]


def test_tiling_again_adds_thumbnail_hashes_to_a_format_1_dataset(cohort, format_1_dataset):
    dataset = thyroscope.tile(cohort, format_1_dataset.path, classes="II,VI", patch_size=PATCH_SIZE)
    assert dataset.slides["thumbnail_hash"].str.len().tolist() == [64] * 10
