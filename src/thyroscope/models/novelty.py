"""Out-of-distribution score: a patch's nearest-neighbor distance from the training patches."""

import torch
from torch import Tensor, nn

from thyroscope.models.appearance import APPEARANCE_DIM

MAX_REFERENCES = 1024
_NEIGHBOR_COUNT, _INLIER_QUANTILE, _LIMIT_MARGIN = 3, 0.99, 1.1


class _NeighborDistance(nn.Module):
    """The mean distance to the nearest reference points, divided by `limit`. The buffer names are stored."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.references = nn.Buffer(torch.zeros(MAX_REFERENCES, num_features, dtype=torch.float16))
        self.count = nn.Buffer(torch.tensor(_NEIGHBOR_COUNT))
        self.centre, self.scale = nn.Buffer(torch.zeros(num_features)), nn.Buffer(torch.ones(num_features))
        self.limit = nn.Buffer(torch.tensor(torch.inf))

    def forward(self, points: Tensor) -> Tensor:
        return self._average_nearest(self._compute_distances(points)) / self.limit

    def fit(self, points: Tensor, patient_ids: Tensor, scale: Tensor, min_limit: float) -> None:
        """Store the first `points` as references, and set `limit` from the distances between different patients."""
        count = min(len(points), MAX_REFERENCES)
        self.centre[:], self.scale[:] = points.mean(dim=0), scale
        self.references[:count] = (points[:count] - self.centre) / self.scale
        self.count.fill_(count)
        is_same_patient = patient_ids[:, None] == patient_ids[:count]
        distances = self._average_nearest(
            self._compute_distances(points)[:, :count].masked_fill(is_same_patient, torch.inf)
        )
        if len(finite := distances[distances.isfinite()]):
            self.limit.fill_(max(_LIMIT_MARGIN * float(finite.quantile(_INLIER_QUANTILE)), min_limit))

    def _compute_distances(self, points: Tensor) -> Tensor:
        """Return the (N, MAX_REFERENCES) distances. They are infinite past `count`, which would synchronize if read."""
        distances = torch.cdist((points - self.centre) / self.scale, self.references.float())
        return distances.masked_fill(torch.arange(MAX_REFERENCES, device=points.device) >= self.count, torch.inf)

    def _average_nearest(self, distances: Tensor) -> Tensor:
        nearest = distances.topk(min(_NEIGHBOR_COUNT, distances.shape[1]), largest=False).values
        is_stored = torch.arange(nearest.shape[1], device=nearest.device) < self.count
        return nearest.where(is_stored, 0).sum(dim=1) / is_stored.sum()


class Novelty(nn.Module):
    """Scores (B, `num_features` + 5) backbone features followed by appearance statistics. Above 1 is novel."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self._split_sizes = [num_features, APPEARANCE_DIM]
        self.features, self.appearance = _NeighborDistance(num_features), _NeighborDistance(APPEARANCE_DIM)

    def forward(self, features: Tensor) -> Tensor:
        backbone_features, appearance = features.split(self._split_sizes, dim=1)
        return torch.maximum(self.features(backbone_features), self.appearance(appearance))

    def fit(self, features: Tensor, patient_ids: Tensor) -> None:
        """Fit to the `features` of training patches in random order, with one integer in `patient_ids` for each.

        The minimum limits prevent a homogeneous cohort from making every other patch novel.
        """
        backbone_features, appearance = features.split(self._split_sizes, dim=1)
        std = backbone_features.std(dim=0, correction=0)
        # A typical patch is at distance 1 from the center. The offset avoids amplifying near-constant features.
        scale = (std + std.mean() / 4 + 1e-6) * len(std) ** 0.5
        self.features.fit(backbone_features, patient_ids, scale, min_limit=0.5)
        self.appearance.fit(appearance, patient_ids, torch.ones(APPEARANCE_DIM), min_limit=1.0)
