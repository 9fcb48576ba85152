import os
from pathlib import Path

import pytest
from hypothesis import settings

import thyroscope
from tests.synthetic import MODEL_OPTIONS, PATCH_SIZE, create_background, draw_spots, write_cohort, write_tiff

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# With an empty path, napari neither reads nor writes the developer's own settings.
os.environ["NAPARI_CONFIG"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run each file on one xdist worker, and all window tests on the same one, as they share the keyboard focus."""
    for item in items:
        is_window_test = item.path.is_relative_to(Path(__file__).with_name("plugin"))
        item.add_marker(pytest.mark.xdist_group("windows" if is_window_test else item.path.stem))


@pytest.fixture(autouse=True)
def isolate_user_directories(tmp_path_factory, monkeypatch):
    """Keep preferences, the pseudonym key and cases outside a project out of the developer's own directories."""
    directory = tmp_path_factory.mktemp("user")
    for name in ("preferences.user_config_path", "pseudonyms.user_config_path", "project.cases.user_data_path"):
        monkeypatch.setattr(f"thyroscope.workflows.{name}", lambda _: directory)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def dataset(cohort, tmp_path_factory):
    return thyroscope.tile(cohort, tmp_path_factory.mktemp("dataset"), classes="II,VI", patch_size=PATCH_SIZE)


@pytest.fixture(scope="session")
def model(dataset, tmp_path_factory):
    return thyroscope.train(dataset, tmp_path_factory.mktemp("model"), **MODEL_OPTIONS)


@pytest.fixture(scope="session")
def smear_project(tmp_path_factory):
    """Return the directory of the project of `write_smear_project`. Copy its parent before changing it."""
    from tests.smear_project import write_smear_project

    return write_smear_project(tmp_path_factory.mktemp("smears"))


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """Return the directories of two tiny untrained timm models, saved in timm's hub format."""
    import timm
    import torch
    from timm.models._hub import save_for_hf

    directory = tmp_path_factory.mktemp("encoders")
    for name in ("test_resnet", "test_vit"):
        torch.manual_seed(0)
        save_for_hf(timm.create_model(name), directory / name, safe_serialization=True)
    return {"cnn": directory / "test_resnet", "vit": directory / "test_vit"}


@pytest.fixture(scope="session")
def insensitive_detector(tmp_path_factory):
    """Return the directory of a detector that misses every nucleus, and is otherwise the shipped one."""
    from thyroscope.models.detector import DetectorNetwork
    from thyroscope.nuclei.channels import Channel
    from thyroscope.nuclei.weights import DETECTOR_FILE, load_shipped_weights

    network = DetectorNetwork.deserialize(load_shipped_weights().content)
    network.map_head.bias.data.view(len(Channel), -1)[Channel.CENTER] = -1000
    directory = tmp_path_factory.mktemp("detector")
    (directory / DETECTOR_FILE).write_bytes(network.serialize())
    return directory


@pytest.fixture
def spots():
    return {(0, 0): "II", (1, 2): "VI", (5, 9): "VI", (6, 1): "II", (6, 2): "II"}


@pytest.fixture
def slide(tmp_path, spots):
    return write_tiff(tmp_path / "unseen.tif", draw_spots(create_background(7 * PATCH_SIZE, 10 * PATCH_SIZE), spots))
