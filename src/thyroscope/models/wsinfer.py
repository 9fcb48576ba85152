"""Export a model's patch head for WSInfer and QuPath's WSInfer extension."""

import json
import warnings

import torch
from torch import Tensor, nn

# Both tools load only TorchScript, and torch 2.16 exposes its tracer only in this private module.
from torch.jit._trace import trace

from thyroscope.errors import FileError, MissingPixelSizeError
from thyroscope.models.model import Model, Temperatures
from thyroscope.models.network import Network


class _CalibratedClassifier(nn.Module):
    """Maps RGB images in the range 0–1 to temperature-scaled logits. Both tools apply the softmax themselves."""

    def __init__(self, network: Network, temperature: float) -> None:
        super().__init__()
        assert network.patch_head is not None
        self.layers = nn.Sequential(network.backbone, network.dense, network.patch_head)
        self._temperature = temperature

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images)
        return logits / self._temperature


def serialize_torchscript(module: nn.Module, patch_size: int) -> bytes:
    """Trace `module` on (B, 3, `patch_size`, `patch_size`) input and return the TorchScript archive."""
    # The tracer warns that TorchScript is deprecated and that the patch size becomes a constant. Both are intended.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = trace(module, torch.zeros(2, 3, patch_size, patch_size), check_trace=False)
        return bytes(traced.save_to_buffer())


def build_wsinfer_files(model: Model, mpp: float | None) -> dict[str, bytes]:
    """Return the content of each file by name. `mpp` is the pixel size in µm for a model that has none."""
    manifest, patch_size = model.manifest, model.manifest.tiling.patch_size
    if model.network.patch_head is None:
        raise FileError(f"{model.path} classifies only bags, and WSInfer runs patches. Train one with a patch head.")
    if not (spacing := manifest.tiling.mpp or mpp):
        raise MissingPixelSizeError(f"{model.path} has no pixel size, and WSInfer needs one. Give its slides' (--mpp).")
    temperature = (manifest.temperatures or Temperatures()).patch
    classifier = _CalibratedClassifier(model.network.fold_batch_norms(), temperature).eval()
    pretrained = manifest.training.architecture.pretrained
    config = {
        "spec_version": "1.0",
        "architecture": pretrained.architecture if pretrained else "tcs-cnn",
        "num_classes": len(model.classes),
        "class_names": model.classes,
        "patch_size_pixels": patch_size,
        "spacing_um_px": spacing,
        "transform": [{"name": "Resize", "arguments": {"size": patch_size}}, {"name": "ToTensor"}],
    }
    return {
        "torchscript_model.pt": serialize_torchscript(classifier, patch_size),
        "config.json": json.dumps(config, indent=1).encode(),
    }
