import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.results.patch_tables import CLASSES, PATCH_SIZE, create_cell_summary, create_patches
from thyroscope.qc.reliability import flag_reliable
from thyroscope.results.decision import SlideRule, decide_slide_category, decide_specimen_category

REVIEW = "needs review"
RULE = SlideRule.from_validation([0.9] * 20, negative_count=20, sensitivity=0.95)
LOW_THRESHOLD_RULE = SlideRule.from_validation([0.01, 0.9], negative_count=5, sensitivity=0.95)
UNCALIBRATED_RULE = SlideRule.from_validation([], negative_count=9, sensitivity=0.95)


def decide_category(predicted_class, patches, confidence=0.97, rule=RULE, unreadable_reason="", **options):
    """Return the category and joined reasons for a slide whose head predicts `predicted_class` with `confidence`.

    The option `cells` defaults to one adequate group for each reliable patch with ten nuclei.
    """
    group_count = int((flag_reliable(patches) & (patches["nucleus_count"] >= 10)).sum())
    cells = options.get("cells", create_cell_summary(group_count))
    probabilities = np.where(np.array(CLASSES) == predicted_class, confidence, (1 - confidence) / 3)
    category, reasons = decide_slide_category(CLASSES, probabilities, rule, patches, cells, unreadable_reason)
    return category, "; ".join(reason.text for reason in reasons)


@given(st.integers(1, 30), st.sampled_from(CLASSES))
def test_one_percent_of_malignant_patches_is_never_benign_for_any_slide_prediction(malignant_count, predicted_class):
    assert decide_category(predicted_class, create_patches(II=99 * malignant_count, VI=malignant_count))[0] in (
        REVIEW,
        "VI",
    )


@given(st.integers(0, 3000), st.sampled_from(CLASSES))
def test_single_malignant_patch_never_makes_a_slide_malignant(benign_count, predicted_class):
    assert decide_category(predicted_class, create_patches(II=benign_count, VI=1))[0] != "VI"


@pytest.mark.parametrize(
    ("predicted_class", "patches", "options", "expected_category", "expected_reason"),
    [
        ("II", create_patches(II=6, I=20), {}, "II", "6 of 26 patches are II"),
        ("II", create_patches(II=999, VI=1), {}, "II", "prediction is II Benign (confidence 97%)"),
        ("VI", create_patches(II=2, VI=2), {}, "VI", "low cellularity: 4 cell groups"),
        ("I", create_patches(I=30), {}, "I", "low cellularity: 0"),
        ("I", create_patches(I=30, II=1), {}, REVIEW, "low cellularity: 1"),
        ("I", create_patches(I=30, II=6), {}, REVIEW, "discordant findings"),
        ("II", create_patches(II=5, I=20), {}, REVIEW, "low cellularity: 5"),
        ("IV", create_patches(II=50, IV=5, VI=5), {}, REVIEW, "5 of 60 cell patches are VI"),
        ("II", create_patches(II=50, novelty=2), {}, REVIEW, "unlike anything in training"),
        ("VI", create_patches(VI=50), {"confidence": 0.6}, REVIEW, "low confidence"),
        ("II", create_patches(II=50), {"rule": LOW_THRESHOLD_RULE}, REVIEW, "too high for a negative result"),
        ("II", create_patches(II=50), {"rule": UNCALIBRATED_RULE}, REVIEW, "too few training slides"),
        ("VI", create_patches(VI=50), {"unreadable_reason": "read error"}, REVIEW, "read error"),
        ("II", create_patches(), {}, REVIEW, "no stained material"),
    ],
)
def test_slide_category_and_reason(predicted_class, patches, options, expected_category, expected_reason):
    category, reasons = decide_category(predicted_class, patches, **options)
    assert category == expected_category
    assert expected_reason in reasons


def concatenate_rows(*tables):
    """Concatenate `tables`, with each in a separate, non-adjacent row of the slide."""
    return pd.concat([table.assign(y=2 * PATCH_SIZE * index) for index, table in enumerate(tables)], ignore_index=True)


ADEQUATE = create_cell_summary(6)
BLOOD_ALONE = create_cell_summary(0, blood_area_mm2=3.0)
SMALL_GROUPS = create_cell_summary(0, group_count=9, nucleus_count=81, well_seen_count=81)
SINGLE_CELLS = create_cell_summary(0, nucleus_count=500, well_seen_count=500)


@pytest.mark.parametrize(
    ("predicted_class", "patches", "cells", "expected_category", "expected_reason"),
    [
        # Adequacy is six groups of ten counted cells, however many patches they cover.
        ("II", create_patches(II=2, nucleus_count=30), ADEQUATE, "II", "adequate: 6 cell groups"),
        ("II", create_patches(II=50), create_cell_summary(5), REVIEW, "low cellularity: 5"),
        ("II", create_patches(II=50), create_cell_summary(1), REVIEW, "low cellularity: 1"),
        ("II", create_patches(II=50), SMALL_GROUPS, REVIEW, "low cellularity: 0"),
        ("II", create_patches(II=50), SINGLE_CELLS, REVIEW, "low cellularity: 0"),
        # Those cells must be the ones that were classified as benign.
        ("II", create_patches(II=59, nucleus_count=1), ADEQUATE, REVIEW, "only 59 nuclei"),
        ("II", create_patches(II=60, nucleus_count=1), ADEQUATE, "II", "60 of 60 patches are II"),
        # Patches without nuclei support neither Benign nor a positive class.
        ("II", create_patches(II=50, nucleus_count=0), ADEQUATE, REVIEW, "no reliable patch is II"),
        ("VI", create_patches(VI=50, nucleus_count=0), ADEQUATE, REVIEW, "no reliable patch is VI"),
        (
            "VI",
            concatenate_rows(create_patches(VI=1), create_patches(VI=49, nucleus_count=0)),
            ADEQUATE,
            REVIEW,
            "only one reliable patch is VI",
        ),
        # They still count against Benign, as the detector may have missed their nuclei.
        (
            "II",
            concatenate_rows(create_patches(II=50), create_patches(VI=3, nucleus_count=0)),
            ADEQUATE,
            REVIEW,
            "3 of 53 cell patches are VI",
        ),
        # A positive class needs a cell group, but not an adequate slide.
        ("VI", create_patches(VI=5), SMALL_GROUPS, "VI", "low cellularity: 0"),
        ("VI", create_patches(VI=50), SINGLE_CELLS, REVIEW, "no cell group"),
        ("IV", create_patches(IV=50), SINGLE_CELLS, REVIEW, "no cell group"),
        # Nondiagnostic must not hide a cell group.
        ("I", create_patches(I=50), SINGLE_CELLS, "I", "low cellularity: 0"),
        ("I", create_patches(I=50), SMALL_GROUPS, REVIEW, "the number of cell groups is 9"),
        ("II", create_patches(), BLOOD_ALONE, REVIEW, "only blood was found"),
        # Without counts, only a positive class is decided.
        ("I", create_patches(I=50), None, REVIEW, "adequacy is unknown"),
        ("II", create_patches(II=50), None, REVIEW, "adequacy is unknown"),
        ("VI", create_patches(VI=50), None, "VI", "50 of 50 patches are VI"),
    ],
)
def test_counted_cells_must_permit_the_category(predicted_class, patches, cells, expected_category, expected_reason):
    category, reasons = decide_category(predicted_class, patches, cells=cells)
    assert category == expected_category
    assert expected_reason in reasons


@pytest.mark.parametrize("predicted_class", ["II", "VI"])
@pytest.mark.parametrize(
    ("changes", "is_unreliable"),
    [
        ({"mpp": 1.0}, False),
        ({"mpp": 1.5}, True),
        ({"unfamiliar_area_mm2": 0.014}, False),
        ({"unfamiliar_area_mm2": 0.016}, True),
        ({"unresolved_area_mm2": 0.029}, False),
        ({"unresolved_area_mm2": 0.031}, True),
        ({"well_seen_count": 250}, False),
        ({"well_seen_count": 249}, True),
    ],
)
def test_slide_outside_the_detectors_range_needs_review(predicted_class, changes, is_unreliable):
    # 500 nuclei in 0.1 mm² of cells.
    cells = create_cell_summary(50, **changes)
    category, reasons = decide_category(predicted_class, create_patches(**{predicted_class: 50}), cells=cells)
    assert category == (REVIEW if is_unreliable else predicted_class)
    assert ("cell detection is unreliable" in reasons) == is_unreliable


def test_custom_classes_need_no_adequacy():
    patches = create_patches(II=5, nucleus_count=0).replace({"label": {"II": "normal"}}).assign(p_abnormal=0.0)
    category, _ = decide_slide_category(("normal", "abnormal"), np.array([0.97, 0.03]), RULE, patches, SINGLE_CELLS, "")
    assert category == "normal"


UNRELIABLE_CAUSES = [{"novelty": 2}, {"blurred": True}, {"ink": True}]


@pytest.mark.parametrize("cause", UNRELIABLE_CAUSES)
@pytest.mark.parametrize(
    ("predicted_class", "reliable_counts", "unreliable_counts", "expected_category", "expected_reason"),
    [
        ("VI", {"II": 60, "VI": 1}, {"VI": 4}, REVIEW, "only one reliable patch is VI"),
        ("II", {"II": 1, "I": 60}, {"II": 5}, REVIEW, "low cellularity: 1 cell group"),
        ("I", {"I": 60}, {"I": 3}, REVIEW, "may contain diagnostic cells"),
        ("II", {"II": 42, "I": 60}, {"II": 3}, REVIEW, "may contain diagnostic cells"),
        ("IV", {"IV": 42}, {"I": 3}, REVIEW, "may contain diagnostic cells"),
        ("VI", {"VI": 42}, {"VI": 3}, "VI", "42 of 45 patches are VI"),
    ],
)
def test_unreliable_patches_are_not_evidence(
    predicted_class, reliable_counts, unreliable_counts, expected_category, expected_reason, cause
):
    patches = concatenate_rows(create_patches(**reliable_counts), create_patches(**unreliable_counts, **cause))
    category, reasons = decide_category(predicted_class, patches)
    assert category == expected_category
    assert expected_reason in reasons


def test_unreliable_patch_with_little_stain_does_not_prevent_benign():
    patches = concatenate_rows(create_patches(II=42), create_patches(II=1, novelty=2, stained=0.01))
    assert decide_category("II", patches)[0] == "II"


PATCH_COUNTS = st.dictionaries(st.sampled_from(CLASSES), st.integers(1, 9), min_size=1)


@given(PATCH_COUNTS, st.sampled_from(CLASSES))
def test_blood_alone_is_only_nondiagnostic_or_needs_review(class_counts, predicted_class):
    patches = create_patches(**class_counts, nucleus_count=0)
    assert decide_category(predicted_class, patches, cells=BLOOD_ALONE)[0] in ("I", REVIEW)


@given(
    PATCH_COUNTS,
    PATCH_COUNTS,
    st.sampled_from(CLASSES),
    st.sampled_from(UNRELIABLE_CAUSES),
    st.sampled_from([0.004, 0.5]),
)
def test_adding_unreliable_patches_only_changes_a_category_to_review(
    reliable_counts, unreliable_counts, predicted_class, cause, stained
):
    patches = create_patches(**reliable_counts)
    combined = concatenate_rows(patches, create_patches(**unreliable_counts, **cause, stained=stained))
    assert decide_category(predicted_class, combined)[0] in (decide_category(predicted_class, patches)[0], REVIEW)


def test_threshold_achieves_the_target_sensitivity_on_average():
    # The risk scores are uniform on [0, 1], so a threshold equals its false negative rate.
    thresholds = [
        SlideRule.from_validation(risk_scores, 5, 0.9).threshold
        for risk_scores in np.random.default_rng(0).random((2000, 39))
    ]
    assert np.mean(thresholds) == pytest.approx(0.1, abs=0.005)


def test_too_few_positive_specimens_for_the_sensitivity_add_a_caveat():
    assert "requires 19 validation specimens" in SlideRule.from_validation([0.9] * 18, 5, 0.95).list_caveats()[0]
    assert not SlideRule.from_validation([0.9] * 19, 5, 0.95).list_caveats()


@pytest.mark.parametrize(
    ("slide_categories", "expected"),
    [
        ("I II", "II"),
        ("I I", "I"),
        ("II IV VI", "VI"),
        ("? IV", "IV"),
        ("? II", REVIEW),
        ("I ?", REVIEW),
        ("?", REVIEW),
    ],
)
def test_specimen_category_combines_slide_categories(slide_categories, expected):
    categories = [category.replace("?", REVIEW) for category in slide_categories.split()]
    assert decide_specimen_category(categories, CLASSES) == expected
