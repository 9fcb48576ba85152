"""Cross-validate one configuration on a labeled cohort of JPEG fields, with the original and with shifted stains.

All outputs are kept in OUT, so a second run resumes. The summary covers every configuration that was run there.
"""

import argparse
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

import thyroscope
from thyroscope.backends.device import Device, select_device
from thyroscope.cli.console import run_with_progress
from thyroscope.datasets.dataset import Dataset, DatasetManifest
from thyroscope.datasets.splits import plan_splits
from thyroscope.evaluation.formatting import format_metric
from thyroscope.evaluation.predictions import COLOR_BASELINE, PATCH
from thyroscope.evaluation.summary import compute_auc_difference, compute_metrics_with_intervals, compute_table_metrics
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import Inputs, PixelInputs, load_feature_inputs
from thyroscope.inference.patches import predict_labeled
from thyroscope.models.config import TrainConfig
from thyroscope.progress import Job, Progress
from thyroscope.qc.reliability import NOVELTY_THRESHOLD
from thyroscope.training.fit import FitResult
from thyroscope.training.initialization import prepare_initialization
from thyroscope.training.trainer import train_model


class StainShift(NamedTuple):
    hue_degrees: int
    density_factor: float


UNSHIFTED = "as stained"
SHIFTS = {
    UNSHIFTED: StainShift(0, 1),
    "hue +10°, density ×1.25": StainShift(10, 1.25),
    "hue −10°, density ×0.8": StainShift(-10, 0.8),
}
FOLD_COUNT = 5


def create_shifted_dataset(table_path: Path, classes: str, shift: StainShift, output_directory: Path) -> Dataset:
    """Copy the cohort at `table_path`, apply `shift` to its fields and tile it."""
    directory = output_directory / f"fields{shift.hue_degrees:+}"
    dataset_path = output_directory / f"dataset{shift.hue_degrees:+}"
    if DatasetManifest.find(dataset_path):
        return thyroscope.load_dataset(dataset_path)
    if not directory.exists():
        shutil.copytree(table_path.parent, directory, copy_function=shutil.copyfile)
        for path in directory.glob("*.jpg") if shift.hue_degrees else []:
            hsv = cv2.cvtColor((cv2.imread(str(path)) / np.float32(255)) ** shift.density_factor, cv2.COLOR_BGR2HSV)
            hsv[..., 0] = (hsv[..., 0] + shift.hue_degrees) % 360
            pixels = np.rint(255 * cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)).astype(np.uint8)
            path.write_bytes(cv2.imencode(".png", pixels)[1])
    return thyroscope.tile(directory / table_path.name, dataset_path, classes=classes)


def predict_folds(
    training_job: Job[object],
    datasets: Mapping[str, Dataset],
    config: TrainConfig,
    predictions_directory: Path,
    device: Device,
    last_fold: int,
) -> Job[None]:
    """Run `training_job`, and save each fold's test predictions on all `datasets`. Stop after `last_fold`."""
    for event in training_job:
        yield event
        if not (isinstance(event, Progress) and isinstance(event.partial, FitResult)):
            continue
        fit = event.partial
        engine = InferenceEngine(fit.network, device.torch, fit.temperatures)
        test_patients = fit.split.select_patches(datasets[UNSHIFTED], "test")["patient"]
        tables = []
        for shift_name, dataset in datasets.items():
            # Encoding the unlabeled patches would double the time.
            patches = dataset.patches.dropna(subset="label")
            patches = patches[patches["patient"].isin(test_patients)]
            inputs: Inputs = PixelInputs(dataset)
            if config.is_frozen:
                inputs = yield from load_feature_inputs(dataset, fit.network, device.torch, patches)
            table = yield from predict_labeled(
                engine, inputs, patches, baseline=fit.color_baseline, classes=dataset.classes, stage=shift_name
            )
            tables.append(table.assign(shift=shift_name))
        pd.concat(tables).to_parquet(predictions_directory / f"{fit.split.fold}.parquet")
        if fit.split.fold == last_fold:
            return


def train_folds(
    datasets: Mapping[str, Dataset], config: TrainConfig, folds: Sequence[int], model_path: Path, device_name: str
) -> Job[None]:
    """Train and predict `folds`. Several processes can run different folds with the same `model_path`."""
    dataset, device = datasets[UNSHIFTED], (yield from select_device(device_name))
    initialization = yield from prepare_initialization(config, dataset, None)
    plan = plan_splits(dataset, FOLD_COUNT, None, {}, set())
    job = train_model(
        dataset,
        replace(plan, folds=[split for split in plan.folds if split.fold in folds]),
        initialization,
        device=device.torch,
        inputs_digest=dataset.manifest.inputs,
        inherited_patients=set(),
        checkpoint_directory=model_path,
    )
    (predictions_directory := model_path.with_name(f"{model_path.name}-shifted")).mkdir(exist_ok=True)
    yield from predict_folds(job, datasets, initialization.config, predictions_directory, device, max(folds))


def print_summary(output_directory: Path, classes: Sequence[str]) -> None:
    """Print the patch metrics of each configuration in `output_directory`, and of the color baseline."""
    paths = sorted({path.parent for path in output_directory.glob("*-shifted/*.parquet")})
    tables = {path.name.removesuffix("-shifted"): pd.read_parquet(path) for path in paths}
    if not tables:
        return
    first_table = next(iter(tables.values()))
    tables["color baseline"] = first_table[first_table["level"] == COLOR_BASELINE].assign(level=PATCH)
    by_shift = {name: dict(iter(table[table["level"] == PATCH].groupby("shift"))) for name, table in tables.items()}
    reference = by_shift.get("tcs-cnn", next(iter(by_shift.values())))[UNSHIFTED]
    for name, table_by_shift in by_shift.items():
        unshifted = table_by_shift.pop(UNSHIFTED)
        metrics = compute_metrics_with_intervals(unshifted, classes)
        cells = [
            f"{key} {format_metric(metrics[key], metrics['intervals'][key])}"
            for key in ("macro_auc", "macro_recall", "ece")
        ]
        cells += [
            f"{shift_name} {format_metric(compute_table_metrics(table, classes)['macro_auc'])}"
            for shift_name, table in table_by_shift.items()
        ]
        cells.append(f"novel {(unshifted['novelty'] > NOVELTY_THRESHOLD).mean():.1%}")
        if len(unshifted) == len(reference):
            difference = compute_auc_difference(unshifted, reference, classes)
            cells.append(f"AUC difference {format_metric(difference['macro_auc'], difference['interval'])}")
        print(f"{name}, {len(unshifted)} patches: {'; '.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path, help="the cohort table")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--classes", default="normal,low-grade,high-grade")
    parser.add_argument("--encoder", help="default: TCS-CNN from scratch")
    parser.add_argument("--fine-tune", action="store_true")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--folds", type=int, nargs="*", default=range(1, FOLD_COUNT + 1), help="none: only summarize")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    datasets = {
        name: create_shifted_dataset(options.cohort, options.classes, shift, options.output_directory)
        for name, shift in SHIFTS.items()
    }
    if options.folds:
        fields = {name: getattr(options, name) for name in ("encoder", "fine_tune", "epochs")}
        config = TrainConfig.from_options(arch="tcs-cnn", folds=FOLD_COUNT, **fields)
        parts = Path(options.encoder or "tcs-cnn").name, options.fine_tune and "fine-tuned", options.epochs
        model_path = options.output_directory / "-".join(str(part) for part in parts if part)
        run_with_progress(train_folds(datasets, config, options.folds, model_path, options.device))
    print_summary(options.output_directory, datasets[UNSHIFTED].classes)


if __name__ == "__main__":
    main()
