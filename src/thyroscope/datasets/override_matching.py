"""Match each label override to the slide content for which it was recorded, even if the file has moved."""

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd

from thyroscope.cohorts.parser import normalize_path_cell
from thyroscope.cohorts.paths import PathResolver
from thyroscope.datasets.dataset import Dataset, load_dataset
from thyroscope.datasets.label_overrides import OVERRIDE_KEY, SKIPPED, load_overrides
from thyroscope.errors import FileError, format_name_list
from thyroscope.storage import compute_digest

_COLUMNS = [*OVERRIDE_KEY, "answer"]


@dataclass(frozen=True)
class OverrideMatch:
    """The outcome of `match_overrides`."""

    overrides: pd.DataFrame
    """The last override for each patch, including skipped ones, under the slide's current name."""
    warnings: list[str]
    """One message for each cause of unused overrides."""
    inferred_fingerprints: dict[str, str]
    """By row digest, the fingerprint of each row that states none and whose slide has since changed or moved."""


def match_overrides(path: Path, slides: pd.DataFrame, previous_dataset: Dataset | None) -> OverrideMatch:
    """Match the overrides in the file `path` to the `slide` and `fingerprint` columns of `slides`.

    A row without a fingerprint takes the one that its slide path had in `previous_dataset`, or else the current one.
    """
    table = load_overrides(path)
    if table.empty:
        return OverrideMatch(table[_COLUMNS], warnings=[], inferred_fingerprints={})
    resolver = PathResolver()
    get_path_key = cache(lambda name: _get_path_key(resolver.find(path.parent, normalize_path_cell(name))))
    current_fingerprints = {}
    names_by_fingerprint: dict[str, dict[str, str]] = defaultdict(dict)
    for name, fingerprint in slides[["slide", "fingerprint"]].to_numpy():
        current_fingerprints[get_path_key(name)] = fingerprint
        names_by_fingerprint[fingerprint][get_path_key(name)] = name
    known_fingerprints = dict(current_fingerprints)
    recorded_fingerprints = {}
    if previous_dataset:
        for name, fingerprint in previous_dataset.get_all_slides()[["slide", "fingerprint"]].to_numpy():
            known_fingerprints[get_path_key(name)] = fingerprint
        recorded_fingerprints = previous_dataset.manifest.answer_fingerprints

    matched_names = []
    inferred_fingerprints = {}
    unused_names_by_cause: dict[str, list[str]] = defaultdict(list)
    for row, stated_fingerprint in zip(table[_COLUMNS].to_numpy().tolist(), table["fingerprint"], strict=True):
        name, *_, label = row
        row_digest = compute_digest(row)
        path_key = get_path_key(name)
        fingerprint = stated_fingerprint or recorded_fingerprints.get(row_digest) or known_fingerprints.get(path_key)
        if fingerprint and not stated_fingerprint and fingerprint != current_fingerprints.get(path_key):
            inferred_fingerprints[row_digest] = fingerprint
        # Among identical files, the one at the row's path has priority.
        candidates = names_by_fingerprint.get(fingerprint or "", {})
        matched_names.append(candidates.get(path_key) or next(iter(candidates.values()), None))
        if not candidates and label != SKIPPED:
            cause = "has changed since" if path_key in current_fingerprints else "is not among the usable slides"
            unused_names_by_cause[cause].append(name)
    overrides = table[_COLUMNS].assign(slide=pd.array(matched_names, "str")).dropna(subset="slide")
    warnings = [
        f"{path}: label overrides that were recorded but are not used, because their slide {cause} ({len(names)}): "
        f"{format_name_list(list(dict.fromkeys(names)))}. They remain in the file."
        for cause, names in unused_names_by_cause.items()
    ]
    return OverrideMatch(
        overrides.drop_duplicates(OVERRIDE_KEY, keep="last", ignore_index=True), warnings, inferred_fingerprints
    )


def find_previous_dataset(directory: Path) -> Dataset | None:
    """Return the dataset in `directory`, or None if it or its nested dataset of excluded slides is unreadable."""
    try:
        dataset = load_dataset(directory)
        dataset.load_excluded()
    except FileError:
        return None
    return dataset


def _get_path_key(path: Path) -> str:
    # `PathResolver` cannot correct the letter case of a file that no longer exists.
    return os.path.realpath(path) if path.exists() else os.path.realpath(path).casefold()
