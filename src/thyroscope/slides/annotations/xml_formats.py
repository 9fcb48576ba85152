"""Parsing ASAP XML, and the XML schema that Aperio ImageScope and HALO share."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring

import shapely
from shapely import affinity
from shapely.geometry.base import BaseGeometry

from thyroscope.geometry import Color
from thyroscope.slides.annotations.annotation import Annotation, repair_geometry
from thyroscope.slides.annotations.xml_labels import LayerLabels

# Values of a region's Type: ImageScope writes a number and HALO a word.
_RECTANGLE_TYPES = ("1", "rectangle")
_ELLIPSE_TYPES = ("2", "ellipse")
_LINE_TYPES = ("3", "4", "ruler")
_POINT_TYPES = ("5", "pin")


def parse_xml(content: bytes) -> list[Annotation]:
    """Parse `content` by its root element. Raise `ValueError` for an unknown root or entity declarations."""
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise ValueError("XML entities are not allowed")
    root = fromstring(content)
    if root.tag == "ASAP_Annotations":
        return list(_parse_asap(root))
    if root.tag != "Annotations":
        raise ValueError(f"its root element is <{root.tag}>")
    return [annotation for layer in root.findall("Annotation") for annotation in _parse_imagescope_layer(layer)]


def _parse_asap(root: Element) -> Iterator[Annotation]:
    """Yield the annotations of an ASAP document. An annotation's group is its class."""
    group_colors = {group.get("Name"): group.get("Color") for group in root.iterfind("AnnotationGroups/Group")}
    for element in root.iterfind("Annotations/Annotation"):
        vertices = sorted(element.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        points = _parse_points(vertices)
        shape_type = element.get("Type")
        group = element.get("PartOfGroup", "None").strip()
        if shape_type in ("Dot", "PointSet"):
            geometry: BaseGeometry = shapely.Point(*points) if len(points) == 1 else shapely.MultiPoint(points)
        else:
            geometry = _create_outline(points, is_closed=shape_type != "Measurement")
        color = _parse_hex_color(group_colors.get(group) or element.get("Color", ""))
        label = None if group in ("None", "") else group
        yield Annotation(
            label=label, geometry=geometry, colour=color, name=element.get("Name") or None, is_on_canvas=True
        )


def _parse_imagescope_layer(layer: Element) -> Iterator[Annotation]:
    """Yield the annotations of `layer`, with its negative regions subtracted from the others."""
    labels = LayerLabels(layer)
    packed_bgr = int(layer.get("LineColor", 0))
    color = (packed_bgr & 255, packed_bgr >> 8 & 255, packed_bgr >> 16 & 255) if "LineColor" in layer.attrib else None
    shapes = [(element, _parse_imagescope_shape(element)) for element in layer.iterfind("Regions/Region")]
    holes = shapely.STRtree([shape for element, shape in shapes if element.get("NegativeROA") == "1"])
    subtracted_indices = set()
    for element, shape in shapes:
        if element.get("NegativeROA") == "1":
            continue
        # A shape that a hole covers entirely is an island, and is kept.
        overlapping = [index for index in holes.query(shape, "intersects") if not holes.geometries[index].covers(shape)]
        subtracted_indices.update(overlapping)
        geometry = shape.difference(shapely.union_all(holes.geometries[overlapping])) if overlapping else shape
        label, name = labels.get_label_and_name(element)
        yield Annotation(label=label, geometry=geometry, colour=color, name=name)
    for index, hole in enumerate(holes.geometries):
        if index not in subtracted_indices:
            yield Annotation(label=None, geometry=hole, colour=color, name="negative region")


def _parse_imagescope_shape(element: Element) -> BaseGeometry:
    points = _parse_points([*element.iter("Vertex"), *element.iter("V")])
    shape_type = element.get("Type", "").lower()
    if shape_type in _POINT_TYPES and len(points) > 1:
        return shapely.MultiPoint(points)
    if len(points) == 2 and shape_type in (*_RECTANGLE_TYPES, *_ELLIPSE_TYPES):
        # The points are opposite corners of the bounding box.
        box = shapely.MultiPoint(points).envelope
        left, top, right, bottom = box.bounds
        circle = box.centroid.buffer(0.5, quad_segs=32)
        return (
            repair_geometry(affinity.scale(circle, right - left, bottom - top)) if shape_type in _ELLIPSE_TYPES else box
        )
    is_open_path = element.get("HasEndcaps") == "1" and points[:1] != points[-1:]
    return _create_outline(points, is_closed=shape_type not in _LINE_TYPES and not is_open_path)


def _create_outline(points: list[tuple[float, float]], is_closed: bool) -> BaseGeometry:
    """Return a polygon if `is_closed` and there are enough `points`, and otherwise a line or a point."""
    if len(points) < 2:
        return shapely.Point(*points)
    return (
        repair_geometry(shapely.Polygon(points)) if is_closed and len(set(points)) > 2 else shapely.LineString(points)
    )


def _parse_points(vertices: list[Element]) -> list[tuple[float, float]]:
    # These programs write a decimal comma in some locales.
    return [
        (float(vertex.attrib["X"].replace(",", ".")), float(vertex.attrib["Y"].replace(",", ".")))
        for vertex in vertices
    ]


def _parse_hex_color(text: str) -> Color | None:
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return None
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue
