"""Compute patch and bag labels, and select the patches that are used in training and evaluation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from thyroscope.arrays import Indices
from thyroscope.classes import IGNORE, KEEP

_LABEL_DTYPES = {"label": "str", "label_source": "str", "ignored": "bool", "ink": "bool"}


def build_label_columns(
    annotation_labels: Sequence[str | None],
    slide_label: str | None,
    override_labels: Sequence[str | None],
    ink_flags: Sequence[bool],
) -> pd.DataFrame:
    """Return the `label`, `label_source`, `ignored` and `ink` columns for the patches of one slide.

    The precedence, highest first, is `override_labels`, `ink_flags`, `annotation_labels`, `slide_label`. The override
    Keep only cancels an ink flag. Each sequence has one value per patch.
    """
    rows = []
    for annotation_label, override_label, is_ink in zip(annotation_labels, override_labels, ink_flags, strict=True):
        label: str | None
        source: str | None
        if override_label and override_label != KEEP:
            label, source = override_label, "review"
        elif annotation_label:
            label, source = annotation_label, "annotation"
        else:
            label, source = slide_label, "slide" if slide_label else None
        is_excluded_as_ink = is_ink and not override_label
        is_ignored = label == IGNORE or is_excluded_as_ink
        rows.append((None if is_ignored else label, source, is_ignored, is_excluded_as_ink))
    return pd.DataFrame(rows, columns=list(_LABEL_DTYPES), dtype=object).astype(_LABEL_DTYPES)


def encode_labels(labels: pd.Series, classes: Sequence[str]) -> Indices:
    """Return the index in `classes` of each of `labels`, or -1 for a missing or unknown label."""
    return pd.Index(classes).get_indexer(pd.Index(labels)).astype(np.int64)


def get_bag_labels(patches: pd.DataFrame, classes: Sequence[str]) -> pd.Series:
    """Return, for each row of `patches`, the label of its bag: the most severe patch label in that bag."""
    class_indices = pd.Series(encode_labels(patches["label"], classes), patches.index)
    return class_indices.groupby(patches["bag"]).transform("max").map(dict(enumerate(classes))).astype("str")


def get_bag_targets(patches: pd.DataFrame, classes: Sequence[str]) -> Indices:
    """Return the class index of each bag in `patches`, in order of bag ID, or -1 for an unlabeled bag."""
    return encode_labels(get_bag_labels(patches, classes).groupby(patches["bag"]).first(), classes)


def flag_evaluated_patches(patches: pd.DataFrame, classes: Sequence[str], with_bags: bool) -> pd.Series:
    """Return a mask of the `patches` that are network inputs during evaluation.

    With `with_bags`, it includes the unlabeled patches of labeled bags, so that bags are complete as in prediction.
    """
    labels = get_bag_labels(patches, classes) if with_bags else patches["label"]
    return labels.notna() & ~patches["ignored"]


def flag_bag_training_patches(patches: pd.DataFrame, slides: pd.DataFrame, classes: Sequence[str]) -> pd.Series:
    """Return a mask of the `patches` that are included in their bag during training.

    An unlabeled patch could be more severe than its bag's label, so it is included only if that label equals the
    slide's, which is an upper bound.
    """
    bag_labels = get_bag_labels(patches, classes)
    slide_labels = patches["slide"].map(slides.set_index("slide")["label"])
    return bag_labels.notna() & ~patches["ignored"] & (patches["label"].notna() | (bag_labels == slide_labels))
