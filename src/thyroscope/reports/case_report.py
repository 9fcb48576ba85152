"""Render one slide's result as a self-contained, printable HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from thyroscope.arrays import Pixels
from thyroscope.classes import BETHESDA, RISK_OF_MALIGNANCY, are_bethesda, format_patch_label, format_slide_label
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_GROUP_COUNT
from thyroscope.nuclei.analysis import MAX_DETECTION_MPP
from thyroscope.qc.reliability import flag_reliable
from thyroscope.reports.slide_page import render_slide_page
from thyroscope.results.colors import NOVEL_COLOR, get_class_colors, load_custom_colors
from thyroscope.results.result import Result


@dataclass(frozen=True, kw_only=True)
class GalleryItem:
    """A top-ranked patch of the class `label`."""

    label: str
    caption: str
    patch: Pixels
    grad_cam_overlay: Pixels | None


@dataclass(frozen=True, kw_only=True)
class _AreaRow:
    """A row of the table of stained area by class."""

    title: str
    color: str
    patch_count: int
    area: str
    fraction: float


def render_case_report(
    result: Result,
    identifiers: Mapping[str, str],
    overviews: Sequence[Pixels],
    top_groups: pd.DataFrame,
    gallery: Sequence[GalleryItem],
) -> str:
    """Return the HTML page of `result`.

    Args:
        result: The slide's predictions.
        identifiers: The slide, patient and specimen names by title. The page contains no other identifying text.
        overviews: One overview image per scan region.
        top_groups: The rows of `result.groups` to list.
        gallery: The top-ranked patches.
    """
    manifest = result.manifest
    classes = manifest.layout.classes
    cellularity = manifest.cellularity
    patches = result.get_patch_predictions()
    blurred = patches[patches["blurred"]]
    missing_categories = [name for name in BETHESDA if name not in classes] if are_bethesda(classes) else []
    return render_slide_page(
        "case_report.html",
        manifest,
        identifiers,
        overviews,
        top_groups,
        category=format_slide_label(result.category),
        reasons=result.reasons,
        probabilities=list(zip(map(format_slide_label, classes), manifest.probabilities or [], strict=False)),
        malignancy_risk=RISK_OF_MALIGNANCY.get(result.category) if are_bethesda(classes) else None,
        area_rows=_build_area_rows(result, patches),
        cellularity=cellularity,
        cell_area=cellularity and _format_area(result, cellularity.area),
        adequate_group_count=MIN_ADEQUATE_GROUP_COUNT,
        max_detection_mpp=MAX_DETECTION_MPP,
        blood_patch_count=manifest.blood_patch_count,
        unreadable_count=len(result.unread),
        unreadable_area=_format_area(result, len(result.unread)),
        blurred_count=len(blurred),
        blurred_area=_format_area(result, blurred["stained"].sum()),
        gallery=gallery,
        model_card=manifest.model_card,
        fingerprint=manifest.model_fingerprint,
        unsupported_categories=list(map(format_slide_label, [*missing_categories, *manifest.model_card.untaught])),
        format_patch_label=format_patch_label,
    )


def _build_area_rows(result: Result, patches: pd.DataFrame) -> list[_AreaRow]:
    """Return a row for the reliable `patches` of each class, and one for all unreliable patches."""
    classes = result.manifest.layout.classes
    colors = get_class_colors(classes, load_custom_colors(result.path))
    is_reliable = flag_reliable(patches)
    total_stained = patches["stained"].sum() or 1

    def build_row(title: str, color: str, rows: pd.DataFrame) -> _AreaRow:
        stained = rows["stained"].sum()
        area = _format_area(result, stained)
        return _AreaRow(title=title, color=color, patch_count=len(rows), area=area, fraction=stained / total_stained)

    class_rows = [
        build_row(format_patch_label(name), color, patches[(patches["label"] == name) & is_reliable])
        for name, color in zip(classes, colors, strict=True)
    ]
    return [*class_rows, build_row("Unreliable: novel, blurred or inked", NOVEL_COLOR, patches[~is_reliable])]


def _format_area(result: Result, patch_count: float) -> str:
    """Format the area of `patch_count` patches in mm², or in megapixels if the pixel size is unknown."""
    tiling = result.manifest.tiling
    if tiling.mpp is None:
        return f"{patch_count * tiling.patch_size**2 / 1e6:.2f} megapixels"
    return f"{patch_count * (tiling.patch_size * tiling.mpp / 1000) ** 2:.3g} mm²"
