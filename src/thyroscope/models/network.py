"""TCS-CNN and AD-MIL (Oh et al. 2025), as one encoder with heads for patches, bags and slides."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from thyroscope.models.backbone import Backbone, ConvBlock, TcsCnn, initialize_weights
from thyroscope.models.config import Architecture
from thyroscope.models.novelty import Novelty

EMBEDDING_DIM = 256
_HIDDEN_DIM, _ATTENTION_DIM, _DROPOUT = 512, 128, 0.3


class BagOutputs(NamedTuple):
    """The outputs for B bags with N instances in total."""

    logits: Tensor
    """(B, C)."""
    attention: Tensor
    """(N,) weights, which sum to 1 within each bag."""
    attention_scores: Tensor
    """(N,) attention before the softmax."""
    embeddings: Tensor
    """(B, 256) weighted means."""


class BagHead(nn.Module):
    """Gated attention, softmax(wᵀ(tanh(Vh) ⊙ σ(Uh))), followed by a classifier on the weighted mean."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.v = nn.Linear(EMBEDDING_DIM, _ATTENTION_DIM, bias=False)
        self.u = nn.Linear(EMBEDDING_DIM, _ATTENTION_DIM, bias=False)
        self.w = nn.Linear(_ATTENTION_DIM, 1, bias=False)
        self.classifier = _create_classifier(class_count)

    def forward(self, embeddings: Tensor, bag_sizes: Sequence[int]) -> BagOutputs:
        """Classify a batch of bags, as one padded tensor and a mask. It does not synchronize with the device.

        Args:
            embeddings: The instances of all bags, concatenated, (N, 256).
            bag_sizes: The number of instances in each of the B bags.
        """
        scores = self.w(torch.tanh(self.v(embeddings)) * torch.sigmoid(self.u(embeddings))).squeeze(1)
        shape = len(bag_sizes), max(bag_sizes)
        mask = np.arange(shape[1]) < np.array(bag_sizes)[:, None]
        slots = torch.from_numpy(np.flatnonzero(mask)).to(scores.device, non_blocking=scores.is_cuda)
        bags = embeddings.new_zeros(mask.size, EMBEDDING_DIM).index_copy(0, slots, embeddings).view(*shape, -1)
        attention = scores.new_full((mask.size,), -torch.inf).index_copy(0, slots, scores).view(shape).softmax(dim=1)
        bag_embeddings = (attention[..., None] * bags).sum(dim=1)
        return BagOutputs(self.classifier(bag_embeddings), attention.flatten()[slots], scores, bag_embeddings)


class Network(nn.Module):
    """`backbone` maps images to features, `dense` maps features to embeddings, and each head classifies those.

    The attribute names and their order define the keys and the hash of stored weights.
    """

    def __init__(self, architecture: Architecture, class_count: int, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.class_count = class_count
        self.backbone = backbone or _create_backbone(architecture)
        num_features = self.backbone.num_features
        self.dense = nn.Sequential(
            # Globally pooled features have a small variance between patches.
            nn.BatchNorm1d(num_features, affine=False) if architecture.has_norms else nn.Identity(),
            nn.Linear(num_features, _HIDDEN_DIM),
            nn.ReLU(),
            nn.Dropout(_DROPOUT),
            nn.Linear(_HIDDEN_DIM, EMBEDDING_DIM),
            nn.ReLU(),
        )
        self.patch_head = _create_classifier(class_count) if architecture.has_patch_head else None
        self.bag_head = BagHead(class_count) if architecture.has_bag_head else None
        self.novelty = Novelty(num_features)
        self.slide_head = BagHead(class_count) if architecture.has_slide_head else None
        """Its instances are bag embeddings."""
        initialize_weights(self.dense)
        for head in () if architecture.has_norms else filter(None, (self.patch_head, self.bag_head)):
            initialize_weights(head)

    def fold_batch_norms(self) -> Self:
        """Return a CPU copy in eval mode, with each block's batch norm merged into its convolution."""
        network = copy.deepcopy(self).cpu().eval()
        for block in network.modules():
            if isinstance(block, ConvBlock):
                block.fold_batch_norm()
        return network

    def move_to(self, device: torch.device) -> Self:
        """Move the network to `device` in place, with channels-last convolutions."""
        self.to(device)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
        return self


def _create_backbone(architecture: Architecture) -> Backbone:
    if architecture.pretrained is None:
        return TcsCnn(architecture.widths, architecture.has_norms, architecture.pooling)
    from thyroscope.models.timm_backbone import TimmBackbone  # timm is slow to import

    return TimmBackbone(architecture.pretrained)


def _create_classifier(class_count: int) -> nn.Module:
    return nn.Sequential(nn.Dropout(_DROPOUT), nn.Linear(EMBEDDING_DIM, class_count))


def convert_to_images(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert (B, size, size, 3) uint8 pixels to channels-last (B, 3, size, size) floats in the range 0–1."""
    return pixels.permute(0, 3, 1, 2).to(dtype, copy=True).div_(255)
