"""Key-instance selection: which patches of a slide are evidence for its label.

Most cells on a malignant slide are benign, and have near neighbors on benign slides. A key instance has near
neighbors on other patients' slides with the same label, and none on slides with a less severe label.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats, Indices, Mask
from thyroscope.classes import get_benign_index
from thyroscope.cohorts.specimens import get_specimen_keys
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.labels import encode_labels
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT

_MAX_REFERENCES, _CHUNK_SIZE, _NEIGHBOR_PATIENT_COUNT = 16_000, 1024, 3
_MAX_COMPONENTS, _PATCHES_PER_COMPONENT, _WHITENING_REGULARIZATION = 64, 10, 0.003
# The margin threshold is where patches of the label are this many times as frequent as less severe patches.
_MIN_LIKELIHOOD_RATIO = 2
_COMMON_CLASS_FRACTION = 0.3
# Two patients with a similar stain give a far smaller margin than a specimen's best patch has.
_MIN_FRACTION_OF_BEST_MARGIN = 0.5


@dataclass(frozen=True)
class LabeledPatches:
    """N patches. Every array has one row for each."""

    features: Floats
    targets: Indices
    is_slide_labeled: Mask
    """Whether the target was copied from the slide."""
    is_reference: Mask
    """Whether the patch may serve as a neighbor. Validation patches do not."""
    patient_ids: Indices
    specimen_ids: Indices
    nucleus_counts: Indices
    """0 if the cell detector did not run."""
    benign_index: int = 0

    def flag_cellular(self) -> Mask:
        """Return a mask of the patches with a cell group's number of nuclei, or half that of their specimen's most.

        Patches with fewer are mostly leukocytes in blood, and vary so much that their margins would be the largest.
        """
        max_counts = pd.Series(self.nucleus_counts).groupby(self.specimen_ids).transform("max").to_numpy()
        return np.asarray(self.nucleus_counts >= np.minimum(MIN_ADEQUATE_NUCLEUS_COUNT, max_counts / 2))


def flag_key_instances(dataset: Dataset, patches: pd.DataFrame, features: Floats, train_rows: pd.Index) -> Mask:
    """Apply `find_key_instances` to labeled `patches` of `dataset`, with those in `train_rows` as references."""
    slides = dataset.slides.assign(key=get_specimen_keys(dataset.slides)).set_index("slide").loc[patches["slide"]]
    return find_key_instances(
        LabeledPatches(
            features=features,
            targets=encode_labels(patches["label"], dataset.classes),
            is_slide_labeled=dataset.flag_slide_labeled()[patches.index].to_numpy(),
            is_reference=patches.index.isin(train_rows),
            patient_ids=pd.factorize(slides["person"])[0],
            specimen_ids=pd.factorize(slides["key"])[0],
            nucleus_counts=patches.reindex(columns=["nucleus_count"])["nucleus_count"].to_numpy(np.int64, na_value=0),
            benign_index=get_benign_index(dataset.classes),
        )
    )


def find_key_instances(patches: LabeledPatches) -> Mask:
    """Return an (N,) mask of the patches that keep their label.

    It includes every annotated patch, each specimen's best patch, and all of a class with under two patients.
    """
    is_cellular = patches.flag_cellular() | ~patches.is_slide_labeled
    projected, whitened = _project_features(
        patches.features, _subsample(np.flatnonzero(patches.is_reference & is_cellular))
    )
    is_key = np.ones(len(projected), bool)
    for target in np.unique(patches.targets[patches.is_slide_labeled]):
        masks = patches.targets == target, patches.targets < target
        positives, negatives = (_subsample(np.flatnonzero(patches.is_reference & is_cellular & mask)) for mask in masks)
        if min(len(np.unique(patches.patient_ids[rows])) for rows in (positives, negatives)) < 2:
            continue
        has_label = patches.is_slide_labeled & (patches.targets == target)
        is_key[has_label] = False
        if not len(candidates := np.flatnonzero(has_label & is_cellular)):
            continue
        is_reference = patches.is_reference[candidates]
        # Whitening amplifies a rare cell type and attenuates one that fills its slides. Benign classes always use
        # it, because keeping only their clearest patches gives fewer false positives.
        for points in (projected, whitened) if target > patches.benign_index else (whitened,):
            margins, negative_margins = (
                _compute_margins(points, patches.patient_ids, rows, negatives=negatives, positives=positives)
                for rows in (candidates, negatives)
            )
            threshold, gain = _select_threshold(margins[is_reference], negative_margins)
            if gain >= _COMMON_CLASS_FRACTION:
                break
        specimens = np.unique(patches.specimen_ids[candidates], return_inverse=True)[1]
        best_margins = np.full(specimens.max() + 1, -np.inf)
        np.maximum.at(best_margins, specimens, margins)
        if is_reference.any():
            typical_best = float(np.median(best_margins[np.unique(specimens[is_reference])]))
            threshold = max(threshold, _MIN_FRACTION_OF_BEST_MARGIN * typical_best)
        is_key[candidates] = margins >= np.minimum(threshold, best_margins[specimens])
    return is_key


def _project_features(features: Floats, references: Indices) -> tuple[Floats, Floats]:
    """Return the PCA projection of `features`, and its whitened unit vectors, which ignore the amount of stain."""
    mean, std = features[references].mean(axis=0), features[references].std(axis=0)
    scale = std + std.mean() / 4 + 1e-6
    variances, components = np.linalg.eigh(np.cov((features[references] - mean) / scale, rowvar=False))
    count = np.clip(len(references) // _PATCHES_PER_COMPONENT, 2, _MAX_COMPONENTS)
    projection = (components[:, -count:] / scale[:, None]).astype(np.float32)
    points = features @ projection
    points -= mean @ projection
    regularized = variances[-count:] + _WHITENING_REGULARIZATION * variances.mean() + 1e-12
    whitened = points / np.sqrt(regularized).astype(np.float32)
    norms = np.maximum(np.linalg.norm(whitened, axis=1, keepdims=True), 1e-12)
    return points / float(np.sqrt(variances.sum() + 1e-12)), np.divide(whitened, norms, out=whitened)


def _compute_margins(
    points: Floats, patient_ids: Indices, rows: Indices, *, negatives: Indices, positives: Indices
) -> Floats:
    """Return, for each of `rows`, the log ratio of its distance from `negatives` to its distance from `positives`."""
    far, near = (_compute_distances(points, patient_ids, rows, references) for references in (negatives, positives))
    return np.asarray(np.log(far / near))


def _select_threshold(margins: Floats, negative_margins: Floats) -> tuple[float, float]:
    """Return the threshold that maximizes recall minus twice the false positive rate, and that maximum."""
    if not len(margins):
        return 0, 0
    thresholds = np.sort(margins)[::-1]
    false_positive_rates = 1 - np.sort(negative_margins).searchsorted(thresholds) / len(negative_margins)
    gains = np.arange(1, len(thresholds) + 1) / len(thresholds) - _MIN_LIKELIHOOD_RATIO * false_positive_rates
    return float(thresholds[gains.argmax()]), float(gains.max())


def _subsample(rows: Indices) -> Indices:
    return np.random.default_rng(0).permutation(rows)[:_MAX_REFERENCES]


def _compute_distances(points: Floats, patient_ids: Indices, rows: Indices, references: Indices) -> Floats:
    """Return, for each of `rows`, the mean distance to the nearest reference of the three nearest other patients."""
    references = references[np.argsort(patient_ids[references], kind="stable")]
    patients, starts = np.unique(patient_ids[references], return_index=True)
    reference_points, count = points[references], max(1, min(_NEIGHBOR_PATIENT_COUNT, len(patients) - 1))
    squared_norms, distances = np.square(reference_points).sum(axis=1), []
    for chunk in np.array_split(rows, len(rows) // _CHUNK_SIZE + 1):
        squared = np.minimum.reduceat(squared_norms - 2 * points[chunk] @ reference_points.T, starts, axis=1)
        squared += np.square(points[chunk]).sum(axis=1, keepdims=True)
        squared[patient_ids[chunk, None] == patients] = np.inf
        distances.append(np.sqrt(np.sort(squared, axis=1)[:, :count].clip(0)).mean(axis=1))
    # The offset keeps duplicates, at distance 0, from turning rounding errors into large margins.
    return np.asarray(np.concatenate(distances) + 0.01)
