import pytest
import torch

from thyroscope import ThyroscopeError
from thyroscope.backends.device import select_device
from thyroscope.progress import run_job


@pytest.fixture
def select_mocked_device(monkeypatch):
    """Return a function that runs `select_device` on mocked hardware, and returns the device type and the log."""

    def select(requested="auto", cuda=False, mps=False, driver=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(cuda))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test GPU")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if cuda else None)
        monkeypatch.setattr("shutil.which", lambda name: name if driver else None)
        messages = []
        device = run_job(select_device(requested), messages.append)
        return device.torch.type, [message.text for message in messages]

    return select


def test_fastest_available_device_is_selected_and_logged(select_mocked_device):
    assert select_mocked_device(cuda=True, mps=True, driver=True) == ("cuda", ["Device: CUDA (Test GPU)"])
    assert select_mocked_device(mps=True) == ("mps", ["Device: MPS (Apple GPU)"])
    assert select_mocked_device() == select_mocked_device("cpu", cuda=True) == ("cpu", ["Device: CPU"])


def test_nvidia_driver_with_cpu_only_torch_logs_installation_instructions(select_mocked_device):
    device, (_, warning) = select_mocked_device(driver=True)
    assert device == "cpu"
    assert "pip uninstall torch" in warning


@pytest.mark.parametrize("requested", ["cuda:1", "mps", "tpu"])
def test_unavailable_device_raises(select_mocked_device, requested):
    with pytest.raises(ThyroscopeError, match=requested):
        select_mocked_device(requested, cuda=True)


@pytest.mark.parametrize(
    ("requested", "worker_index", "expected"),
    [("auto", None, "cuda"), ("auto", 1, "cuda:1"), ("cuda", 4, "cuda:1"), ("cuda:2", 0, "cuda:2"), ("cpu", 1, "cpu")],
)
def test_local_workers_take_the_gpus_in_turn(monkeypatch, requested, worker_index, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test GPU")
    monkeypatch.setattr("thyroscope.backends.device.get_local_worker_index", lambda: worker_index)
    assert str(run_job(select_device(requested)).torch) == expected
