"""Distinguishing a model's predictions from a person's annotations in GeoJSON.

An exported prediction records its class twice: in its metadata, which survives renaming the object in QuPath, and in
its name, which survives napari's layers and QuPath's "Exclude measurements" option, both of which drop metadata.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import shapely

from thyroscope.slides.annotations.annotation import NAME_SEPARATOR, PREDICTION_PREFIX, Annotation

PREDICTION_KEY = "thyroscope.prediction"
NOVEL_LABEL = "Needs review"
UNREADABLE_LABEL = "Could not be read"
GROUP_LABEL = "Cell group"
"""The class of a cell group that no model has classified."""
_ACCEPTED_NAME = "accepted"

type Properties = Mapping[str, Any]


def mark_predictions(features: Sequence[tuple[Annotation, Properties]]) -> list[Annotation]:
    """Return the annotation of each feature, with `is_prediction` derived from the GeoJSON properties."""
    predicted_labels = _infer_unmarked_predictions(features)
    return [
        _apply_mark(annotation, _get_marked_label(annotation, properties) or predicted_labels.get(index))
        for index, (annotation, properties) in enumerate(features)
    ]


def exclude_predictions(annotations: Sequence[Annotation], path: Path) -> tuple[list[Annotation], list[str]]:
    """Return the annotations that are not predictions, and a warning if `path` had any that are."""
    accepted = [annotation for annotation in annotations if not annotation.is_prediction]
    excluded_count = len(annotations) - len(accepted)
    warning = (
        f"{path}: model predictions are not used as labels ({excluded_count} of {len(annotations)} objects). "
        "To use one, change its class or name it 'Accepted' in QuPath."
    )
    return accepted, [warning] if excluded_count else []


def _get_marked_label(annotation: Annotation, properties: Properties) -> str | None:
    """Return the predicted class that a feature's metadata or name records, or None."""
    return str((properties.get("metadata") or {}).get(PREDICTION_KEY) or "") or annotation.predicted_label


def _apply_mark(annotation: Annotation, predicted_label: str | None) -> Annotation:
    """Return `annotation` with `predicted_label` in its name, unless a person has reclassified or accepted it."""
    if predicted_label is None:
        return annotation
    user_name = annotation.name or ""
    if annotation.predicted_label is not None:
        user_name = user_name.partition(NAME_SEPARATOR)[2]
    name_parts = filter(None, (PREDICTION_PREFIX + predicted_label, user_name))
    marked = replace(annotation, name=NAME_SEPARATOR.join(name_parts))
    if marked.is_prediction and user_name.strip().casefold() != _ACCEPTED_NAME:
        return marked
    return replace(annotation, name=user_name or None)


def _infer_unmarked_predictions(features: Sequence[tuple[Annotation, Properties]]) -> dict[int, str]:
    """Return the predicted class by feature index, for an export that has no marks.

    A predicted tile has `p_<class>` measurements, and a merged region is exactly covered by tiles of one class.
    """
    predicted_labels: dict[int, str] = {}
    tile_indices: dict[tuple[str, int], list[int]] = defaultdict(list)
    region_indices = []
    for index, (annotation, properties) in enumerate(features):
        if not annotation.label or _get_marked_label(annotation, properties):
            continue
        if properties.get("objectType", properties.get("object_type")) != "tile":
            region_indices.append(index)
            continue
        if predicted_label := _infer_tile_label(annotation.label, properties):
            predicted_labels[index] = predicted_label
        # A tile without measurements is a prediction only if it is part of a merged region.
        tile_indices[predicted_label or annotation.label, annotation.plane].append(index)
    has_predicted_tiles = bool(predicted_labels)
    trees = {key: shapely.STRtree([features[i][0].geometry for i in indices]) for key, indices in tile_indices.items()}
    for index in region_indices:
        region = features[index][0]
        if has_predicted_tiles and region.label in (NOVEL_LABEL, UNREADABLE_LABEL):
            predicted_labels[index] = region.label
            continue
        for (label, plane), tree in trees.items():
            covered = tree.query(region.geometry, predicate="covers")
            # A result that was imported twice has every tile twice.
            area = sum({tile.bounds: tile.area for tile in tree.geometries[covered]}.values())
            if plane == region.plane and area and math.isclose(area, region.geometry.area):
                predicted_labels |= dict.fromkeys([index, *(tile_indices[label, plane][i] for i in covered)], label)
    return predicted_labels


def _infer_tile_label(label: str, properties: Properties) -> str | None:
    """Return the class that the model gave a tile now classified as `label`, or None if it has no probabilities."""
    if label in (NOVEL_LABEL, UNREADABLE_LABEL):
        return label
    measurements = properties.get("measurements") or {}
    if isinstance(measurements, list):  # The layout before QuPath 0.4.
        measurements = {measurement["name"]: measurement["value"] for measurement in measurements}
    probabilities = {name[2:]: float(value) for name, value in measurements.items() if name.startswith("p_")}
    # Rounded probabilities can tie, and then the tile's current class is the prediction.
    return max(probabilities, key=lambda name: (probabilities[name], name == label), default=None)
