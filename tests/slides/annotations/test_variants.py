"""HALO and ImageScope variants, archives, and the file names that identify a slide and a scan region."""

import gzip
import json
import math
import zipfile

import numpy as np
import pytest
import tifffile
from shapely import Point

from tests.scanners.olympus import Stack, write_vsi
from tests.synthetic import create_background, write_annotations
from thyroscope import ThyroscopeError, load_annotations, open_slide
from thyroscope.cohorts.paths import PathResolver
from thyroscope.plugin.reader import get_reader, read_annotations
from thyroscope.slides.annotations.placement import load_slide_annotations

GEOJSON = json.dumps(
    {
        "type": "Feature",
        "geometry": {"type": "Point", "coordinates": [3, 4]},
        "properties": {"classification": {"name": "VI"}},
    }
).encode()


def format_halo_region(region_type, vertices, is_negative=False, has_endcaps=False):
    elements = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in vertices)
    attributes = f'Type="{region_type}" HasEndcaps="{has_endcaps:d}" NegativeROA="{is_negative:d}"'
    return f"<Region {attributes}><Vertices>{elements}</Vertices><Comments/></Region>"


def write_halo(path, *regions):
    layer = f'<Annotation Name="VI" LineColor="255"><Regions>{"".join(regions)}</Regions></Annotation>'
    path.write_text(f"<Annotations>{layer}</Annotations>")
    return path


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_geojson(path, content=GEOJSON):
    if path.suffix.lower() == ".zip":
        return write_zip(path, {"export/a.geojson": content, "__MACOSX/._a.geojson": b"\0", "scan.json": b"{}"})
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


def test_halo_region_types(tmp_path):
    path = write_halo(
        tmp_path / "a.annotations",
        format_halo_region("Rectangle", [(100, 80), (0, 0)]),
        format_halo_region("Ellipse", [(10, 10), (50, 30)], is_negative=True),
        format_halo_region("Ellipse", [(200, 0), (260, 20)]),
        format_halo_region("Polygon", [(300, 0), (330, 0), (300, 40), (300, 0)]),
        format_halo_region("Polygon", [(400, 0), (430, 0), (400, 40)], has_endcaps=True),
        format_halo_region("Ruler", [(500, 0), (530, 40)]),
        format_halo_region("Pin", [(600, 7)]),
    )
    annotations = load_annotations(path)
    geometries = [annotation.geometry for annotation in annotations]
    expected_areas = [100 * 80 - math.pi * 20 * 10, math.pi * 30 * 10, 30 * 40 / 2, 0, 0, 0]
    assert [geometry.area for geometry in geometries] == pytest.approx(expected_areas, rel=1e-3)
    assert (geometries[3].length, geometries[4].length, geometries[5]) == (30 + 50, 50, Point(600, 7))
    assert {(annotation.label, annotation.colour) for annotation in annotations} == {("VI", (255, 0, 0))}
    assert PathResolver().find_annotations(tmp_path / "a.svs") == (path,)
    assert get_reader(str(path)) is read_annotations


@pytest.mark.parametrize(
    ("layer_name", "layer_attributes", "text", "region_attributes", "expected"),
    [
        ("", {"Tumor": ""}, "", {}, "Tumor"),
        ("Layer 2", {"Description": "Tumor"}, "", {}, "Tumor"),
        ("", {"Description": "", "Class": "2"}, "", {}, "2"),
        ("", {"Author": "Kim", "VI": "checked"}, "", {}, "VI"),
        ("", {"Description": "VI"}, "2", {}, "VI"),
        ("", {"Description": "VI"}, "large group", {}, "VI"),
        ("", {"Description": "VI"}, "II", {}, "II"),
        ("", {"Description": "first pass"}, "", {"1": "Tumor"}, "Tumor"),
        ("", {}, "", {"1": "6"}, "6"),
        ("", {}, "", {"0": "Benign"}, "Benign"),
        ("", {}, "", {"Benign": ""}, "Benign"),
        ("", {"Description": "", "Positivity": "2"}, "", {"7": "6"}, None),
        ("Tumor", {"Description": "II"}, "", {"1": "II"}, "Tumor"),
    ],
)
def test_imagescope_class_positions(tmp_path, layer_name, layer_attributes, text, region_attributes, expected):
    def format_attributes(attributes):
        elements = "".join(f'<Attribute Name="{name}" Id="0" Value="{value}"/>' for name, value in attributes.items())
        return f"<Attributes>{elements}</Attributes>"

    (tmp_path / "a.xml").write_text(
        f'<Annotations><Annotation Name="{layer_name}">{format_attributes(layer_attributes)}<Regions>'
        '<RegionAttributeHeaders><AttributeHeader Id="1" Name="Description"/><AttributeHeader Id="7" Name="Area"/>'
        f'</RegionAttributeHeaders><Region Type="5" Text="{text}">{format_attributes(region_attributes)}'
        '<Vertices><Vertex X="1" Y="2"/></Vertices></Region></Regions></Annotation></Annotations>'
    )
    assert [annotation.label for annotation in load_annotations(tmp_path / "a.xml")] == [expected]


@pytest.mark.parametrize("suffix", [".geojson.gz", ".geojson.zip", ".ZIP", ".json", ".json.gz", ".gz"])
def test_each_container_is_loaded_found_and_accepted_by_napari(tmp_path, suffix):
    path = write_geojson(tmp_path / f"a.region-1{suffix}")
    (annotation,) = load_annotations(path)
    assert (annotation.label, annotation.geometry, annotation.region) == ("VI", Point(3, 4), 1)
    assert PathResolver().find_annotations(tmp_path / "a.ome.tif") == (path,)
    assert get_reader(str(path)) is read_annotations


def test_other_json_and_archives_are_reported_and_not_used(tmp_path):
    (tmp_path / "a.json").write_text('{"type": "scan"}')
    (tmp_path / "a.svs.gz").write_bytes(gzip.compress(b"II*\0"))
    write_zip(tmp_path / "a.zip", {"a.svs": b"II*\0"})
    resolver = PathResolver()
    assert (resolver.find_annotations(tmp_path / "a.svs"), len(resolver.notes)) == ((), 3)
    assert [get_reader(str(path)) for path in tmp_path.iterdir()] == [None] * 3
    with pytest.raises(ThyroscopeError, match="contains no GeoJSON"):
        load_annotations(tmp_path / "a.zip")


def test_size_limit_applies_to_total_decompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("thyroscope.slides.annotations.containers.MAX_ANNOTATION_BYTES", 10_000)
    members = {f"a.region-{index}.geojson": GEOJSON.ljust(5000) for index in range(2)}
    assert [annotation.region for annotation in load_annotations(write_zip(tmp_path / "a.zip", members))] == [0, 1]
    for path in (
        write_zip(tmp_path / "a.zip", members | {"b.geojson": GEOJSON}),
        write_geojson(tmp_path / "a.geojson.gz", GEOJSON.ljust(10_001)),
    ):
        with pytest.raises(ThyroscopeError, match="limit of 10,000 bytes"):
            load_annotations(path)


@pytest.mark.parametrize("name", ["a.geojson.gz", "a.geojson.zip"])
def test_every_truncation_of_an_archive_is_a_user_error(tmp_path, name):
    content = write_geojson(tmp_path / name).read_bytes()
    for length in range(len(content)):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ThyroscopeError):
            load_annotations(tmp_path / name)


def get_region_index(slide_path, image_name):
    path = write_annotations(slide_path.with_name(f"{slide_path.name} - {image_name}.geojson"), ("VI", Point(3, 4)))
    assert path in PathResolver().find_annotations(slide_path)
    with open_slide(slide_path) as slide:
        return load_slide_annotations(slide, path)[0].region


def test_vsi_series_indices_count_the_overview_and_label(tmp_path):
    path = write_vsi(
        tmp_path / "a.vsi", *(Stack([create_background(64, 64)], name) for name in ("20x", "20x", "40x: oil"))
    )
    image_names = ["20x #2", "20x #3", "40x oil", "Series 2", "Series 3", "Series 4"]
    assert [get_region_index(path, name) for name in image_names] == [0, 1, 2, 0, 1, 2]
    for name in ("Series 0", "Series 5", "20x #4"):
        with pytest.raises(ThyroscopeError, match="scan regions are series 2, 3, 4"):
            get_region_index(path, name)


def test_ome_tiff_series_indices_distinguish_regions_with_equal_names(tmp_path):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path, ome=True) as writer:
        for name in ("label", "scan", "scan"):
            writer.write(np.asarray(create_background(64, 64)), photometric="rgb", metadata={"Name": name})
    assert [get_region_index(path, name) for name in ("Series 1", "Series 2")] == [0, 1]
    with pytest.raises(ThyroscopeError, match="not a scan region"):
        get_region_index(path, "Series 0")
