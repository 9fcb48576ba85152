from collections import Counter

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from thyroscope.datasets.roles import assign_roles

CLASSES = ("I", "II", "VI")


def split_patients(patient_labels, folds=None, previous_roles=None):
    """Return the role of each patient. `patient_labels` has one list of patch labels per patient."""
    patients = [f"P{index}" for index in range(len(patient_labels))]
    patches = pd.DataFrame({"patient": patients, "label": patient_labels}).explode("label")
    slides = pd.DataFrame({"patient": patients, "fold": pd.array(folds or [None] * len(patients), "str")})
    roles = assign_roles(patches, slides, CLASSES, previous_roles or {})
    return [roles[patient] for patient in patients]


@given(st.lists(st.lists(st.sampled_from(CLASSES), min_size=1, max_size=3), min_size=1, max_size=25))
def test_every_class_has_a_training_patient(patient_labels):
    roles = split_patients(patient_labels)
    train_labels = {
        label for labels, role in zip(patient_labels, roles, strict=True) if role == "train" for label in labels
    }
    assert train_labels == {label for labels in patient_labels for label in labels}


def test_split_is_stratified_by_most_severe_class():
    roles = split_patients([["II"]] * 40 + [["II", "VI"]] * 20)
    assert Counter(roles[:40]) == {"train": 26, "tune": 6, "test": 8}
    assert Counter(roles[40:]) == {"train": 13, "tune": 3, "test": 4}


def test_test_set_is_the_test_fold_or_else_the_lowest_numbered_fold():
    for folds in (["test", "test", "1", "1", "2", None], ["2", "2", "10", "10", "3", None]):
        assert [role == "test" for role in split_patients([["II"], ["VI"]] * 3, folds)] == [1, 1, 0, 0, 0, 0]


def test_previous_roles_are_preserved_when_patients_are_added():
    initial_roles = split_patients([["II"], ["VI"]] * 5)
    previous_roles = {f"P{index}": role for index, role in enumerate(initial_roles)}
    roles = split_patients([["II"], ["VI"]] * 20, previous_roles=previous_roles)
    assert roles[:10] == initial_roles
    assert roles.count("test") == 8


def test_patient_with_most_patches_of_a_class_is_in_the_training_set():
    for dominant_index in range(5):
        patient_labels = [["VI"] * (20 if index == dominant_index else 1) for index in range(5)] + [["II"]]
        assert split_patients(patient_labels)[dominant_index] == "train"
