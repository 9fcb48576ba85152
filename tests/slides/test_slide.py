"""Opening a slide and reading its pixels, levels and pixel size."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.synthetic import (
    compute_mean_abs_difference,
    corrupt_tile,
    create_background,
    create_texture,
    write_svs,
    write_tiff,
)
from thyroscope import ThyroscopeError, open_slide

PIXELS = create_texture(500, 700)


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    with open_slide(write_tiff(tmp_path_factory.mktemp("slide") / "a.tif", PIXELS, downsamples=(4,))) as slide:
        yield slide


@given(st.integers(-150, 600), st.integers(-150, 800), st.integers(1, 200), st.integers(1, 200))
def test_read_equals_a_slice_of_the_white_padded_image(pyramid, y, x, height, width):
    padded = np.pad(PIXELS, ((300, 300), (300, 300), (0, 0)), constant_values=255)
    assert np.array_equal(pyramid.read(y, x, height, width), padded[300 + y :, 300 + x :][:height, :width])


def test_read_origin_is_in_level_0_pixels(pyramid):
    expected = PIXELS[200:400, 400:600].reshape(50, 4, 50, 4, 3).mean(axis=(1, 3))
    assert compute_mean_abs_difference(pyramid.read(200, 400, 50, 50, level=1), expected) < 0.5


def test_coarse_level_is_added_to_a_large_slide_without_a_pyramid(tmp_path):
    pixels = create_texture(256, 8192)
    with open_slide(write_tiff(tmp_path / "a.tif", pixels)) as slide:
        assert compute_mean_abs_difference(slide.levels[-1], pixels.reshape(64, 4, 2048, 4, 3).mean(axis=(1, 3))) < 0.5
        assert len(slide.describe()["levels"]) == 1


def test_aperio_ycbcr_jpeg_2000_is_converted_to_rgb(tmp_path):
    ycbcr = np.asarray(Image.fromarray(PIXELS).convert("YCbCr"))
    write_svs(tmp_path / "a.svs", ycbcr, compression=33003, compressionargs={"mct": False, "reversible": True})
    with open_slide(tmp_path / "a.svs") as slide:
        assert compute_mean_abs_difference(slide.read(0, 0, 500, 700), PIXELS) < 1.5


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"resolution": (40000, 40000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (50800, 50800), "resolutionunit": "inch"}, 0.5),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "micron"}}, 0.25),
        (
            {
                "ome": True,
                "metadata": {
                    "PhysicalSizeX": 274,
                    "PhysicalSizeXUnit": "nm",
                    "PhysicalSizeY": 274,
                    "PhysicalSizeYUnit": "nm",
                },
            },
            0.274,
        ),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (40000, 20000), "resolutionunit": "centimeter"}, None),
        ({"ome": True}, None),
        ({}, None),
    ],
)
def test_tiff_mpp_is_correct_or_none(tmp_path, options, mpp):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    with open_slide(tmp_path / "a.tif") as slide, open_slide(tmp_path / "a.tif", mpp=3) as overridden:
        assert (slide.mpp, overridden.mpp) == (pytest.approx(mpp), 3)


@pytest.mark.parametrize(("description", "mpp"), [("|MPP = 0.2527", 0.2527), ("|MPP = 0,499", 0.499), ("", None)])
def test_svs_description_has_mpp_and_levels_but_no_patient_name(tmp_path, description, mpp):
    with open_slide(write_svs(tmp_path / "a.svs", PIXELS, description)) as slide:
        layout = slide.describe()
    assert (layout["mpp"], [level["width"] for level in layout["levels"]], len(layout["regions"])) == (
        mpp,
        [700, 175],
        1,
    )
    assert "Confidential" not in str(layout)


def test_unscanned_tile_is_white(tmp_path):
    tiles = iter([create_background(64, 64, 90), None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(64, 128, 3), dtype="uint8", tile=(64, 64), compression="zlib")
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.read(0, 63, 1, 2)[0, :, 0].tolist() == [90, 255]


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_damaged_tile_error_has_coordinates_and_other_tiles_are_readable(tmp_path, kept_fraction):
    corrupt_tile(write_svs(tmp_path / "a.svs", PIXELS), 4, kept_fraction)
    with open_slide(tmp_path / "a.svs") as slide:
        with pytest.raises(ThyroscopeError, match="y 240, x 240"):
            slide.read(300, 300, 10, 10)
        assert compute_mean_abs_difference(slide.read(0, 0, 240, 700), PIXELS[:240]) < 2


def test_exif_orientation_is_applied_and_transparency_is_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=exif, quality=98, dpi=(72, 72))
    Image.new("RGBA", (8, 8)).save(tmp_path / "b.png")
    with open_slide(tmp_path / "a.jpg") as rotated, open_slide(tmp_path / "b.png") as transparent:
        assert rotated.mpp is None
        assert compute_mean_abs_difference(rotated.levels[0], cv2.rotate(PIXELS, cv2.ROTATE_90_CLOCKWISE)) < 3
        assert transparent.read(0, 0, 8, 8).min() == 255


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("missing.svs", lambda path: None, "no such file"),
        ("empty.svs", lambda path: path.touch(), "is empty"),
        ("text.png", lambda path: path.write_text("hello"), "not an image"),
        ("directory.tif", lambda path: path.mkdir(), "is a directory"),
        ("thumbnail.vsi", lambda path: tifffile.imwrite(path, PIXELS), "describes no images"),
        ("frame_t.ets", lambda path: path.write_text("SIS"), r"Open its \.vsi"),
        ("float.tif", lambda path: tifffile.imwrite(path, PIXELS.astype("f"), photometric="rgb"), "8 to 16 bits"),
        ("pages.tif", lambda path: tifffile.imwrite(path, np.stack([PIXELS] * 2)), "not marked as focal planes"),
    ],
)
def test_unreadable_file_error_has_file_name_and_cause(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ThyroscopeError, match=f"{name}.*{message}"):
        open_slide(tmp_path / name)
