"""Export the patch embeddings of results and datasets as h5 or h5ad."""

from collections.abc import Mapping
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from thyroscope.datasets.dataset import Dataset
from thyroscope.errors import FileError, UsageError
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.progress import Job, Progress
from thyroscope.reports.result_slide import open_result_slide
from thyroscope.results.cell_result import CellResult
from thyroscope.results.collection import AnyManifest, require_one_model
from thyroscope.results.export_files import get_region_path
from thyroscope.results.feature_files import build_h5_content, build_h5ad_content
from thyroscope.results.file_content import FileContent
from thyroscope.results.result import Result, load_result
from thyroscope.storage import PathLike
from thyroscope.workflows.pseudonyms import get_identifiers, pseudonymize_columns

# In these formats, OpenSlide's origin is not the corner of the scanned area.
_OFFSET_SUFFIXES = (".mrxs", ".scn")


def build_feature_files(
    result: Result | CellResult,
    identifiers: Mapping[str, str],
    file_format: str,
    output_path: Path,
    slide_path: PathLike | None,
) -> dict[Path, FileContent]:
    """Return one "h5ad" file for `result`, or an "h5" file for each of its scan regions."""
    if isinstance(result, CellResult):
        raise UsageError("The output of detect has no embeddings. Predict the slide, and export that result.")
    manifest, embeddings = result.manifest, result.get_embeddings()
    if file_format == "h5ad":
        return {output_path: build_h5ad_content(_tabulate_patches(result, identifiers), embeddings)}
    origins = [(0, 0)] * len(manifest.slide_mpps)
    if manifest.slide.lower().endswith(_OFFSET_SUFFIXES):
        with open_result_slide(manifest, slide_path) as slide:
            origins = [region.stored_region.canvas_origin or (0, 0) for region in slide.each_region()]
    files = {}
    for region, (grid, mpp, origin) in enumerate(zip(manifest.layout.grids, manifest.slide_mpps, origins, strict=True)):
        is_in_region = (result.patches["region"] == region).to_numpy()
        files[get_region_path(output_path, region, len(origins) > 1)] = build_h5_content(
            result.patches[is_in_region],
            embeddings[is_in_region],
            name=PurePath(identifiers["Slide"]).stem,
            patch_size=grid.size,
            mpp=mpp,
            origin=origin,
        )
    return files


def export_merged_h5ad_job(
    manifests: Mapping[Path, AnyManifest], output_path: Path, pseudonymize: bool
) -> Job[dict[Path, FileContent]]:
    """Return one AnnData file with the patches of all results in `manifests`, which are by directory."""
    require_one_model(manifests.values())
    tables, embeddings = [], []
    for directory, manifest in manifests.items():
        result = load_result(directory)
        identifiers = get_identifiers(manifest, pseudonymize=pseudonymize)
        # Unlike the slides' file names, the directory names are unique.
        tables.append(_tabulate_patches(result, identifiers | ({} if pseudonymize else {"Slide": directory.name})))
        embeddings.append(result.get_embeddings())
        yield Progress("Loading the results", len(tables), len(manifests))
    content = build_h5ad_content(pd.concat(tables, ignore_index=True), np.concatenate(embeddings))
    return {output_path / "results.h5ad" if output_path.is_dir() else output_path: content}


def export_dataset_job(
    dataset: Dataset, model_path: PathLike, file_format: str, output_path: Path, pseudonymize: bool, device: str
) -> Job[dict[Path, FileContent]]:
    """Embed every patch of `dataset`, and return one "h5ad" file, or an "h5" file for each slide and scan region."""
    from thyroscope.backends.device import select_device  # torch takes seconds to import
    from thyroscope.inference.embedding import embed_patches
    from thyroscope.models.model import resolve_model

    patches, slides = dataset.patches, dataset.slides.set_index("slide")
    if file_format == "h5" and slides.index.str.lower().str.endswith(_OFFSET_SUFFIXES).any():
        raise FileError(
            "A dataset does not record where an MRXS or SCN scan lies in OpenSlide's coordinates, which h5 requires. "
            "Predict the slides and export those results, or use h5ad."
        )
    selected_device = yield from select_device(device)
    job = embed_patches(resolve_model(model_path), dataset, patches, selected_device.torch, "Embedding the patches")
    embeddings, predictions = yield from job
    table = patches[["slide", "patient", *LOCATION_COLUMNS, "label", "label_source"]]
    table = table.join(predictions.rename(columns={"label": "prediction"}))
    if pseudonymize:
        table = pseudonymize_columns(table, patches["slide"].map(slides["fingerprint"]))
    if file_format == "h5ad":
        path = output_path / "dataset.h5ad" if output_path.is_dir() else output_path
        return {path: build_h5ad_content(table, embeddings)}
    stems = _get_unique_stems(table["slide"].unique().tolist())
    has_regions = table.groupby("slide")["region"].max() > 0
    files = {}
    for _, rows in table.groupby(["slide", "region"]):
        name, region, size = rows[["slide", "region", "size"]].iloc[0]
        tiling = dataset.manifest.tiling
        files[get_region_path(output_path / f"{stems[name]}.h5", region, has_regions[name])] = build_h5_content(
            rows,
            embeddings[rows.index],
            name=stems[name],
            patch_size=int(size),
            mpp=tiling.patch_um and tiling.patch_um / size,
            origin=(0, 0),
        )
    return files


def _tabulate_patches(result: Result, identifiers: Mapping[str, str]) -> pd.DataFrame:
    names = {title.lower(): identifiers.get(title) for title in ("Slide", "Patient", "Specimen")}
    patches = result.get_patch_predictions().rename(columns={"label": "prediction"})
    return pd.DataFrame(names, patches.index, dtype="str").join(patches)


def _get_unique_stems(names: list[str]) -> dict[str, str]:
    """Return each slide's stem, by which CLAM and TRIDENT find its features, with a number if several share it."""
    stems = pd.Series([PurePath(name).stem for name in names], names)
    is_shared = stems.str.casefold().duplicated(keep=False)
    return {
        name: f"{stems[name]} ({number})" if is_shared[name] else stems[name]
        for number, name in enumerate(names, start=1)
    }
