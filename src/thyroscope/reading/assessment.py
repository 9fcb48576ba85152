"""The automatic assessment of one slide, as the case card and the signed report show it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from thyroscope.classes import NEEDS_REVIEW, format_patch_label, format_slide_label
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_GROUP_COUNT, MIN_ADEQUATE_NUCLEUS_COUNT
from thyroscope.nuclei.measurement_formats import GROUP_FORMATS
from thyroscope.reading.findings import FindingKind
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.results.cell_result import CellResult
from thyroscope.results.reasons import Evidence, Reason
from thyroscope.settings import Settings

ADEQUACY_CRITERION = (
    f"{MIN_ADEQUATE_GROUP_COUNT} groups of {MIN_ADEQUATE_NUCLEUS_COUNT} or more well-seen nuclei are required."
)


class Cellularity(Settings):
    nucleus_count: int
    group_count: int
    counted_group_count: int
    """The number of groups that count toward adequacy, after the reader's overrides."""
    override_count: int
    blood_fraction: float
    """Of the stained material."""
    blurred_fraction: float
    """Of the nuclei."""

    @property
    def is_adequate(self) -> bool:
        return self.counted_group_count >= MIN_ADEQUATE_GROUP_COUNT

    def describe_adequacy(self) -> str:
        """Return a phrase such as "Adequate: 9 groups (1 override)"."""
        overrides = f" ({format_count(self.override_count, 'override')})" if self.override_count else ""
        title = "Adequate" if self.is_adequate else "Low cellularity"
        return f"{title}: {format_count(self.counted_group_count, 'group')}{overrides}"


class Assessment(Settings):
    category: str | None = None
    """The model's suggestion, or None if no model was used."""
    probabilities: dict[str, float] = {}  # noqa: RUF012
    reasons: Sequence[Reason] = ()
    model: str = ""
    cellularity: Cellularity | None = None

    @property
    def review_reasons(self) -> list[Reason]:
        return [reason for reason in self.reasons if reason.requires_review]

    def describe_category(self) -> str:
        if self.category is None:
            return "No suggestion"
        return "Needs review" if self.category == NEEDS_REVIEW else format_slide_label(self.category)


def assess_slide(reading: SlideReading) -> Assessment:
    """Return the assessment of `reading`. A reader's overrides change its adequacy, but not the model's category."""
    cellularity = _measure_cellularity(reading)
    if not (result := reading.result):
        texts = reading.cells.review_reasons if isinstance(reading.cells, CellResult) else []
        evidence = Evidence.POORLY_SEEN
        return Assessment(reasons=[Reason(text=text, evidence=evidence) for text in texts], cellularity=cellularity)
    manifest = result.manifest
    # Format 1 stores only the texts.
    reasons = list(manifest.reason_details) or [
        Reason(text=text, requires_review=manifest.category == NEEDS_REVIEW) for text in manifest.reasons
    ]
    if cellularity and not cellularity.is_adequate and manifest.cells and manifest.cells.is_adequate:
        text = "the slide is not adequate after the reader's overrides, which the suggestion does not reflect"
        reasons.insert(0, Reason(text=text, evidence=Evidence.ADEQUACY))
    return Assessment(
        category=manifest.category,
        probabilities=dict(zip(manifest.layout.classes, manifest.probabilities or [], strict=False)),
        reasons=reasons,
        model=f"{Path(manifest.model or 'unsaved').name} ({manifest.model_fingerprint[:8]})",
        cellularity=cellularity,
    )


def _measure_cellularity(reading: SlideReading) -> Cellularity | None:
    if not (cells := reading.cells):
        return None
    summary, findings = cells.summary, reading.findings
    material_area = summary.cell_area_mm2 + summary.blood_area_mm2 + summary.acellular_area_mm2
    return Cellularity(
        nucleus_count=summary.nucleus_count,
        group_count=summary.group_count,
        counted_group_count=int(findings["is_counted"].sum()),
        override_count=int((findings["is_counted"] != findings["is_counted_by_detector"]).sum()),
        blood_fraction=summary.blood_area_mm2 / (material_area or 1),
        blurred_fraction=int(cells.nuclei["blurred"].sum()) / (summary.nucleus_count or 1),
    )


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def get_finding_title(finding: dict[str, Any]) -> str:
    """Return "Group 12", or the kind of area, for a row of `SlideReading.findings`."""
    if finding["kind"] == FindingKind.GROUP:
        return f"Group {finding['group']}"
    return "Unreadable area" if finding["kind"] == FindingKind.UNREADABLE else finding["tag"] or "Area"


def describe_prediction(finding: dict[str, Any]) -> str:
    """Return a phrase such as "VI Malignant, 97%", or "" if the row of `SlideReading.findings` has no class."""
    if pd.isna(finding["label"]):
        return ""
    title = format_patch_label(finding["label"])
    text = (
        f"{title}, {finding['confidence']:.0%}"
        if finding["is_reliable"]
        else f"Needs review (nearest: {finding['label']})"
    )
    return f"{text}, with a focus of {finding['focus']}" if finding["focus"] else text


def format_measurements(reading: SlideReading, row: int) -> dict[str, str]:
    """Return the measurements of a cell group by title. An area has none."""
    if not (reading.cells and reading.is_group[row]):
        return {}
    return format_measurement_values({column: reading.cells.groups[column].iat[row] for column in GROUP_FORMATS})


def format_measurement_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Return the measurements among `values`, which are by column name, as text by title."""
    known = {name: values[name] for name in GROUP_FORMATS if pd.notna(values.get(name))}
    return {GROUP_FORMATS[name].title: GROUP_FORMATS[name].format_with_unit(value) for name, value in known.items()}
