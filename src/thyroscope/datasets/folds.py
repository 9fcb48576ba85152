"""Partition a dataset into cross-validation folds."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from thyroscope.datasets.labels import get_bag_labels
from thyroscope.errors import UsageError
from thyroscope.storage import compute_digest

_LEAKY_VALIDATION_PERIOD = 7
"""In a leaky fold, one in this many of the units outside the test set is for validation."""


def assign_patient_folds(
    patches: pd.DataFrame, slides: pd.DataFrame, classes: Sequence[str], fold_count: int, excluded_patients: set[str]
) -> dict[int, set[str]]:
    """Return the test patients of each fold, by fold number.

    Patients keep the `fold` that `slides` specifies. The other labeled patients are stratified by their most severe
    class, and `excluded_patients` are in no fold.

    Raises:
        UsageError: `fold_count` conflicts with the `fold` column, or exceeds the number of labeled patients.
    """
    labels_by_patient = patches[patches["label"].notna()].groupby("patient")["label"].unique()
    class_by_patient = {str(patient): max(labels, key=classes.index) for patient, labels in labels_by_patient.items()}
    fixed_slides = slides[slides["patient"].isin(class_by_patient) & slides["fold"].notna()]
    fold_by_patient = {str(patient): min(map(int, folds)) for patient, folds in fixed_slides.groupby("patient")["fold"]}
    fold_numbers = sorted(set(fold_by_patient.values()))
    are_all_fixed = fold_by_patient.keys() == class_by_patient.keys()
    if len(fold_numbers) > fold_count or (len(fold_numbers) < fold_count and are_all_fixed):
        raise UsageError(
            f"The cohort table defines {len(fold_numbers)} folds, but {fold_count} were requested. "
            "Change the table's fold column or the number of folds."
        )

    for patient in excluded_patients:
        class_by_patient.pop(patient, None)
        fold_by_patient.pop(patient, None)
    if len(class_by_patient) < fold_count:
        raise UsageError(
            f"{fold_count} folds need {fold_count} labeled patients, but there are {len(class_by_patient)}. "
            "Use fewer folds."
        )
    unused_numbers = [number for number in range(1, 2 * fold_count) if number not in fold_numbers]
    fold_numbers += unused_numbers[: fold_count - len(fold_numbers)]

    fold_sizes = Counter(fold_by_patient.values())
    stratum_sizes = Counter((fold, class_by_patient[patient]) for patient, fold in fold_by_patient.items())
    unassigned_patients = sorted(
        class_by_patient.keys() - fold_by_patient.keys(),
        key=lambda patient: (-classes.index(class_by_patient[patient]), compute_digest(patient)),
    )
    for patient in unassigned_patients:
        class_name = class_by_patient[patient]
        fold = min(fold_numbers, key=lambda number: (stratum_sizes[number, class_name], fold_sizes[number]))
        fold_by_patient[patient] = fold
        fold_sizes[fold] += 1
        stratum_sizes[fold, class_name] += 1
    return {
        number: {patient for patient, fold in fold_by_patient.items() if fold == number}
        for number in sorted(fold_sizes)
    }


def iterate_leaky_roles(
    patches: pd.DataFrame, classes: Sequence[str], unit: str, fold_count: int
) -> Iterator[pd.Series]:
    """Yield, for each fold, the roles of `patches` in a stratified split by `unit`, which is "patch" or "bag".

    This reproduces Oh et al. (2025). It ignores patients, so one patient can be in both the training and test sets.
    """
    if unit == "bag":
        unit_ids = patches["bag"]
        labels = get_bag_labels(patches, classes)
    else:
        patches = patches[patches["label"].notna()]
        unit_ids = patches.index.to_series()
        labels = patches["label"]
    stratified_ids = labels.groupby(unit_ids).first().sample(frac=1, random_state=0).sort_values(kind="stable").index
    positions = unit_ids.map(pd.Series(np.arange(len(stratified_ids)), stratified_ids))
    is_validation = positions // fold_count % _LEAKY_VALIDATION_PERIOD == _LEAKY_VALIDATION_PERIOD // 2
    for fold_index in range(min(fold_count, len(stratified_ids))):
        is_test = positions % fold_count == fold_index
        yield pd.Series(np.select([is_test, is_validation], ["test", "tune"], "train"), patches.index)
