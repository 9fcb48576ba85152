"""The commands that analyze results and models: `similar`, `map`, `measure` and `card`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thyroscope.cli.console import run_with_progress
from thyroscope.cli.options import DatasetDirectory, Device, Encoding, ModelDirectory, Overwrite
from thyroscope.defaults import DEFAULT_MAP_POINTS, DEFAULT_SIMILAR_COUNT
from thyroscope.errors import UsageError


def similar(
    result: Annotated[Path, Argument(help="One slide's result directory.")],
    group: Annotated[int, Option(help="The cell group's number, as in the exported groups table.")],
    among: Annotated[Path | None, Option(help="A directory of results to search. Default: the same slide.")] = None,
    known: Annotated[bool, Option("--known", help="Search the labeled training fields of other patients.")] = False,
    dataset: Annotated[Path | None, Option(help="For --known: the labeled dataset. Needed the first time.")] = None,
    model: Annotated[Path | None, Option(help="For --known: the model, if it has moved.")] = None,
    count: Annotated[int, Option(help="Number of hits.")] = DEFAULT_SIMILAR_COUNT,
    device: Device = "auto",
) -> None:
    """List what is most like a cell group, as CSV.

    \b
    Examples:
      thyroscope similar results/case --group 3 --known --dataset dataset
      thyroscope similar results/case --group 3 --among results
    """
    from thyroscope.cohorts.spreadsheet import format_csv
    from thyroscope.workflows.similar import find_examples_job, find_similar_job

    if not (known or dataset or model):
        job = find_similar_job(result, group, among, count)
    elif among:
        raise UsageError("--among cannot be combined with --known, --dataset or --model. Run two searches.")
    else:
        job = find_examples_job(result, group, model, dataset, count, device)
    sys.stdout.buffer.write(format_csv(run_with_progress(job)))


def map_embeddings(
    source: Annotated[Path, Argument(metavar="DATASET|RESULTS", help="A dataset, or a directory of results.")],
    output_directory: Annotated[Path, Option("--out", help="Directory for the tables and SVG figures.")],
    model: Annotated[Path | None, Option(help="For a dataset: the model that embeds it.")] = None,
    cohort: Annotated[Path | None, Option(help="For results: a cohort table with labels, stains or sites.")] = None,
    encoding: Encoding = None,
    max_points: Annotated[int, Option(help="Number of patches or cell groups to sample.")] = DEFAULT_MAP_POINTS,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Draw a map of embeddings, and rank likely label errors.

    Warns if the map separates by a column such as site more than by class. Label errors need a model trained with
    --folds.

    \b
    Examples:
      thyroscope map dataset --model model --out map
      thyroscope map results --cohort cohort.csv --out cohort-map
    """
    from thyroscope.workflows.map_embeddings import map_embeddings_job

    job = map_embeddings_job(
        source,
        model,
        cohort,
        output_directory,
        encoding=encoding,
        max_points=max_points,
        device=device,
        overwrite=overwrite,
    )
    print(run_with_progress(job).format_summary(), output_directory, sep="\n")


def measure(
    results: Annotated[Path, Argument(help="A directory of results from predict or detect.")],
    cohort: Annotated[
        Path | None, Option(help="A cohort table with labels. Default: the suggested categories.")
    ] = None,
    output_directory: Annotated[Path | None, Option("--out", help="Directory for the tables and SVG figure.")] = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Compare nuclear measurements between categories, by patient.

    \b
    Example:
      thyroscope measure results --cohort cohort.csv --out measurements
    """
    from thyroscope.workflows.compare_measurements import compare_measurements_job

    job = compare_measurements_job(results, cohort, output_directory, encoding=encoding, overwrite=overwrite)
    comparison = run_with_progress(job)
    print(comparison.to_string(index=False, float_format="{:.3g}".format))


def card(
    model: ModelDirectory,
    dataset: DatasetDirectory,
    output_path: Annotated[Path, Option("--out", help="The HTML file.")],
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write a model card: data, splits, metrics by subgroup, calibration and limits.

    \b
    Example:
      thyroscope card model dataset --out model-card.html
    """
    from thyroscope.workflows.model_card import write_model_card_job

    print(run_with_progress(write_model_card_job(model, dataset, output_path, device=device, overwrite=overwrite)))
