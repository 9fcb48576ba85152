"""Reproduce the experiment of Oh et al. (2025) on any cohort."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from thyroscope.backends.device import select_device
from thyroscope.classes import DEFAULT_CLASSES, parse_classes
from thyroscope.datasets.validation import validate_cohort
from thyroscope.defaults import PAPER_BASELINES
from thyroscope.errors import FileError
from thyroscope.evaluation.metrics import Json
from thyroscope.models.config import TrainConfig
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.progress import Job, LogMessage, run_job
from thyroscope.storage import PathLike, find_existing_ancestor
from thyroscope.training.cost import estimate_cost
from thyroscope.workflows.compare import compare_job
from thyroscope.workflows.evaluate import evaluate_job
from thyroscope.workflows.tile import tile_validated_cohort
from thyroscope.workflows.train import train_job

# The paper reports that other depths and widths performed worse, but does not list them.
_ABLATION_WIDTHS = {
    "shallower": (64, 64, 128, 256),
    "deeper": (64, 64, 128, 256, 512, 512),
    "narrower": (32, 32, 64, 128, 256),
    "wider": (128, 128, 256, 512, 1024),
}


def experiment(
    source: PathLike,
    out: PathLike,
    *,
    classes: str | Sequence[str] = DEFAULT_CLASSES,
    mpp: float | None = None,
    patch_size: int = 256,
    max_patches: int | None = None,
    encoding: str | None = None,
    folds: int = 5,
    epochs: int | None = None,
    baselines: Sequence[str] = PAPER_BASELINES,
    ablation: bool = True,
    estimate: bool = False,
    device: str = "auto",
    overwrite: bool = False,
) -> Json | None:
    """Tile a cohort, then train, evaluate and compare the paper's models. An interrupted run resumes.

    Args:
        source: A cohort table.
        out: The directory for the dataset, models, reports and comparison.csv.
        classes: The class names, from least to most severe.
        mpp: The pixel size in µm of the slides that record none, or of all slides if each records one.
        patch_size: The patch width and height in pixels.
        max_patches: The maximum number of patches per slide.
        encoding: The cohort table's text encoding. Default: UTF-8.
        folds: The number of cross-validation folds.
        epochs: The number of epochs. Default: 50.
        baselines: The pretrained timm models to compare with.
        ablation: Also train TCS-CNN at other depths and widths.
        estimate: Only log the estimated time and disk usage.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace output that was made from other inputs.

    Returns:
        The comparison, as from `compare`, or None if `estimate` is true.
    """
    job = experiment_job(
        Path(source),
        Path(out),
        build_paper_configs(folds=folds, epochs=epochs, baselines=baselines, ablation=ablation),
        classes=classes,
        mpp=mpp,
        patch_size=patch_size,
        max_patches=max_patches,
        encoding=encoding,
        estimate_only=estimate,
        device=device,
        overwrite=overwrite,
    )
    return run_job(job)


def build_paper_configs(
    *, folds: int, epochs: int | None, baselines: Sequence[str], ablation: bool
) -> dict[str, TrainConfig]:
    """Return each model's configuration by directory name. TCS-CNN and AD-MIL also get the paper's leaky split."""
    configs = {
        arch: TrainConfig.from_options(arch=arch, recipe="paper", epochs=epochs, folds=folds, split="patch")
        for arch in ("tcs-cnn", "ad-mil")
    }
    for encoder in baselines:
        name = re.sub(r"[^\w.-]+", "-", Path(encoder).name)
        configs[name] = TrainConfig.from_options(
            arch="tcs-cnn", recipe="paper", epochs=epochs, encoder=encoder, folds=folds
        )
    for name, widths in _ABLATION_WIDTHS.items() if ablation else []:
        configs[f"tcs-cnn-{name}"] = TrainConfig.from_options(
            arch="tcs-cnn", recipe="paper", epochs=epochs, widths=widths, folds=folds
        )
    return configs


def experiment_job(
    source: Path,
    output_directory: Path,
    configs: dict[str, TrainConfig],
    *,
    classes: str | Sequence[str],
    mpp: float | None,
    patch_size: int,
    max_patches: int | None,
    encoding: str | None,
    estimate_only: bool,
    device: str,
    overwrite: bool,
) -> Job[Json | None]:
    """Run `experiment` as a job. `configs` maps each model's directory name to its configuration."""
    selected_device = yield from select_device(device)
    dataset_directory = output_directory / "dataset"
    tiling = TilingConfig(patch_size=patch_size, threshold=Threshold.from_recipe("paper"))
    validated = yield from validate_cohort(
        source, dataset_directory, tiling, parse_classes(classes), mpp=mpp, max_patches=max_patches, encoding=encoding
    )
    cost = yield from estimate_cost(validated.sources, validated.extractor, configs, selected_device)
    yield LogMessage(cost.format_text(), warning=True)
    if estimate_only:
        return None
    free_bytes = shutil.disk_usage(find_existing_ancestor(output_directory)).free
    written_bytes = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
    if cost.disk_bytes > free_bytes + written_bytes:
        raise FileError(
            f"{output_directory} has only {free_bytes / 1e9:.1f} GB free. Choose another disk, or set --max-patches."
        )
    dataset = yield from tile_validated_cohort(validated, dataset_directory, overwrite=overwrite, device=device)
    yield LogMessage(dataset.format_summary())
    model_directories = []
    for number, (name, config) in enumerate(configs.items(), start=1):
        yield LogMessage(f"Model {number} of {len(configs)}: {name}")
        model_directory = output_directory / "models" / name
        model = yield from train_job(dataset, model_directory, config, device=device, overwrite=overwrite)
        yield from evaluate_job(model, dataset, output_directory / "reports" / name, device=device, overwrite=overwrite)
        model_directories.append(model_directory)
    comparison_path = output_directory / "comparison.csv"
    return (yield from compare_job(model_directories, dataset, comparison_path, device=device, overwrite=overwrite))
