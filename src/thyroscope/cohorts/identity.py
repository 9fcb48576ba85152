"""Patient identity: the one definition of when two IDs name the same patient."""

import re
import unicodedata

_SPREADSHEET_INTEGER = re.compile(r"(\d+)[.,]0+")
_TOKEN = re.compile(r"(?P<digits>\d+)|[^\d ]+")
# Unicode general categories: punctuation, separators and control characters.
_SEPARATOR_CATEGORIES = "PZC"


def normalize_patient_id(patient_id: str, *, join_digit_groups: bool = False) -> str:
    """Return a key that is equal for all spellings of `patient_id`.

    The key ignores letter case, character width, whitespace, punctuation, leading zeros and a spreadsheet's ".0"
    suffix, so "P-02", "p_2" and "P02" have one key.

    Args:
        patient_id: The ID as written in a cohort table.
        join_digit_groups: Also ignore separators between digits, so that "123-456" equals "123456". This merges the
            distinct IDs "1-12" and "11-2" too, which is safe for a split but not for a specimen's category.
    """
    text = unicodedata.normalize("NFKC", patient_id).casefold().strip()
    if integer := _SPREADSHEET_INTEGER.fullmatch(text):
        text = integer[1]
    separator = "" if join_digit_groups else " "
    words = "".join(separator if unicodedata.category(char)[0] in _SEPARATOR_CATEGORIES else char for char in text)
    key = ""
    for token in _TOKEN.finditer(words):
        if token["digits"]:
            digits = "".join(str(unicodedata.digit(digit)) for digit in token[0]).lstrip("0") or "0"
            key += f"-{digits}" if key[-1:].isdigit() else digits
        else:
            key += token[0]
    return key or text


def get_split_keys(patient_id: str) -> set[str]:
    """Return the keys of `patient_id` for splitting. IDs that share any key stay on one side of a split."""
    return {normalize_patient_id(patient_id), normalize_patient_id(patient_id, join_digit_groups=True)}
