"""Parsing and formatting QuPath's GeoJSON."""

import colorsys
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shapely.geometry import mapping, shape

from thyroscope.geometry import Color
from thyroscope.slides.annotations.annotation import TAG_SEPARATOR, Annotation, parse_tags, repair_geometry
from thyroscope.slides.annotations.predictions import PREDICTION_KEY, mark_predictions
from thyroscope.slides.limits import MAX_NESTING_DEPTH

type Json = dict[str, Any]

# The separator between the names of a derived class in QuPath, as in "Tumor: Positive".
_CLASS_SEPARATOR = ": "
_TAGS_KEY = "findings"


def parse_geojson(content: bytes) -> list[Annotation]:
    """Parse a FeatureCollection, a list of features, one feature or a bare geometry."""
    return mark_predictions(list(_iterate_features(json.loads(content), depth=0)))


def _iterate_features(content: Json | list[Json], depth: int) -> Iterator[tuple[Annotation, Json]]:
    """Yield the annotation and properties of each feature in `content`, including child objects."""
    if depth > 2 * MAX_NESTING_DEPTH:  # Each nesting level is a list and an object.
        raise ValueError(f"its objects are nested over {MAX_NESTING_DEPTH} deep")
    if isinstance(content, list) or "features" in content:
        for item in content if isinstance(content, list) else content["features"]:
            yield from _iterate_features(item, depth + 1)
        return
    properties = content.get("properties") or {}
    is_root = "root" in (properties.get("objectType"), properties.get("object_type"))
    if not is_root and (geometry := content.get("geometry", content)) is not None:
        yield _parse_feature(geometry, content.get("nucleusGeometry"), properties), properties
    yield from _iterate_features(properties.get("childObjects") or properties.get("children") or [], depth + 1)


def _parse_feature(geometry: Json, nucleus_geometry: Json | None, properties: Json) -> Annotation:
    classification = properties.get("classification") or {}
    if not isinstance(classification, dict):
        classification = {"names" if isinstance(classification, list) else "name": classification}
    label = str(classification.get("name") or _CLASS_SEPARATOR.join(classification.get("names", []))).strip()
    metadata = properties.get("metadata") or {}
    region = str(metadata.get("region", properties.get("region")))
    return Annotation(
        label=label or None,
        geometry=repair_geometry(shape(geometry)),
        colour=_parse_color(properties) or _parse_color(classification),
        name=str(properties.get("name") or "") or None,
        region=int(region) if region.isdigit() else None,
        plane=int((geometry.get("plane") or {}).get("z", 0)),
        nucleus=repair_geometry(shape(nucleus_geometry)) if nucleus_geometry else None,
        tags=parse_tags(str(metadata.get(_TAGS_KEY) or "")),
    )


def _parse_color(properties: Json) -> Color | None:
    """Return the color of a feature or classification, stored as a packed integer or an RGB list."""
    match properties.get("color", properties.get("colorRGB")):
        case int(packed):
            return packed >> 16 & 255, packed >> 8 & 255, packed & 255
        case [int(red), int(green), int(blue), *_]:
            return red & 255, green & 255, blue & 255
    return None


def format_geojson(annotations: Sequence[Annotation]) -> bytes:
    """Return a FeatureCollection of `annotations`.

    QuPath allows one color per class, so each class gets its most frequent color. Other colors are stored per feature.
    """
    color_counts: dict[str, Counter[Color]] = defaultdict(Counter)
    for annotation in annotations:
        if annotation.label and annotation.colour:
            color_counts[annotation.label][annotation.colour] += 1
    class_colors = {label: counts.most_common(1)[0][0] for label, counts in color_counts.items()}
    return format_feature_collection(
        format_feature(annotation, class_colors.get(annotation.label or "")) for annotation in annotations
    )


def format_feature_collection(features: Iterable[bytes]) -> bytes:
    """Join JSON-encoded `features` into a FeatureCollection."""
    return b"".join(stream_feature_collection(features))


def stream_feature_collection(features: Iterable[bytes]) -> Iterator[bytes]:
    """Yield a FeatureCollection in chunks: its header, one chunk for each of `features`, and its footer."""
    yield b'{"type": "FeatureCollection", "features": ['
    for index, feature in enumerate(features):
        yield b",\n" + feature if index else feature
    yield b"]}"


def format_feature(annotation: Annotation, class_color: Color | None) -> bytes:
    return json.dumps(create_feature(annotation, class_color)).encode()


def create_feature(annotation: Annotation, class_color: Color | None) -> Json:
    """Return the GeoJSON feature of `annotation`, whose class has `class_color` if that is not None."""
    properties: Json = {"objectType": "annotation"}
    if label := annotation.label:
        names = {"names": label.split(_CLASS_SEPARATOR)} if _CLASS_SEPARATOR in label else {"name": label}
        # QuPath rejects a classification that has no color.
        class_color = class_color or annotation.colour or _get_default_color(label)
        properties["classification"] = names | {"color": class_color}
    if annotation.name:
        properties["name"] = annotation.name
    if annotation.colour and annotation.colour != class_color:
        properties["color"] = annotation.colour
    if annotation.region is not None:
        properties["metadata"] = {"region": str(annotation.region)}
    if annotation.tags:
        properties.setdefault("metadata", {})[_TAGS_KEY] = f"{TAG_SEPARATOR} ".join(annotation.tags)
    if annotation.is_prediction:
        properties.setdefault("metadata", {})[PREDICTION_KEY] = annotation.label
    geometry = mapping(annotation.geometry)
    if annotation.plane:
        geometry["plane"] = {"c": -1, "z": annotation.plane, "t": 0}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _get_default_color(label: str) -> Color:
    """Return a saturated color that depends only on `label`."""
    hue = zlib.crc32(label.encode(errors="replace")) / 2**32
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.9, 0.8))
    return red, green, blue
