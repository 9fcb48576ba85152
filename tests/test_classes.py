from types import SimpleNamespace

import pandas as pd
import pytest

from thyroscope import ThyroscopeError
from thyroscope.classes import DEFAULT_CLASSES, IGNORE, match_class, parse_classes
from thyroscope.cohorts.aliases import Aliases
from thyroscope.evaluation.histology import parse_histology


@pytest.mark.parametrize("spelling", ["II", "2", "ii", "Bethesda II", "Benign", " benign ", "2.0", "bethesda-2"])
def test_category_spellings_match(spelling):
    assert match_class(spelling, DEFAULT_CLASSES) == "II"


def test_excluded_category_is_ignored_and_other_names_are_unknown():
    assert match_class("III", DEFAULT_CLASSES) == match_class("Ignore*", DEFAULT_CLASSES) == IGNORE
    assert match_class("Tumor", DEFAULT_CLASSES) is None
    assert match_class("Benign", ("normal", "abnormal")) is None


def test_custom_classes_keep_their_names_and_order():
    assert parse_classes("normal, low-grade,Benign") == ("normal", "low-grade", "Benign")
    assert parse_classes("benign,6") == ("II", "VI")


@pytest.mark.parametrize("names", ["II", "a,A", "II,2", "a,,b", "a,Ignore", "VI,II"])
def test_invalid_classes_are_rejected(names):
    with pytest.raises(ThyroscopeError, match="classes"):
        parse_classes(names)


ALL_CATEGORIES = ("I", "II", "III", "IV", "V", "VI")
LABELS_BY_CATEGORY = {
    "I": ["Unsatisfactory", "Nondiagnostic or Unsatisfactory", "ND/UNS", "Non-diagnostic", "I: cyst fluid only"],
    "II": ["II: Benign", "II:Benign", "Benign: colloid nodule", "Benign (Bethesda II)", "2. Benign", "II - goitre"],
    "III": [
        *("AUS", "FLUS", "AUS/FLUS", "AUS-nuclear", "AUS \u2013 other", "III: AUS, favor benign", "3 AUS"),
        "Atypia of Undetermined Significance or Follicular Lesion of Undetermined Significance (AUS/FLUS)",
    ],
    "IV": [
        *("Oncocytic follicular neoplasm", "FN/SFN", "FN-OFN", "Follicular neoplasm, Hürthle cell type"),
        "Follicular Neoplasm or Suspicious for a Follicular Neoplasm",
        "IV. Suspicious for a follicular neoplasm",
    ],
    "V": ["SFM", "V: Suspicious for malignancy", "Bethesda V suspicious for PTC", "V (suspicious)"],
    "VI": ["VI: PTC", "VI PTC", "VI_PTC", "6 - PTC", "Bethesda: VI", "Category VI: PTC: tall cell", "Malignant: MTC"],
}


@pytest.mark.parametrize(
    ("category", "label"), [(category, label) for category, labels in LABELS_BY_CATEGORY.items() for label in labels]
)
def test_official_names_abbreviations_and_descriptions_match_their_category(category, label):
    assert match_class(label, ALL_CATEGORIES) == match_class(label.upper(), ALL_CATEGORIES) == category


@pytest.mark.parametrize("separator", [": ", " - ", ". ", " ", "/", ", ", "-"])
def test_a_numeral_matches_only_the_name_of_its_own_category(separator):
    names = ["Unsatisfactory", "Benign", "AUS", "Follicular neoplasm", "Suspicious for malignancy", "Malignant"]
    for numeral_index, numeral in enumerate(ALL_CATEGORIES):
        for name_index, name in enumerate(names):
            expected = numeral if numeral_index == name_index else None
            assert match_class(numeral + separator + name, ALL_CATEGORIES) == expected


@pytest.mark.parametrize(
    "label",
    [
        *("II: Malignant (PTC)", "II: PTC: Malignant", "Benign: VI", "Benign/Malignant", "Benign or PTC", "II-III"),
        *("III or IV", "2.5", "2-3", "2_Kim", "I think", "2 cells", "PTC", "Stage: IV", "VII: other", "Not benign"),
    ],
)
def test_contradictory_and_unrelated_labels_are_unknown(label):
    assert match_class(label, ALL_CATEGORIES) is None


@pytest.mark.parametrize("names", ["benign,PTC", "AUS,benign", "Benign,VI: PTC,VI: MTC", "normal,AUS"])
def test_custom_classes_are_not_converted_to_categories(names):
    classes = parse_classes(names)
    assert classes == tuple(names.split(","))
    assert tuple(match_class(name, classes) for name in classes) == classes


def test_a_derived_class_matches_its_base_class():
    labels = ["PTC: tall cell", "Ignore*: blurred", "PTC: benign", "Tumor: PTC"]
    assert [match_class(label, ("benign", "PTC")) for label in labels] == ["PTC", IGNORE, None, None]


def test_alias_overrides_a_built_in_name():
    aliases = Aliases({"PTC": "VI", "AUS": "IV"})
    assert [aliases.match_class(label, DEFAULT_CLASSES) for label in ("PTC", "AUS", "FLUS")] == ["VI", "IV", IGNORE]


def test_numeral_with_a_description_is_not_valid_histology():
    slides = pd.DataFrame({"slide": ["a"], "histology": ["II: PTC"]})
    dataset = SimpleNamespace(slides=slides, load_excluded=lambda: None, path="dataset")
    with pytest.raises(ThyroscopeError, match="holds 'II: PTC'"):
        parse_histology(dataset, "histology", {})
