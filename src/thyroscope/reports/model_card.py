"""A model card: one HTML page without patient names, slide names or pixels."""

import base64

from thyroscope.datasets.dataset import Dataset
from thyroscope.evaluation.predictions import split_by_level
from thyroscope.evaluation.summary import Evaluation
from thyroscope.models.model import Model
from thyroscope.nuclei.adequacy import ADEQUACY_CAVEAT
from thyroscope.reading.assessment import format_sentence
from thyroscope.reports.evaluation_data import build_data_tables, count_usage
from thyroscope.reports.figures import render_svg
from thyroscope.reports.plots import plot_reliability
from thyroscope.reports.templates import render_page
from thyroscope.reports.text import build_metric_tables

_GENERAL_LIMITS = (
    "The metrics describe only this dataset. Other scanners, stains and laboratories need their own test.",
    "The model assigns only its own classes. Any other finding is forced into one of them, or sent for review.",
    ADEQUACY_CAVEAT,
)


def render_model_card(model: Model, dataset: Dataset, evaluation: Evaluation) -> str:
    metrics, manifest = evaluation.to_dict(), model.manifest
    limits = [*(f"{format_sentence(note).rstrip('.')}." for note in metrics["notes"]), *_GENERAL_LIMITS]
    if evaluation.covariates.columns.empty:
        limits.append("No subgroup was evaluated, as the cohort table has no column such as stain or site that varies.")
    calibration_text = "The probabilities are not calibrated, because there was no validation patient."
    if temperatures := manifest.temperatures:
        levels = split_by_level(evaluation.predictions)
        values = ", ".join(f"{level} {value:.2f}" for level, value in temperatures if level in levels)
        calibration_text = f"Temperature scaling was fitted on the validation patients: {values}. ECE is given above."
    figure = plot_reliability(split_by_level(evaluation.predictions), model.classes)
    return render_page(
        "model_card.html",
        fingerprint=model.compute_fingerprint(),
        metrics=metrics,
        split_text=_describe_splits(model, dataset),
        data_tables=build_data_tables(model, dataset, count_usage(model, dataset, evaluation.predictions)),
        metric_tables=build_metric_tables(metrics),
        calibration_text=calibration_text,
        figures={"Reliability diagram": base64.b64encode(render_svg(figure)).decode()},
        limits=limits,
    )


def _describe_splits(model: Model, dataset: Dataset) -> str:
    manifest, card = model.manifest, model.manifest.card
    unit = "patient" if manifest.knows_patients else "slide"
    if manifest.dataset != dataset.manifest.inputs:
        source = "another dataset, without the training and validation patients"
    elif manifest.training.folds:
        source = f"{manifest.training.folds} cross-validation folds by {unit}"
    else:
        source = f"a test set that was split off by {unit}"
    return (
        f"The model was trained and validated on {card.patches:,} patches from {card.slides} slides of "
        f"{card.patients} patients. The metrics are from {source}."
    )
