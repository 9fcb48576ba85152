"""The parts that the reports of `predict` and `detect` share: images, cell counts and the table of cell groups."""

import base64
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import imagecodecs
import pandas as pd

from thyroscope.arrays import Pixels
from thyroscope.classes import format_patch_label
from thyroscope.nuclei.adequacy import ADEQUACY_CAVEAT
from thyroscope.nuclei.measurement_formats import GROUP_FORMATS
from thyroscope.reports.templates import render_page
from thyroscope.results.cell_result import CellManifest
from thyroscope.results.result import ResultManifest

_JPEG_QUALITY = 88
_MISSING_VALUE = "\N{EN DASH}"


def render_slide_page(
    template_name: str,
    manifest: ResultManifest | CellManifest,
    identifiers: Mapping[str, str],
    overviews: Sequence[Pixels],
    top_groups: pd.DataFrame,
    **context: object,
) -> str:
    """Render a template that extends slide_page.html.

    Args:
        template_name: The template's file name.
        manifest: The result's manifest.
        identifiers: The slide, patient and specimen names by title. The page contains no other identifying text.
        overviews: One overview image per scan region.
        top_groups: The rows of `Cells.groups` to list.
        **context: The template's own variables.
    """
    has_several_regions = len(manifest.slide_mpps) > 1
    return render_page(
        template_name,
        identifiers=identifiers,
        overviews=overviews,
        cells=manifest.cells,
        adequacy_caveat=ADEQUACY_CAVEAT,
        group_rows=[_format_group_row(group, has_several_regions) for group in top_groups.to_dict("records")],
        version=manifest.made_with["napari-thyroscope"],
        encode_data_url=_encode_data_url,
        **context,
    )


def _format_group_row(group: Mapping[Hashable, Any], has_several_regions: bool) -> dict[str, str]:
    """Return the table cells of one row of `Cells.groups`, by column title."""
    row = {"Group": str(group["group"])}
    if "label" in group:
        suffix = "" if group["reliable"] else " (unreliable)"
        row["Class"] = format_patch_label(group["label"]) + suffix if pd.notna(group["label"]) else "Not classified"
        row["Confidence"] = _format_number(1 - group["uncertainty"], ".0%")
    row |= {item.heading: _format_number(group[column], item.format_spec) for column, item in GROUP_FORMATS.items()}
    if has_several_regions:
        row["Region"] = str(group["region"])
    return row | {"x, y": f"{group['x']:.0f}, {group['y']:.0f}"}


def _format_number(value: float, format_spec: str) -> str:
    return _MISSING_VALUE if pd.isna(value) else format(value, format_spec)


def _encode_data_url(image: Pixels) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(imagecodecs.jpeg8_encode(image, _JPEG_QUALITY)).decode()
