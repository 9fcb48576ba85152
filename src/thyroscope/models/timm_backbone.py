"""A timm model as a backbone."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import timm
import torch
from timm.layers.mlp import SwiGLUPacked
from torch import Tensor, nn

from thyroscope.models.backbone import Backbone
from thyroscope.models.config import Pretrained

_PROBE_SIZE = 224
_MIN_INPUT_SIZE = 96
# Prefixes of the arguments that make timm read or download a file.
_FORBIDDEN_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir", "file", "url", "hf_")


class TimmBackbone(Backbone):
    """The features are the spatial mean and maximum of the last feature maps, and the class token if there is one.

    The maximum preserves the response to a single abnormal cell.
    """

    def __init__(self, config: Pretrained, model: Any = None) -> None:
        """Wrap `model`, or else create one from `config` with uninitialized weights."""
        super().__init__()
        if model is None:
            if not timm.is_model(config.architecture) or set(config.architecture) & set(":/"):
                raise ValueError(f"timm has no model '{config.architecture}'")
            model = timm.create_model(config.architecture, pretrained=False, **resolve_arguments(config.arguments))
        self.config = config
        self.model = model.eval()
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config.spread).view(3, 1, 1), persistent=False)
        self.num_features = self._remove_unused_modules()

    def forward(self, images: Tensor) -> Tensor:
        feature_maps, pool = self.forward_feature_maps(images)
        return pool(feature_maps)

    def forward_feature_maps(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        input_size = self.config.side or max(images.shape[-1], _MIN_INPUT_SIZE)
        if input_size != images.shape[-1]:
            resized = nn.functional.interpolate(images.float(), input_size, mode="bilinear", antialias=True)
            images = resized.to(images.dtype)
        output = self.model.forward_features((images - self.get_buffer("mean")) / self.get_buffer("std"))
        class_tokens = []
        if output.ndim == 3:
            prefix_count = getattr(self.model, "num_prefix_tokens", output.shape[1] - math.isqrt(output.shape[1]) ** 2)
            class_tokens = [output[:, 0]] if prefix_count else []
            row_count = math.isqrt(output.shape[1] - prefix_count)
            output = output[:, prefix_count:].transpose(1, 2).unflatten(2, (row_count, -1))
        elif getattr(self.model, "output_fmt", None) == "NHWC":
            output = output.permute(0, 3, 1, 2)

        def pool(feature_maps: Tensor) -> Tensor:
            return torch.cat([feature_maps.mean(dim=(2, 3)), feature_maps.amax(dim=(2, 3)), *class_tokens], dim=1)

        return output, pool

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: small batches from a few slides would corrupt the batch norm statistics."""
        return super().train(False)

    def _remove_unused_modules(self) -> int:
        """Remove the classifier, which is 90% of VGG16's weights, and return the number of features."""
        used: set[nn.Module] = set()
        hooks = [module.register_forward_hook(lambda module, *_: used.add(module)) for module in self.model.modules()]
        with torch.no_grad():
            num_features = self(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE)).shape[1]
        for hook in hooks:
            hook.remove()
        for name in ("pre_logits", "head", "conv_head", "classifier", "fc"):
            if isinstance(module := getattr(self.model, name, None), nn.Module) and used.isdisjoint(module.modules()):
                setattr(self.model, name, nn.Identity())
        return int(num_features)


def resolve_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return timm's arguments for the JSON `arguments`, rejecting any that load a file.

    The value "SwiGLUPacked" becomes that layer class, and `layer_norm_eps` becomes a `norm_layer`.
    """
    if forbidden := [name for name in arguments if name.startswith(_FORBIDDEN_ARGUMENTS)]:
        raise ValueError(f"the argument '{forbidden[0]}' is not allowed, because it loads a file")
    resolved: dict[str, Any] = {
        name: SwiGLUPacked if value == "SwiGLUPacked" else value for name, value in arguments.items()
    }
    if eps := resolved.pop("layer_norm_eps", None):
        resolved["norm_layer"] = partial(nn.LayerNorm, eps=eps)
    return resolved
