"""Export a result as GeoJSON for QuPath: patches as tiles with measurements, and merged regions as annotations."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from thyroscope.geometry import Grid
from thyroscope.qc.reliability import NOVELTY_THRESHOLD
from thyroscope.results.colors import NOVEL_COLOR, UNREADABLE_COLOR, get_class_colors, load_custom_colors
from thyroscope.results.columns import get_probability_columns
from thyroscope.results.outlines import trace_outlines
from thyroscope.results.qupath_features import FeatureTemplate, format_measurements
from thyroscope.results.result import Result
from thyroscope.slides.annotations.geojson import format_feature_collection
from thyroscope.slides.annotations.predictions import NOVEL_LABEL, UNREADABLE_LABEL

_MEASUREMENT_COLUMNS = ["uncertainty", "entropy", "embedding_norm", "attention", "attention_score", "novelty"]


def build_palette(result: Result) -> dict[str, str]:
    """Return the color of each class that an object exported from `result` can have."""
    classes = result.manifest.layout.classes
    palette = dict(zip(classes, get_class_colors(classes, load_custom_colors(result.path)), strict=True))
    return palette | {NOVEL_LABEL: NOVEL_COLOR, UNREADABLE_LABEL: UNREADABLE_COLOR}


def format_result_geojson(result: Result, region: int) -> bytes:
    """Return the GeoJSON of scan region `region`, a separate image in QuPath. Features are marked as predictions."""
    return format_feature_collection(feature.encode() for feature in _format_features(result, region))


def _format_features(result: Result, region: int) -> Iterator[str]:
    """Yield the JSON text of each feature."""
    spec = result.manifest.layout
    grid = spec.grids[region]
    measurement_columns = [*get_probability_columns(spec.classes), *_MEASUREMENT_COLUMNS]
    measurement_columns += ["disagreement"] if spec.is_ensemble else []
    palette = build_palette(result)
    patches = result.get_patch_predictions()
    patches = patches.assign(label=patches["label"].mask(patches["novelty"] > NOVELTY_THRESHOLD, NOVEL_LABEL))
    for table in (patches, result.unread.assign(label=UNREADABLE_LABEL)):
        for (label, plane), group in table[table["region"] == region].groupby(["label", "plane"]):
            style = str(label), palette[str(label)], int(str(plane))
            yield from map(FeatureTemplate("annotation", *style).format_feature, _format_merged_regions(group, grid))
            measurements = format_measurements(group.reindex(columns=measurement_columns))
            yield from map(FeatureTemplate("tile", *style).format_feature, _format_tiles(group, grid), measurements)


def _format_merged_regions(patches: pd.DataFrame, grid: Grid) -> Iterator[str]:
    """Yield the GeoJSON coordinates of each connected component of `patches`."""
    rows, columns = (patches[axis].to_numpy(np.int64) // grid.size for axis in ("y", "x"))
    vertices, polygons = trace_outlines(rows, columns)
    y_values, x_values = np.minimum(vertices * grid.size, (grid.height, grid.width)).T.tolist()
    points = [f"[{x},{y}]" for x, y in zip(x_values, y_values, strict=True)]
    for rings in polygons:
        yield f"[[{'],['.join(','.join(points[ring]) for ring in rings)}]]"


def _format_tiles(patches: pd.DataFrame, grid: Grid) -> Iterator[str]:
    """Yield the GeoJSON coordinates of each patch, clipped to the scan region."""
    for left, top in zip(patches["x"].tolist(), patches["y"].tolist(), strict=True):
        right = min(left + grid.size, grid.width)
        bottom = min(top + grid.size, grid.height)
        yield f"[[[{left},{top}],[{right},{top}],[{right},{bottom}],[{left},{bottom}],[{left},{top}]]]"
