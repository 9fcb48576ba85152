"""A classifier on color statistics alone: the baseline that a network must outperform."""

from collections.abc import Sequence
from typing import Self

import cv2
import numpy as np

from thyroscope.arrays import Floats, Indices, Pixels
from thyroscope.settings import Settings


def compute_color_statistics(patch: Pixels) -> Floats:
    """Return the mean, standard deviation and five percentiles of each RGB and Lab channel of `patch`, (42,)."""
    sample = np.ascontiguousarray(patch[::4, ::4])
    channels = np.dstack([sample, cv2.cvtColor(sample, cv2.COLOR_RGB2Lab)]).reshape(-1, 6)
    percentiles = np.percentile(channels, (1, 10, 50, 90, 99), axis=0)
    return np.vstack([channels.mean(axis=0), channels.std(axis=0), percentiles]).ravel()


class ColorBaseline(Settings):
    """A logistic regression on `compute_color_statistics`."""

    seen: list[int]
    """The indices of the classes that occurred in training, one for each row of `weights`."""
    weights: list[list[float]]
    biases: list[float]

    @classmethod
    def fit(cls, statistics: Floats, targets: Indices) -> Self:
        """Fit to (N, 42) `statistics` and (N,) class indices, with balanced class weights."""
        from sklearn.linear_model import LogisticRegression  # slow to import, and not needed for prediction
        from sklearn.preprocessing import StandardScaler

        statistics = statistics.astype(np.float64)
        scaler = StandardScaler().fit(statistics)
        fitted = LogisticRegression(class_weight="balanced", max_iter=5000).fit(scaler.transform(statistics), targets)
        weights = fitted.coef_ / scaler.scale_
        biases = fitted.intercept_ - weights @ scaler.mean_
        if len(fitted.classes_) == 2:
            # For two classes, scikit-learn returns only the second class's logit.
            weights, biases = np.vstack([np.zeros_like(weights), weights]), np.append(0.0, biases)
        return cls(seen=fitted.classes_.tolist(), weights=weights.tolist(), biases=biases.tolist())

    def compute_logits(self, statistics: Floats, classes: Sequence[str]) -> Floats:
        """Return (N, C) logits, which are −inf for the classes that did not occur in training."""
        logits = np.full((len(statistics), len(classes)), -np.inf)
        logits[:, self.seen] = statistics @ np.transpose(self.weights) + self.biases
        return logits
