"""Grad-CAM (Selvaraju et al. 2017)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from thyroscope.arrays import Pixels
from thyroscope.classes import match_class
from thyroscope.errors import UsageError
from thyroscope.models.model import Model, resolve_model
from thyroscope.models.network import Network, convert_to_images
from thyroscope.storage import PathLike


def grad_cam(model: Model | PathLike, patch: Pixels, label: str | None = None) -> NDArray[np.float32]:
    """Compute a heatmap of the evidence for one class in a patch.

    Args:
        model: A model or its directory. If it has no patch head, the patch is classified as a bag of one.
        patch: (size, size, 3) uint8 RGB pixels that cover the area of one model patch, at any resolution.
        label: The class to explain. Default: the most probable class.

    Returns:
        A (size, size) heatmap in the range 0–1.
    """
    model = resolve_model(model)
    class_name = label and match_class(label, model.classes)
    if label and class_name not in model.classes:
        raise UsageError(f"The model has no class '{label}'. Choose from {', '.join(model.classes)}.")
    if patch.dtype != np.uint8 or patch.shape != (len(patch), len(patch), 3):
        raise UsageError(f"A patch must be square uint8 RGB, and this is {patch.dtype} of shape {patch.shape}.")
    return np.asarray(compute_grad_cams(model, model.network, [patch], [class_name])[0])


def compute_grad_cams(
    model: Model, network: Network, patches: Sequence[Pixels], class_names: Sequence[str | None]
) -> NDArray[np.float32]:
    """Return the (N, size, size) `grad_cam` of N equally sized `patches` in one pass.

    Args:
        model: The source of the classes and the patch size.
        network: The model's network, or a copy of it on any device.
        patches: The pixels to explain.
        class_names: The class to explain in each patch, or None for the most probable one.
    """
    pixels = torch.from_numpy(np.stack(patches)).to(next(network.parameters()).device)
    images = functional.interpolate(convert_to_images(pixels), model.manifest.tiling.patch_size, mode="area")
    with torch.no_grad():
        feature_maps, pool = network.backbone.forward_feature_maps(images)
    with torch.enable_grad():
        embeddings = network.dense(pool(feature_maps.requires_grad_()))
        if network.patch_head is not None:
            logits = network.patch_head(embeddings)
        else:
            assert network.bag_head is not None
            logits = network.bag_head(embeddings, [1] * len(patches)).logits
        indices = [
            model.classes.index(name) if name else predicted
            for name, predicted in zip(class_names, logits.argmax(dim=1).tolist(), strict=True)
        ]
        # Each logit depends on one patch, so the gradient of their sum holds the gradient of each.
        (gradients,) = torch.autograd.grad(logits[range(len(patches)), indices].sum(), feature_maps)
    heatmaps = (gradients.mean(dim=(2, 3), keepdim=True) * feature_maps.detach()).sum(dim=1, keepdim=True).relu()
    heatmaps = functional.interpolate(heatmaps, pixels.shape[1], mode="bilinear")[:, 0]
    return (heatmaps / heatmaps.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)).cpu().numpy()
