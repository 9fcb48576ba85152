import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

import thyroscope
from tests.results.cell_tables import load_format_1_result
from thyroscope.results.review_queue import rank_for_review, select_reviewable_patches


def test_diverse_uncertain_patches_rank_first_and_unstained_patches_last():
    embeddings = np.array([[1, 0, 0], [1, 0.01, 0], [0, 1, 0], [0, 0, 1], [-1, 0, 0]])
    top_probabilities = np.array([0.5, 0.5, 0.6, 0.9999, 0.5])
    stained_fractions = np.array([1, 1, 1, 1, 0])
    probabilities = np.column_stack([top_probabilities, 1 - top_probabilities])
    assert rank_for_review(probabilities, embeddings, stained_fractions, count=5) == [0, 2, 1, 3, 4]


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 99))
def test_no_patch_is_selected_twice_even_with_duplicate_embeddings(patch_count, count, seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet([1] * 3, patch_count)
    embeddings = rng.integers(2, size=(patch_count, 2))
    indices = rank_for_review(probabilities, embeddings, np.ones(patch_count), count)
    assert len(set(indices)) == len(indices) == min(patch_count, count)


def test_blood_crush_and_the_edges_of_groups_are_not_reviewable():
    rows = {
        "centered group": (12, 150, 120),
        "edge of a group": (12, 150, 250),
        "leukocyte": (1, None, None),
        "crush": (0, None, None),
        "single cells": (5, None, None),
        "not counted": (None, None, None),
    }
    patches = pd.DataFrame(rows.values(), list(rows), ["nucleus_count", "group_y", "group_x"]).assign(
        y=0, x=0, size=256
    )
    assert list(select_reviewable_patches(patches).index) == ["centered group", "single cells", "not counted"]
    assert list(select_reviewable_patches(patches[2:4]).index) == ["leukocyte"]
    assert list(select_reviewable_patches(patches[3:4]).index) == ["crush"]


def test_review_lists_only_patches_with_several_nuclei_or_an_unknown_count(tmp_path):
    model_path = load_format_1_result(tmp_path / "slides").manifest.model
    dataset = thyroscope.load_dataset(tmp_path / "slides" / "thyroscope-project" / "dataset")
    rows = thyroscope.review(model_path, dataset, count=100).index[-4:]
    dataset.patches["nucleus_count"] = pd.array([0] * len(dataset.patches), "Int64")
    dataset.patches.loc[rows, "nucleus_count"] = [1, 7, None, None]
    assert set(thyroscope.review(model_path, dataset, count=100).index) == set(rows[1:])
