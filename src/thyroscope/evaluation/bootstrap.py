"""95% confidence intervals from a patient-level bootstrap. Patches of one patient are not independent samples."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.stats import rankdata

from thyroscope.arrays import Floats, Indices
from thyroscope.evaluation.metrics import CALIBRATION_BINS
from thyroscope.evaluation.predictions import get_targets_and_probabilities

MIN_BOOTSTRAP_PATIENTS = 10
"""With fewer patients, bootstrap intervals are too narrow."""
_RESAMPLE_COUNT = 2000
_BAND_RESAMPLE_COUNT = 500
_CHUNK_SIZE = 100
# With more distinct probabilities than this, adjacent ranks are tied, which changes an AUC by less than 0.0003.
_RANK_BINS = 2048


class PatientCounts:
    """Per-patient histograms, from which the metrics of any resample are computed without visiting its rows.

    Args:
        table: The predictions of one level.
        classes: The class names, in index order.
        patients: The P patients to resample. It must include every patient in `table`.
    """

    def __init__(self, table: pd.DataFrame, classes: Sequence[str], patients: pd.Index) -> None:
        targets, probabilities = get_targets_and_probabilities(table, classes)
        patient_indices = patients.get_indexer(pd.Index(table["patient"]))
        predicted = probabilities.argmax(axis=1)
        confidence = probabilities.max(axis=1)
        class_count = len(classes)

        def build_histogram(bins: Indices, bin_count: int, weights: Floats | None = None) -> csr_array:
            values = np.ones(len(bins)) if weights is None else weights
            return csr_array((values, (patient_indices, bins)), (len(patients), bin_count))

        self._patient_count = len(patients)
        self._confusion = build_histogram(targets * class_count + predicted, class_count**2)
        confidence_bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        self._calibration_gaps = build_histogram(confidence_bins, CALIBRATION_BINS, confidence - (predicted == targets))
        # One histogram per class: the ranks of the negatives, then those of the positives.
        self._rank_histograms = []
        bin_count = max(1, min(_RANK_BINS, len(targets)))
        for index in range(class_count):
            ranks = (rankdata(probabilities[:, index], "min") - 1) * bin_count // max(len(targets), 1)
            rank_bins = ranks.astype(int) + bin_count * (targets == index)
            self._rank_histograms.append(build_histogram(rank_bins, 2 * bin_count))

    def compute_metrics(self, weights: Floats) -> dict[str, Floats]:
        """Return each metric as an (R,) array. `weights` is (R, P): each patient's multiplicity in each resample."""
        confusion = (weights @ self._confusion).reshape(len(weights), len(self._rank_histograms), -1)
        true_positives = confusion.diagonal(axis1=1, axis2=2)
        support = confusion.sum(axis=2)
        predicted = confusion.sum(axis=1)
        class_counts = (support + predicted > 0).sum(axis=1)
        aucs = []
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for histogram in self._rank_histograms:
                negatives, positives = np.split(weights @ histogram, 2, axis=1)
                negatives_below = negatives.cumsum(axis=1) - negatives / 2
                aucs.append((positives * negatives_below).sum(axis=1) / positives.sum(axis=1) / negatives.sum(axis=1))
            return {
                "accuracy": true_positives.sum(axis=1) / support.sum(axis=1),
                "macro_precision": np.nansum(true_positives / predicted, axis=1) / class_counts,
                "macro_recall": np.nansum(true_positives / support, axis=1) / class_counts,
                "macro_f1": np.nansum(2 * true_positives / (support + predicted), axis=1) / class_counts,
                "macro_auc": np.nanmean(aucs, axis=0),
                "ece": np.abs(weights @ self._calibration_gaps).sum(axis=1) / support.sum(axis=1),
            }

    def compute_curves(self, weights: Floats, class_index: int, grid: Floats, *, is_roc: bool) -> Floats:
        """Return a class's (R, len(grid)) sensitivities at false positive rates, or else precisions at recalls.

        A resample without positives or without negatives is NaN.
        """
        halves = np.split(weights @ self._rank_histograms[class_index], 2, axis=1)
        false_positives, true_positives = (np.pad(half[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0))) for half in halves)
        curves = np.full((len(weights), len(grid)), np.nan)
        for curve, false_counts, true_counts in zip(curves, false_positives, true_positives, strict=True):
            if not (false_counts[-1] and true_counts[-1]):
                continue
            if is_roc:
                curve[:] = np.interp(grid + 1e-9, false_counts / false_counts[-1], true_counts / true_counts[-1])
            else:
                indices = np.searchsorted(true_counts / true_counts[-1], (grid - 1e-9).clip(1e-12))
                curve[:] = true_counts[indices] / (true_counts + false_counts)[indices]
        return curves

    def compute_band(self, class_index: int, grid: Floats, *, is_roc: bool) -> Floats | None:
        """Return the (2, len(grid)) pointwise 95% interval of `compute_curves`, or None if it is undefined."""
        chunks = islice(self._generate_weights(), _BAND_RESAMPLE_COUNT // _CHUNK_SIZE)
        curves = np.concatenate([self.compute_curves(weights, class_index, grid, is_roc=is_roc) for weights in chunks])
        curves = curves[np.isfinite(curves[:, 0])]
        return np.percentile(curves, (2.5, 97.5), axis=0) if len(curves) and self._patient_count > 1 else None

    def resample_metrics(self) -> dict[str, Floats]:
        """Return each metric for every resample. The seed is fixed, so results for the same patients are paired."""
        chunks = list(map(self.compute_metrics, self._generate_weights()))
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def _generate_weights(self) -> Iterator[Floats]:
        rng = np.random.default_rng(0)
        uniform = np.full(self._patient_count, 1 / self._patient_count)
        for _ in range(_RESAMPLE_COUNT // _CHUNK_SIZE):
            yield rng.multinomial(self._patient_count, uniform, _CHUNK_SIZE).astype(float)


def bootstrap_metrics(table: pd.DataFrame, classes: Sequence[str], patients: pd.Series) -> dict[str, Floats]:
    """Return each metric of `table` for every resample of `patients`. All are NaN if there is only one patient."""
    unique_patients = pd.Index(sorted(patients.unique()))
    samples = PatientCounts(table, classes, unique_patients).resample_metrics()
    return samples if len(unique_patients) > 1 else {name: values * np.nan for name, values in samples.items()}


def compute_confidence_interval(samples: Floats) -> list[float] | None:
    """Return the 2.5th and 97.5th percentiles of the finite `samples`, or None if there are none."""
    finite = samples[np.isfinite(samples)]
    return np.percentile(finite, (2.5, 97.5)).tolist() if len(finite) else None
