"""Loading and saving GeoJSON, ImageScope and ASAP annotations."""

import json
import math
from dataclasses import replace

import pytest
from shapely import MultiPoint, Point, box

from thyroscope import Annotation, ThyroscopeError, load_annotations, save_annotations

SQUARE_WITH_HOLE = {
    "type": "Polygon",
    "coordinates": [[[0, 0], [20, 0], [20, 10], [0, 10], [0, 0]], [[1, 1], [3, 1], [3, 3], [1, 3], [1, 1]]],
}
FEATURE = {"type": "Feature", "geometry": SQUARE_WITH_HOLE, "properties": {"classification": {"name": "Benign"}}}


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ({"type": "FeatureCollection", "features": [FEATURE]}, "Benign"),
        ([FEATURE], "Benign"),
        (FEATURE | {"properties": {"classification": {"names": ["A", "B"]}}}, "A: B"),
        (FEATURE | {"properties": None}, None),
        ({"type": "Feature", "geometry": None, "properties": {"childObjects": [FEATURE]}}, "Benign"),
        (FEATURE | {"properties": {"object_type": "root", "childObjects": [FEATURE]}}, "Benign"),
        (SQUARE_WITH_HOLE, None),
    ],
)
def test_each_geojson_layout_loads_label_and_xy_geometry(tmp_path, content, label):
    (tmp_path / "a.geojson").write_text(json.dumps(content), encoding="utf-8-sig")
    (annotation,) = load_annotations(tmp_path / "a.geojson")
    assert (annotation.label, annotation.geometry.area, annotation.geometry.bounds) == (label, 196, (0, 0, 20, 10))


def test_self_intersecting_polygon_keeps_both_parts(tmp_path):
    bow_tie = {"type": "Polygon", "coordinates": [[[0, 0], [2, 2], [2, 0], [0, 2], [0, 0]]]}
    (tmp_path / "a.geojson").write_text(json.dumps(bow_tie))
    assert load_annotations(tmp_path / "a.geojson")[0].geometry.area == 2


@pytest.mark.parametrize("text", ["", "[1]", '{"a": 1}', '{"type": "Polygon"}', json.dumps(FEATURE)[:-20]])
def test_invalid_geojson_is_rejected(tmp_path, text):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(ThyroscopeError, match="not GeoJSON"):
        load_annotations(tmp_path / "a.geojson")


@pytest.mark.parametrize(
    ("properties", "color"),
    [
        ({"classification": {"name": "A", "color": [200, 0, 128]}}, (200, 0, 128)),
        ({"classification": {"name": "A", "colorRGB": 0xFFC80080 - 2**32}}, (200, 0, 128)),
        ({"classification": {"name": "A", "color": [1, 2, 3]}, "color": [0, 0, 0]}, (0, 0, 0)),
        ({}, None),
    ],
)
def test_feature_color_overrides_class_color(tmp_path, properties, color):
    (tmp_path / "a.geojson").write_text(json.dumps(FEATURE | {"properties": properties}))
    assert load_annotations(tmp_path / "a.geojson")[0].colour == color


def format_imagescope_region(vertices, **attributes):
    elements = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in vertices)
    attribute_text = " ".join(f'{key}="{value}"' for key, value in attributes.items())
    return f"<Region {attribute_text}><Vertices>{elements}</Vertices></Region>"


def test_imagescope_layers_are_classes_and_negative_regions_are_holes(tmp_path):
    def create_square(start, end):
        return [(start, start), (end, start), (end, end), (start, end)]

    tumor_regions = [
        format_imagescope_region(create_square(0, 100), Type=0, Text="first"),
        format_imagescope_region(create_square(20, 60), Type=1, NegativeROA=1),
        format_imagescope_region(create_square(30, 40), Type=0),
        format_imagescope_region(create_square(500, 510), Type=0, NegativeROA=1),
    ]
    unnamed_regions = [
        format_imagescope_region([(200, 100), ("300,0", 140)], Type=2, Text="Benign"),
        format_imagescope_region([(0, 0), (30, 40)], Type=4),
        format_imagescope_region([(7, 8)], Type=5, Text="VI"),
    ]
    (tmp_path / "a.XML").write_text(
        f'<Annotations><Annotation Name="Tumor" LineColor="{0x8040FF}"><Regions>{"".join(tumor_regions)}</Regions>'
        f'</Annotation><Annotation Name=""><Regions>{"".join(unnamed_regions)}</Regions></Annotation></Annotations>'
    )
    annotations = load_annotations(tmp_path / "a.XML")
    assert [annotation.label for annotation in annotations] == ["Tumor", "Tumor", None, "Benign", None, "VI"]
    expected_areas = [100**2 - 40**2, 100, 100, math.pi * 50 * 20, 0, 0]
    assert [annotation.geometry.area for annotation in annotations] == pytest.approx(expected_areas, rel=1e-3)
    assert (annotations[0].name, annotations[0].colour) == ("first", (0xFF, 0x40, 0x80))
    assert (annotations[3].geometry.bounds, annotations[5].geometry) == ((200, 100, 300, 140), Point(7, 8))


def test_asap_groups_are_classes(tmp_path):
    def format_annotation(shape_type, group, *points):
        elements = "".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, x, y in points)
        attribute_text = f'Type="{shape_type}" PartOfGroup="{group}" Color="#F4FA58"'
        return f"<Annotation {attribute_text}><Coordinates>{elements}</Coordinates></Annotation>"

    shapes = [
        format_annotation("Polygon", "유두암", (0, 0, 0), (2, "10,5", 4), (1, 10.5, 0), (3, 0, 4)),
        format_annotation("PointSet", "None", (0, 1, 2), (1, 3, 4), (2, 9, 0)),
        format_annotation("Dot", "유두암", (0, 5, 6)),
    ]
    groups = '<AnnotationGroups><Group Name="유두암" Color="#00ff10"/></AnnotationGroups>'
    xml = f"<ASAP_Annotations><Annotations>{''.join(shapes)}</Annotations>{groups}</ASAP_Annotations>"
    (tmp_path / "a.xml").write_text(xml, "utf-8")
    polygon, points, dot = load_annotations(tmp_path / "a.xml")
    assert (polygon.label, polygon.colour, polygon.geometry.equals(box(0, 0, 10.5, 4))) == (
        "유두암",
        (0, 255, 16),
        True,
    )
    assert (points.label, points.colour) == (None, (0xF4, 0xFA, 0x58))
    assert (points.geometry, dot.geometry) == (MultiPoint([(1, 2), (3, 4), (9, 0)]), Point(5, 6))


@pytest.mark.parametrize("text", ["", "<ScanInfo/>", "<Annotations><Annotation>"])
def test_invalid_xml_is_rejected(tmp_path, text):
    (tmp_path / "a.xml").write_text(text)
    with pytest.raises(ThyroscopeError, match="not ImageScope, HALO or ASAP"):
        load_annotations(tmp_path / "a.xml")


def test_saved_geojson_has_qupath_keys(tmp_path):
    red = (255, 0, 0)
    blue = (0, 0, 255)
    annotations = [
        Annotation("VI", Point(1, 2), blue, name="recolored", plane=3),
        *[Annotation("VI", Point(3, 4), red)] * 2,
        Annotation("VI: grooves", box(0, 0, 9, 9).difference(box(1, 1, 2, 2))),
    ]
    (path,) = save_annotations(annotations, tmp_path / "a.geojson")
    recolored, regular, _, derived = json.loads(path.read_text())["features"]
    class_properties = {"objectType": "annotation", "classification": {"name": "VI", "color": [255, 0, 0]}}
    assert (regular["properties"], recolored["properties"]) == (
        class_properties,
        class_properties | {"name": "recolored", "color": [0, 0, 255]},
    )
    assert recolored["geometry"] == {"type": "Point", "coordinates": [1, 2], "plane": {"c": -1, "z": 3, "t": 0}}
    classification = derived["properties"]["classification"]
    assert classification["names"] == ["VI", "grooves"]
    # QuPath's PathClassTypeAdapter reads a classification only if it has a color.
    assert [value in range(256) for value in classification["color"]] == [True] * 3
    assert load_annotations(path) == [*annotations[:3], replace(annotations[3], colour=tuple(classification["color"]))]


def test_regions_are_saved_separately_and_replacing_requires_overwrite(tmp_path):
    first, second, moved = (
        Annotation("II", Point(x, 0), (0, 0, 255), region=region) for x, region in ((1, 0), (2, 1), (3, 0))
    )
    files = save_annotations([first, second], tmp_path / "a [1].geojson")
    assert [file.name for file in files] == ["a [1].region-0.geojson", "a [1].region-1.geojson"]
    with pytest.raises(ThyroscopeError, match="already exists"):
        save_annotations([moved], tmp_path / "a [1].geojson")
    assert [load_annotations(file) for file in files] == [[first], [second]]
    save_annotations([moved], tmp_path / "a [1].geojson", overwrite=True)
    assert [load_annotations(file) for file in files] == [[moved], []]
