"""Name the GeoJSON, CSV and Parquet files of an exported result, and give the content of each."""

from pathlib import Path

import pandas as pd
import shapely

from thyroscope.cohorts.paths import is_annotation_path
from thyroscope.errors import FileError
from thyroscope.results.cell_result import CellResult
from thyroscope.results.file_content import FileContent, build_csv_content, build_parquet_content
from thyroscope.results.qupath import build_palette, format_result_geojson
from thyroscope.results.qupath_cells import (
    build_geojson_content,
    plan_group_batches,
    plan_nucleus_batches,
    plan_unreadable_batches,
)
from thyroscope.results.result import Result


def build_geojson_files(result: Result | CellResult, output_path: Path) -> dict[Path, FileContent]:
    """Return the GeoJSON files of each scan region, which is a separate image in QuPath, by path.

    Raises:
        FileError: One of the paths would be taken for the slide's own annotations.
    """
    region_count = len(result.manifest.slide_mpps)
    files = {}
    for region in range(region_count):
        for suffix, content in _build_region_contents(result, region).items():
            files[get_region_path(_extend_stem(output_path, suffix), region, region_count > 1)] = content
    for path in files:
        if is_annotation_path(path, Path(result.manifest.slide)):
            raise FileError(f"{path} is a file name reserved for the slide's own annotations. Choose another name.")
    return files


def _build_region_contents(result: Result | CellResult, region: int) -> dict[str, FileContent]:
    """Return the GeoJSON files of scan region `region`, by the suffix of their stems."""
    if isinstance(result, CellResult):
        batches = [
            *plan_group_batches(result.groups, region),
            *plan_nucleus_batches(result, region),
            *plan_unreadable_batches(result.unread, region),
        ]
        return {"": build_geojson_content(batches)}
    contents = {"": FileContent.from_bytes(format_result_geojson(result, region))}
    if result.cells:
        group_batches = plan_group_batches(result.groups, region, result.manifest.layout.classes, build_palette(result))
        contents[".groups"] = build_geojson_content(group_batches)
        contents[".nuclei"] = build_geojson_content(plan_nucleus_batches(result.cells, region))
    return contents


def build_table_files(
    result: Result | CellResult, slide_name: str, output_path: Path, file_format: str
) -> dict[Path, FileContent]:
    """Return a "csv" or "parquet" file for each table. `output_path` has the patches, or else the nuclei."""
    tables: dict[str, pd.DataFrame]
    if isinstance(result, CellResult):
        tables = {"": result.nuclei, ".groups": result.groups}
    else:
        tables = {"": result.patches, ".bags": result.bags}
        tables |= {".groups": result.groups, ".nuclei": result.nuclei} if result.cells else {}
    if len(result.unread):
        tables[".unread"] = result.unread
    files = {}
    for suffix, table in tables.items():
        if file_format == "csv":
            # An outline can exceed the length limit of a spreadsheet cell.
            content = build_csv_content(table.drop(columns="geometry", errors="ignore"), slide_name)
        elif "geometry" in table:
            outlines = shapely.to_wkb(table["geometry"].to_numpy(object))
            content = build_parquet_content(table.assign(geometry=outlines), slide_name)
        else:
            content = build_parquet_content(table, slide_name)
        files[_extend_stem(output_path, suffix)] = content
    return files


def get_region_path(path: Path, region: int, has_regions: bool) -> Path:
    """Return the path for scan region `region`. The annotation readers find its index only at the end of the stem."""
    return _extend_stem(path, f".region-{region}") if has_regions else path


def _extend_stem(path: Path, suffix: str) -> Path:
    return path.with_stem(path.stem + suffix)
