"""Write a model card."""

from pathlib import Path

from thyroscope.backends.device import select_device
from thyroscope.datasets.dataset import Dataset, resolve_dataset
from thyroscope.models.model import Model, resolve_model
from thyroscope.progress import Job, run_job
from thyroscope.reports.model_card import render_model_card
from thyroscope.results.file_content import FileContent, write_files
from thyroscope.storage import PathLike
from thyroscope.workflows.evaluate import gather_predictions


def write_model_card(
    model: Model | PathLike,
    dataset: Dataset | PathLike,
    out: PathLike,
    *,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Write an HTML page with a model's data, splits, metrics by subgroup, calibration and limits.

    Args:
        model: A model or its directory.
        dataset: The dataset to evaluate on. The model's training and validation patients are excluded.
        out: The HTML file, or an existing directory for model-card.html.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace a file whose content differs.

    Returns:
        The file's path.
    """
    return run_job(write_model_card_job(model, dataset, Path(out), device=device, overwrite=overwrite))


def write_model_card_job(
    model: Model | PathLike, dataset: Dataset | PathLike, output_path: Path, *, device: str, overwrite: bool
) -> Job[Path]:
    """Run `write_model_card` as a job."""
    model, dataset = resolve_model(model), resolve_dataset(dataset)
    evaluation = yield from gather_predictions(model, dataset, (yield from select_device(device)))
    path = output_path / "model-card.html" if output_path.is_dir() else output_path
    content = FileContent.from_bytes(render_model_card(model, dataset, evaluation).encode())
    yield from write_files({path: content}, overwrite=overwrite)
    return path
