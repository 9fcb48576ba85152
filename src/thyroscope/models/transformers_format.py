"""Convert a ViT or DINOv2 checkpoint of the transformers library to timm, without running any of its code."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from timm.layers.pos_embed import resample_abs_pos_embed

from thyroscope.models.backbone import Tensors

ARCHITECTURE = "vit_base_patch16_224"
"""The timm model whose every size the converted arguments replace."""
_MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
_RENAMES = (
    (r"^(vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)
_UNUSED_PREFIXES = ("mask_token", "pooler.", "classifier.")


def convert_checkpoint(config: Mapping[str, Any], weights: Tensors, input_size: int) -> tuple[dict[str, Any], Tensors]:
    """Return the arguments of `ARCHITECTURE` and its state dict, for images of `input_size` pixels.

    Args:
        config: The contents of config.json.
        weights: The state dict, with the keys that transformers saves.
        input_size: The position embeddings are resampled to this size.
    """
    if config["model_type"] not in _MODEL_TYPES or config.get("hidden_act", "gelu") != "gelu":
        raise ValueError(
            f"it is a transformers model of type '{config['model_type']}', and not a ViT or DINOv2 with GELU"
        )
    state = {_rename_key(key): tensor.float() for key, tensor in weights.items()}
    state = {key: tensor for key, tensor in state.items() if not key.startswith(_UNUSED_PREFIXES)}
    for key in [key for key in state if ".attn.query." in key]:
        parts = [state.pop(key.replace("query", name)) for name in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    has_registers, grid_size = "reg_token" in state, input_size // config["patch_size"]
    positions = resample_abs_pos_embed(state["pos_embed"], [grid_size, grid_size], antialias=has_registers)
    if has_registers:
        # timm's models with registers have no position embedding for the class token.
        state["cls_token"], positions = state["cls_token"] + positions[:, :1], positions[:, 1:]
    arguments = {
        "img_size": input_size,
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        # timm truncates the product of this and the width.
        "mlp_ratio": math.nextafter(len(state["blocks.0.mlp.fc1.weight"]) / config["hidden_size"], math.inf),
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in state else None,
        "reg_tokens": state["reg_token"].shape[1] if has_registers else 0,
        "no_embed_class": has_registers,
        "layer_norm_eps": config["layer_norm_eps"],
        **({"mlp_layer": "SwiGLUPacked", "act_layer": "silu"} if config.get("use_swiglu_ffn") else {}),
    }
    return arguments, state | {"pos_embed": positions}


def _rename_key(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key
