"""Describe one nucleus or cell group in labeled lines, for the viewer."""

import math

import pandas as pd

from thyroscope.classes import format_patch_label
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.records import QUALITY_FLAGS


def describe_nucleus(cells: Cells, row: int, has_planes: bool = False) -> str:
    """Return the measurements of `cells.nuclei.iloc[row]` and, if the slide `has_planes`, its focal plane."""
    nucleus = cells.nuclei.iloc[row]
    lines = [
        f"Nucleus: {nucleus['area_um2']:.0f} µm², diameter {2 * math.sqrt(nucleus['area_um2'] / math.pi):.1f} µm",
        _format_shape(nucleus),
    ]
    if flags := [flag for flag in QUALITY_FLAGS if nucleus[flag]]:
        lines.append(f"Poorly seen: {', '.join(flags)}")
    if has_planes:
        lines.append(f"Measured on focal plane {nucleus['plane']}")
    return "\n".join(lines)


def describe_group(cells: Cells, row: int, includes_prediction: bool = True) -> str:
    """Return the measurements of `cells.groups.iloc[row]` and, if `includes_prediction`, any class that it has."""
    group = cells.groups.iloc[row]
    is_counted = group["well_seen_count"] >= MIN_ADEQUATE_NUCLEUS_COUNT
    lines = [
        f"Group {group['group']}: {group['nucleus_count']} nuclei, {group['area_um2']:,.0f} µm²",
        f"Well seen: {group['well_seen_count']} ({'counts' if is_counted else 'too few to count'} toward adequacy)",
    ]
    if includes_prediction and pd.notna(group.get("label")):
        title = format_patch_label(group["label"])
        title = title if group["reliable"] else f"Needs review (most probable: {title})"
        lines.insert(1, f"{title}, uncertainty {group['uncertainty']:.2f}")
    if group["well_seen_count"]:
        variation = f", CV {group['nuclear_area_cv']:.0%}" if pd.notna(group["nuclear_area_cv"]) else ""
        lines += [f"Mean nuclear area {group['nuclear_area_um2']:.0f} µm²{variation}", _format_shape(group)]
    lines.append(f"Crowding {group['crowding']:.2f}, nuclear spacing {group['neighbor_distance_um']:.1f} µm")
    return "\n".join(lines)


def _format_shape(measurements: pd.Series) -> str:
    return (
        f"Elongation {measurements['elongation']:.2f}, irregularity {measurements['irregularity']:.3f}, "
        f"chromatin density {measurements['chromatin_density']:.2f}"
    )
