"""The initial weights of a training run: random, a pretrained encoder, or an earlier model."""

import copy
from dataclasses import dataclass

import torch

from thyroscope.datasets.dataset import Dataset
from thyroscope.errors import UsageError
from thyroscope.models.backbone import Backbone
from thyroscope.models.config import Architecture, TrainConfig
from thyroscope.models.model import Model, hash_weights
from thyroscope.models.network import Network
from thyroscope.progress import Job, Progress

# Training on fixed features is too short to replace large initial weights, which would then add noise to predictions.
_FROZEN_WEIGHT_SCALE = 0.1


@dataclass(frozen=True)
class Initialization:
    config: TrainConfig
    """The requested config, with the architecture that the encoder, the parent and the dataset determine."""
    classes: tuple[str, ...]
    backbone: Backbone | None = None
    parent: Model | None = None
    """The model to fine-tune."""

    def compute_fingerprint(self) -> str | None:
        """Return a hash of the initial weights, or None if they are random."""
        if self.parent:
            return self.parent.compute_fingerprint()
        return hash_weights(self.backbone) if self.backbone else None

    def create_network(self) -> Network:
        """Return a new network with the initial weights. A frozen backbone is shared, not copied."""
        torch.manual_seed(self.config.seed)
        backbone = self.backbone if self.config.is_frozen else copy.deepcopy(self.backbone)
        network = Network(self.config.architecture, len(self.classes), backbone)
        if self.config.is_frozen and self.config.architecture.has_norms:
            network.dense.get_parameter("1.weight").data.mul_(_FROZEN_WEIGHT_SCALE)
        if self.parent:
            prefixes = ("dense", "patch_head", "bag_head") if self.parent.classes == self.classes else ("dense",)
            weights = self.parent.network.state_dict()
            network.load_state_dict(
                {name: weights[name] for name in weights if name.startswith(prefixes)}, strict=False
            )
        return network


def prepare_initialization(config: TrainConfig, dataset: Dataset, parent: Model | None) -> Job[Initialization]:
    """Load the encoder that `config` names or take that of `parent`, and check the architecture against `dataset`."""
    architecture, backbone = config.architecture, None
    if parent:
        if config.encoder or architecture.widths != Architecture().widths:
            raise UsageError("--start-from fixes the network's shape. Leave out --encoder, --depth and --widths.")
        parent.check_compatible(dataset)
        inherited = parent.manifest.training.architecture
        architecture = inherited.model_copy(update={"arch": architecture.arch or inherited.arch})
        config = config.model_copy(update={"encoder": parent.manifest.training.encoder})
        backbone = parent.network.backbone
    elif config.encoder:
        yield Progress(f"Loading {config.encoder}", 0, 1)
        from thyroscope.models.pretrained import load_pretrained  # timm is slow to import

        backbone = load_pretrained(config.encoder, config.encoder_args)
        architecture = architecture.model_copy(update={"pretrained": backbone.config})
    has_slide_head = not architecture.arch and _has_slide_examples(dataset)
    architecture = architecture.model_copy(update={"has_slide_head": has_slide_head})
    if (config.unfreeze or config.fine_tune) and not architecture.pretrained:
        option = "--fine-tune" if config.fine_tune else "--unfreeze"
        raise UsageError(f"{option} is for a pretrained encoder. Name one with --encoder.")
    patch_size, depth = dataset.manifest.tiling.patch_size, len(architecture.widths)
    if 2**depth > patch_size:
        raise UsageError(f"A depth of {depth} needs patches of {2**depth} px, and these are {patch_size}.")
    return Initialization(config.model_copy(update={"architecture": architecture}), dataset.classes, backbone, parent)


def _has_slide_examples(dataset: Dataset) -> bool:
    """Return whether slides of several classes are labeled. Single-bag images in class directories are not slides."""
    slides = dataset.slides[dataset.slides["slide"].isin(dataset.patches["slide"])]
    has_whole_slides = not dataset.manifest.from_class_folders or any(dataset.flag_slide_labeled())
    return slides["label"].nunique() > 1 and has_whole_slides
