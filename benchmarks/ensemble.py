"""Compare a cross-validated model's ensemble with its final network, by nested cross-validation.

Each fold of DATASET is held out in turn, and `train --folds` runs on the others. Models are kept in OUT.
"""

import argparse
from pathlib import Path

import pandas as pd

import thyroscope
from thyroscope.backends.device import select_device
from thyroscope.cli.console import run_with_progress
from thyroscope.cohorts.records import TEST_FOLD
from thyroscope.datasets.dataset import Dataset
from thyroscope.evaluation.formatting import format_metric
from thyroscope.evaluation.predictions import get_targets_and_probabilities
from thyroscope.evaluation.summary import compute_auc_difference, compute_table_metrics
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.ensemble import Ensemble, average_logits
from thyroscope.inference.inputs import Inputs, PixelInputs, load_feature_inputs
from thyroscope.inference.patches import predict_patches
from thyroscope.models.config import TrainConfig
from thyroscope.progress import Job
from thyroscope.results.columns import build_probability_columns
from thyroscope.workflows.train import train_job


def predict_held_out_fold(
    dataset: Dataset, fold: str, options: argparse.Namespace
) -> Job[tuple[pd.DataFrame, pd.DataFrame]]:
    """Return the predictions of the final network and of the ensemble for the labeled patches of `fold`."""
    slides = dataset.slides.assign(fold=dataset.slides["fold"].replace(fold, TEST_FOLD))
    config = TrainConfig.from_options(
        arch="tcs-cnn", encoder=options.encoder, fine_tune=options.fine_tune, folds=slides["fold"].nunique() - 1
    )
    relabeled = Dataset(dataset.path, dataset.manifest, dataset.patches, slides)
    model = yield from train_job(relabeled, options.output_directory / fold, config, device=options.device)
    device = (yield from select_device(options.device)).torch
    patches = dataset.patches.dropna(subset="label")
    patches = patches[patches["slide"].isin(slides.loc[slides["fold"] == TEST_FOLD, "slide"])]
    inputs: Inputs = PixelInputs(dataset)
    if model.manifest.training.is_frozen:
        inputs = yield from load_feature_inputs(dataset, model.network, device, patches)
    final_engine, logits = InferenceEngine(model.network, device, model.manifest.temperatures), []
    for engine in (final_engine, *Ensemble.from_model(model, device, "fp32").engines):
        logits.append((yield from predict_patches(engine, inputs, patches, "Predicting")).patch_logits)
    averaged = average_logits(logits)
    return (
        patches.assign(**build_probability_columns(logits[0], dataset.classes)),
        patches.assign(
            **build_probability_columns(averaged.logits, dataset.classes), disagreement=averaged.disagreement
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a dataset whose cohort table has a fold for every slide")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--encoder", help="default: TCS-CNN from scratch")
    parser.add_argument("--fine-tune", action="store_true")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    dataset = thyroscope.load_dataset(options.dataset)
    folds = sorted(dataset.slides["fold"].unique())
    pairs = [run_with_progress(predict_held_out_fold(dataset, fold, options)) for fold in folds]
    final, ensemble = (pd.concat(tables) for tables in zip(*pairs, strict=True))
    for name, table in (("Final network", final), ("Ensemble", ensemble)):
        metrics = compute_table_metrics(table, dataset.classes)
        print(f"{name}: macro AUC {metrics['macro_auc']:.3f}, ECE {metrics['ece']:.3f}")
    difference = compute_auc_difference(ensemble, final, dataset.classes)
    print(f"AUC difference: {format_metric(difference['macro_auc'], difference['interval'])}")
    targets, probabilities = get_targets_and_probabilities(ensemble, dataset.classes)
    medians = ensemble["disagreement"].groupby(probabilities.argmax(axis=1) != targets).median()
    print(f"Median disagreement: {medians[True]:.3f} if misclassified, and {medians[False]:.3f} otherwise")


if __name__ == "__main__":
    main()
