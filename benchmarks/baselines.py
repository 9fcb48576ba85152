"""Ordinary PyTorch loops around the same network, which Thyroscope's prediction and training are compared with."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from openslide import OpenSlide
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset
from torchvision.transforms.functional import to_tensor

import thyroscope
from benchmarks.inputs import create_sequential_network
from thyroscope.datasets.dataset import Dataset
from thyroscope.models.config import Architecture
from thyroscope.models.network import Network
from thyroscope.models.transforms import augment_images
from thyroscope.parallel import count_usable_cores

TRAIN_BATCH_SIZE = 16
GPU_BATCH_SIZE, CPU_BATCH_SIZE = 256, 2


class OpenSlidePatches(TorchDataset):
    """Reads uint8 patches through OpenSlide, with one handle in each worker process."""

    def __init__(self, path: Path, origins_xy: Sequence[tuple[int, int]]) -> None:
        self.path = path
        self.origins_xy = origins_xy
        self.slide: OpenSlide | None = None

    def __len__(self) -> int:
        return len(self.origins_xy)

    def __getitem__(self, index: int) -> np.ndarray:
        self.slide = self.slide or OpenSlide(self.path)
        return np.array(self.slide.read_region(self.origins_xy[index], 0, (256, 256)).convert("RGB"))


class AugmentedPatches(TorchDataset):
    """The patches and class indices of the dataset at `dataset_path`, augmented one at a time on the CPU."""

    def __init__(self, dataset_path: Path) -> None:
        self.dataset_path = dataset_path
        self.dataset: Dataset | None = None
        self.targets = thyroscope.load_dataset(dataset_path).patches["label"].factorize()[0]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        self.dataset = self.dataset or thyroscope.load_dataset(self.dataset_path)
        image = to_tensor(np.array(self.dataset.read_pixels([index])[0]))
        return augment_images(image[None])[0].contiguous(), self.targets[index]


def get_loader_options(device: torch.device) -> dict[str, object]:
    """Return the worker settings of a `DataLoader`. On a CPU, the network needs every core."""
    if device.type == "cpu":
        return {}
    return {"num_workers": max(1, count_usable_cores() - 2), "pin_memory": True, "multiprocessing_context": "fork"}


@torch.no_grad()
def predict_with_dataloader(patches: OpenSlidePatches, network: Network, device: torch.device) -> Iterator[int]:
    """Yield each batch's size. It is tuned: uint8 transfers, channels-last, pooling first, and fp16 on a GPU."""
    dtype, batch_size = (torch.float32, CPU_BATCH_SIZE) if device.type == "cpu" else (torch.float16, GPU_BATCH_SIZE)
    network = network.fold_batch_norms().move_to(device).to(dtype)
    for pixels in DataLoader(patches, batch_size, **get_loader_options(device)):
        images = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).to(dtype) / 255
        yield len(network.patch_head(network.dense(network.backbone(images))).softmax(dim=1))


def train_with_dataloader(dataset: Dataset, device: torch.device) -> Iterator[int]:
    """Yield each batch's size, from a plain loop in NCHW and fp32."""
    module = create_sequential_network(Network(Architecture(), 2)).to(device)
    optimizer = torch.optim.AdamW(module.parameters())
    loader = DataLoader(AugmentedPatches(dataset.path), TRAIN_BATCH_SIZE, shuffle=True, **get_loader_options(device))
    for images, targets in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(images.to(device)), targets.to(device)).backward()
        optimizer.step()
        yield len(targets)
