"""Export nuclei and cell groups as GeoJSON for QuPath: detections with measurements, marked as predictions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
import pandas as pd
import shapely

from thyroscope.arrays import Indices
from thyroscope.datasets.nucleus_fields import NUCLEUS_LABEL
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.results.colors import UNREADABLE_COLOR
from thyroscope.results.columns import get_probability_columns
from thyroscope.results.file_content import ROWS_PER_CHUNK, FileContent
from thyroscope.results.qupath_features import FeatureTemplate, format_coordinates, format_measurements
from thyroscope.slides.annotations.geojson import stream_feature_collection
from thyroscope.slides.annotations.predictions import GROUP_LABEL, NOVEL_LABEL, UNREADABLE_LABEL

type Batch = Callable[[], list[str]]
"""A function that formats at least one feature, and at most `ROWS_PER_CHUNK`."""

# Measurement names by column. As in QuPath's own measurements, a name ends with its unit.
_NUCLEUS_MEASUREMENTS = {
    "group": "Group",
    "area_um2": "Area µm^2",
    "perimeter_um": "Perimeter µm",
    "eccentricity": "Eccentricity",
    "elongation": "Elongation",
    "solidity": "Solidity",
    "irregularity": "Irregularity",
    "chromatin_density": "Chromatin density OD",
    "score": "Detection score",
    "blurred": "Blurred",
    "obscured": "Obscured",
    "unfamiliar": "Unfamiliar",
    "well_seen": "Well seen",
}
_GROUP_MEASUREMENTS = {
    "group": "Group",
    "nucleus_count": "Nucleus count",
    "well_seen_count": "Well-seen nucleus count",
    "area_um2": "Group area µm^2",
    "nuclear_area_um2": "Mean nuclear area µm^2",
    "nuclear_area_cv": "Nuclear area CV",
    "elongation": "Mean elongation",
    "irregularity": "Mean irregularity",
    "chromatin_density": "Mean chromatin density OD",
    "neighbor_distance_um": "Neighbor distance µm",
    "crowding": "Crowding",
}
_NUCLEUS_COLOR = "#00e676"
_GROUP_COLOR = "#00e5ff"
# QuPath's own precision, in pixels.
_NUCLEUS_DECIMALS = 2
# A group's outline can nearly touch itself, so coarser rounding could make it invalid.
_GROUP_DECIMALS = 6

_get_template = cache(FeatureTemplate)


def build_geojson_content(batches: Sequence[Batch]) -> FileContent:
    """Return a FeatureCollection of the features of `batches`."""
    chunks = stream_feature_collection(",\n".join(format_batch()).encode() for format_batch in batches)
    return FileContent(chunks, len(batches) + 2)  # The header and the footer are chunks too.


def plan_nucleus_batches(cells: Cells, region: int) -> list[Batch]:
    """Return the nuclei of scan region `region`, which have the class `NUCLEUS_LABEL`."""
    return [partial(_format_nuclei, cells, rows) for rows in _split_rows(cells.nuclei, region)]


def plan_group_batches(
    groups: pd.DataFrame, region: int, classes: Sequence[str] = (), palette: Mapping[str, str] | None = None
) -> list[Batch]:
    """Return the `groups` of scan region `region`.

    Args:
        groups: The table `Cells.groups`.
        region: The index of the scan region.
        classes: The classes of the model that labeled `groups`. Without any, each group has the class `GROUP_LABEL`.
        palette: The color of each of `classes`, and of `NOVEL_LABEL`, which is the class of an unreliable group.
    """
    prediction_columns = [*get_probability_columns(classes), "uncertainty"] if classes else []
    names = _GROUP_MEASUREMENTS | {column: column for column in prediction_columns}
    labeled = groups.assign(label=groups["label"].where(groups["reliable"], NOVEL_LABEL) if classes else GROUP_LABEL)
    colors = palette or {GROUP_LABEL: _GROUP_COLOR}
    return [partial(_format_groups, labeled, rows, names, colors) for rows in _split_rows(groups, region)]


def plan_unreadable_batches(patches: pd.DataFrame, region: int) -> list[Batch]:
    """Return a tile for each of the unreadable `patches` of scan region `region`."""
    return [partial(_format_unreadable, patches, rows) for rows in _split_rows(patches, region)]


def _split_rows(table: pd.DataFrame, region: int) -> Iterator[Indices]:
    rows = np.flatnonzero(table["region"] == region)
    return (rows[start : start + ROWS_PER_CHUNK] for start in range(0, len(rows), ROWS_PER_CHUNK))


def _format_nuclei(cells: Cells, rows: Indices) -> list[str]:
    nuclei = cells.nuclei.iloc[rows]
    table = nuclei[list(_NUCLEUS_MEASUREMENTS)].assign(group=nuclei["group"].where(nuclei["group"] != NO_GROUP))
    measurements = format_measurements(table.rename(columns=_NUCLEUS_MEASUREMENTS))
    outlines = format_coordinates(cells.build_nucleus_outlines(rows), _NUCLEUS_DECIMALS)
    return [
        _get_template("detection", NUCLEUS_LABEL, _NUCLEUS_COLOR, plane).format_feature(outline, values)
        for plane, outline, values in zip(nuclei["plane"].tolist(), outlines, measurements, strict=True)
    ]


def _format_groups(
    groups: pd.DataFrame, rows: Indices, measurement_names: Mapping[str, str], colors: Mapping[str, str]
) -> list[str]:
    groups = groups.iloc[rows]
    measurements = format_measurements(groups[list(measurement_names)].rename(columns=measurement_names))
    outlines = format_coordinates(groups["geometry"].to_numpy(), _GROUP_DECIMALS)
    return [
        _get_template("detection", label, colors[label], plane).format_feature(outline, values)
        for label, plane, outline, values in zip(
            groups["label"], groups["plane"].tolist(), outlines, measurements, strict=True
        )
    ]


def _format_unreadable(patches: pd.DataFrame, rows: Indices) -> list[str]:
    planes, y, x, sizes = patches.iloc[rows][["plane", "y", "x", "size"]].to_numpy().T
    outlines = format_coordinates(np.asarray(shapely.box(x, y, x + sizes, y + sizes)), decimals=0)
    return [
        _get_template("tile", UNREADABLE_LABEL, UNREADABLE_COLOR, plane).format_feature(outline)
        for plane, outline in zip(planes.tolist(), outlines, strict=True)
    ]
