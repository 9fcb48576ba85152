"""A dataset and a model keep the cell detector that they were made with."""

import shutil

import pytest

import thyroscope
from tests.synthetic import PATCH_SIZE
from thyroscope import ThyroscopeError


def test_dataset_and_model_carry_their_detector(cohort, slide, spots, insensitive_detector, dataset, tmp_path):
    detector = shutil.copytree(insensitive_detector, tmp_path / "detector")
    arguments = cohort, tmp_path / "dataset"
    thyroscope.tile(*arguments, classes="II,VI", patch_size=PATCH_SIZE, detector=detector)
    shutil.rmtree(detector)
    own_dataset = thyroscope.tile(*arguments, classes="II,VI", patch_size=PATCH_SIZE)
    assert (set(own_dataset.patches["nucleus_count"]), set(dataset.patches["nucleus_count"])) == ({0}, {1})

    thyroscope.train(own_dataset, tmp_path / "model", arch="tcs-cnn", widths="4", epochs=1)
    shutil.rmtree(own_dataset.path)
    assert len(thyroscope.predict(slide, tmp_path / "model").nuclei) == 0
    assert len(thyroscope.predict(slide, tmp_path / "model", detector=dataset.path).nuclei) == len(spots)


def test_another_detector_gives_another_result_with_a_caveat(model, slide, spots, insensitive_detector, tmp_path):
    caveat = "the model was trained with another cell detector"
    own = thyroscope.predict(slide, model, out=tmp_path)
    assert (len(own.nuclei), caveat in own.reasons) == (len(spots), False)
    assert thyroscope.predict(slide, model, out=tmp_path, detector=model.path).manifest.inputs == own.manifest.inputs
    with pytest.raises(ThyroscopeError, match="--overwrite"):
        thyroscope.predict(slide, model, out=tmp_path, detector=insensitive_detector)
    other = thyroscope.predict(slide, model, out=tmp_path, detector=insensitive_detector, overwrite=True)
    assert (len(other.nuclei), caveat in other.reasons) == (0, True)
    # A patch whose nucleus was missed is still classified.
    assert list(other.patches["label"]) == list(own.patches["label"])


def test_model_with_a_replaced_detector_file_is_refused(model, insensitive_detector, tmp_path):
    model_path = shutil.copytree(model.path, tmp_path / "model")
    shutil.copy(insensitive_detector / "detector.safetensors", model_path)
    with pytest.raises(ThyroscopeError, match=r"detector\.safetensors"):
        thyroscope.load_model(model_path)
