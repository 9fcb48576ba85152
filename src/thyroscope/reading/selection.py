"""Filter a slide's findings, and arrange them in the gallery's sections."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from thyroscope.arrays import Indices
from thyroscope.classes import format_patch_label, get_benign_index
from thyroscope.reading.findings import FindingKind
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.results.colors import NOVEL_COLOR, TAG_COLOR, UNCLASSIFIED_COLOR, UNREADABLE_COLOR, get_class_colors
from thyroscope.results.decision import MIN_CONFIDENCE
from thyroscope.results.reasons import Evidence, Reason

_AREA_COLOR = "#c8c8c8"


class FindingFilter(NamedTuple):
    title: str
    select: Callable[[pd.DataFrame], "pd.Series[bool]"]


class Section(NamedTuple):
    title: str
    color: str
    rows: Indices
    """Positions in `SlideReading.findings`."""


ALL_FINDINGS = FindingFilter("All findings", lambda table: pd.Series(True, table.index))
_FILTERS_BY_EVIDENCE = {
    Evidence.GROUPS: FindingFilter("Cell groups", lambda table: table["kind"] == FindingKind.GROUP),
    Evidence.ADEQUACY: FindingFilter(
        "Adequacy groups", lambda table: table["is_counted"] | table["is_counted_by_detector"]
    ),
    Evidence.UNCERTAIN: FindingFilter("Low confidence", lambda table: table["confidence"] < MIN_CONFIDENCE),
    Evidence.POORLY_SEEN: FindingFilter(
        "Poorly seen",
        lambda table: (table["kind"] == FindingKind.GROUP) & (2 * table["well_seen_count"] < table["nucleus_count"]),
    ),
    Evidence.NOVEL: FindingFilter("Unfamiliar to the model", lambda table: table["is_novel"]),
    Evidence.UNRELIABLE: FindingFilter(
        "Cannot be assessed", lambda table: ~table["is_reliable"] | table["has_unreliable_patch"]
    ),
    Evidence.UNREADABLE: FindingFilter("Unreadable", lambda table: table["kind"] == FindingKind.UNREADABLE),
}
ADEQUACY_FILTER = _FILTERS_BY_EVIDENCE[Evidence.ADEQUACY]
FINDING_FILTERS = (
    ALL_FINDINGS,
    FindingFilter("Not seen", lambda table: ~table["is_seen"]),
    FindingFilter("Flagged", lambda table: table["is_flagged"]),
    FindingFilter("Pinned", lambda table: table["is_pinned"]),
    FindingFilter("Labeled by a reader", lambda table: table["reader_label"].notna()),
    *_FILTERS_BY_EVIDENCE.values(),
)


def get_evidence_filter(reason: Reason, findings: pd.DataFrame) -> FindingFilter:
    """Return the filter for the evidence of `reason`, or for all findings if none of `findings` is evidence."""
    finding_filter = _FILTERS_BY_EVIDENCE.get(reason.evidence or Evidence.MODEL, ALL_FINDINGS)
    if label := reason.label:
        finding_filter = FindingFilter(
            format_patch_label(label), lambda table: (table["label"] == label) | (table["focus"] == label)
        )
    return finding_filter if finding_filter.select(findings).any() else ALL_FINDINGS


def build_sections(
    reading: SlideReading, finding_filter: FindingFilter = ALL_FINDINGS, custom_colors: Mapping[str, str] | None = None
) -> list[Section]:
    """Return the nonempty sections: the positive classes, the findings that need review, and then the others.

    Groups with a more severe focus come first in their section, and then those that count toward adequacy, by
    confidence and size. If cells were detected, the areas outside their groups have their own section.
    """
    findings = reading.findings
    sort_keys = {
        "has_focus": findings["focus"] != "",
        "is_counted_by_detector": findings["is_counted_by_detector"],
        "is_reliable": findings["is_reliable"],
        "rounded_confidence": findings["confidence"].round(2),
        "nucleus_count": findings["nucleus_count"],
    }
    table = findings.assign(**sort_keys)[finding_filter.select(findings) & ~findings["is_deleted"]]
    table = table.sort_values(list(sort_keys), ascending=False)
    is_group, is_unreadable = (table["kind"] == kind for kind in (FindingKind.GROUP, FindingKind.UNREADABLE))
    is_classified = table["label"].notna()
    is_listed_by_class = is_classified & (is_group | (reading.cells is None))
    classes = reading.classes
    class_masks = [
        (format_patch_label(name), color, is_listed_by_class & table["is_reliable"] & (table["label"] == name))
        for name, color in zip(classes, get_class_colors(classes, custom_colors), strict=True)
    ]
    first_positive_index = get_benign_index(classes) + 1
    masks = [
        *reversed(class_masks[first_positive_index:]),
        ("Needs review", NOVEL_COLOR, is_listed_by_class & ~table["is_reliable"]),
        ("Unreadable", UNREADABLE_COLOR, is_unreadable),
        *reversed(class_masks[:first_positive_index]),
        ("Not classified" if classes else "Cell groups", UNCLASSIFIED_COLOR, is_group & ~is_classified),
        ("Outside cell groups", _AREA_COLOR, is_classified & ~is_listed_by_class),
        *((tag, TAG_COLOR, table["tag"] == tag) for tag in sorted(set(table["tag"].unique()) - {""})),
        ("Marked earlier", _AREA_COLOR, ~(is_group | is_unreadable | is_classified) & (table["tag"] == "")),
    ]
    return [Section(title, color, np.asarray(table.index[mask])) for title, color, mask in masks if mask.any()]
