"""Parse a cohort's histology column as benign or malignant."""

from collections.abc import Mapping

import pandas as pd

from thyroscope.classes import get_canonical_category, normalize_name
from thyroscope.cohorts.specimens import get_specimen_keys
from thyroscope.datasets.dataset import Dataset
from thyroscope.errors import FileError, UsageError, format_name_list

_MISSING_VALUES = {"", "na", "n/a", "none", "notdone", "nosurgery", "ignore"}


def parse_histology(dataset: Dataset, column: str, aliases: Mapping[str, str]) -> "pd.Series[bool]":
    """Return whether each slide's specimen is malignant, indexed by slide. Specimens without histology are omitted.

    Args:
        dataset: Supplies the slides, including those whose category is not among its classes.
        column: The name of the cohort's histology column.
        aliases: Maps values of that column to "benign", "malignant" or "Ignore".
    """
    slides = pd.concat([subset.slides for subset in (dataset, dataset.load_excluded()) if subset], ignore_index=True)
    column_name = next((name for name in slides.columns if normalize_name(name) == normalize_name(column)), None)
    if not column_name:
        raise UsageError(f"The cohort of {dataset.path} has no column '{column}'. Add it, and tile again.")
    normalized_aliases = {normalize_name(value): diagnosis for value, diagnosis in aliases.items()}
    malignancy_by_value = {}
    unknown_values = []
    for value in slides[column_name].dropna().unique():
        diagnosis = normalized_aliases.get(normalize_name(str(value)), str(value))
        # In histology a numeral before a description is a stage or grade: "II: PTC" is not benign.
        if (category := get_canonical_category(diagnosis)) in ("II", "VI"):
            malignancy_by_value[value] = float(category == "VI")
        elif normalize_name(diagnosis) not in _MISSING_VALUES:
            unknown_values.append(repr(value))
    if unknown_values:
        raise FileError(
            f"{dataset.path}: {column_name} holds {format_name_list(unknown_values)}. "
            f'Map each to benign, malignant or Ignore (--map "{unknown_values[0][1:-1]}=malignant").'
        )
    slide_malignancy = slides[column_name].map(malignancy_by_value).astype(float)
    specimen_malignancy = slide_malignancy.groupby(get_specimen_keys(slides)).transform("max")
    return specimen_malignancy.set_axis(pd.Index(slides["slide"])).dropna().astype(bool)
