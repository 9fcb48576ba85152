"""Format metrics as text tables for the terminal, the panel and the HTML report."""

from collections.abc import Mapping, Sequence
from typing import Any

from thyroscope.evaluation.bootstrap import MIN_BOOTSTRAP_PATIENTS
from thyroscope.evaluation.formatting import format_metric, format_proportion
from thyroscope.evaluation.metrics import METRIC_TITLES, Json
from thyroscope.evaluation.predictions import BAG, COLOR_BASELINE, PATCH, SLIDE
from thyroscope.evaluation.summary import LEAKY_SPLIT

type Rows = list[list[str]]
"""A table's cells. The first row is the header."""

LEVEL_TITLES = {PATCH: "patch", BAG: "bag", SLIDE: "slide", COLOR_BASELINE: "color baseline"}
_CLASS_METRIC_TITLES = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "AP",
}
_SPECIMEN_METRIC_TITLES = {
    "decided": "auto-classified",
    "right_of_decided": "accuracy when auto-classified",
    "sensitivity": "sensitivity (needs review = positive)",
    "sensitivity_without_review": "sensitivity (needs review = negative)",
    "specificity": "specificity (needs review = positive)",
}
_HISTOLOGY_METRIC_TITLES = {
    "decided": "diagnostic category assigned",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}


def _build_metric_rows(columns: Mapping[str, Json], *, with_intervals: bool = False) -> Rows:
    """Return a table with a row per metric. `columns` maps each column's title to its metrics."""
    rows = [["", *columns], ["n", *(str(metrics.get("n", "")) for metrics in columns.values())]]
    for key, title in METRIC_TITLES.items():
        cells = (
            format_metric(metrics[key], metrics.get("intervals", {}).get(key) if with_intervals else None)
            for metrics in columns.values()
        )
        rows.append([title, *cells])
    return rows


def _get_level_columns(metrics: Json) -> dict[str, Json]:
    return {title: metrics[level] for level, title in LEVEL_TITLES.items() if level in metrics}


def _build_fold_rows(metrics: Json) -> Rows:
    folds = {f"fold {number}": fold_metrics for number, fold_metrics in metrics["folds"].items()}
    return _build_metric_rows(folds | {"mean": metrics["fold_mean"], "SD": metrics["fold_sd"]})


def _build_class_rows(metrics: Json) -> Rows:
    rows = [
        [name, str(class_metrics["n"]), *(format_metric(class_metrics[key]) for key in _CLASS_METRIC_TITLES)]
        for name, class_metrics in metrics["per_class"].items()
    ]
    return [["", "n", *_CLASS_METRIC_TITLES.values()], *rows]


def _build_subgroup_rows(subgroups: Mapping[str, Json]) -> Rows:
    classes = next(iter(subgroups.values()))["called"]
    count_rows = [
        [f"predicted {name}", *(str(metrics["called"][name]) for metrics in subgroups.values())] for name in classes
    ]
    return [*_build_metric_rows(subgroups), *count_rows]


def _build_specimen_tables(
    metrics: Json, metric_titles: Mapping[str, str], *, caption: str, reference_title: str
) -> dict[str, Rows]:
    """Return a contingency table, whose rows are headed `reference_title`, and a table of proportions."""
    contingency = metrics["table"]
    count_rows = [[name, *map(str, counts.values())] for name, counts in contingency.items()]
    metric_rows = [[title, format_proportion(metrics[key])] for key, title in metric_titles.items()]
    if "weighted_kappa" in metrics:
        metric_rows.append(["weighted kappa", format_metric(metrics["weighted_kappa"])])
    return {
        f"{caption}: assigned categories": [[reference_title, *next(iter(contingency.values()))], *count_rows],
        f"{caption}: metrics": [["", "estimate (exact 95% CI)"], *metric_rows],
    }


def build_metric_tables(metrics: Json) -> dict[str, Rows]:
    """Return the tables of `metrics` (see `Evaluation.to_dict`) by caption, starting with the overall metrics."""
    columns = _get_level_columns(metrics)
    suffix = ", pooled over the folds" if "folds" in next(iter(columns.values())) else ""
    tables = {f"Patients evaluated: {metrics['patients']}{suffix}": _build_metric_rows(columns, with_intervals=True)}
    if "specimens" in metrics:
        tables |= _build_specimen_tables(
            metrics["specimens"], _SPECIMEN_METRIC_TITLES, caption="Specimens", reference_title="Label"
        )
    for rater, rater_metrics in metrics.get("against", {}).items():
        caption = f"{rater.capitalize()} vs. histology"
        tables |= _build_specimen_tables(
            rater_metrics, _HISTOLOGY_METRIC_TITLES, caption=caption, reference_title="Histology"
        )
    if "leaky" in metrics:
        tables[f"Leaky ({LEAKY_SPLIT})"] = _build_metric_rows(_get_level_columns(metrics["leaky"]))
    if "locked" in metrics:
        tables["Final model on the locked test set"] = _build_metric_rows(_get_level_columns(metrics["locked"]))
    for level in (level for level in (PATCH, BAG, SLIDE) if level in metrics):
        head = f"{LEVEL_TITLES[level]} head"
        tables[f"By class, {head}"] = _build_class_rows(metrics[level])
        if "folds" in metrics[level]:
            tables[f"By fold, {head}"] = _build_fold_rows(metrics[level])
        for covariate, subgroups in metrics[level]["by"].items():
            tables[f"By {covariate}, {head}"] = _build_subgroup_rows(subgroups)
    return tables


def format_table(rows: Sequence[Sequence[Any]]) -> str:
    """Return `rows` as fixed-width text, with the first column aligned left and the others right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell!s:{'>' if index else '<'}{widths[index]}}" for index, cell in enumerate(row)) for row in rows
    )
    return "\n".join(lines)


def format_notes(notes: Sequence[str]) -> list[str]:
    return [f"Note: {note}." for note in notes]


def format_metrics(metrics: Json) -> str:
    """Return every table of `metrics` as text, followed by the baseline comparison and the notes."""
    tables = [f"{caption}\n{format_table(rows)}" for caption, rows in build_metric_tables(metrics).items()]
    return "\n\n".join([*tables, "\n".join([metrics["verdict"], *format_notes(metrics["notes"])])])


def build_summary_rows(metrics: Json) -> list[tuple[str, str]]:
    """Return the title and value of each main figure of `metrics`, the content of a scores.json."""
    rows = [("Test patients", str(metrics["patients"]))]
    if specimens := metrics.get("specimens"):
        decided, sensitivity = specimens["decided"], specimens["sensitivity"]
        rows += [
            ("Specimens auto-classified", f"{decided['count']} of {decided['of']}"),
            ("Correct, of those", str(specimens["right_of_decided"]["count"])),
            ("False negatives", f"{sensitivity['of'] - sensitivity['count']} of {sensitivity['of']}"),
        ]
    # Against labels copied from slides, a model that correctly marks only a focal lesion would seem inaccurate.
    if not specimens or metrics["copied_share"] <= 0.5:
        rows += _summarize_main_head(metrics)
    return rows


def _summarize_main_head(metrics: Json) -> list[tuple[str, str]]:
    """Return the accuracy, AUC, sensitivities and most frequent error of the patch head, or else of the bag head."""
    level, unit = (PATCH, "patches") if PATCH in metrics else (BAG, "bags")
    head_metrics = metrics[level]
    intervals = head_metrics["intervals"] if metrics["patients"] >= MIN_BOOTSTRAP_PATIENTS else {}
    rows = [(f"Test {unit}", str(head_metrics["n"]))]
    for key, title in (("accuracy", "Accuracy"), ("macro_auc", "AUC"), ("ece", "Calibration error")):
        rows.append((title, format_metric(head_metrics[key], intervals.get(key))))
    if COLOR_BASELINE in metrics:
        rows.append(("AUC from color alone", format_metric(metrics[COLOR_BASELINE]["macro_auc"])))
    per_class = head_metrics["per_class"].items()
    rows += [
        (f"Sensitivity, {name}", f"{values['recall']:.0%} of {values['n']}")
        for name, values in per_class
        if values["n"]
    ]
    error_count, target, predicted = max(
        (count, target, predicted)
        for target, row in zip(metrics["classes"], head_metrics["confusion"], strict=True)
        for predicted, count in zip(metrics["classes"], row, strict=True)
        if target != predicted
    )
    if error_count:
        rows.append(("Most frequent error", f"{target} as {predicted} ({error_count})"))
    return rows
