import pandas as pd
import pytest
from shapely import LineString, MultiPoint, Point, box

import thyroscope
from tests.synthetic import create_background, write_annotations, write_tiff
from thyroscope.datasets.labels import flag_bag_training_patches, get_bag_labels


@pytest.fixture
def tile_with_annotations(tmp_path):
    """Return a function that annotates and tiles a slide with a row of four patches, each with a stained square."""
    pixels = create_background(512, 1024)
    for left in range(100, 1024, 256):
        pixels[100:200, left : left + 100] = 90, 40, 140
    write_tiff(tmp_path / "a.tif", pixels)
    (tmp_path / "cohort.csv").write_text("slide,label\na.tif,IV")

    def tile_slide(*annotations):
        write_annotations(tmp_path / "a.geojson", *annotations)
        return thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset").patches

    return tile_slide


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([("II", MultiPoint([(5, 5), (300, 5)])), ("Malignant", Point(9, 9)), ("I", Point(301, 5))], "VI II - -"),
        ([("II", Point(256, 10))], "- II - -"),
        ([("VI", box(10, 10, 14, 14)), ("II", box(0, 0, 512, 256))], "VI II - -"),
        ([("VI", box(170, 0, 376, 256))], "VI - - -"),  # 30% of one patch's stain, 20% of the next patch's
        ([("VI", box(185, 0, 300, 256)), ("VI", box(-9, 0, 115, 256))], "VI - - -"),  # 15% twice
        ([("II", box(0, 0, 768, 256).difference(box(350, 90, 460, 210)))], "II - II -"),
        ([("VI", box(0, 0, 512, 256)), ("Ignore*", box(300, 20, 310, 30))], "VI - - -"),
        ([("Ignore", Point(5, 5)), (None, Point(300, 5))], "- IV IV IV"),
    ],
)
def test_patch_gets_the_most_severe_applicable_label(tile_with_annotations, annotations, expected):
    assert " ".join(tile_with_annotations(*annotations)["label"].fillna("-")) == expected


def test_the_source_of_each_label_is_recorded(tile_with_annotations):
    patches = tile_with_annotations(("Ignore", Point(5, 5)))
    assert patches["label_source"].tolist() == ["annotation", "slide", "slide", "slide"]
    assert patches["ignored"].tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("annotation", "expected_message"), [(("Tumor", Point(5, 5)), "'Tumor'"), (("II", Point(5e3, 5)), "outside")]
)
def test_unknown_class_or_annotation_outside_the_slide_raises(tile_with_annotations, annotation, expected_message):
    with pytest.raises(thyroscope.ThyroscopeError, match=expected_message):
        tile_with_annotations(annotation)


def test_skipped_annotations_are_logged(tile_with_annotations, caplog):
    tile_with_annotations(
        ("II", Point(5, 400)), ("VI", Point(-5, 5)), (None, Point(5, 6)), ("II", LineString([(0, 0), (8, 8)]))
    )
    for expected_message in (
        "skipped annotations that lie on no kept patch (1): 'II' at x 5, y 400",
        "skipped annotations that lie outside the slide (1): 'VI' at x -5, y 5",
        "skipped annotations that have no class (1): an unnamed annotation at x 5, y 6",
        "skipped annotations that are lines (1): 'II' at x 4, y 4",
    ):
        assert expected_message in caplog.text


def test_unlabeled_patches_are_in_a_training_bag_only_if_its_label_equals_the_slide_label():
    patches = pd.DataFrame(
        {
            "slide": "a",
            "bag": [0, 0, 0, 1, 1, 1, 1, 2],
            "label": pd.array(["I", "II", None, "II", "VI", None, None, None], "str"),
            "ignored": [False] * 6 + [True, False],
        }
    )
    slides = pd.DataFrame({"slide": ["a"], "label": ["VI"]})
    classes = ("I", "II", "VI")
    assert get_bag_labels(patches, classes).fillna("-").tolist() == ["II"] * 3 + ["VI"] * 4 + ["-"]
    assert flag_bag_training_patches(patches, slides, classes).tolist() == [1, 1, 0, 1, 1, 1, 0, 0]
