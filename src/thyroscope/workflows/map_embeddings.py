"""Map the embeddings of a dataset's patches, or of the cell groups in a directory of results."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats, Pixels
from thyroscope.cohorts.confounders import select_covariates
from thyroscope.cohorts.spreadsheet import format_csv
from thyroscope.datasets.dataset import Dataset, DatasetManifest, load_dataset, shuffle_by_hash
from thyroscope.defaults import DEFAULT_MAP_POINTS
from thyroscope.embeddings.embedding_map import MOSAIC_SIDE, THUMBNAIL_SIZE, EmbeddingMap, Mosaic
from thyroscope.embeddings.groups import load_embedded_groups
from thyroscope.embeddings.layout import MIN_POINT_COUNT, compute_layout, measure_separation, select_mosaic_rows
from thyroscope.errors import FileError, UsageError
from thyroscope.evaluation.label_errors import rank_label_errors
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.progress import Job, LogMessage, Progress, run_job
from thyroscope.reading.frames import Frame, read_frame
from thyroscope.reports.figures import render_svg
from thyroscope.reports.map_figures import plot_mosaic, plot_points
from thyroscope.reports.result_slide import open_result_slide
from thyroscope.results.collection import load_result_manifests, require_one_model, tabulate_slides
from thyroscope.results.file_content import FileContent, write_files
from thyroscope.slides.levels import resize_image
from thyroscope.storage import PathLike

if TYPE_CHECKING:
    from thyroscope.models.model import Model

MAX_MAP_POINTS = 50_000
_GROUP_FIELD_UM = 128.0


class _Points(NamedTuple):
    table: pd.DataFrame
    embeddings: Floats
    covariates: pd.DataFrame
    """By slide."""
    classes: tuple[str, ...]
    read_thumbnail: Callable[[int], Pixels]
    """Takes a position in `table`."""
    field_um: float | None
    label_errors: pd.DataFrame


def map_embeddings(
    source: Dataset | PathLike,
    *,
    model: "Model | PathLike | None" = None,
    cohort: PathLike | None = None,
    encoding: str | None = None,
    out: PathLike | None = None,
    max_points: int = DEFAULT_MAP_POINTS,
    device: str = "auto",
    overwrite: bool = False,
) -> EmbeddingMap:
    """Lay out a dataset's patches, or the cell groups of many results, by t-SNE of their embeddings.

    Args:
        source: A dataset, its directory, or a directory of results.
        model: For a dataset, the model that embeds it. If it was cross-validated, likely label errors are ranked.
        cohort: For results, a cohort table with the slides' labels and other columns, such as stain and site.
        encoding: The text encoding of `cohort`. Default: UTF-8.
        out: A directory for the tables and the SVG figures.
        max_points: The size of the sample, which is spread evenly over the slides.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace files in `out` whose content differs.

    Returns:
        The map.
    """
    job = map_embeddings_job(
        source,
        model,
        cohort,
        None if out is None else Path(out),
        encoding=encoding,
        max_points=max_points,
        device=device,
        overwrite=overwrite,
    )
    return run_job(job)


def map_embeddings_job(
    source: Dataset | PathLike,
    model: "Model | PathLike | None",
    cohort_path: PathLike | None = None,
    output_directory: Path | None = None,
    *,
    encoding: str | None = None,
    max_points: int = DEFAULT_MAP_POINTS,
    device: str = "auto",
    overwrite: bool = False,
) -> Job[EmbeddingMap]:
    """Run `map_embeddings` as a job."""
    if not MIN_POINT_COUNT <= max_points <= MAX_MAP_POINTS:
        raise UsageError(f"--max-points must be from {MIN_POINT_COUNT} to {MAX_MAP_POINTS}, not {max_points}.")
    if not isinstance(source, Dataset) and DatasetManifest.get_path(Path(source)).exists():
        source = load_dataset(source)
    if not isinstance(source, Dataset):
        points = yield from _sample_groups(
            Path(source), None if cohort_path is None else Path(cohort_path), encoding, max_points
        )
    elif model is None:
        raise UsageError("Mapping a dataset needs the --model that embeds its patches.")
    else:
        points = yield from _sample_patches(source, model, max_points, device)
    if len(points.table) < MIN_POINT_COUNT:
        raise FileError(
            f"A map needs at least {MIN_POINT_COUNT} points, and there are {len(points.table)}. Add slides."
        )
    yield Progress("Laying out the map", 0, 1)
    layout = compute_layout(points.embeddings)
    # A cohort's column may have the name of one of the points' own.
    covariates = points.covariates.rename(columns=lambda name: f"slide {name}" if name in points.table else name)
    table = points.table.join(covariates, on="slide").assign(map_x=layout[:, 0], map_y=layout[:, 1])
    patients = table["patient"].fillna(table["slide"])
    separations = {
        name: measure_separation(points.embeddings, table[name], patients) for name in ("label", *covariates)
    }
    embedding_map = EmbeddingMap(
        table=table,
        classes=points.classes,
        covariates=tuple(covariates.columns),
        separation={str(name): value for name, value in separations.items() if value is not None},
        label_errors=points.label_errors,
        mosaic=(yield from _build_mosaic(points, layout)),
    )
    if output_directory:
        yield from save_map_job(embedding_map, output_directory, overwrite=overwrite)
    return embedding_map


def save_map_job(embedding_map: EmbeddingMap, output_directory: Path, *, overwrite: bool) -> Job[LogMessage]:
    """Write the map's tables, a figure for each coloring, and the mosaic."""
    contents = {"map.csv": format_csv(embedding_map.table)}
    if len(embedding_map.label_errors):
        contents["label-errors.csv"] = format_csv(embedding_map.label_errors)
    columns = embedding_map.color_columns
    for index, column in enumerate(columns):
        yield Progress("Plotting", index, len(columns))
        contents[f"by-{re.sub(r'\W', '-', column)}.svg"] = render_svg(plot_points(embedding_map, column))
    contents["mosaic.svg"] = render_svg(plot_mosaic(embedding_map, columns[0]))
    files = {output_directory / name: FileContent.from_bytes(content) for name, content in contents.items()}
    yield from write_files(files, overwrite=overwrite)
    return LogMessage(f"Saved the map in {output_directory}.")


def _sample_evenly(table: pd.DataFrame, key_columns: Sequence[str], count: int) -> pd.DataFrame:
    """Return up to `count` rows in their original order, round-robin over each slide's labels."""
    shuffled = shuffle_by_hash(table, list(key_columns))
    ranks = shuffled.groupby(["slide", "label"], dropna=False).cumcount().sort_values(kind="stable")
    return table.loc[ranks.index[:count].sort_values()]


def _sample_patches(dataset: Dataset, model: "Model | PathLike", max_points: int, device: str) -> Job[_Points]:
    from thyroscope.backends.device import select_device  # torch takes seconds to import
    from thyroscope.inference.embedding import embed_patches
    from thyroscope.models.model import resolve_model

    model, selected_device = resolve_model(model), (yield from select_device(device))
    patches = _sample_evenly(dataset.patches[~dataset.patches["ignored"]], ["slide", *LOCATION_COLUMNS], max_points)
    embeddings, predictions = yield from embed_patches(model, dataset, patches, selected_device.torch, "Embedding")
    table = patches[["slide", "patient", *LOCATION_COLUMNS, "label", "label_source"]]
    tiling = dataset.manifest.tiling

    def read_thumbnail(row: int) -> Pixels:
        return resize_image(dataset.read_pixels([table.index[row]])[0], THUMBNAIL_SIZE, THUMBNAIL_SIZE)

    return _Points(
        table.assign(prediction=predictions["label"], uncertainty=predictions["uncertainty"]),
        embeddings,
        select_covariates(dataset.slides),
        dataset.classes,
        read_thumbnail,
        tiling.patch_um,
        rank_label_errors(model.predictions, dataset.patches, model.classes),
    )


def _sample_groups(directory: Path, cohort_path: Path | None, encoding: str | None, max_points: int) -> Job[_Points]:
    manifests = load_result_manifests(directory)
    results = require_one_model(manifests.values())
    slides = tabulate_slides(manifests, cohort_path, encoding).reset_index(drop=True)
    groups = yield from load_embedded_groups(dict(zip(manifests, results, strict=True)))
    table = groups.table.rename(columns={"label": "prediction"}).join(
        slides[["slide", "patient", "label"]], on="result"
    )
    table = _sample_evenly(table, ["slide", "group"], max_points)
    embeddings = groups.embeddings[table.index]

    def read_thumbnail(row: int) -> Pixels:
        result, region, plane, y, x = table[["result", "region", "plane", "y", "x"]].to_numpy(int)[row].tolist()
        manifest = results[result]
        size = _GROUP_FIELD_UM / (manifest.slide_mpps[region] or 1)
        with open_result_slide(manifest, None) as slide:
            return read_frame(
                slide.get_region(region), Frame(region, plane, y, x, y, x).resize(size, size), THUMBNAIL_SIZE
            ).pixels

    columns = ["slide", "patient", "group", "region", "plane", "y", "x", "label", "prediction", "uncertainty"]
    classes = results[0].layout.classes
    points = table[columns].reset_index(drop=True)
    return _Points(
        points, embeddings, select_covariates(slides), classes, read_thumbnail, _GROUP_FIELD_UM, pd.DataFrame()
    )


def _build_mosaic(points: _Points, layout: Floats) -> Job[Mosaic]:
    """Read one thumbnail per grid cell. Those of unreadable slides are omitted, with a warning."""
    rows, cells = select_mosaic_rows(layout, MOSAIC_SIDE)
    images: dict[int, Pixels] = {}
    errors = set()
    for index, row in enumerate(rows.tolist()):
        yield Progress("Reading the thumbnails", index, len(rows))
        try:
            images[index] = points.read_thumbnail(row)
        except FileError as error:
            errors.add(str(error))
    yield from (LogMessage(f"The mosaic omits a slide. {error}", warning=True) for error in sorted(errors))
    indices = np.array(list(images), np.int64)
    return Mosaic(rows=rows[indices], cells=cells[indices], images=list(images.values()), field_um=points.field_um)
