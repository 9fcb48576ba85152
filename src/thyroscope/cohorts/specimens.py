"""Group slides into specimens. A specimen is one aspiration of one nodule."""

import unicodedata
from collections.abc import Sequence

import pandas as pd

from thyroscope.cohorts.identity import normalize_patient_id


def get_specimen_key(slide: str, patient: str | None, specimen: str | None) -> str:
    r"""Return "<patient>\n<specimen>", normalized so that it is equal for all slides of one specimen.

    A `patient` or `specimen` that is empty or equal to `slide` is unknown. Such a slide is its own specimen if
    `specimen` is unknown.
    """
    patient_key = normalize_patient_id(patient) if patient and patient != slide else ""
    if not specimen or specimen == slide:
        return f"{patient_key}\n{slide}"
    return f"{patient_key}\n{_normalize_specimen_name(specimen)}"


def _normalize_specimen_name(specimen: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", specimen).casefold().split())


def get_specimen_keys(slides: pd.DataFrame) -> pd.Series:
    """Return a key for each row, equal for all slides of a specimen, from `slide`, `patient` and `specimen`."""
    rows = slides[["slide", "patient", "specimen"]].fillna("").to_numpy()
    return pd.Series([get_specimen_key(*row) for row in rows], slides.index, dtype="str")


def fill_down_patients(patients: Sequence[str], specimens: Sequence[str]) -> list[str]:
    """Return `patients` with each blank copied from the previous row, if both rows name the same specimen."""
    filled = list(patients)
    keys = [_normalize_specimen_name(specimen) for specimen in specimens]
    for index in range(1, len(filled)):
        if not filled[index] and specimens[index] and keys[index] == keys[index - 1]:
            filled[index] = filled[index - 1]
    return filled


def get_specimen_labels(slides: pd.DataFrame, classes: Sequence[str]) -> pd.Series:
    """Return the most severe label of each slide's specimen, indexed by slide. Unlabeled specimens are omitted."""
    class_indices = slides["label"].map({name: index for index, name in enumerate(classes)}).astype(float)
    max_indices = class_indices.groupby(get_specimen_keys(slides)).transform("max")
    max_indices = max_indices.set_axis(pd.Index(slides["slide"])).dropna()
    return max_indices.astype(int).map(dict(enumerate(classes))).astype("str")
