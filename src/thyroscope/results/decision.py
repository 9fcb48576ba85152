"""Decide a slide's suggested category from its predictions, and a specimen's category from its slides'.

A class is *positive* if it is more severe than benign, and *negative* otherwise.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.classes import NEEDS_REVIEW, NONDIAGNOSTIC, are_bethesda, format_slide_label, get_benign_index
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_GROUP_COUNT, MIN_ADEQUATE_NUCLEUS_COUNT, CellSummary
from thyroscope.qc.reliability import NOVELTY_THRESHOLD, flag_reliable, flag_unreliable_by_cause
from thyroscope.results.columns import get_probability_column
from thyroscope.results.reasons import Evidence, Reason
from thyroscope.settings import Settings

MIN_CONFIDENCE = 0.7
_MAX_RISK_THRESHOLD = 0.5
_MIN_VALIDATION_SPECIMENS = 4
_MAX_NOVEL_FRACTION = 0.1
_MIN_SUPPORTING_PATCHES = 2
# In units of patch area: ten follicular nuclei in a 256 px patch at 0.5 µm/px.
_MIN_UNRELIABLE_AREA = 0.025
# A positive class is a focal finding if it has this fraction of the cell patches, or this many confident patches.
_FOCAL_PATCH_FRACTION = 0.005
_FOCAL_CONFIDENT_PATCHES = 3
_CONFIDENT_PROBABILITY = 0.9
_ROUNDING_TOLERANCE = 1e-9


class SlideRule(Settings):
    """The risk score threshold for a negative prediction, calibrated on the validation specimens."""

    sensitivity: float
    """The target sensitivity, in (0, 1)."""
    threshold: float
    """A slide can be predicted negative only if its risk score is below this."""
    severe_specimens: int
    """The number of positive validation specimens."""
    other_specimens: int
    """The number of negative validation specimens."""

    @classmethod
    def from_validation(cls, positive_risk_scores: Sequence[float], negative_count: int, sensitivity: float) -> Self:
        """Return the rule whose expected sensitivity on new specimens is at least `sensitivity`.

        This is conformal calibration: a new positive specimen scores below the k-th lowest of n
        `positive_risk_scores` with probability k / (n + 1). If n is too small, the lowest score is used.
        """
        rank = math.floor((len(positive_risk_scores) + 1) * (1 - sensitivity) + _ROUNDING_TOLERANCE)
        scores_from_rank = sorted(positive_risk_scores)[max(rank - 1, 0) :]
        return cls(
            sensitivity=sensitivity,
            threshold=min([*scores_from_rank[:1], _MAX_RISK_THRESHOLD]),
            severe_specimens=len(positive_risk_scores),
            other_specimens=negative_count,
        )

    @property
    def is_calibrated(self) -> bool:
        """Whether there were enough validation specimens, both positive and negative."""
        counts = (self.severe_specimens, self.other_specimens)
        return min(counts) > 0 and sum(counts) >= _MIN_VALIDATION_SPECIMENS

    def list_caveats(self) -> list[str]:
        """Return a caveat if there were too few positive validation specimens for `sensitivity`."""
        required_count = math.ceil(self.sensitivity / (1 - self.sensitivity) - _ROUNDING_TOLERANCE)
        if not self.is_calibrated or self.severe_specimens >= required_count:
            return []
        return [
            f"the cohort is too small to support a sensitivity of {100 * self.sensitivity:g}%, which requires "
            f"{required_count} validation specimens more severe than benign (available: {self.severe_specimens})"
        ]


def compute_risk_score(probabilities: Floats, classes: Sequence[str]) -> Floats:
    """Return the total probability of the positive classes, reducing `probabilities` from (..., C) to (...)."""
    return np.asarray(probabilities[..., get_benign_index(classes) + 1 :].sum(axis=-1))


def decide_slide_category(
    classes: Sequence[str],
    probabilities: Floats | None,
    rule: SlideRule | None,
    patches: pd.DataFrame,
    cells: CellSummary | None,
    unreadable_reason: str,
) -> tuple[str, list[Reason]]:
    """Return a slide's suggested category and the reasons to show for it.

    Args:
        classes: The class names, least severe first.
        probabilities: The slide head's (C,) output, or None if there is none.
        rule: The model's calibrated rule, or None if it has no slide head.
        patches: The slide's patch predictions, with a `nucleus_count` column if there are `cells`.
        cells: The slide's cell counts, or None if its cells were not counted.
        unreadable_reason: The output of `describe_unreadable`, which is empty if the whole slide was read.

    Returns:
        The most probable class or `NEEDS_REVIEW`, and the reasons. Those that require review come first.
    """
    review_reasons = [Reason(text=unreadable_reason, evidence=Evidence.UNREADABLE)] if unreadable_reason else []
    detection_doubts = cells.list_review_reasons() if cells else []
    review_reasons += [Reason(text=text, evidence=Evidence.POORLY_SEEN) for text in detection_doubts]
    is_reliable = flag_reliable(patches)
    novel_count = int((patches["novelty"] > NOVELTY_THRESHOLD).sum())
    if novel_count and (rule is None or novel_count > _MAX_NOVEL_FRACTION * (novel_count + is_reliable.sum())):
        text = f"{novel_count} of its {len(patches)} patches are unlike anything in training"
        review_reasons.append(Reason(text=text, evidence=Evidence.NOVEL))
    if patches.empty:
        has_blood = cells is not None and cells.blood_area_mm2 > 0
        review_reasons.append(Reason(text="only blood was found" if has_blood else "no stained material was found"))
    if rule is None:
        review_reasons.append(Reason(text="this model makes no slide-level prediction", evidence=Evidence.MODEL))
    adequacy = []
    if cells and are_bethesda(classes):
        adequacy = [Reason(text=cells.describe_adequacy(), evidence=Evidence.ADEQUACY, requires_review=False)]
    if rule is None or probabilities is None:
        return NEEDS_REVIEW, review_reasons + adequacy

    predicted_class = classes[int(probabilities.argmax())]
    supporting = patches[is_reliable & (patches["label"] == predicted_class)]
    if cells and are_bethesda(classes) and predicted_class != NONDIAGNOSTIC:
        supporting = supporting[supporting["nucleus_count"] > 0]
    review_reasons += _describe_low_confidence(classes, probabilities, rule)
    review_reasons += _describe_discordance(classes, predicted_class, patches, len(supporting))
    if predicted_class != classes[-1] and patches.loc[~is_reliable, "stained"].sum() >= _MIN_UNRELIABLE_AREA:
        cause_counts = flag_unreliable_by_cause(patches).sum()
        causes = ", ".join(f"{count} {cause}" for cause, count in cause_counts.items() if count)
        text = (
            f"{(~is_reliable).sum()} of {len(patches)} patches cannot be assessed and may contain diagnostic cells "
            f"({causes})"
        )
        review_reasons.append(Reason(text=text, evidence=Evidence.UNRELIABLE))
    if are_bethesda(classes):
        review_reasons += _describe_cellularity_conflict(classes, predicted_class, cells, supporting)

    text = (
        f"the slide-level prediction is {format_slide_label(predicted_class)} (confidence {probabilities.max():.0%}), "
        f"and {len(supporting)} of {len(patches)} patches are {predicted_class}"
    )
    findings = [_cite_class(text, predicted_class).model_copy(update={"requires_review": False})]
    findings += [finding for finding in adequacy if all(finding.text != reason.text for reason in review_reasons)]
    return NEEDS_REVIEW if review_reasons else predicted_class, review_reasons + findings


def _cite_class(text: str, label: str) -> Reason:
    return Reason(text=text, evidence=Evidence.CLASS, label=label)


def _describe_cellularity_conflict(
    classes: Sequence[str], predicted_class: str, cells: CellSummary | None, supporting: pd.DataFrame
) -> Iterator[Reason]:
    """Yield the reason, if any, why `cells` do not permit the Bethesda category `predicted_class`.

    Bethesda reports atypia at any cellularity. Its exceptions for colloid and thyroiditis need a pathologist.
    `supporting` has the reliable patches of that category.
    """
    is_positive = classes.index(predicted_class) > get_benign_index(classes)
    if cells is None:
        if not is_positive:
            text = "adequacy is unknown, as no cells were counted (this needs a pixel size, and cell detection)"
            yield Reason(text=text)
    elif is_positive:
        if not cells.group_count:
            yield _cite_class("no cell group was found", predicted_class)
    elif predicted_class == NONDIAGNOSTIC:
        if cells.group_count:
            text = f"discordant findings: the number of cell groups is {cells.group_count}"
            yield Reason(text=text, evidence=Evidence.GROUPS)
    elif not cells.is_adequate:
        yield Reason(text=cells.describe_adequacy(), evidence=Evidence.GROUPS)
    elif (nucleus_count := supporting["nucleus_count"].sum()) < MIN_ADEQUATE_GROUP_COUNT * MIN_ADEQUATE_NUCLEUS_COUNT:
        text = f"discordant findings: only {nucleus_count} nuclei are in reliable patches of class {predicted_class}"
        yield Reason(text=text, evidence=Evidence.GROUPS)


def _describe_low_confidence(classes: Sequence[str], probabilities: Floats, rule: SlideRule) -> Iterator[Reason]:
    """Yield each reason why the slide head's (C,) `probabilities` are not sufficient for a category."""
    if not rule.is_calibrated:
        yield Reason(text="there were too few training slides to calibrate the model", evidence=Evidence.MODEL)
    risk_score = float(compute_risk_score(probabilities, classes))
    if probabilities.max() < MIN_CONFIDENCE:
        yield Reason(text=f"low confidence: no category reaches {MIN_CONFIDENCE:.0%}", evidence=Evidence.UNCERTAIN)
    elif probabilities.argmax() <= get_benign_index(classes) and risk_score >= rule.threshold:
        text = (
            f"low confidence: a risk score of {100 * risk_score:.2g}% is too high for a negative result "
            f"at {100 * rule.sensitivity:g}% sensitivity"
        )
        yield Reason(text=text, evidence=Evidence.UNCERTAIN)


def _describe_discordance(
    classes: Sequence[str], predicted_class: str, patches: pd.DataFrame, supporting_count: int
) -> Iterator[Reason]:
    """Yield each conflict between the slide head's `predicted_class` and the predictions in `patches`.

    An unreliable patch is evidence against a less severe class, but never evidence for its own class, so
    `supporting_count` is the number of reliable patches of `predicted_class` that have nuclei.
    """
    cell_patches = patches[patches["label"] != NONDIAGNOSTIC]
    min_focal_count = max(_FOCAL_PATCH_FRACTION * flag_reliable(cell_patches).sum(), 1)
    for class_name in classes[max(classes.index(predicted_class), get_benign_index(classes)) + 1 :]:
        class_patches = cell_patches[cell_patches["label"] == class_name]
        confident_count = (class_patches[get_probability_column(class_name)] >= _CONFIDENT_PROBABILITY).sum()
        if len(class_patches) >= min_focal_count or confident_count >= _FOCAL_CONFIDENT_PATCHES:
            reliable_count = flag_reliable(class_patches).sum()
            unreliable_count = len(class_patches) - reliable_count
            suffix = f", plus {unreliable_count} unreliable" if unreliable_count else ""
            text = f"discordant findings: {reliable_count} of {len(cell_patches)} cell patches are {class_name}{suffix}"
            yield _cite_class(text, class_name)
    if supporting_count < _MIN_SUPPORTING_PATCHES:
        text = f"discordant findings: {'only one' if supporting_count else 'no'} reliable patch is {predicted_class}"
        yield _cite_class(text, predicted_class)


def decide_specimen_category(slide_categories: Iterable[str], classes: Sequence[str]) -> str:
    """Return the most severe of `slide_categories`, or `NEEDS_REVIEW` if it is negative and a slide needs review."""
    categories = set(slide_categories)
    max_index = max((index for index, name in enumerate(classes) if name in categories), default=-1)
    is_positive = max_index > get_benign_index(classes)
    return classes[max_index] if is_positive or categories <= set(classes) else NEEDS_REVIEW
