from types import SimpleNamespace

import numpy as np
import pandas as pd

from thyroscope.results.ranking import flag_possible_nuclei, select_top_groups, select_top_patches


def select_from_grid(predictions, count=100, **columns):
    """Return the top patches of a result with `predictions`, which maps (row, column) to (class, uncertainty)."""
    rows = [(0, 32 * row, 32 * column, 32, *prediction) for (row, column), prediction in predictions.items()]
    patches = pd.DataFrame(rows, columns=["region", "y", "x", "size", "label", "uncertainty"])
    patches = patches.assign(novelty=0, stained=0.5, **columns)
    manifest = SimpleNamespace(layout=SimpleNamespace(classes=("I", "II", "VI")))
    return select_top_patches(SimpleNamespace(manifest=manifest, get_patch_predictions=lambda: patches), count)


def test_patch_suppresses_only_neighbors_of_the_same_group_and_class():
    predictions = dict.fromkeys(np.ndindex(2, 2), ("VI", 0.2))
    predictions |= {(1, 1): ("VI", 0.1), (1, 3): ("VI", 0.3), (2, 1): ("II", 0)}
    actual = select_from_grid(predictions)[["label", "x", "similar"]].to_numpy().tolist()
    assert actual == [["VI", 32, 3], ["VI", 96, 0], ["II", 32, 0]]


def test_rare_uncertain_class_is_selected_and_nondiagnostic_patches_come_last():
    predictions = {(0, 2 * index): ("II", 0) for index in range(300)}
    predictions |= {(4, 2 * index): ("I", 0) for index in range(300)}
    predictions |= {(8, 2 * index): ("VI", 0.4) for index in range(3)}
    assert select_from_grid(predictions)["label"].tolist() == ["VI"] * 3 + ["II"] * 97


def test_result_without_patches_has_no_top_patches():
    assert select_from_grid({}).empty


def test_patches_without_nuclei_come_last_but_each_class_keeps_its_best_patch():
    labels = ["VI", "VI", "II", "II", "II", "I"]
    predictions = {(0, 2 * index): (label, 0.1 * index) for index, label in enumerate(labels)}
    for count, expected in [(6, [3, 4, 5, 0, 1, 2]), (3, [3, 4, 0])]:
        assert list(select_from_grid(predictions, count, nucleus_count=[0, 0, 0, 1, 9, 1]).index) == expected


def test_patch_without_nuclei_does_not_suppress_a_neighbor_with_nuclei():
    selected = select_from_grid({(0, 0): ("VI", 0), (0, 1): ("VI", 0.3)}, nucleus_count=[0, 4])
    assert selected[["x", "similar"]].to_numpy().tolist() == [[32, 1]]


def test_unknown_nucleus_count_is_not_taken_for_zero():
    patches = pd.DataFrame({"nucleus_count": pd.array([0, None, 3], "Int64")})
    assert flag_possible_nuclei(patches).tolist() == [False, True, True]
    assert flag_possible_nuclei(patches.drop(columns="nucleus_count")).tolist() == [True] * 3


def test_top_groups_include_rare_and_unreliable_classes_and_prefer_adequate_groups():
    rows = [("II", True, 5, 0), ("II", True, 20, 0.2), ("II", True, 20, 0.1), ("II", True, 30, 0.101)]
    rows += [("VI", False, 0, 0), ("VI", True, 5, 0.4)]
    groups = pd.DataFrame(rows, columns=["label", "reliable", "well_seen_count", "uncertainty"]).assign(
        nucleus_count=30
    )
    assert list(select_top_groups(groups, ("II", "VI"), count=5).index) == [5, 4, 3, 2, 1]
