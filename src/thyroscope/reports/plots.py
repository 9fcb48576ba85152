"""The plots of an evaluation, one figure each."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn import metrics

from thyroscope.evaluation.bootstrap import PatientCounts
from thyroscope.evaluation.history import EpochMetrics
from thyroscope.evaluation.metrics import CALIBRATION_BINS, compute_confusion_matrix, compute_risk_coverage
from thyroscope.evaluation.predictions import (
    BAG,
    COLOR_BASELINE,
    PATCH,
    SLIDE,
    get_targets_and_probabilities,
    split_by_level,
)
from thyroscope.evaluation.summary import Evaluation
from thyroscope.reports.text import LEVEL_TITLES

_BLUE = "#0072b2"
_RED = "#d55e00"
_GREEN = "#009e73"
_GRAY = "#777777"
_LEVEL_COLORS = {PATCH: _BLUE, BAG: _RED, SLIDE: _GREEN, COLOR_BASELINE: _GRAY}
_UNCERTAINTY_TITLES = {"uncertainty": "1 − max p", "entropy": "Entropy (nats)", "embedding_norm": "Embedding norm ‖z‖"}
_FINAL_MODEL_FOLD = -1
_BAND_GRID = np.linspace(0, 1, 101)


def create_plots(
    evaluation: Evaluation, history: Sequence[EpochMetrics], colors: Sequence[str]
) -> Iterator[tuple[str, Figure]]:
    """Yield the file stem and figure of each plot of `evaluation` and `history`. `colors` has one color per class."""
    classes = evaluation.classes
    levels = split_by_level(evaluation.predictions)
    for level, table in levels.items():
        if level != COLOR_BASELINE:
            yield f"confusion-{level}", _plot_confusion_matrix(table, classes, level)
            yield f"roc-{level}", _plot_class_curves(table, classes, colors, level, is_roc=True)
            yield f"precision-recall-{level}", _plot_class_curves(table, classes, colors, level, is_roc=False)
    yield "reliability", plot_reliability(levels, classes)
    yield "errors-by-share-decided", _plot_risk_coverage(levels, classes)
    finest_table = next(iter(levels.values()))
    for column in _UNCERTAINTY_TITLES:
        if column in finest_table and finest_table[column].notna().any():
            yield f"distribution-of-{column.replace('_', '-')}", _plot_uncertainty(finest_table, classes, column)
    epochs = pd.DataFrame([epoch.model_dump() for epoch in history])
    for task, task_epochs in epochs.groupby("task", sort=False) if history else []:
        for metric in ("loss", "recall"):
            stem = re.sub(r"[^\w -]", "", f"training-{metric}-{task}")
            yield stem, _plot_learning_curves(task_epochs, metric, str(task))


def escape_label(name: str) -> str:
    """Escape `name` for matplotlib, which parses $...$ as math and omits labels with a leading _ from legends."""
    return name.replace("$", r"\$").replace("_", "\u200b_", name.startswith("_"))


def _create_axes(title: str, **properties: object) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, **properties)
    return figure, axes


def _plot_confusion_matrix(table: pd.DataFrame, classes: Sequence[str], level: str) -> Figure:
    figure, axes = _create_axes(f"Confusion matrix, {level} head")
    counts = compute_confusion_matrix(*get_targets_and_probabilities(table, classes))
    # Normalized by row, so that the errors of a rare class are visible.
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=color)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(np.arange(len(classes)) + 0.5, [escape_label(name) for name in classes])
    axes.set(xlabel="Predicted", ylabel="Reference label", ylim=(len(classes), 0))
    return figure


def _plot_class_curves(
    table: pd.DataFrame, classes: Sequence[str], colors: Sequence[str], level: str, *, is_roc: bool
) -> Figure:
    """Plot the one-vs-rest ROC curve of each class, or its precision-recall curve if `is_roc` is false."""
    if is_roc:
        figure, axes = _create_axes(f"ROC, {level} head", xlabel="1 − specificity", ylabel="Sensitivity")
    else:
        figure, axes = _create_axes(f"Precision–recall, {level} head", xlabel="Recall", ylabel="Precision")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    targets, probabilities = get_targets_and_probabilities(table, classes)
    counts = PatientCounts(table, classes, pd.Index(sorted(table["patient"].unique())))
    for index, color in enumerate(colors):
        is_positive = targets == index
        scores = probabilities[:, index]
        if not 0 < is_positive.sum() < len(targets):
            continue
        if is_roc:
            x, y, _ = metrics.roc_curve(is_positive, scores)
            area = f"AUC {metrics.roc_auc_score(is_positive, scores):.3f}"
        else:
            y, x, _ = metrics.precision_recall_curve(is_positive, scores)
            area = f"AP {metrics.average_precision_score(is_positive, scores):.3f}"
        if (band := counts.compute_band(index, _BAND_GRID, is_roc=is_roc)) is not None:
            axes.fill_between(_BAND_GRID, band[0], band[1], color=color, alpha=0.15, linewidth=0)
        style = "default" if is_roc else "steps-post"
        axes.plot(x, y, color=color, drawstyle=style, label=f"{escape_label(classes[index])}: {area}")
    if axes.lines:
        axes.legend(loc="lower right" if is_roc else "lower left")
    return figure


def plot_reliability(levels: dict[str, pd.DataFrame], classes: Sequence[str]) -> Figure:
    figure, axes = _create_axes("Reliability diagram", xlabel="Confidence", ylabel="Accuracy")
    axes.plot([0, 1], [0, 1], ":", color="black")
    for level, table in levels.items():
        targets, probabilities = get_targets_and_probabilities(table, classes)
        points = pd.DataFrame({"x": probabilities.max(axis=1), "y": probabilities.argmax(axis=1) == targets})
        bins = points.groupby(np.minimum(points["x"] * CALIBRATION_BINS // 1, CALIBRATION_BINS - 1))
        marker_sizes = 8 + 300 * bins.size() / len(points)
        axes.plot(*bins.mean().to_numpy().T, color=_LEVEL_COLORS[level], linewidth=1, label=LEVEL_TITLES[level])
        axes.scatter(bins["x"].mean(), bins["y"].mean(), s=marker_sizes, color=_LEVEL_COLORS[level])
    axes.legend(title="Marker area: bin size")
    return figure


def _plot_risk_coverage(levels: dict[str, pd.DataFrame], classes: Sequence[str]) -> Figure:
    figure, axes = _create_axes("Risk–coverage", xlabel="Coverage, most confident first", ylabel="Error rate")
    for level, table in levels.items():
        coverage, error_rates = compute_risk_coverage(*get_targets_and_probabilities(table, classes))
        axes.plot(coverage, error_rates, color=_LEVEL_COLORS[level], label=LEVEL_TITLES[level])
    axes.legend()
    return figure


def _plot_uncertainty(table: pd.DataFrame, classes: Sequence[str], column: str) -> Figure:
    """Plot histograms of `column` for the correct and the incorrect predictions."""
    figure, axes = _create_axes("Correct and incorrect predictions", xlabel=_UNCERTAINTY_TITLES[column], ylabel="Count")
    targets, probabilities = get_targets_and_probabilities(table, classes)
    is_correct = probabilities.argmax(axis=1) == targets
    values = table[column].to_numpy()
    edges = np.linspace(0, max(values.max(), 1e-3), 25).tolist()
    for label, mask, color in (("correct", is_correct, _BLUE), ("incorrect", ~is_correct, _RED)):
        axes.hist(values[mask], edges, histtype="step", linewidth=1.5, color=color, label=label)
    axes.legend()
    return figure


def _plot_learning_curves(epochs: pd.DataFrame, metric: str, task: str) -> Figure:
    """Plot `metric` ("loss" or "recall") by epoch: opaque for the final model, and translucent for each fold."""
    figure, axes = _create_axes(f"Training on {task}", xlabel="Epoch", ylabel=f"Macro-averaged {metric}")
    for fold, rows in epochs.groupby(epochs["fold"].astype(float).fillna(_FINAL_MODEL_FOLD)):
        is_final = fold == _FINAL_MODEL_FOLD
        epoch_numbers = np.arange(1, len(rows) + 1)
        for role, label, color in (("train", "training", _BLUE), ("tune", "validation", _RED)):
            axes.plot(
                epoch_numbers,
                rows[f"{role}_{metric}"].to_numpy(float),
                ".-" if is_final else "-",
                color=color,
                alpha=1 if is_final else 0.2,
                label=label if is_final else None,
            )
        for number in epoch_numbers[rows["is_kept"].to_numpy() & is_final]:
            axes.axvline(number, color=_GRAY, linestyle=":", label="selected epoch")
    axes.legend()
    return figure
