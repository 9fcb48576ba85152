"""Export results, datasets and models in the formats that other tools read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from thyroscope.cohorts.spreadsheet import format_csv
from thyroscope.datasets.dataset import Dataset, DatasetManifest, resolve_dataset
from thyroscope.errors import UsageError
from thyroscope.nuclei.cells import Cells
from thyroscope.progress import Job, Progress, run_job, run_subjob
from thyroscope.results.cell_result import CellResult, load_any_result
from thyroscope.results.collection import AnyManifest, find_result_manifests, summarize_slide
from thyroscope.results.export_files import build_geojson_files, build_table_files
from thyroscope.results.feature_files import check_hdf5_extra
from thyroscope.results.file_content import FileContent, write_files
from thyroscope.results.result import Result
from thyroscope.slides.slide import check_pixel_size
from thyroscope.storage import PathLike
from thyroscope.workflows.export_features import build_feature_files, export_dataset_job, export_merged_h5ad_job
from thyroscope.workflows.pseudonyms import get_identifiers

if TYPE_CHECKING:
    from thyroscope.models.model import Model

type ExportSource = Result | CellResult | Dataset | Model | PathLike

TABLE_FORMATS = ("csv", "parquet")
FEATURE_FORMATS = ("h5", "h5ad")
FORMATS = ("geojson", *TABLE_FORMATS, "html", "pdf", *FEATURE_FORMATS, "wsinfer", "model")
_STAGE = "Exporting"


def export(
    source: "Result | CellResult | Dataset | Model | PathLike",
    to: str,
    out: PathLike,
    *,
    codes: bool = False,
    slide: PathLike | None = None,
    model: PathLike | None = None,
    mpp: float | None = None,
    examples: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> list[Path]:
    """Export a result, a directory of results, a dataset or a model.

    Args:
        source: A result of `predict` or `detect_cells`, a dataset, a model, the directory of one of them, or a
            directory of results.
        to: "geojson", "csv", "parquet", "html", "pdf", "h5" or "h5ad" for results. "h5" or "h5ad" for a dataset.
            "wsinfer" or "model" (a de-identified copy) for a model.
        out: The output file or an existing directory for one result, and for "h5ad". Otherwise the output directory.
        codes: Replace slide, patient and specimen names with pseudonyms.
        slide: For "html", "pdf" and "h5", the path of the slide if it has moved.
        model: For a dataset, the model that embeds its patches. For "html", the path of the model if it has moved.
        mpp: For "wsinfer", the pixel size in µm if the model records none.
        examples: For "model", a dataset whose labeled fields are included as known examples, with their pixels.
        device: For a dataset or `examples`: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace files whose content differs.

    Returns:
        The paths written. GeoJSON, CSV and Parquet put further tables, such as the cell groups, in files beside `out`.
    """
    job = export_job(
        source,
        to,
        Path(out),
        pseudonymize=codes,
        slide_path=slide,
        model_path=model,
        mpp=mpp,
        examples_dataset=examples,
        device=device,
        overwrite=overwrite,
    )
    return run_job(job)


def export_job(
    source: ExportSource,
    output_format: str,
    output_path: Path,
    *,
    pseudonymize: bool = False,
    slide_path: PathLike | None = None,
    model_path: PathLike | None = None,
    mpp: float | None = None,
    examples_dataset: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Job[list[Path]]:
    """Run `export` as a job."""
    if (output_format := output_format.lower()) not in FORMATS:
        raise UsageError(f"There is no format '{output_format}'. Choose {', '.join(FORMATS)}.")
    if examples_dataset and output_format != "model":
        raise UsageError("--examples applies only to --to model. Remove it.")
    check_pixel_size(mpp)
    if output_format in FEATURE_FORMATS:
        check_hdf5_extra()
    yield Progress(_STAGE, 0, 1)
    if output_format == "model":
        from thyroscope.workflows.share_model import share_model_job  # torch takes seconds to import

        yield from share_model_job(_resolve_model(source), output_path, examples_dataset, device, overwrite=overwrite)
        return [output_path]
    directory = Path(source) if isinstance(source, str | os.PathLike) else None
    if output_format == "wsinfer":
        from thyroscope.models.wsinfer import build_wsinfer_files  # torch takes seconds to import

        contents = build_wsinfer_files(_resolve_model(source), mpp)
        files = {output_path / name: FileContent.from_bytes(content) for name, content in contents.items()}
    elif isinstance(source, Dataset) or (directory and DatasetManifest.get_path(directory).exists()):
        if output_format not in FEATURE_FORMATS or model_path is None:
            raise UsageError("A dataset can be exported only to h5 or h5ad, with the --model that embeds its patches.")
        dataset = resolve_dataset(source if isinstance(source, Dataset) else directory or "")
        files = yield from export_dataset_job(dataset, model_path, output_format, output_path, pseudonymize, device)
    elif directory and (manifests := find_result_manifests(directory)):
        if output_format != "h5ad":
            return (yield from _export_results(manifests, output_format, output_path, pseudonymize, overwrite))
        files = yield from export_merged_h5ad_job(manifests, output_path, pseudonymize)
    else:
        result = _resolve_result(source)
        files = yield from _build_result_files(result, output_format, output_path, pseudonymize, slide_path, model_path)
    yield from write_files(files, overwrite=overwrite)
    return list(files)


def _build_result_files(
    result: Result | CellResult,
    output_format: str,
    output_path: Path,
    pseudonymize: bool,
    slide_path: PathLike | None,
    model_path: PathLike | None,
) -> Job[dict[Path, FileContent]]:
    """Return the files that export one `result`. If `output_path` is a directory, they are named after the slide."""
    identifiers = get_identifiers(result.manifest, pseudonymize=pseudonymize)
    if output_path.is_dir():
        output_path /= f"{Path(identifiers['Slide']).stem}.{output_format}"
    if output_format == "html":
        page = yield from _build_report(result, identifiers, slide_path, model_path)
        return {output_path: FileContent.from_bytes(page.encode())}
    if output_format == "pdf":
        from thyroscope.workflows.project.case_report import build_result_pdf_report  # slow to import

        content = yield from build_result_pdf_report(result, slide_path, pseudonymize=pseudonymize)
        return {output_path: FileContent.from_bytes(content)}
    if output_format == "geojson":
        return build_geojson_files(result, output_path)
    if output_format in FEATURE_FORMATS:
        return build_feature_files(result, identifiers, output_format, output_path, slide_path)
    return build_table_files(result, identifiers["Slide"], output_path, output_format)


def _export_results(
    manifests: Mapping[Path, AnyManifest],
    output_format: str,
    output_directory: Path,
    pseudonymize: bool,
    overwrite: bool,
) -> Job[list[Path]]:
    """Export each result into `output_directory`. A table format adds `summary`, with one row per slide."""
    paths, rows = [], []
    for number, (directory, manifest) in enumerate(manifests.items(), start=1):
        identifiers = get_identifiers(manifest, pseudonymize=pseudonymize)
        stem = identifiers["Slide"] if pseudonymize else directory.name
        # In a subdirectory, no slide's name can collide with the summary's.
        path = output_directory / ("slides" * (output_format in TABLE_FORMATS)) / f"{stem}.{output_format}"
        job = export_job(directory, output_format, path, pseudonymize=pseudonymize, overwrite=overwrite)
        paths += yield from run_subjob(job, f"Slide {number} of {len(manifests)}")
        rows.append({title.lower(): name for title, name in identifiers.items()} | summarize_slide(manifest))
    if output_format in TABLE_FORMATS:
        table = pd.DataFrame(rows)
        content = format_csv(table) if output_format == "csv" else table.to_parquet(index=False)
        paths.append(output_directory / f"summary.{output_format}")
        yield from write_files({paths[-1]: FileContent.from_bytes(content)}, overwrite=overwrite)
    return paths


def _build_report(
    result: Result | CellResult,
    identifiers: Mapping[str, str],
    slide_path: PathLike | None,
    model_path: PathLike | None,
) -> Job[str]:
    if isinstance(result, CellResult):
        from thyroscope.reports.cell_report import build_cell_report  # matplotlib's figures are slow to import

        return build_cell_report(result, identifiers, slide_path=slide_path)
    from thyroscope.reports.case_data import build_case_report  # torch takes seconds to import

    return (yield from build_case_report(result, identifiers, slide_path=slide_path, model_path=model_path))


def _resolve_model(source: ExportSource) -> "Model":
    from thyroscope.models.model import resolve_model  # torch takes seconds to import

    if isinstance(source, Result | Cells | Dataset):
        raise UsageError("Only a model can be exported to wsinfer or model. Pass a model instead.")
    return resolve_model(source)


def _resolve_result(source: object) -> Result | CellResult:
    if isinstance(source, str | os.PathLike):
        return load_any_result(source)
    if isinstance(source, Result | CellResult):
        return source
    if isinstance(source, Cells):
        raise UsageError("The cells of a result are exported with it. Pass the result, or its directory, instead.")
    raise UsageError("A model can be exported only to wsinfer or model. Pass a result instead.")
