"""Apply a network's heads to encoded patches, with temperature scaling."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor

from thyroscope.arrays import Floats, Indices
from thyroscope.backends.transfer import download_tensors
from thyroscope.classes import NONDIAGNOSTIC
from thyroscope.models.appearance import flag_blurred
from thyroscope.models.model import Temperatures
from thyroscope.models.network import Network
from thyroscope.results.columns import Predictions

_BAGS_PER_CLASS = 8


class CalibratedHeads:
    """The part of `network` after its backbone. Its input is the output of `PatchEncoder.encode`."""

    def __init__(self, network: Network, device: torch.device, temperatures: Temperatures | None = None) -> None:
        self.has_bag_head = network.bag_head is not None
        self.has_slide_head = network.slide_head is not None
        self._network = network
        self._device = device
        self._temperatures = temperatures or Temperatures()

    @torch.inference_mode()
    def predict_bags(self, features: Tensor, bag_sizes: Sequence[int]) -> Predictions:
        """Predict every patch and bag, with one transfer from the device. The outputs of a missing head are NaN.

        Args:
            features: One row for each patch of every bag, (N, backbone features + `APPEARANCE_DIM`): the backbone's
                output, followed by that of `measure_appearance`.
            bag_sizes: The number of patches in each bag, each at least 1.
        """
        network = self._network
        embeddings, appearance = self._embed(features), features[:, network.backbone.num_features :]
        patch_logits = embeddings.new_full((len(embeddings), network.class_count), torch.nan)
        if network.patch_head is not None:
            patch_logits = network.patch_head(embeddings) / self._temperatures.patch
        if network.bag_head is not None and bag_sizes:
            bag_logits, attention, attention_scores, bag_embeddings = network.bag_head(embeddings, bag_sizes)
            bag_logits = bag_logits / self._temperatures.bag
        else:
            bag_logits = embeddings.new_full((len(bag_sizes), network.class_count), torch.nan)
            attention = attention_scores = embeddings.new_full((len(embeddings),), torch.nan)
            bag_embeddings = embeddings.new_zeros(len(bag_sizes), embeddings.shape[1])
        outputs = {
            "patch_logits": patch_logits,
            "embeddings": embeddings,
            "attention": attention,
            "attention_scores": attention_scores,
            "novelty": network.novelty(features),
            "blurred": flag_blurred(appearance),
            "bag_logits": bag_logits,
            "bag_embeddings": bag_embeddings,
        }
        return Predictions(**dict(zip(outputs, download_tensors(*outputs.values()), strict=True)))

    @torch.inference_mode()
    def compute_patch_logits(self, features: Tensor) -> Tensor:
        """Return (N, C) logits. Without a patch head, each patch is classified as a bag of one."""
        network, temperatures = self._network, self._temperatures
        if network.patch_head is not None:
            head, temperature = network.patch_head, temperatures.patch
        else:
            assert network.bag_head is not None
            head, temperature = network.bag_head.classifier, temperatures.bag
        logits: Tensor = head(self._embed(features))
        return logits / temperature

    @torch.inference_mode()
    def compute_slide_logits(self, bag_embeddings: Floats, bag_logits: Floats, classes: Sequence[str]) -> Floats:
        """Return the (C,) logits of a slide, from the embeddings and logits of all its bags (at least one)."""
        assert self._network.slide_head is not None
        selected = torch.from_numpy(bag_embeddings[select_informative_bags(bag_logits, classes)]).to(self._device)
        logits = self._network.slide_head(selected, [len(selected)])[0][0] / self._temperatures.slide
        return np.asarray(logits.cpu().numpy(), np.float64)

    def _embed(self, features: Tensor) -> Tensor:
        embeddings: Tensor = self._network.dense(features[:, : self._network.backbone.num_features])
        return embeddings


def select_informative_bags(logits: Floats, classes: Sequence[str]) -> Indices:
    """Return the rows of the (B, C) bag `logits` that are among the eight most probable for any class.

    A small focus then has the same weight on a slide of any size. Bags predicted as nondiagnostic are candidates
    only if there are no others.
    """
    has_cells = np.array(classes)[logits.argmax(axis=1)] != NONDIAGNOSTIC
    rows = np.flatnonzero(has_cells | ~has_cells.any())
    ranked = np.argsort(-log_softmax(logits[rows].astype(np.float64), axis=1), axis=0, kind="stable")
    return rows[np.unique(ranked[:_BAGS_PER_CLASS])]
