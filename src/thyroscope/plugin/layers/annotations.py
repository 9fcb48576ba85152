"""Conversion between annotations and napari's Shapes and Points layers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import shapely
from matplotlib.colors import to_rgb
from napari.utils.transforms import Affine, CompositeAffine
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from thyroscope.classes import parse_bethesda_category
from thyroscope.plugin.layers.alignment import PLACEMENT_KEY
from thyroscope.plugin.layers.factory import ANNOTATED_SLIDE_KEY, LayerData
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.results.colors import get_class_colors
from thyroscope.slides.annotations.annotation import (
    TAG_SEPARATOR,
    Annotation,
    parse_tags,
    repair_geometry,
    split_geometry,
)
from thyroscope.slides.slide import Slide

type Vertices = NDArray[np.float64]

POINTS_LAYER_SUFFIX = " points"
_FEATURE_COLUMNS = ["class", "name", "plane", "annotation", "findings"]
_DEFAULT_COLOR = "#009e73"
_EDGE_WIDTH = 6
_POINT_SIZE = 24
_ELLIPSE_VERTEX_COUNT = 128
_COORDINATE_DECIMALS = 2  # As in the files that QuPath writes.


class _Component(NamedTuple):
    """A single polygon, line or point of an annotation."""

    annotation_index: int
    annotation: Annotation
    geometry: BaseGeometry


def create_annotation_layer_data(annotations: Sequence[Annotation], slide: Slide | None, name: str) -> list[LayerData]:
    """Return a Shapes layer and a Points layer for `annotations`, omitting either if it is empty.

    The components of a multi-part geometry have the same value of the `annotation` feature.
    """
    transform = WorldTransform(slide)
    components_by_type: dict[str, list[_Component]] = {"shapes": [], "points": []}
    for index, annotation in enumerate(annotations):
        for geometry in split_geometry(annotation.geometry):
            layer_type = "points" if geometry.geom_type == "Point" else "shapes"
            components_by_type[layer_type].append(_Component(index, annotation, geometry))
    layers: list[LayerData] = []
    for layer_type, components in components_by_type.items():
        if not components:
            continue
        data = [
            transform.to_level_0(0, transform.from_level_0(annotation.region or 0, _get_vertices(geometry)))
            for _, annotation, geometry in components
        ]
        colors = np.array([_get_display_color(component.annotation) for component in components])
        feature_rows = [
            (
                annotation.label or "",
                annotation.name or "",
                annotation.plane,
                index,
                TAG_SEPARATOR.join(annotation.tags),
            )
            for index, annotation, _ in components
        ]
        placement = transform.get_annotation_placement()
        options = placement | {
            "features": pd.DataFrame(feature_rows, columns=_FEATURE_COLUMNS),
            "metadata": {ANNOTATED_SLIDE_KEY: slide} | ({PLACEMENT_KEY: placement} if slide else {}),
            "opacity": 0.9,
        }
        if layer_type == "points":
            options |= {"name": name + POINTS_LAYER_SUFFIX, "face_color": colors, "size": _POINT_SIZE}
            layers.append((np.concatenate(data), options, layer_type))
        else:
            shape_types = ["polygon" if component.geometry.area else "path" for component in components]
            options |= {"name": name, "shape_type": shape_types, "edge_color": colors, "edge_width": _EDGE_WIDTH}
            layers.append((data, options | {"face_color": colors * (1, 1, 1, 0.2)}, layer_type))
    return layers


def _get_vertices(geometry: BaseGeometry) -> Vertices:
    """Return (N, 2) vertices in (y, x). Holes are joined to the exterior by doubled edges, which napari omits."""
    if not isinstance(geometry, shapely.Polygon):
        return shapely.get_coordinates(geometry)[:, ::-1]
    exterior, *holes = (shapely.get_coordinates(ring)[:, ::-1] for ring in shapely.get_rings(geometry))
    if not holes:
        return exterior[:-1]
    return np.concatenate([exterior, *(np.vstack([hole, exterior[:1]]) for hole in holes)])[:-1]


def _get_display_color(annotation: Annotation) -> tuple[float, ...]:
    """Return RGBA in [0, 1]: the annotation's color, or else its Bethesda category's, or else the default."""
    if annotation.colour:
        return (*(value / 255 for value in annotation.colour), 1)
    category = parse_bethesda_category(annotation.label or "")
    return (*to_rgb(get_class_colors([category])[0] if category else _DEFAULT_COLOR), 1)


def extract_annotations(layers: Sequence[LayerData], slide: Slide | None) -> list[Annotation]:
    """Return the annotations in Shapes and Points `layers`, in level-0 pixels of the region where each is displayed."""
    transform = WorldTransform(slide)
    groups: dict[tuple[object, ...], list[Annotation]] = {}
    for layer_index, layer in enumerate(layers):
        for annotation_id, component in _iterate_components(layer, transform):
            properties = replace(component, geometry=shapely.Point())
            key = layer_index, annotation_id, properties, component.geometry.geom_type
            groups.setdefault(key, []).append(component)
    return [annotation for components in groups.values() for annotation in _merge_components(components)]


def _iterate_components(layer: LayerData, transform: WorldTransform) -> Iterator[tuple[object, Annotation]]:
    """Yield each shape or point of `layer`, with an ID that the components of a single annotation have in common."""
    data, options, layer_type = layer
    data_to_physical = CompositeAffine(**{name: options[name] for name in ("scale", "translate", "rotate", "shear")})
    data_to_world = Affine(affine_matrix=options["affine"]).compose(data_to_physical)
    unit_scales = [transform.get_unit_scale(unit) for unit in options["units"][-2:]]
    features = pd.DataFrame(options["features"]).reindex(range(len(data)), columns=_FEATURE_COLUMNS)
    features = features.astype(object).where(features.notna(), None)
    shape_types = options["shape_type"] if layer_type == "shapes" else ["point"] * len(data)
    colors = options["edge_color" if layer_type == "shapes" else "face_color"]
    for index, (label, name, plane, annotation_id, tags) in enumerate(features.itertuples(index=False)):
        vertices = np.atleast_2d(data_to_world(np.atleast_2d(data[index]).astype(float)))
        world_yx = vertices[:, -2:] * unit_scales
        if vertices.shape[1] > 2:
            plane = transform.get_plane(vertices[0])
        region = transform.get_nearest_region(world_yx[:, 1].mean())
        red, green, blue = (round(255 * float(value)) for value in colors[index][:3])
        component = Annotation(
            label=str(label or "").strip() or None,
            geometry=_build_geometry(shape_types[index], transform.to_level_0(region, world_yx)[:, ::-1]),
            colour=(red, green, blue),
            name=str(name or "") or None,
            region=region if transform.region_count > 1 else None,
            plane=int(plane or 0),
            tags=parse_tags(str(tags or "")),
        )
        yield (-1 - index if annotation_id is None else annotation_id), component


def _build_geometry(shape_type: str, vertices: Vertices) -> BaseGeometry:
    """Return the geometry of a napari shape, from its (N, 2) `vertices` in (x, y)."""
    if shape_type == "ellipse":
        # napari stores an ellipse as the corners of its bounding box.
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
        semi_axes = np.array([vertices[1] - vertices[0], vertices[3] - vertices[0]]) / 2
        vertices = vertices.mean(axis=0) + np.column_stack([np.cos(angles), np.sin(angles)]) @ semi_axes
    points = [tuple(vertex) for vertex in vertices.round(_COORDINATE_DECIMALS).tolist()]
    if shape_type == "point":
        return shapely.Point(points[0])
    if shape_type in ("line", "path") or len(set(points)) < 3:
        return shapely.LineString(points)
    if len(set(points)) == len(points):
        return repair_geometry(shapely.Polygon(points))
    # Drop the doubled edges that join holes to the exterior.
    edge_counts = Counter(tuple(sorted(edge)) for edge in pairwise([*points, points[0]]) if edge[0] != edge[1])
    edges = shapely.MultiLineString([edge for edge, count in edge_counts.items() if count % 2])
    return shapely.build_area(shapely.node(edges))


def _merge_components(components: list[Annotation]) -> list[Annotation]:
    """Merge `components` into a single multi-part annotation, unless they overlap.

    Unrelated shapes can have the same ID, because napari copies a new shape's features from the selected shape.
    """
    if len(components) == 1:
        return components
    geometries = [geometry for component in components for geometry in split_geometry(component.geometry)]
    constructors: dict[str, Any] = {"Point": shapely.multipoints, "LineString": shapely.multilinestrings}
    merged = constructors.get(components[0].geometry.geom_type, shapely.multipolygons)(geometries)
    return [replace(components[0], geometry=merged)] if merged.is_valid else components
