"""Plan the splits of one training run: one for the final model, and one for each cross-validation fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import pandas as pd

from thyroscope.cohorts.linking import select_linked_patients
from thyroscope.cohorts.records import TEST_FOLD
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.folds import assign_patient_folds, iterate_leaky_roles
from thyroscope.datasets.labels import get_bag_labels
from thyroscope.datasets.roles import Role, assign_roles, get_fixed_test_patients, merge_roles
from thyroscope.errors import FileError, format_name_list

_DEFAULT_LEAKY_FOLD_COUNT = 5
_ROLE_PARTICIPLES: dict[Role, str] = {"train": "trained", "tune": "validated", "test": "tested"}


@dataclass(frozen=True)
class Split:
    """A partition of a dataset's patches into training, validation and test sets."""

    roles: pd.Series
    """The `Role` of each patch of the dataset, or NaN for an unused patch."""
    fold: int | None = None
    """The fold number, or None for the final model."""
    unit: str = "patient"
    """The unit of the split: "patient", or "patch" for a leaky split of patches or bags."""

    @property
    def stage_prefix(self) -> str:
        """The text that precedes the name of each progress stage, such as "Fold 2: "."""
        return "" if self.fold is None else f"{'Leaky fold' if self.unit == 'patch' else 'Fold'} {self.fold}: "

    def select_patches(self, dataset: Dataset, role: Role) -> pd.DataFrame:
        """Return the rows of `dataset.patches` that have `role`."""
        return dataset.patches[self.roles == role]


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """All the splits of one training run."""

    roles: dict[str, Role]
    """The role of each patient in `final`."""
    final: Split
    folds: list[Split]


def plan_splits(
    dataset: Dataset,
    fold_count: int | None,
    leaky_unit: str | None,
    previous_roles: Mapping[str, Role],
    inherited_patients: set[str],
) -> SplitPlan:
    """Return the splits for training on `dataset`. They use no seed, so all its models share one test set.

    Args:
        dataset: The dataset to split.
        fold_count: The number of cross-validation folds, or None for a single split.
        leaky_unit: "patch" or "bag" to add folds that ignore patients, or None.
        previous_roles: The roles to preserve, by patient. Cross-validation ignores them.
        inherited_patients: The patients that a parent model was trained on. They are never in a test set, and have no
            role if the cohort table puts them in `TEST_FOLD`.
    """
    # Linked patients, such as those who share an image, have one `person` ID and always get the same role.
    person_by_patient = dataset.slides.drop_duplicates("patient").set_index("patient")["person"]
    patches = dataset.patches.assign(patient=dataset.patches["patient"].map(person_by_patient))
    slides = dataset.slides.assign(patient=dataset.slides["person"])
    inherited_persons = set(person_by_patient[person_by_patient.index.isin(inherited_patients)])
    locked_persons = set(slides.loc[slides["fold"] == TEST_FOLD, "patient"])
    is_locked = patches["patient"].isin(locked_persons)

    preserved_roles = merge_roles(
        (person_by_patient[patient], role) for patient, role in previous_roles.items() if patient in person_by_patient
    )
    final_roles = assign_roles(
        patches[~patches["patient"].isin(locked_persons & inherited_persons)],
        slides,
        dataset.classes,
        previous_roles={} if fold_count else preserved_roles,
        test_patients=locked_persons if fold_count else None,
        inherited_patients=inherited_persons,
    )

    folds = []
    if fold_count:
        persons_by_fold = assign_patient_folds(
            patches[~is_locked], slides, dataset.classes, fold_count, excluded_patients=inherited_persons
        )
        for fold, test_persons in persons_by_fold.items():
            roles = assign_roles(
                patches, slides, dataset.classes, previous_roles={}, test_patients=test_persons | locked_persons
            )
            roles = {person: role for person, role in roles.items() if person not in locked_persons}
            folds.append(Split(patches["patient"].map(roles), fold))
    if leaky_unit:
        usable_patches = patches[~is_locked & get_bag_labels(patches, dataset.classes).notna()]
        leaky_roles = iterate_leaky_roles(
            usable_patches, dataset.classes, leaky_unit, fold_count or _DEFAULT_LEAKY_FOLD_COUNT
        )
        for fold, patch_roles in enumerate(islice(leaky_roles, fold_count or 1), start=1):
            folds.append(Split(patch_roles.reindex(patches.index), fold, "patch"))

    roles_by_patient = {
        str(patient): final_roles[person] for patient, person in person_by_patient.items() if person in final_roles
    }
    return SplitPlan(roles=roles_by_patient, final=Split(patches["patient"].map(final_roles)), folds=folds)


def get_test_patients(dataset: Dataset, roles: Mapping[str, Role]) -> set[str]:
    """Return the patients that the cohort table or `roles` put in the test set, and every patient linked to them."""
    slides = dataset.slides
    labeled_patients = set(dataset.patches.loc[dataset.patches["label"].notna(), "patient"])
    test_patients = get_fixed_test_patients(slides, labeled_patients)
    test_patients |= {patient for patient, role in roles.items() if role == "test"}
    return select_linked_patients(slides, slides["patient"].isin(test_patients))


def check_plan(dataset: Dataset, plan: SplitPlan) -> list[str]:
    """Return a warning for each class that is missing from a training, validation or test set of `plan`.

    Raises:
        FileError: A training set has fewer than two classes.
    """
    for split in (plan.final, *plan.folds):
        train_labels = split.select_patches(dataset, "train")["label"].dropna().unique()
        if len(train_labels) < 2:
            raise FileError(
                f"{dataset.path}: {split.stage_prefix.lower()}training needs patches of at least two classes, but the "
                f"training set has {', '.join(train_labels) or 'none'}. Add labeled slides, and tile again."
            )
    patient_splits = [split for split in plan.folds if split.unit == "patient"] or [plan.final]
    patient_counts = dataset.patches.groupby("label")["patient"].nunique()
    labels = dataset.patches["label"]
    warnings = []
    for class_name in dataset.classes:
        if class_name not in patient_counts:
            continue
        omissions = []
        for role, participle in _ROLE_PARTICIPLES.items():
            folds_without_class = [
                str(split.fold) for split in patient_splits if not (labels[split.roles == role] == class_name).any()
            ]
            if folds_without_class:
                suffix = f" in fold {format_name_list(folds_without_class)}" if len(patient_splits) > 1 else ""
                omissions.append(participle + suffix)
        if omissions:
            warnings.append(
                f"{class_name} has too few patients ({patient_counts[class_name]}) for the split: "
                f"it is not {' or '.join(omissions)}."
            )
    return warnings
