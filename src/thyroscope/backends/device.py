"""Device selection and capability checks."""

import os
import re
import shutil
from dataclasses import dataclass

import platformdirs
import torch

from thyroscope.cluster import get_local_worker_index
from thyroscope.errors import UsageError
from thyroscope.host_memory import prefer_huge_pages
from thyroscope.progress import DeviceMessage, Job, LogMessage


@dataclass(frozen=True)
class Device:
    torch: torch.device
    name: str
    """The display name, such as "CUDA (NVIDIA H100)"."""


CPU = Device(torch.device("cpu"), "CPU")


def select_device(requested: str = "auto") -> Job[Device]:
    """Return the `requested` device and log its name. "auto" selects CUDA, else MPS, else the CPU.

    Unless `requested` has an index, the workers of a local cluster take the CUDA devices in turn.
    """
    requested = requested.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", requested):
        raise UsageError(f"There is no device '{requested}'. Choose auto, cpu, cuda, cuda:N or mps.")
    prefer_huge_pages()
    has_cuda, has_mps = torch.cuda.is_available(), torch.backends.mps.is_available()
    device = torch.device(("cuda" if has_cuda else "mps" if has_mps else "cpu") if requested == "auto" else requested)
    if has_cuda and device == torch.device("cuda") and (worker_index := get_local_worker_index()) is not None:
        device = torch.device("cuda", worker_index % torch.cuda.device_count())
    diagnosis = None if has_cuda or requested == "cpu" else _diagnose_unused_gpu()
    if device.type == "cuda" and has_cuda and (device.index or 0) < torch.cuda.device_count():
        name = f"CUDA ({torch.cuda.get_device_name(device)})"
        # By default, compiled kernels are cached in a temporary directory.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(platformdirs.user_cache_path("thyroscope") / "kernels"))
    elif device.type == "mps" and has_mps:
        name = "MPS (Apple GPU)"
    elif device.type == "cpu":
        name = "CPU"
    else:
        raise UsageError(f"The device '{requested}' is not available. {diagnosis or 'Leave the device on auto.'}")
    yield DeviceMessage(f"Device: {name}")
    if diagnosis:
        yield LogMessage(diagnosis, warning=True)
    return Device(device, name)


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _diagnose_unused_gpu() -> str | None:
    """Return why PyTorch cannot use this machine's NVIDIA GPU, or None if there is no NVIDIA driver."""
    if not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda is None:
        return (
            "There is an NVIDIA GPU, but this PyTorch is built for the CPU only. To use the GPU, run "
            "`pip uninstall torch`, then the CUDA install command from https://pytorch.org/get-started/locally/"
        )
    return (
        f"There is an NVIDIA driver, but PyTorch finds no GPU that runs CUDA {torch.version.cuda}. "
        "Update the driver, and check that CUDA_VISIBLE_DEVICES does not hide the GPU."
    )
