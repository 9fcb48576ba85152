"""Compute all of a model's metrics from its test predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from thyroscope.evaluation.bootstrap import bootstrap_metrics, compute_confidence_interval
from thyroscope.evaluation.metrics import (
    METRIC_TITLES,
    Json,
    compute_class_metrics,
    compute_confusion_matrix,
    compute_metrics,
    compute_risk_coverage,
)
from thyroscope.evaluation.predictions import (
    BAG,
    COLOR_BASELINE,
    PATCH,
    SLIDE,
    get_targets_and_probabilities,
    split_by_level,
)
from thyroscope.evaluation.specimen_metrics import compute_specimen_metrics
from thyroscope.geometry import LOCATION_COLUMNS, get_bag_origin
from thyroscope.results.columns import get_probability_columns

LEAKY_SPLIT = "split by patch; leaks"
_COVERAGE_LEVELS = (0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A model's prediction tables on one dataset."""

    classes: tuple[str, ...]
    predictions: pd.DataFrame
    """Test-set or out-of-fold predictions, split by patient."""
    leaky: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Out-of-fold predictions from folds split by patch, if those were requested."""
    locked: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A cross-validated model's final predictions for the patients that are in no fold."""
    excluded: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Predictions for specimens whose label is not in `classes`."""
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The cohort's other columns, indexed by slide."""
    notes: Sequence[str] = ()

    def to_dict(self) -> Json:
        """Return the metrics in the layout of scores.json."""
        levels = split_by_level(self.predictions)
        metrics: Json = {level: self._compute_level_metrics(table) for level, table in levels.items()}
        for key, table in (("leaky", self.leaky), ("locked", self.locked)):
            if len(table):
                metrics[key] = {
                    level: compute_table_metrics(rows, self.classes) for level, rows in split_by_level(table).items()
                }
        if SLIDE in levels:
            metrics["specimens"] = compute_specimen_metrics(levels[SLIDE], self.excluded, self.classes)
        notes = list(self.notes)
        if len(self.leaky):
            notes.append(f"the metrics marked '{LEAKY_SPLIT}' overestimate performance")
        if PATCH in levels:
            auc_difference = compute_auc_difference(levels[PATCH], levels[COLOR_BASELINE], self.classes)
        else:
            baseline = _average_by_bag(levels[COLOR_BASELINE], levels[BAG], self.classes)
            auc_difference = compute_auc_difference(levels[BAG], baseline, self.classes)
        return metrics | {
            "lead_over_colour": auc_difference,
            "verdict": _describe_baseline_comparison(auc_difference),
            "copied_share": self.get_slide_labeled_fraction(),
            "classes": list(self.classes),
            "patients": int(self.predictions["patient"].nunique()),
            "notes": notes,
        }

    def get_slide_labeled_fraction(self) -> float:
        """Return the fraction of evaluated patches whose label was copied from their slide."""
        return float((split_by_level(self.predictions)[COLOR_BASELINE]["label_source"] == "slide").mean())

    def _compute_level_metrics(self, table: pd.DataFrame) -> Json:
        """Return the overall, per-class, per-covariate and per-fold metrics of one level's `table`."""
        targets, probabilities = get_targets_and_probabilities(table, self.classes)
        coverage, error_rates = compute_risk_coverage(targets, probabilities)
        metrics = compute_metrics_with_intervals(table, self.classes) | {
            "per_class": dict(zip(self.classes, compute_class_metrics(targets, probabilities), strict=True)),
            "confusion": compute_confusion_matrix(targets, probabilities).tolist(),
            "errors_by_share_decided": {
                f"{fraction:g}": float(error_rates[coverage.searchsorted(fraction)]) for fraction in _COVERAGE_LEVELS
            },
            "by": {
                column: self._compute_subgroup_metrics(table, table["slide"].map(values))
                for column, values in self.covariates.items()
            },
        }
        if "fold" in table:
            folds = {str(fold): compute_table_metrics(rows, self.classes) for fold, rows in table.groupby("fold")}
            fold_table = pd.DataFrame(folds.values(), columns=list(METRIC_TITLES), dtype=float)
            metrics["folds"] = folds
            for key, statistic in (("fold_mean", fold_table.mean()), ("fold_sd", fold_table.std())):
                metrics[key] = statistic.astype(object).where(statistic.notna(), None).to_dict()
        return metrics

    def _compute_subgroup_metrics(self, table: pd.DataFrame, covariate: pd.Series) -> Json:
        """Return the metrics for each value of `covariate`, with predicted class counts to reveal confounding."""
        subgroups = {}
        for value, rows in table.groupby(covariate):
            confusion = compute_confusion_matrix(*get_targets_and_probabilities(rows, self.classes))
            predicted_counts = dict(zip(self.classes, confusion.sum(axis=0).tolist(), strict=True))
            subgroups[str(value)] = compute_table_metrics(rows, self.classes) | {"called": predicted_counts}
        return subgroups


def compute_table_metrics(table: pd.DataFrame, classes: Sequence[str]) -> Json:
    """Return `compute_metrics` for the rows of a predictions `table`."""
    return dict(compute_metrics(*get_targets_and_probabilities(table, classes)))


def compute_metrics_with_intervals(table: pd.DataFrame, classes: Sequence[str]) -> Json:
    """Return the metrics of `table`, with their 95% confidence intervals under the key "intervals"."""
    samples = bootstrap_metrics(table, classes, table["patient"])
    return compute_table_metrics(table, classes) | {
        "intervals": {name: compute_confidence_interval(values) for name, values in samples.items()}
    }


def compute_auc_difference(table: pd.DataFrame, baseline: pd.DataFrame, classes: Sequence[str]) -> Json | None:
    """Return the macro AUC of `table` minus that of `baseline` with a paired interval, or None if one is undefined."""
    auc = compute_table_metrics(table, classes)["macro_auc"]
    baseline_auc = compute_table_metrics(baseline, classes)["macro_auc"]
    if auc is None or baseline_auc is None:
        return None
    patients = pd.concat([table["patient"], baseline["patient"]])
    samples = bootstrap_metrics(table, classes, patients)["macro_auc"]
    baseline_samples = bootstrap_metrics(baseline, classes, patients)["macro_auc"]
    return {"macro_auc": auc - baseline_auc, "interval": compute_confidence_interval(samples - baseline_samples)}


def _average_by_bag(patches: pd.DataFrame, bags: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return the rows of `bags` with the mean probabilities of their `patches`."""
    keys = ["slide", *(name for name in LOCATION_COLUMNS if name != "plane")]
    bag_size = patches["size"] * round(bags["size"].min() / patches["size"].min())
    patches = patches.assign(
        y=get_bag_origin(patches["y"], bag_size), x=get_bag_origin(patches["x"], bag_size), size=bag_size
    )
    means = patches.groupby(keys)[get_probability_columns(classes)].mean()
    return bags[[*keys, "patient", "label"]].join(means, on=keys, how="inner")


def _describe_baseline_comparison(auc_difference: Json | None) -> str:
    if auc_difference is None:
        return "The test set has one class, so the model cannot be compared with the color-only baseline."
    if auc_difference["macro_auc"] <= 0:
        return "The model does not outperform the color-only baseline."
    if not auc_difference["interval"] or auc_difference["interval"][0] <= 0:
        return "The model's AUC is not significantly higher than that of the color-only baseline."
    return "The model outperforms the color-only baseline."
