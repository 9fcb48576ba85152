"""Format many GeoJSON features that are marked as predictions, without building a dictionary for each."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from numpy.typing import NDArray

from thyroscope.results.colors import convert_to_rgb
from thyroscope.slides.annotations.annotation import PREDICTION_PREFIX, Annotation
from thyroscope.slides.annotations.geojson import create_feature

_MEASUREMENT_DECIMALS = 6


class FeatureTemplate:
    """The JSON text that all predicted polygons of one QuPath `object_type`, class and focal plane share."""

    def __init__(self, object_type: str, label: str, color: str, plane: int) -> None:
        prototype = Annotation(label, shapely.Polygon(), name=f"{PREDICTION_PREFIX}{label}", plane=plane)
        feature = create_feature(prototype, convert_to_rgb(color))
        geometry = {key: value for key, value in feature["geometry"].items() if key != "coordinates"}
        self._geometry = _format_members(geometry)
        self._properties = _format_members(feature["properties"] | {"objectType": object_type})

    def format_feature(self, coordinates: str, measurements: str | None = None) -> str:
        """Return a feature. `coordinates` is a JSON array of rings, and `measurements` a JSON object."""
        suffix = "" if measurements is None else f',"measurements":{measurements}'
        return (
            f'{{"type":"Feature","geometry":{{{self._geometry},"coordinates":{coordinates}}},'
            f'"properties":{{{self._properties}{suffix}}}}}'
        )


def _format_members(members: dict[str, object]) -> str:
    """Return a JSON object without its braces."""
    return json.dumps(members, separators=(",", ":"))[1:-1]


def format_coordinates(polygons: NDArray[np.object_], decimals: int) -> list[str]:
    """Return the JSON array of rings of each of `polygons`, which must not be empty."""
    _, points, offsets_by_depth = shapely.to_ragged_array(polygons)
    texts = pa.array(points.round(decimals).ravel()).cast(pa.string())
    for offsets in (np.arange(0, points.size + 1, 2), *offsets_by_depth):
        items = pc.binary_join(pa.ListArray.from_arrays(offsets, texts), ",")
        texts = pc.binary_join_element_wise("[", items, "]", "")
    return list(texts.to_pylist())


def format_measurements(table: pd.DataFrame) -> list[str]:
    """Return a JSON object for each row, without the non-finite values, which JSON cannot represent."""
    table = table.astype(float)
    is_finite = np.isfinite(table.to_numpy())
    objects = np.full(len(table), "{}", object)
    pattern_ids = pd.DataFrame(is_finite).groupby(list(range(table.shape[1]))).ngroup().to_numpy()
    for pattern_id in np.unique(pattern_ids):
        indices = np.flatnonzero(pattern_ids == pattern_id)
        if (columns := np.flatnonzero(is_finite[indices[0]])).size:
            rows = table.iloc[indices, columns]
            lines = rows.to_json(orient="records", lines=True, double_precision=_MEASUREMENT_DECIMALS)
            objects[indices] = lines.splitlines()
    return list(objects)
