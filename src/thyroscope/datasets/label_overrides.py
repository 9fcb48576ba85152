"""Label overrides: the labels that a user assigned to single patches in curation or review.

They are stored in a CSV file next to the cohort table, with the label in the column `answer`.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from thyroscope.classes import KEEP, normalize_name
from thyroscope.cohorts.aliases import Aliases, format_unknown_classes_error
from thyroscope.cohorts.spreadsheet import EXTRA_CELLS_KEY, read_table, write_table
from thyroscope.errors import FileError

OVERRIDE_KEY = ["slide", "region", "y", "x", "size"]
"""The columns that identify a patch."""
STORED_OVERRIDE_KEY = [*OVERRIDE_KEY, "fingerprint"]
"""The columns that identify a row of the file. Two scans that had the same path have separate rows."""
SKIPPED = ""
"""The `answer` of a patch that the user skipped."""
_FINGERPRINT_PATTERN = "[0-9a-f]{16}"
_REQUIRED_DTYPES = {"slide": "str", "region": "int64", "y": "int64", "x": "int64", "size": "int64", "answer": "str"}


def get_overrides_path(cohort_path: Path) -> Path:
    """Return the overrides file of a cohort table or directory."""
    if cohort_path.is_dir():
        return cohort_path / "answers.csv"
    return cohort_path.with_name(f"{cohort_path.stem}.answers.csv")


def load_overrides(path: Path) -> pd.DataFrame:
    """Return the last row for each patch in the file `path`, or an empty table if it does not exist.

    `answer` is a class, Ignore, Keep or `SKIPPED`. `fingerprint` is blank if the file has none, or if a spreadsheet
    program converted it to a number. Additional columns are preserved.
    """
    rows = list(read_table(path, normalize_name).values()) if path.exists() else []
    columns = list(_REQUIRED_DTYPES)
    try:
        table = pd.DataFrame([[row[name] for name in columns] for row in rows], columns=columns)
        table = table.astype(_REQUIRED_DTYPES)
    except (KeyError, ValueError) as error:
        raise FileError(
            f"{path} is not a valid table of label overrides ({error}). Expected columns: {', '.join(columns)}."
        ) from error
    for name in dict.fromkeys(["fingerprint", *(name for row in rows for name in row)]):
        if name not in (*columns, EXTRA_CELLS_KEY):
            table[name] = pd.array([row.get(name, "") for row in rows], "str")
    table["fingerprint"] = table["fingerprint"].where(table["fingerprint"].str.fullmatch(_FINGERPRINT_PATTERN), "")
    return table.drop_duplicates(STORED_OVERRIDE_KEY, keep="last", ignore_index=True)


def save_overrides(path: Path, overrides: pd.DataFrame) -> None:
    write_table(path, overrides)


def add_fingerprints(patches: pd.DataFrame, slides: pd.DataFrame) -> pd.DataFrame:
    """Return `patches` with the `fingerprint` of each row's slide."""
    return patches.assign(fingerprint=patches["slide"].map(slides.set_index("slide")["fingerprint"]))


def normalize_overrides(overrides: pd.DataFrame, path: Path, classes: Sequence[str], aliases: Aliases) -> pd.DataFrame:
    """Return the `overrides` that were not skipped, with each class spelled as in `classes`.

    Raises:
        FileError: A label matches none of `classes` and `aliases`. The message names the file `path`.
    """
    overrides = overrides[overrides["answer"] != SKIPPED]
    normalized_labels = {
        label: KEEP if normalize_name(label) == normalize_name(KEEP) else aliases.match_class(label, classes)
        for label in overrides["answer"].unique()
    }
    if unknown_labels := [label for label, normalized in normalized_labels.items() if normalized is None]:
        raise FileError(f"{path}: {format_unknown_classes_error(unknown_labels, classes)}")
    return overrides.assign(answer=overrides["answer"].map(normalized_labels))


def look_up_overrides(locations: pd.DataFrame, overrides: pd.DataFrame | None) -> list[str | None]:
    """Return the override label, or None, for each row of `locations`. Both tables must be of the same slide."""
    if overrides is None:
        return [None] * len(locations)
    key_columns = OVERRIDE_KEY[1:]
    override_keys = overrides[key_columns].itertuples(index=False, name=None)
    label_by_key = dict(zip(override_keys, overrides["answer"], strict=True))
    return [label_by_key.get(key) for key in locations[key_columns].itertuples(index=False, name=None)]
