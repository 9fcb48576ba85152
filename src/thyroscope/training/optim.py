"""Optimizers, learning-rate schedulers, and their checkpoint state."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from timm.optim import param_groups_layer_decay  # type: ignore[attr-defined]
from timm.optim.muon import zeropower_via_newtonschulz
from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler, ReduceLROnPlateau, SequentialLR

from thyroscope.models.backbone import Backbone, Tensors
from thyroscope.models.config import TrainConfig

_ADAMW_LR, _WEIGHT_DECAY = 3e-4, 0.05
_PRETRAINED_LR, _PRETRAINED_HEAD_LR = 1e-4, 1e-3
# In fine-tuning, each layer's learning rate is this fraction of the next one's.
_LAYER_DECAY = 0.75
_ATTENTION_LR = 2e-3
_MUON_LR, _MUON_MOMENTUM = 0.01, 0.9
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = [(3.4445, -4.7750, 2.0315)], 5
_ADAM_LR, _ADAM_L2 = 1e-4, 1e-4
_WARMUP_DIVISOR, _PLATEAU_EPOCHS = 6, 3


class ConvMuon(Optimizer):
    """Muon (Jordan et al. 2024) for convolutions followed by batch norm: `lr` is relative to the weight's norm.

    `timm.optim.Muon` always orthogonalizes in bfloat16, which is 35 times slower on a CPU without that type.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].mul_(_MUON_MOMENTUM).add_(weight.grad)
            update = zeropower_via_newtonschulz(
                (weight.grad + _MUON_MOMENTUM * momentum).flatten(1),
                _NEWTON_SCHULZ_STEPS,
                _NEWTON_SCHULZ_COEFFICIENTS,
                dtype=torch.float32,
            ).reshape(weight.shape)
            weight.sub_(update * (group["lr"] * weight.norm() / update.norm().clamp(min=1e-12)))


def create_encoder_optimizers(
    module: nn.Module, backbone: Backbone, config: TrainConfig, lr_scale: float
) -> list[Optimizer]:
    """Return AdamW for the trainable parameters of `module`, and Muon for convolutions that train from scratch."""
    architecture = config.architecture
    pretrained = set(backbone.parameters() if architecture.pretrained else [])
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    new = [parameter for parameter in trainable if parameter not in pretrained]
    convolutions = dict.fromkeys(parameter for parameter in new if parameter.ndim == 4 and architecture.has_norms)
    head_group = {
        "params": [parameter for parameter in new if parameter not in convolutions],
        "lr": lr_scale * (_PRETRAINED_HEAD_LR if pretrained else _ADAMW_LR),
    }
    groups: list[dict[str, Any]] = [{"params": [parameter for parameter in trainable if parameter in pretrained]}]
    if config.fine_tune:
        model = backbone.get_submodule("model")
        groups = param_groups_layer_decay(
            model, _WEIGHT_DECAY, getattr(model, "no_weight_decay", tuple)(), layer_decay=_LAYER_DECAY
        )
    for group in groups:
        group["lr"] = lr_scale * _PRETRAINED_LR * group.get("lr_scale", 1)
    adamw = AdamW([head_group, *groups], weight_decay=_WEIGHT_DECAY, fused=_select_fused(module))
    return [adamw, ConvMuon(convolutions, lr_scale * _MUON_LR)] if convolutions else [adamw]


def create_attention_optimizer(head: nn.Module, lr_scale: float) -> Optimizer:
    return AdamW(head.parameters(), lr_scale * _ATTENTION_LR, weight_decay=_WEIGHT_DECAY, fused=_select_fused(head))


def _select_fused(module: nn.Module) -> bool | None:
    """Return Adam's `fused` argument. PyTorch's default is fast on a GPU, and a loop of small operations on a CPU."""
    return next(module.parameters()).is_cpu or None


def create_paper_optimizer(module: nn.Module, backbone: nn.Module, lr_scale: float) -> Optimizer:
    """Return Adam with an L2 penalty λ‖w‖² on the linear layers outside `backbone`, which is weight decay 2λ."""
    backbone_parameters = set(backbone.parameters())
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    penalized = {parameter for parameter in trainable if parameter.ndim == 2 and parameter not in backbone_parameters}
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter in penalized], "weight_decay": 2 * _ADAM_L2},
        {"params": [parameter for parameter in trainable if parameter not in penalized]},
    ]
    return Adam(groups, lr_scale * _ADAM_LR)


def create_warmup_cosine_scheduler(optimizer: Optimizer, step_count: int) -> LRScheduler:
    """Raise the learning rate linearly for a sixth of `step_count`, then anneal it to 0. Step it after each batch."""
    warmup_count = max(1, step_count // _WARMUP_DIVISOR)
    warmup = LinearLR(optimizer, 1 / warmup_count, total_iters=warmup_count - 1)
    annealing = CosineAnnealingLR(optimizer, max(1, step_count - warmup_count))
    return SequentialLR(optimizer, [warmup, annealing], [warmup_count])


def create_plateau_scheduler(optimizer: Optimizer) -> ReduceLROnPlateau:
    """Halve the learning rate after three epochs without a higher validation recall. Step it after each epoch."""
    return ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=_PLATEAU_EPOCHS - 1, threshold=0)


def get_optimizer_state(optimizers: Sequence[Optimizer]) -> Tensors:
    """Return the state tensors of `optimizers`, keyed by "<optimizer index>.<parameter index>.<name>"."""
    return {
        f"{optimizer_index}.{parameter_index}.{name}": tensor
        for optimizer_index, optimizer in enumerate(optimizers)
        for parameter_index, state in optimizer.state_dict()["state"].items()
        for name, tensor in state.items()
    }


def load_optimizer_state(optimizers: Sequence[Optimizer], tensors: Tensors) -> None:
    """Restore the output of `get_optimizer_state`, with each tensor on its parameter's device and in its layout."""
    parameters = [[item for group in optimizer.param_groups for item in group["params"]] for optimizer in optimizers]
    for key, tensor in tensors.items():
        optimizer_index, parameter_index, name = key.split(".")
        parameter = parameters[int(optimizer_index)][int(parameter_index)]
        state = optimizers[int(optimizer_index)].state[parameter]
        state[name] = torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor
