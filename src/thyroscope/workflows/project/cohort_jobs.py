"""The panel's jobs on a whole project. Each imports torch or scikit-learn, which takes seconds, only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from thyroscope.datasets.dataset import Dataset, load_dataset
from thyroscope.progress import CommandMessage, Job, LogMessage, Progress
from thyroscope.results.collection import load_result_manifests
from thyroscope.storage import wrap_load_errors
from thyroscope.workflows.export import export_job
from thyroscope.workflows.project.prediction import load_cached_model
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.tiling import tile_project_job

if TYPE_CHECKING:
    from thyroscope.embeddings.embedding_map import EmbeddingMap


def map_project_job(project: Project, model_path: Path, device: str) -> Job[tuple[Dataset, "EmbeddingMap"]]:
    """Update the project's dataset, and return it with its map."""
    from thyroscope.workflows.map_embeddings import map_embeddings_job

    dataset = yield from tile_project_job(project, device)
    yield CommandMessage.from_arguments("map", dataset.path, model=model_path, out="map")
    return dataset, (yield from map_embeddings_job(dataset, load_cached_model(model_path).model, device=device))


def save_project_map_job(embedding_map: "EmbeddingMap", output_directory: Path, overwrite: bool) -> Job[LogMessage]:
    from thyroscope.workflows.map_embeddings import save_map_job

    return save_map_job(embedding_map, output_directory, overwrite=overwrite)


def find_test_errors_job(project: Project, model_path: Path) -> Job[tuple[Dataset, pd.DataFrame]]:
    """Return the project's dataset, and its patches that the model misclassified in its stored evaluation."""
    from thyroscope.evaluation.label_errors import find_errors
    from thyroscope.evaluation.predictions import TEST_SPLIT

    yield Progress("Finding the errors", 0, 1)
    dataset, model = load_dataset(project.dataset_directory), load_cached_model(model_path).model
    split = "patient" if model.manifest.training.folds else TEST_SPLIT
    with wrap_load_errors(model_path):
        predictions = model.predictions[model.predictions["split"] == split]
    return dataset, find_errors(predictions, dataset.patches, model.classes)


def measure_project_job(project: Project, model_path: Path, output_directory: Path, overwrite: bool) -> Job[LogMessage]:
    """Compare the measurements in the model's results by the project's slide labels, if it has any."""
    from thyroscope.workflows.compare_measurements import compare_measurements_job

    results = project.get_results_directory(model_path)
    cohort_path = project.table_path if any(row.get("label") for row in project.rows.values()) else None
    yield CommandMessage.from_arguments("measure", results, cohort=cohort_path, out=output_directory)
    yield from compare_measurements_job(results, cohort_path, output_directory, overwrite=overwrite)
    return LogMessage(f"Saved the comparison in {output_directory}.")


def write_project_card_job(
    project: Project, model_path: Path, output_directory: Path, device: str, overwrite: bool
) -> Job[LogMessage]:
    from thyroscope.workflows.model_card import write_model_card_job

    path, model = output_directory / f"{model_path.name}-card.html", load_cached_model(model_path).model
    yield CommandMessage.from_arguments("card", model_path, project.dataset_directory, out=path)
    yield from write_model_card_job(model, project.dataset_directory, path, device=device, overwrite=overwrite)
    return LogMessage(f"Saved {path}.")


def export_project_job(
    project: Project, model_path: Path, file_format: str, output_directory: Path, pseudonymize: bool, overwrite: bool
) -> Job[LogMessage]:
    """Export every result of the model in `file_format`."""
    results = project.get_results_directory(model_path)
    load_result_manifests(results)
    yield CommandMessage.from_arguments("export", results, to=file_format, out=output_directory, codes=pseudonymize)
    paths = yield from export_job(
        results, file_format, output_directory, pseudonymize=pseudonymize, overwrite=overwrite
    )
    return LogMessage(f"Files saved in {output_directory}: {len(paths)}.")
