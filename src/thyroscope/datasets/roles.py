"""Assign patients to the training, validation and test sets."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import pandas as pd

from thyroscope.cohorts.records import TEST_FOLD
from thyroscope.storage import compute_digest

# Not a `type` statement, which `typing.get_args` does not resolve.
Role = Literal["train", "tune", "test"]
"""The set that a patient belongs to. "tune" is the stored name of the validation set."""

ROLE_FRACTIONS: dict[Role, float] = {"test": 0.2, "tune": 0.15}
_DOMINANT_PATCH_FRACTION = 0.25
"""A patient with more than this fraction of a class's patches is the last to be moved out of the training set."""
_ROLE_PRECEDENCE: tuple[Role, ...] = ("train", "tune", "test")


def assign_roles(
    patches: pd.DataFrame,
    slides: pd.DataFrame,
    classes: Sequence[str],
    previous_roles: Mapping[str, Role],
    *,
    test_patients: set[str] | None = None,
    inherited_patients: Collection[str] = (),
) -> dict[str, Role]:
    """Return a role for each patient with a labeled patch, stratified by the patient's most severe class.

    Args:
        patches: The patch table, with `patient` and `label`.
        slides: The slide table, with `patient` and `fold`.
        classes: The class names, least severe first.
        previous_roles: Roles to preserve, unless they conflict with a fixed test set or `inherited_patients`.
        test_patients: The test set. Default: `get_fixed_test_patients`, or a stratified sample if that is empty.
        inherited_patients: The patients that a parent model was trained on. They are never in the test set.
    """
    inherited_patients = set(inherited_patients)
    previous_roles = {
        patient: role for patient, role in previous_roles.items() if role != "test" or patient not in inherited_patients
    }
    labeled_patches = patches[patches["label"].notna()]
    labels_by_patient = {str(patient): set(labels) for patient, labels in labeled_patches.groupby("patient")["label"]}
    if test_patients is None:
        fixed_test_patients = get_fixed_test_patients(slides, labels_by_patient.keys() - inherited_patients)
    else:
        fixed_test_patients = test_patients
    fixed_test_patients = fixed_test_patients - inherited_patients
    is_test_fixed = test_patients is not None or bool(fixed_test_patients)
    roles: dict[str, Role] = {
        patient: "test" if patient in fixed_test_patients else previous_roles.get(patient, "train")
        for patient in labels_by_patient
    }
    train_patient_counts = Counter(
        label for patient, role in roles.items() if role == "train" for label in labels_by_patient[patient]
    )

    strata = _stratify_patients(labeled_patches, labels_by_patient, classes)
    for role, fraction in ROLE_FRACTIONS.items():
        if role == "test" and is_test_fixed:
            continue
        for stratum in strata:
            target_count = max(1, round(fraction * len(stratum)))
            missing_count = target_count - sum(roles[patient] == role for patient in stratum)
            for patient in stratum:
                is_eligible = (
                    roles[patient] == "train"
                    and patient not in previous_roles
                    and (role == "tune" or patient not in inherited_patients)
                    # Every class keeps at least one training patient.
                    and all(train_patient_counts[label] > 1 for label in labels_by_patient[patient])
                )
                if missing_count > 0 and is_eligible:
                    roles[patient] = role
                    train_patient_counts.subtract(labels_by_patient[patient])
                    missing_count -= 1
    return roles


def _stratify_patients(
    labeled_patches: pd.DataFrame, labels_by_patient: Mapping[str, set[str]], classes: Sequence[str]
) -> list[list[str]]:
    """Group patients by their most severe class, in the order in which they are moved out of the training set."""
    patch_counts = labeled_patches.groupby(["patient", "label"]).size()
    max_fractions = (patch_counts / patch_counts.groupby("label").transform("sum")).groupby("patient").max()
    patients = sorted(
        labels_by_patient,
        key=lambda patient: (max_fractions[patient] > _DOMINANT_PATCH_FRACTION, compute_digest(patient)),
    )
    strata: dict[str, list[str]] = {class_name: [] for class_name in classes}
    for patient in patients:
        strata[max(labels_by_patient[patient], key=classes.index)].append(patient)
    return list(strata.values())


def merge_roles(assignments: Iterable[tuple[str, Role]]) -> dict[str, Role]:
    """Return one role per key of `assignments`. In a conflict, "train" overrides "tune", and both override "test"."""
    return dict(sorted(assignments, key=lambda assignment: -_ROLE_PRECEDENCE.index(assignment[1])))


def get_fixed_test_patients(slides: pd.DataFrame, labeled_patients: set[str]) -> set[str]:
    """Return the test set that the `fold` column of `slides` specifies, which may be empty.

    It is the fold `TEST_FOLD`, or else the lowest-numbered fold of `labeled_patients` if they span at least two.
    """
    folds = slides["fold"].dropna()
    if (folds == TEST_FOLD).any():
        test_fold = TEST_FOLD
    else:
        folds = folds[slides["patient"].isin(labeled_patients)]
        if folds.nunique() < 2:
            return set()
        test_fold = min(folds, key=int)
    return set(slides.loc[slides["fold"] == test_fold, "patient"])
