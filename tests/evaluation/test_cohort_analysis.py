import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from sklearn.metrics import precision_recall_curve, roc_curve

from thyroscope.evaluation.bootstrap import PatientCounts
from thyroscope.evaluation.label_errors import rank_label_errors
from thyroscope.evaluation.measurements import compare_categories, summarize_patients
from thyroscope.nuclei.measurement_formats import MORPHOLOGY_FORMATS

CLASSES = ("II", "VI")


def create_predictions(seed, count=200):
    rng = np.random.default_rng(seed)
    targets = rng.integers(2, size=count)
    scores = 1 / (1 + np.exp(rng.normal(1 - 2 * targets)))
    columns = {"patient": rng.integers(12, size=count), "label": np.array(CLASSES)[targets]}
    return pd.DataFrame(columns | {"p_II": 1 - scores, "p_VI": scores})


@pytest.mark.parametrize("seed", range(3))
def test_resampled_curves_match_weighted_scikit_learn(seed):
    table, grid = create_predictions(seed), np.linspace(0.0137, 0.9871, 20)
    weights = np.random.default_rng(seed).integers(1, 4, (1, 12)).astype(float)
    counts = PatientCounts(table, CLASSES, pd.RangeIndex(12))
    arguments, options = (table["label"] == "VI", table["p_VI"]), {"sample_weight": weights[0, table["patient"]]}
    rates, sensitivities, _ = roc_curve(*arguments, **options)
    assert counts.compute_curves(weights, 1, grid, is_roc=True)[0] == pytest.approx(
        np.interp(grid, rates, sensitivities)
    )
    precisions, recalls, _ = precision_recall_curve(*arguments, **options)
    expected = [precisions[recalls >= recall][-1] for recall in grid]
    assert counts.compute_curves(weights, 1, grid, is_roc=False)[0] == pytest.approx(expected)


def test_repeating_each_patients_patches_does_not_narrow_the_band():
    table, grid = create_predictions(0), np.linspace(0.05, 0.5, 10)
    band, repeated = (
        PatientCounts(rows, CLASSES, pd.RangeIndex(12)).compute_band(1, grid, is_roc=True)
        for rows in (table, pd.concat([table] * 9))
    )
    assert repeated == pytest.approx(band)
    assert (band[1] - band[0]).min() > 0.01


def test_label_errors_use_current_labels_and_only_out_of_fold_predictions():
    keys = {"slide": "a", "patient": "P", "region": 0, "plane": 0, "y": 0, "x": range(6), "size": 1}
    scores = np.array([0.6, 0.9, 0.1, 0.99, 0.95, 0.97])
    predictions = pd.DataFrame(keys).assign(
        label="II", label_source="annotation", level="patch", p_II=1 - scores, p_VI=scores
    )
    predictions["split"] = ["patient"] * 5 + ["held out"]
    patches = pd.DataFrame(keys, index=range(10, 16)).assign(
        label=["II", "II", "II", "II", "VI", "II"], label_source=["annotation"] * 3 + ["slide", "review", "annotation"]
    )
    errors = rank_label_errors(predictions, patches, CLASSES)
    assert errors["margin"].to_dict() == pytest.approx({11: 0.8, 10: 0.2, 13: 0.98})
    assert list(errors.index) == [11, 10, 13]


def test_categories_are_compared_by_patient():
    groups = pd.DataFrame({"patient": [*"aaaabcdef"], "category": ["II"] * 6 + ["VI"] * 3})
    groups = groups.assign(
        **dict.fromkeys(MORPHOLOGY_FORMATS, 1.0) | {"nuclear_area_um2": [1, 1, 1, 99, 2, 3, 4, 5, 6]}
    )
    table = compare_categories(summarize_patients(groups), CLASSES).set_index(["measurement", "category"])
    assert table.loc["nuclear_area_um2", ["patient_count", "median"]].to_numpy().tolist() == [[3, 2], [3, 5]]
    # The rank sums are 6 and 15.
    assert table.loc[("nuclear_area_um2", "II"), "p_value"] == pytest.approx(chi2.sf(12 / 42 * (36 + 225) / 3 - 21, 1))
    assert table.loc["elongation", "p_value"].isna().all()
