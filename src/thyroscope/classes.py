"""Class names: the Bethesda categories with their spellings, and custom classes."""

import re
import unicodedata
from collections.abc import Sequence

from thyroscope.errors import UsageError

DEFAULT_CLASSES = ("I", "II", "IV", "VI")
NONDIAGNOSTIC = "I"
"""Category I. On a patch or a bag it means that there are no diagnostic cells."""
IGNORE = "Ignore"
KEEP = "Keep"
"""The label override that restores an excluded patch with its original label."""
NEEDS_REVIEW = "needs review"

BETHESDA = {
    "I": "Nondiagnostic",
    "II": "Benign",
    "III": "Atypia of undetermined significance",
    "IV": "Follicular neoplasm",
    "V": "Suspicious for malignancy",
    "VI": "Malignant",
}
# (mean, minimum, maximum) in percent, for adults. From The Bethesda System, 2023.
RISK_OF_MALIGNANCY = {
    "I": (13, 5, 20),
    "II": (4, 2, 7),
    "III": (22, 13, 30),
    "IV": (30, 23, 34),
    "V": (74, 67, 83),
    "VI": (97, 97, 100),
}
# From the 2009, 2017 and 2023 editions. Names joined by "/" or "or" are parsed one at a time.
_NAMES = {
    "I": ("Nondiagnostic", "Unsatisfactory", "ND", "UNS", "Unsat"),
    "II": ("Benign",),
    "III": (
        "Atypia of undetermined significance",
        "Follicular lesion of undetermined significance",
        *("AUS", "FLUS", "AUS-FLUS", "AUS-nuclear", "AUS-nuclear atypia", "AUS-other"),
    ),
    "IV": (
        *(
            prefix + name
            for prefix in ("", "Suspicious for ", "Suspicious for a ", "Suspicious for an ")
            for name in (
                "follicular neoplasm",
                "oncocytic follicular neoplasm",
                "follicular neoplasm oncocytic type",
                "follicular neoplasm Hurthle cell type",
                "Hurthle cell neoplasm",
            )
        ),
        "Follicular neoplasm-oncocytic follicular neoplasm",
        *("FN", "SFN", "FN-SFN", "OFN", "FN-OFN", "FNHCT", "SFNHCT"),
    ),
    "V": ("Suspicious for malignancy", "SFM", "SM"),
    "VI": ("Malignant",),
}

_PREFIX = re.compile(r"(?:bethesda|tbsrtc)?[\s_:-]*(?:category|cat\b\.?)?[\s_:-]*")
_NUMERAL_AND_DESCRIPTION = re.compile(r"(vi|iv|v|i{1,3}|[1-6])([\s_:;.,()\[\]=|-]+)(.*)", re.DOTALL)
_ALTERNATIVE_SEPARATOR = re.compile(r"/|\bor\b")
_CLAUSE_SEPARATOR = re.compile(r"[:;,()\[\]]|\s-\s")


def normalize_name(name: str) -> str:
    """Return `name` in case-folded NFKC form, without whitespace, underscores or hyphens."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


_CATEGORY_BY_SPELLING = {
    normalize_name(name): category
    for number, (category, title) in enumerate(BETHESDA.items(), start=1)
    for numeral in (category, str(number))
    for name in (numeral, f"{number}.0", f"{number},0", title, f"{numeral} {title}", f"{numeral} ({title})")
}


def get_canonical_category(name: str) -> str | None:
    """Return the category whose numeral or title is `name`, such as `2`, `Bethesda II` or `Benign`, or None."""
    return _CATEGORY_BY_SPELLING.get(normalize_name(name).removeprefix("bethesda").removeprefix("category"))


def parse_bethesda_category(name: str) -> str | None:
    """Return the Roman numeral of a label such as `2`, `Benign`, `AUS/FLUS` or `VI: PTC`, or None."""
    return get_canonical_category(name) or _parse_category(name)


def _normalize_text(text: str) -> str:
    """Return `text` in lower case, without accents and with ASCII hyphens."""
    return re.sub(r"[\u2010-\u2015]", "-", re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))).lower()


def _strip_separators(text: str) -> str:
    return re.sub(r"[\s_-]+", "", text)


_CATEGORY_BY_NAME = {_strip_separators(name.lower()): category for category, names in _NAMES.items() for name in names}
_CATEGORY_BY_KEY = _CATEGORY_BY_NAME | {
    key: category for number, category in enumerate(BETHESDA, start=1) for key in (category.lower(), str(number))
}


def _parse_category(label: str) -> str | None:
    """Return the category of a label such as `AUS/FLUS`, `VI: PTC` or `Benign (colloid nodule)`.

    Return None if `label` does not start with a category, or if it names two, as `II: Malignant` does.
    """
    text = _normalize_text(label).strip()
    unprefixed = _PREFIX.sub("", text, count=1)
    if match := _NUMERAL_AND_DESCRIPTION.fullmatch(unprefixed):
        numeral, separator, description = match.groups()
        category = _CATEGORY_BY_KEY[numeral]
        if description and not _find_leading_name(description):
            # "2.5", "2_Kim" and "I think" start with a numeral that is not a category.
            is_ambiguous = numeral.isdigit() or numeral in ("i", "v")
            has_punctuation = separator.strip(" _") and (not numeral.isdigit() or separator not in "-.,")
            if (is_ambiguous and unprefixed == text and not has_punctuation) or (
                description[0].isdigit() and ":" not in separator
            ):
                return None
    else:
        head, description = [*_CLAUSE_SEPARATOR.split(unprefixed, maxsplit=1), ""][:2]
        alternatives = {_CATEGORY_BY_KEY.get(_strip_separators(name)) for name in _ALTERNATIVE_SEPARATOR.split(head)}
        if len(alternatives) > 1 or not (head_category := alternatives.pop()):
            return None
        category = head_category
    return category if _find_categories(description) <= {category} else None


def _find_leading_name(text: str) -> str | None:
    """Return the category of the longest name that the words of `text` start with."""
    words = re.findall(r"[^\W_]+", text)
    prefixes = ("".join(words[:count]) for count in range(len(words), 0, -1))
    return next((_CATEGORY_BY_NAME[prefix] for prefix in prefixes if prefix in _CATEGORY_BY_NAME), None)


def _find_categories(description: str) -> set[str]:
    """Return the categories that start `description` or form a whole clause of it."""
    clauses = [name for clause in _CLAUSE_SEPARATOR.split(description) for name in _ALTERNATIVE_SEPARATOR.split(clause)]
    categories = [
        _CATEGORY_BY_KEY.get(_strip_separators(_PREFIX.sub("", clause.strip(), count=1))) for clause in clauses
    ]
    if numbered := _NUMERAL_AND_DESCRIPTION.fullmatch(description):
        categories.append(_find_leading_name(numbered[3]))
    return {category for category in (*categories, _find_leading_name(description)) if category}


def are_bethesda(classes: Sequence[str]) -> bool:
    return set(classes) <= set(BETHESDA)


def get_label_scale(classes: Sequence[str]) -> tuple[str, ...]:
    """Return every possible slide label, least severe first: all six categories if `classes` are Bethesda."""
    return tuple(BETHESDA if are_bethesda(classes) else classes)


def parse_classes(names: str | Sequence[str]) -> tuple[str, ...]:
    """Validate class names, and convert them to Roman numerals if all are Bethesda categories.

    Args:
        names: A sequence or a comma-separated string, from least to most severe.
    """
    stripped_names = [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]
    categories = [category for name in stripped_names if (category := parse_bethesda_category(name))]
    is_ascending = categories == [name for name in BETHESDA if name in categories]
    # Subtypes of one category, such as "VI: PTC,VI: MTC", are custom classes.
    is_bethesda = len(categories) == len(stripped_names) and (
        is_ascending or all(map(get_canonical_category, stripped_names))
    )
    classes = categories if is_bethesda else stripped_names
    reserved_names = {normalize_name(name) for name in ("", IGNORE, KEEP, NEEDS_REVIEW)}
    spellings = {normalize_name(name) for name in classes} - reserved_names
    if len(classes) < 2 or len(spellings) < len(classes):
        raise UsageError(
            f"The classes '{','.join(stripped_names)}' are invalid: give two or more different names other than "
            f"{IGNORE} and {KEEP}, from least to most severe, such as {','.join(DEFAULT_CLASSES)}."
        )
    if is_bethesda and not is_ascending:
        raise UsageError(f"The classes '{','.join(stripped_names)}' are out of order: list the least severe first.")
    return tuple(classes)


def match_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the member of `classes` that the label `name` refers to, or None if it is unknown.

    Return `IGNORE` for the label Ignore, and for a Bethesda category that is not in `classes`.
    """
    # QuPath's built-in class is called "Ignore*".
    for candidate in (*classes, IGNORE):
        if normalize_name(name) in (normalize_name(candidate), normalize_name(candidate) + "*"):
            return candidate
    category = parse_bethesda_category(name)
    if category in classes:
        return category
    if category and are_bethesda(classes):
        return IGNORE
    return _match_base_class(name, classes)


def _match_base_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the class of `A` in the QuPath derived class `A: B`, unless `B` names a different class or category."""
    base_name, *subclass_names = name.split(":")
    if not subclass_names or (parse_bethesda_category(base_name) and not parse_bethesda_category(name)):
        return None
    base_class = match_class(base_name, classes)
    is_consistent = all(match_class(subclass, classes) in (None, base_class) for subclass in subclass_names)
    return base_class if is_consistent or (base_class == IGNORE and not parse_bethesda_category(base_name)) else None


def format_patch_label(name: str) -> str:
    """Return the display text of class `name` on a patch or bag. Only a specimen can be Nondiagnostic."""
    return "No diagnostic cells" if name == NONDIAGNOSTIC else format_slide_label(name)


def format_slide_label(name: str) -> str:
    """Return the display text of class `name` on a slide or specimen, such as "II Benign"."""
    return f"{name} {BETHESDA[name]}" if name in BETHESDA else name


def get_benign_index(classes: Sequence[str]) -> int:
    """Return the index of the most severe low-risk class: that of Benign if present and not last, otherwise 0."""
    return classes.index("II") if "II" in classes[:-1] and are_bethesda(classes) else 0
