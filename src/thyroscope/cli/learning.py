"""The commands that train, evaluate and compare models."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thyroscope.cli.console import run_with_progress
from thyroscope.cli.options import (
    DEFAULT_CLASS_LIST,
    AsJson,
    Classes,
    DatasetDirectory,
    Device,
    Encoding,
    MaxPatches,
    ModelDirectory,
    Mpp,
    Overwrite,
    PatchSize,
)
from thyroscope.defaults import DEFAULT_REVIEW_COUNT, DEFAULT_SENSITIVITY, PAPER_BASELINES
from thyroscope.errors import UsageError


def train(
    dataset: DatasetDirectory,
    output_directory: Annotated[Path, Option("--out", help="Output model directory.")],
    arch: Annotated[str | None, Option(help="tcs-cnn (patch head) or ad-mil (bag head). Default: all heads.")] = None,
    recipe: Annotated[str, Option(help="'default', or 'paper' for Oh et al. (2025).")] = "default",
    epochs: Annotated[
        int | None, Option(help="Maximum epochs of every stage. Default: a budget of steps, or 50 with --recipe paper.")
    ] = None,
    seed: Annotated[int, Option(help="Random seed. It does not affect the split.")] = 0,
    folds: Annotated[int | None, Option(help="Number of patient-level cross-validation folds.")] = None,
    split: Annotated[str, Option(help="'patient', or 'patch' to also report a leaky split by patch.")] = "patient",
    depth: Annotated[int | None, Option(help="Number of TCS-CNN blocks.")] = None,
    widths: Annotated[str | None, Option(help="Channels per TCS-CNN block, such as 64,64,128,256,512.")] = None,
    encoder: Annotated[
        str | None, Option(help="Pretrained encoder: a name, a Hugging Face owner/name, or a directory.")
    ] = None,
    encoder_args: Annotated[str, Option(help="Keyword arguments for the timm model, as JSON.")] = "{}",
    unfreeze: Annotated[int | None, Option(help="Unfreeze the encoder in this many stages.")] = None,
    fine_tune: Annotated[bool, Option("--fine-tune", help="Train the whole pretrained encoder.")] = False,
    sensitivity: Annotated[
        float, Option(help="Target sensitivity for specimens more severe than benign.")
    ] = DEFAULT_SENSITIVITY,
    start_from: Annotated[Path | None, Option(help="A model to fine-tune.")] = None,
    roles_from: Annotated[
        Path | None, Option(help="A model whose training, validation and test split is kept.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train and calibrate a model on a dataset.

    Patients are split into training, validation and test sets. An interrupted run resumes.

    \b
    Examples:
      thyroscope train dataset --out model
      thyroscope train dataset --out model-cv --folds 5
    """
    from thyroscope.models.config import TrainConfig

    try:
        encoder_kwargs = json.loads(encoder_args)
    except ValueError as error:
        raise UsageError(
            f"""--encoder-args is not JSON ({error}). Write it like '{{"init_values": 1e-5}}'."""
        ) from None
    config = TrainConfig.from_options(
        arch=arch,
        recipe=recipe,
        epochs=epochs,
        depth=depth,
        widths=widths,
        encoder=encoder,
        unfreeze=unfreeze,
        fine_tune=fine_tune,
        encoder_args=encoder_kwargs,
        seed=seed,
        folds=folds,
        split=split,
        sensitivity=sensitivity,
    )
    from thyroscope.workflows.train import train_job

    run_with_progress(
        train_job(
            dataset,
            output_directory,
            config,
            device=device,
            overwrite=overwrite,
            start_from=start_from,
            roles_from=roles_from,
        )
    )
    print(f"Model: {output_directory}\nEvaluate it with `thyroscope evaluate`.")


def evaluate(
    model: ModelDirectory,
    dataset: DatasetDirectory,
    as_json: AsJson = False,
    output_directory: Annotated[
        Path | None, Option("--out", help="Directory for the HTML report, figures and predictions.")
    ] = None,
    include_training_patients: Annotated[
        bool, Option("--all", help="Include training and validation patients.")
    ] = False,
    histology_column: Annotated[
        str | None, Option("--against", help="Cohort column of histology diagnoses to compare with.")
    ] = None,
    alias_pairs: Annotated[
        list[str] | None,
        Option("--map", metavar="NAME=MEANING", help="Alias for a histology value, such as PTC=malignant. Repeatable."),
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Compute a model's test metrics.

    The model's training and validation patients are excluded. Confidence intervals are bootstrapped by patient.

    \b
    Examples:
      thyroscope evaluate model dataset --out report
      thyroscope evaluate model dataset --against histology --map PTC=malignant
    """
    from thyroscope.cohorts.aliases import parse_alias_pairs
    from thyroscope.reports.text import format_metrics
    from thyroscope.workflows.evaluate import evaluate_job

    job = evaluate_job(
        model,
        dataset,
        output_directory,
        include_training_patients=include_training_patients,
        histology_column=histology_column,
        histology_aliases=parse_alias_pairs(alias_pairs or []),
        device=device,
        overwrite=overwrite,
    )
    metrics = run_with_progress(job)
    print(json.dumps(metrics) if as_json else format_metrics(metrics))
    if output_directory:
        print(f"Report: {output_directory / 'report.html'}", file=sys.stderr)


def compare(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Model directories. The first is the reference.")],
    dataset: DatasetDirectory,
    as_json: AsJson = False,
    output_path: Annotated[Path | None, Option("--out", help="CSV file for the table.")] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Compare models on the same test patients.

    Cross-validated models must have the same folds.

    \b
    Example:
      thyroscope compare model-1 model-2 dataset --out comparison.csv
    """
    from thyroscope.workflows.compare import compare_job, format_comparison

    comparison = run_with_progress(compare_job(models, dataset, output_path, device=device, overwrite=overwrite))
    print(json.dumps(comparison) if as_json else format_comparison(comparison))


def review(
    model: ModelDirectory,
    dataset: DatasetDirectory,
    count: Annotated[int, Option(help="Number of patches to list.")] = DEFAULT_REVIEW_COUNT,
    overrides_path: Annotated[
        Path | None, Option("--answers", help="Table of reviewed labels, whose patches are skipped.")
    ] = None,
    device: Device = "auto",
) -> None:
    """List the patches to label next, as CSV.

    Selects uncertain and diverse patches for active learning. Test patients are excluded.

    \b
    Example:
      thyroscope review model dataset --count 100 > queue.csv
    """
    from thyroscope.cohorts.spreadsheet import format_csv
    from thyroscope.workflows.review import review_job

    queue = run_with_progress(review_job(model, dataset, count=count, overrides_path=overrides_path, device=device))
    sys.stdout.buffer.write(format_csv(queue))


def experiment(
    source: Annotated[Path, Argument(help="A cohort table.")],
    output_directory: Annotated[
        Path, Option("--out", help="Directory for the dataset, models, reports and comparison.")
    ],
    classes: Classes = DEFAULT_CLASS_LIST,
    mpp: Mpp = None,
    patch_size: PatchSize = 256,
    max_patches: MaxPatches = None,
    encoding: Encoding = None,
    folds: Annotated[int, Option(help="Number of patient-level cross-validation folds.")] = 5,
    epochs: Annotated[int | None, Option(help="Number of epochs. Default: 50.")] = None,
    baselines: Annotated[str, Option(help="Comma-separated timm models to compare with.")] = ",".join(PAPER_BASELINES),
    ablation: Annotated[bool, Option(help="Also train TCS-CNN at other depths and widths.")] = True,
    estimate_only: Annotated[bool, Option("--estimate", help="Only estimate the time and disk usage.")] = False,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Reproduce the paper's experiment on a cohort.

    Cross-validates and compares TCS-CNN, AD-MIL and pretrained baselines, as in Oh et al. (2025).

    \b
    Example:
      thyroscope experiment cohort.csv --out experiment --estimate
    """
    from thyroscope.workflows.compare import format_comparison
    from thyroscope.workflows.experiment import build_paper_configs, experiment_job

    baseline_names = [name.strip() for name in baselines.split(",") if name.strip()]
    job = experiment_job(
        source,
        output_directory,
        build_paper_configs(folds=folds, epochs=epochs, baselines=baseline_names, ablation=ablation),
        classes=classes,
        mpp=mpp,
        patch_size=patch_size,
        max_patches=max_patches,
        encoding=encoding,
        estimate_only=estimate_only,
        device=device,
        overwrite=overwrite,
    )
    if comparison := run_with_progress(job):
        print(f"{format_comparison(comparison)}\nReports: {output_directory / 'reports'}")
