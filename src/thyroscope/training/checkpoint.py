"""Training state saved between optimizer steps, so that an interrupted run resumes."""

from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
from pydantic import Field
from safetensors import SafetensorError, safe_open

from thyroscope.evaluation.history import EpochMetrics
from thyroscope.models.backbone import Tensors
from thyroscope.settings import Settings
from thyroscope.storage import wrap_os_errors, write_file


class Position(Settings):
    """The stage with index `stage_index` has completed `epoch_count` epochs, and `step_count` steps of the next."""

    stage_index: int = 0
    epoch_count: int = 0
    step_count: int = 0
    history: list[EpochMetrics] = Field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    position: Position = field(default_factory=Position)
    groups: dict[str, Tensors] = field(default_factory=dict)
    """Named groups of tensors, such as the weights and the optimizer state."""


def load_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`, or an empty one if the file is missing or damaged."""
    groups: dict[str, Tensors] = {}
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
            return Checkpoint(Position.model_validate_json(file.metadata()["position"]), groups)
    except (OSError, SafetensorError):
        return Checkpoint()


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically. The name of `path` must depend on every input of the training run."""
    tensors = {
        f"{group}/{name}": tensor.cpu().contiguous()
        for group, members in checkpoint.groups.items()
        for name, tensor in members.items()
    }
    with wrap_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, safetensors.torch.save(tensors, {"position": checkpoint.position.model_dump_json()}))
