"""Load a pretrained encoder by name, from the Hugging Face Hub or from a directory."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import timm
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

from thyroscope.errors import FileError, UsageError
from thyroscope.models.config import Pretrained
from thyroscope.models.encoder_registry import ENCODERS, RegisteredEncoder, find_encoder
from thyroscope.models.timm_backbone import TimmBackbone, resolve_arguments
from thyroscope.models.transformers_format import ARCHITECTURE, convert_checkpoint

# DINOv2 is published at 518 px. Upsampling a patch to that costs six times as much and adds no detail.
_MAX_INPUT_SIZE, _REDUCED_INPUT_SIZE = 384, 224


@dataclass(frozen=True)
class _Source:
    """A `directory`, or else a `repository` on the Hub."""

    directory: Path | None
    repository: str
    registered: RegisteredEncoder | None

    @classmethod
    def from_name(cls, name: str) -> Self:
        directory = Path(name.removeprefix("local-dir:")).expanduser()
        if directory.is_dir():
            return cls(directory, "", find_encoder(directory.resolve().name))
        repository = re.sub(r"^hf[-_]hub:", "", name)
        if registered := find_encoder(repository):
            return cls(None, registered.repository, registered)
        if repository.count("/") != 1:
            raise UsageError(
                f"There is no encoder '{name}'. Give a timm model's name, its owner/name on the hub, a directory, "
                f"or one of {', '.join(encoder.name for encoder in ENCODERS)}."
            )
        return cls(None, repository, None)

    @property
    def timm_name(self) -> str:
        return f"local-dir:{self.directory}" if self.directory else f"hf-hub:{self.repository}"

    def get_file(self, name: str) -> Path:
        """Return the local path of the file `name`, or raise `FileNotFoundError` or `EntryNotFoundError`."""
        if self.directory:
            (path := self.directory / name).stat()
            return path
        repository, _, revision = self.repository.partition("@")
        return Path(hf_hub_download(repository, name, revision=revision or None))


def load_pretrained(name: str, arguments: Mapping[str, Any]) -> TimmBackbone:
    """Load a pretrained encoder. A ViT with an input above `_MAX_INPUT_SIZE` is built for `_REDUCED_INPUT_SIZE`.

    Args:
        name: A timm model name, a name in `ENCODERS`, `owner/model` on the Hugging Face Hub, or a directory. The last
            two are in timm's format, or a ViT or DINOv2 in that of transformers.
        arguments: Extra keyword arguments for the timm model's constructor.
    """
    source = None if not set(name) & set(":/\\") and timm.is_model(name) else _Source.from_name(name)
    try:
        if source is None:
            input_config = vars(timm.get_pretrained_cfg(name, allow_unregistered=False))
            return _load_timm_model(name, name.partition(".")[0], input_config, {}, arguments)
        saved = json.loads(source.get_file("config.json").read_bytes())
        registered, input_config, model_args = source.registered, {}, {}
        if registered:
            input_config = {"mean": registered.mean, "std": registered.std, "input_size": [registered.input_size]}
            model_args = registered.arguments | {"img_size": registered.input_size}
        if "architecture" not in saved:
            return _load_transformers_model(source, saved, input_config, arguments)
        # Older timm versions store the input's settings at the top level.
        input_config = saved.get("pretrained_cfg", saved) | input_config
        model_args = saved.get("model_args", {}) | model_args
        return _load_timm_model(source.timm_name, saved["architecture"], input_config, model_args, arguments)
    except GatedRepoError as error:
        assert source
        raise FileError(
            f"The encoder '{name}' is gated. Request access at https://huggingface.co/{source.repository}, wait for "
            "the approval, and run `hf auth login` with a token of that account."
        ) from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise FileError(
            f"The encoder '{name}' could not be loaded ({cause}). Check its name, the connection and --encoder-args."
        ) from error


def create_untrained(name: str) -> TimmBackbone:
    """Return the timm model `name` as `load_pretrained` builds it, but with random weights and no download."""
    return _load_timm_model(name, name.partition(".")[0], vars(timm.get_pretrained_cfg(name)), {}, {}, False)


def _load_timm_model(
    timm_name: str,
    architecture: str,
    input_config: Mapping[str, Any],
    saved_arguments: Mapping[str, Any],
    arguments: Mapping[str, Any],
    pretrained: bool = True,
) -> TimmBackbone:
    model_args, input_size = {**saved_arguments, "num_classes": 0}, None
    is_vit = architecture.startswith("vit_")
    # A ViT's patch size need not divide ours, whether or not its config says that its input size is fixed.
    if is_vit or input_config.get("fixed_input_size"):
        input_size = _get_square_size(model_args.get("img_size", input_config["input_size"]))
        if is_vit and input_size > _MAX_INPUT_SIZE:
            model_args["img_size"] = input_size = _REDUCED_INPUT_SIZE
        input_size = _get_square_size(arguments.get("img_size", input_size))
    model_args |= arguments
    model = timm.create_model(timm_name, pretrained=pretrained, **resolve_arguments(model_args))
    return _wrap_model(model, architecture, model_args, input_size, input_config)


def _load_transformers_model(
    source: _Source, config: Mapping[str, Any], input_config: Mapping[str, Any], arguments: Mapping[str, Any]
) -> TimmBackbone:
    if not input_config:
        processor = json.loads(source.get_file("preprocessor_config.json").read_bytes())
        input_config = {
            "mean": processor["image_mean"],
            "std": processor["image_std"],
            "input_size": config["image_size"],
        }
    input_size = _get_square_size(input_config["input_size"])
    input_size = _get_square_size(
        arguments.get("img_size", input_size if input_size <= _MAX_INPUT_SIZE else _REDUCED_INPUT_SIZE)
    )
    try:
        weights_path = source.get_file("model.safetensors")
    except (FileNotFoundError, EntryNotFoundError):
        weights_path = source.get_file("pytorch_model.bin")
    model_args, state = convert_checkpoint(
        config, timm.models.load_state_dict(str(weights_path), weights_only=True), input_size
    )
    model_args = {**model_args, "num_classes": 0, **arguments}
    model = timm.create_model(ARCHITECTURE, **resolve_arguments(model_args))
    model.load_state_dict(state)
    return _wrap_model(model, ARCHITECTURE, model_args, input_size, input_config)


def _wrap_model(
    model: Any, architecture: str, arguments: dict[str, Any], input_size: int | None, input_config: Mapping[str, Any]
) -> TimmBackbone:
    config = Pretrained(
        architecture=architecture,
        arguments=arguments,
        side=input_size,
        mean=input_config["mean"],
        spread=input_config["std"],
    )
    return TimmBackbone(config, model)


def _get_square_size(size: int | list[int]) -> int:
    """Return the edge length in `size`, which is a number or ends with a height and a width."""
    if isinstance(size, int):
        return size
    if len(set(size[-2:])) > 1:
        raise ValueError(f"its input of {size} is not square")
    return size[-1]
