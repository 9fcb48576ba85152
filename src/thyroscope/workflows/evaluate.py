"""Evaluate a model on patients outside its training and validation sets."""

from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path

import pandas as pd

from thyroscope.backends.device import Device, select_device
from thyroscope.cohorts.confounders import crosstab_covariates, describe_confounders, select_covariates
from thyroscope.datasets.dataset import SPLIT_BY_SLIDE, Dataset, resolve_dataset
from thyroscope.errors import FileError, UsageError
from thyroscope.evaluation.bootstrap import MIN_BOOTSTRAP_PATIENTS
from thyroscope.evaluation.histology import parse_histology
from thyroscope.evaluation.label_errors import find_errors
from thyroscope.evaluation.metrics import Json
from thyroscope.evaluation.predictions import COLOR_BASELINE, SLIDE, TEST_SPLIT
from thyroscope.evaluation.specimen_metrics import compute_histology_metrics
from thyroscope.evaluation.summary import Evaluation
from thyroscope.inference.evaluation import CalibratedNetwork, predict_patients, select_input_patches
from thyroscope.inference.inputs import Inputs, PixelInputs, load_feature_inputs
from thyroscope.models.model import Model, resolve_model
from thyroscope.progress import Job, LogMessage, Progress, run_job
from thyroscope.reports.error_gallery import build_error_galleries
from thyroscope.reports.evaluation import EvaluationManifest, save_report
from thyroscope.reports.evaluation_data import build_data_tables, count_usage, create_galleries
from thyroscope.reports.figures import render_svg
from thyroscope.reports.plots import create_plots
from thyroscope.results.colors import get_class_colors, load_custom_colors
from thyroscope.storage import PathLike, compute_digest

_TYPICAL_FIGURE_COUNT = 20


def evaluate(
    model: Model | PathLike,
    dataset: Dataset | PathLike,
    *,
    out: PathLike | None = None,
    all: bool = False,
    against: str | None = None,
    map: Mapping[str, str] | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Json:
    """Compute the test metrics of each head of `model` and of the color baseline.

    Args:
        model: A model or its directory.
        dataset: A dataset or its directory. The model's training and validation patients are excluded.
        out: A directory for the HTML report, its figures, scores.json and predictions.csv.
        all: Include the training and validation patients, which overestimates performance.
        against: The cohort's histology column, to use as a second reference standard.
        map: Maps values of that column to "benign", "malignant" or "Ignore".
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace a report in `out` that was made from other inputs.

    Returns:
        The metrics, as in scores.json.
    """
    job = evaluate_job(
        model,
        dataset,
        None if out is None else Path(out),
        include_training_patients=all,
        histology_column=against,
        histology_aliases=map,
        device=device,
        overwrite=overwrite,
    )
    return run_job(job)


def evaluate_job(
    model: Model | PathLike,
    dataset: Dataset | PathLike,
    output_directory: Path | None = None,
    *,
    include_training_patients: bool = False,
    histology_column: str | None = None,
    histology_aliases: Mapping[str, str] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    has_figures: bool = True,
) -> Job[Json]:
    """Run `evaluate` as a job. Without `has_figures`, the report has only tables."""
    selected_device = yield from select_device(device)
    model = resolve_model(model)
    dataset = resolve_dataset(dataset)
    histology_aliases = histology_aliases or {}
    inputs_digest = compute_digest(
        model.compute_fingerprint(),
        model.manifest.inputs,
        dataset.manifest.inputs,
        include_training_patients,
        histology_column,
        histology_aliases,
    )
    if histology_column and not model.manifest.slide_rule:
        raise UsageError("--against evaluates specimens, but this model has no slide head. Train on labeled slides.")
    is_malignant = parse_histology(dataset, histology_column, histology_aliases) if histology_column else None
    if output_directory:
        # Raises before any prediction if the directory holds a report of other inputs.
        EvaluationManifest.is_current(output_directory, inputs_digest, overwrite)
    evaluation = yield from gather_predictions(
        model, dataset, selected_device, include_training_patients=include_training_patients
    )
    yield Progress("Bootstrapping", 0, 1)
    metrics = evaluation.to_dict() | {"counts": count_usage(model, dataset, evaluation.predictions)}
    if is_malignant is not None:
        metrics["against"] = _compare_with_histology(evaluation, is_malignant)
    if output_directory:
        svgs = {}
        colors = get_class_colors(model.classes, load_custom_colors(output_directory))
        figures = chain(
            create_plots(evaluation, model.manifest.history, colors),
            create_galleries(model, dataset, evaluation.predictions),
        )
        for name, figure in figures if has_figures else ():
            svgs[name] = render_svg(figure)
            yield Progress("Plotting", len(svgs), max(len(svgs), _TYPICAL_FIGURE_COUNT))
        errors = find_errors(evaluation.predictions, dataset.patches, model.classes)
        with EvaluationManifest.claim_directory(output_directory):
            save_report(
                output_directory,
                evaluation,
                inputs_digest=inputs_digest,
                metrics=metrics,
                svgs=svgs,
                data_tables=build_data_tables(model, dataset, metrics["counts"]),
                error_galleries=build_error_galleries(dataset, errors),
            )
    return metrics


def _compare_with_histology(evaluation: Evaluation, is_malignant: "pd.Series[bool]") -> Json:
    """Return the histology metrics of the specimens that are in `is_malignant`, which is indexed by slide."""
    predictions = evaluation.predictions
    specimens = pd.concat([predictions[predictions["level"] == SLIDE], evaluation.excluded], ignore_index=True)
    # An annotated slide of an excluded category has a row in both slide tables. The last has its specimen.
    is_malignant = is_malignant[~is_malignant.index.duplicated(keep="last")]
    specimens = specimens[specimens["slide"].isin(is_malignant.index)]
    return compute_histology_metrics(specimens, specimens["slide"].map(is_malignant).astype(bool), evaluation.classes)


def gather_predictions(
    model: Model,
    dataset: Dataset,
    device: Device,
    *,
    include_training_patients: bool = False,
    excluded_patients: Collection[str] = (),
) -> Job[Evaluation]:
    """Return the test predictions of `model` on `dataset`, reusing those stored during training if possible.

    Args:
        model: The model to evaluate.
        dataset: The labeled patches and slides.
        device: Where any new predictions run.
        include_training_patients: Predict every patient with the final model.
        excluded_patients: Patients to omit from the final model's predictions, besides those that it trained on.
    """
    labels = {*dataset.patches["label"].dropna(), *dataset.slides["label"].dropna()}
    if unknown_labels := labels - set(model.classes):
        raise FileError(
            f"{dataset.path} has labels that the model lacks: {', '.join(sorted(unknown_labels))}. "
            f"Tile it with --classes {','.join(model.classes)}."
        )
    model.check_compatible(dataset)
    if (drops_blood := bool(model.manifest.tiling.drops_blood)) != bool(dataset.manifest.tiling.drops_blood):
        yield LogMessage(
            f"The model {'drops' if drops_blood else 'keeps'} patches of blood alone and {dataset.path} does not, so "
            f"the metrics may differ from its predictions. Tile it with --{'drop' if drops_blood else 'keep'}-blood.",
            warning=True,
        )
    out_of_fold = leaky = excluded_specimens = pd.DataFrame()
    skipped = set() if include_training_patients else model.find_training_patients(dataset).union(excluded_patients)
    if has_stored_predictions(model, dataset) and not include_training_patients:
        stored = model.predictions
        out_of_fold, leaky, test = (stored[stored["split"] == split] for split in ("patient", "patch", TEST_SPLIT))
        test = test[~test["patient"].isin(skipped)].drop(columns=["split", "fold"])
        # A format-1 model may have had two spellings of one patient in different folds.
        persons = out_of_fold["slide"].map(dataset.slides.set_index("slide")["person"])
        out_of_fold = out_of_fold[out_of_fold["fold"].groupby(persons).transform("nunique") == 1]
    else:
        test = yield from _predict_dataset(model, dataset, device, skipped)
    if model.manifest.slide_rule and (excluded_dataset := dataset.load_excluded()):
        excluded_specimens = yield from _predict_dataset(model, excluded_dataset, device, skipped)
    predictions = out_of_fold if len(out_of_fold) else test
    if predictions.empty or (predictions["level"] == SLIDE).all():
        raise FileError(
            f"{dataset.path} has no labeled patient outside the model's training and validation sets. "
            "Evaluate on other patients, or include these with --all, which overestimates performance."
        )
    labeled_patches = predictions[predictions["level"] == COLOR_BASELINE]
    return Evaluation(
        classes=model.classes,
        predictions=predictions,
        leaky=leaky,
        locked=test if len(out_of_fold) else pd.DataFrame(),
        excluded=excluded_specimens,
        covariates=select_covariates(dataset.slides),
        notes=_list_notes(model, dataset, labeled_patches, include_training_patients=include_training_patients),
    )


def has_stored_predictions(model: Model, dataset: Dataset) -> bool:
    """Return whether `model` was trained on `dataset` and stores its predictions for it."""
    return model.manifest.dataset == dataset.manifest.inputs and not model.predictions.empty


def _predict_dataset(model: Model, dataset: Dataset, device: Device, skipped_patients: set[str]) -> Job[pd.DataFrame]:
    """Return the predictions table of every patient in `dataset` except `skipped_patients`."""
    manifest = model.manifest
    patches = dataset.patches[~dataset.patches["patient"].isin(skipped_patients)]
    inputs: Inputs = PixelInputs(dataset)
    if manifest.training.is_frozen:
        inputs = yield from load_feature_inputs(
            dataset, model.network, device.torch, select_input_patches(dataset, model.network, patches)
        )
    network = CalibratedNetwork(model.network, manifest.temperatures, manifest.slide_rule, manifest.colour_baseline)
    patients = set(dataset.slides["patient"]) - skipped_patients
    job = predict_patients(
        network, inputs, patches, classes=model.classes, device=device.torch, stage="Evaluating", patients=patients
    )
    return (yield from job)


def _list_notes(model: Model, dataset: Dataset, patches: pd.DataFrame, *, include_training_patients: bool) -> list[str]:
    """Return the caveats that apply to metrics computed on the labeled `patches`."""
    notes = []
    if include_training_patients:
        notes.append("includes patients from the training and validation sets")
    if not (model.manifest.knows_patients and dataset.manifest.knows_patients):
        notes.append(SPLIT_BY_SLIDE)
    if slide_labeled_count := int((patches["label_source"] == "slide").sum()):
        notes.append(f"{slide_labeled_count} of {len(patches)} evaluated patches have a label copied from their slide")
    if model.manifest.slide_rule and dataset.manifest.max_patches:
        notes.append(f"slide-level predictions used at most {dataset.manifest.max_patches} patches per slide")
    if absent_classes := [name for name in model.classes if name not in set(patches["label"])]:
        notes.append(f"no patch of {', '.join(absent_classes)} was evaluated")
    if (patient_count := patches["patient"].nunique()) < MIN_BOOTSTRAP_PATIENTS:
        notes.append(f"with so few patients ({patient_count}), the confidence intervals are too narrow")
    confounders = describe_confounders(crosstab_covariates(dataset.slides, dataset.patches, dataset.classes))
    return [*notes, *confounders, *model.list_caveats()]
