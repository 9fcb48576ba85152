"""Synthetic tables of patch predictions, and cell counts to go with them."""

import pandas as pd

from thyroscope.nuclei.adequacy import CellSummary
from thyroscope.results.columns import get_probability_column

CLASSES = ("I", "II", "IV", "VI")
PATCH_SIZE = 32


def create_patches(*, nucleus_count=10, novelty=0.0, stained=0.5, blurred=False, ink=False, **class_counts):
    """Return `class_counts` patches in a row. Each has `nucleus_count` nuclei, unless its class is I."""
    labels = pd.Series([name for name, count in class_counts.items() for _ in range(count)], dtype="str")
    locations = {"region": 0, "y": 0, "x": PATCH_SIZE * labels.index, "size": PATCH_SIZE}
    probabilities = {get_probability_column(name): 0.05 + 0.8 * (labels == name) for name in CLASSES}
    quality = {"novelty": novelty, "stained": stained, "blurred": blurred, "ink": ink}
    counts = {"nucleus_count": nucleus_count * (labels != "I")}
    return pd.DataFrame({"label": labels, **locations, **probabilities, **quality, **counts})


def create_cell_summary(adequate_group_count, **changes):
    """Return the summary of a slide whose nuclei are all in well-seen groups of ten, with `changes` to its fields."""
    values = {
        "detector": "",
        "mpp": 0.5,
        "nucleus_count": 10 * adequate_group_count,
        "well_seen_count": 10 * adequate_group_count,
        "group_count": adequate_group_count,
        "adequate_group_count": adequate_group_count,
        "cell_area_mm2": 0.002 * adequate_group_count,
    }
    areas = {f"{name}_area_mm2": 0.0 for name in ("blood", "acellular", "unfamiliar", "unresolved")}
    return CellSummary(**values | areas | changes)
