"""Files from real scanners and from QuPath, compared with reference values."""

import numpy as np
import pytest
import tifffile
from openslide import OpenSlide

from tests.synthetic import REAL_DATA_DIRECTORY, compute_mean_abs_difference, needs_real_data, write_tiff
from thyroscope import ThyroscopeError, load_annotations, open_slide
from thyroscope.preprocessing.background import check_brightfield

pytestmark = needs_real_data
SLIDE_DIRECTORY = REAL_DATA_DIRECTORY / "slides"


@pytest.mark.parametrize(
    ("name", "shape", "mpp"),
    [
        ("cmu-1.svs", (2967, 2220), 0.499),
        ("cmu-1-dicom/1.dcm", (2967, 2220), 0.499),
        ("no-mpp.svs", (3567, 4443), None),
        ("fluorescence.ndpi", (4864, 3968), 0.228),
        ("bounds.scn", (1024, 1024), 0.5),
        ("pyramid.ome.tif", (1024, 1024), 0.5),
    ],
)
def test_level_0_matches_openslide(name, shape, mpp):
    with open_slide(SLIDE_DIRECTORY / name) as slide, OpenSlide(SLIDE_DIRECTORY / name) as reference:
        assert (slide.shape, slide.mpp) == (shape, pytest.approx(mpp, abs=5e-4))
        origin = (1000, 500) if name == "bounds.scn" else (0, 0)
        assert np.array_equal(
            slide.levels[0].compute(), np.asarray(reference.read_region(origin, 0, shape[::-1]))[..., :3]
        )


@pytest.mark.parametrize(
    ("name", "region", "origin", "shape", "mpp"),
    [
        ("cmu-1-dicom", 0, (768, 768), (2967, 2220), 0.499),
        ("72-dpi.jpg", 0, (0, 0), (1024, 1024), None),
        ("pyramid.ome.tif", 0, (0, 0), (1024, 1024), 0.5),
        ("missing-tile.tif", 0, (0, 0), (1024, 1024), 0.5),
        ("bounds.scn", 0, (0, 0), (1024, 1024), 0.5),
        ("shifted.vsi", 0, (1023, 990), (12757, 12758), 0.1716),
        ("shifted.vsi", 1, (1024, 1024), (12757, 12151), 0.1716),
        ("sparse-jpeg2000.vsi", 0, (1024, 1024), (12757, 12758), 0.1716),
        ("sparse-jpeg2000.vsi", 1, (1024, 1024), (12757, 12151), 0.1716),
    ],
)
def test_same_crop_matches_across_formats(name, region, origin, shape, mpp):
    crop = tifffile.imread(SLIDE_DIRECTORY / "cmu-1.svs")[768:1792, 768:1792]
    if name == "missing-tile.tif":
        crop[:256, 256:512] = 255
    with open_slide(SLIDE_DIRECTORY / name, region=region) as slide:
        assert (slide.shape, slide.mpp) == (shape, pytest.approx(mpp, abs=1e-4))
        assert compute_mean_abs_difference(slide.read(*origin, 1024, 1024), crop) < 6
        if name.endswith(".vsi"):
            assert len(slide.describe()["regions"]) == 2
            assert (slide.read(12000, 100, 64, 64) == (240, 235, 230)).all()


def test_fluorescence_is_detected_from_tag_and_from_pixels(tmp_path):
    with open_slide(SLIDE_DIRECTORY / "fluorescence.ndpi") as slide:
        with pytest.raises(ThyroscopeError, match="not brightfield: it is a fluorescence"):
            check_brightfield(slide)
        untagged = write_tiff(tmp_path / "a.tif", slide.levels[2].compute())
    with open_slide(untagged) as slide, pytest.raises(ThyroscopeError, match="not brightfield: it is dark"):
        check_brightfield(slide)


@pytest.mark.parametrize(
    ("name", "count", "area"),
    [
        ("qupath-0.5", 3, 168_998),
        ("ellipses-and-points", 5, 511_115),
        ("all-shapes", 7, 282_777),
        ("bare-list", 1, 2_434),
        ("hole", 1, 96),
    ],
)
def test_qupath_export_has_expected_count_and_area(name, count, area):
    annotations = load_annotations(REAL_DATA_DIRECTORY / "annotations" / f"{name}.geojson")
    assert (len(annotations), sum(annotation.geometry.area for annotation in annotations)) == (
        count,
        pytest.approx(area, abs=1),
    )
