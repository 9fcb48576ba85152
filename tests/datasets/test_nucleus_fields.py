"""Which annotations become fields and nuclei. The slides have 0.5 µm pixels."""

import json

import numpy as np
import pytest
import shapely

import thyroscope
from tests.synthetic import create_background, write_tiff
from thyroscope import Annotation
from thyroscope.datasets.field_images import read_field_image
from thyroscope.datasets.nucleus_fields import NucleusField, extract_fields
from thyroscope.slides.annotations.placement import assign_regions

FIELD = shapely.box(20, 20, 120, 100)


@pytest.fixture
def extract(tmp_path):
    def extract_from(*annotations, width=256):
        path = write_tiff(tmp_path / "slide.tif", create_background(128, width))
        with thyroscope.open_slide(path) as slide:
            return extract_fields(assign_regions(annotations, slide, path), slide)

    return extract_from


def list_centers(field):
    return [tuple(np.round(nucleus.centroid.coords[0])) for nucleus in field.nuclei]


def test_points_and_small_polygons_of_any_class_are_nuclei(extract):
    (field,), warnings = extract(
        Annotation("field", FIELD),
        Annotation("NUCLEUS", shapely.Point(30, 30).buffer(8)),
        Annotation(None, shapely.MultiPoint([(50, 50), (70, 50)])),
        Annotation("VI", shapely.box(89, 59, 91, 61)),
        Annotation("VI", shapely.box(20, 20, 110, 90)),
        Annotation("Cell group", shapely.box(40, 40, 90, 90), name="Predicted: Cell group"),
        Annotation("Nucleus", shapely.Point(40, 80).buffer(8), name="Predicted: Nucleus"),
        Annotation("Nucleus", shapely.Point(200, 50)),
    )
    assert list_centers(field) == [(30, 30), (50, 50), (70, 50), (90, 60), (40, 80)]
    assert [nucleus.geom_type for nucleus in field.nuclei] == ["Polygon", "Point", "Point", "Point", "Polygon"]
    assert [warning.partition(".tif: ")[2] for warning in warnings] == [
        "objects over 40 µm across are not taken as nuclei (1).",
        "nuclei outside every field are not used (1).",
    ]


def test_qupath_cell_contributes_its_nucleus(extract, tmp_path):
    nucleus = shapely.box(40, 40, 56, 56)
    cell = {"type": "Feature", "geometry": FIELD.__geo_interface__, "nucleusGeometry": nucleus.__geo_interface__}
    (path := tmp_path / "cells.geojson").write_text(json.dumps([cell | {"properties": {"objectType": "cell"}}]))
    (field,), _ = extract(*thyroscope.load_annotations(path))
    assert field == NucleusField(0, 0, field.geometry, (nucleus,))
    assert field.geometry.equals(shapely.box(0, 0, 256, 128))


def test_ignore_region_and_its_nuclei_are_cut_out_of_the_field(extract):
    points = Annotation(None, shapely.MultiPoint([(30, 30), (110, 30)]))
    (field,), _ = extract(Annotation("Field", FIELD), Annotation("Ignore", shapely.box(100, 0, 200, 128)), points)
    assert (field.geometry.equals(shapely.box(20, 20, 100, 100)), list_centers(field)) == (True, [(30, 30)])


@pytest.mark.parametrize("annotations", [[], [Annotation("Field", FIELD)]])
def test_field_may_have_no_nuclei(extract, annotations):
    (field,), warnings = extract(*annotations)
    assert (field.nuclei, warnings) == ((), [])


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Annotation("VI", FIELD), "its annotations mark no nuclei"),
        (Annotation("Nucleus", shapely.Point(9, 9), name="Predicted: Nucleus"), "its nuclei are predictions"),
    ],
)
def test_image_with_only_class_regions_or_predictions_is_not_a_field(extract, annotation, cause):
    fields, (warning,) = extract(annotation)
    assert (fields, cause in warning) == ([], True)


def test_unconfirmed_field_does_not_train(extract):
    assert extract(Annotation("Unconfirmed field", FIELD), Annotation(None, shapely.Point(50, 50))) == ([], [])


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Annotation(None, shapely.Point(50, 50)), "too large to be one field"),
        (Annotation("Field", shapely.Point(50, 50)), "covers no area"),
        (Annotation("Field", shapely.box(0, 500, 100, 600)), "covers no area"),
        (Annotation("Field", FIELD, plane=1), "covers no area"),
        (Annotation("Field", shapely.box(0, 0, 10, 10)), "is 5 µm across"),
        (Annotation("Field", shapely.box(0, 0, 4200, 100)), "is 2100 µm across"),
    ],
)
def test_large_slide_needs_a_valid_field(extract, annotation, message):
    with pytest.raises(thyroscope.ThyroscopeError, match=message):
        extract(annotation, width=4200)


def test_field_image_is_resampled_with_its_geometries(tmp_path):
    pixels = create_background(600, 800)
    pixels[396:404, 496:504] = 0
    field = NucleusField(0, 0, shapely.box(400, 300, 800, 500), (shapely.Point(500, 400),))
    with thyroscope.open_slide(write_tiff(tmp_path / "slide.tif", pixels, 0.25)) as slide:
        image = read_field_image(slide, field)
    # The margin of 32 pixels is missing at the slide's right edge.
    assert (image.pixels.shape, image.geometry.bounds) == ((164, 232, 3), (32, 32, 232, 132))
    assert np.argwhere(image.pixels[..., 0] < 100).mean(axis=0) + 0.5 == pytest.approx((82, 82))
    assert image.nuclei == (shapely.Point(82, 82),)
    assert image.to_level_0(image.nuclei[0]) == shapely.Point(500, 400)
