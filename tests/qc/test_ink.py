import cv2
import numpy as np
import pytest

import thyroscope
from tests.synthetic import BACKGROUND_COLOR, REAL_DATA_DIRECTORY, create_background, needs_real_data, write_tiff
from thyroscope.image_ops import OPENCV_OPS
from thyroscope.qc.ink import flag_ink
from thyroscope.synthetic.smears import draw_smear

PEN_COLORS = {"black": (35, 35, 40), "blue": (30, 75, 175), "green": (25, 130, 95), "red": (200, 45, 60)}


def is_ink(patch, background_color):
    return flag_ink(OPENCV_OPS, patch[None], background_color)[0]


def draw_pen_stroke(pixels, color, seed=0):
    """Return `pixels` with a blurred, uneven stroke over the first 128 columns, plus sensor noise."""
    rng = np.random.default_rng(seed)
    thickness = np.zeros(pixels.shape[:2], np.float32)
    thickness[:, :128] = cv2.resize(rng.uniform(0.85, 1.1, (4, 2)), (128, len(pixels)), interpolation=cv2.INTER_CUBIC)
    transmittance = np.divide(color, BACKGROUND_COLOR) ** cv2.GaussianBlur(thickness, (0, 0), 6)[..., None]
    return np.clip(pixels * transmittance + rng.normal(0, 3, pixels.shape), 0, 255).astype(np.uint8)


def split_into_patches(pixels):
    return [
        pixels[y : y + 256, x : x + 256]
        for y in range(0, len(pixels) - 255, 256)
        for x in range(0, pixels.shape[1] - 255, 256)
    ]


@pytest.mark.parametrize("pen", PEN_COLORS)
def test_pen_stroke_is_detected_as_ink(pen):
    assert all(
        is_ink(draw_pen_stroke(create_background(256, 256), PEN_COLORS[pen], seed), BACKGROUND_COLOR)
        for seed in range(5)
    )


def test_cells_blood_and_violet_colloid_are_not_ink():
    assert not is_ink(draw_pen_stroke(create_background(256, 256), (85, 50, 150)), BACKGROUND_COLOR)
    smear = draw_smear([["I", "II"], ["IV", "VI"]], 0)
    assert not any(is_ink(patch, BACKGROUND_COLOR) for patch in split_into_patches(smear.pixels))


@needs_real_data
def test_real_cytology_has_no_false_positives():
    fields = (cv2.imread(str(file))[..., ::-1].copy() for file in (REAL_DATA_DIRECTORY / "cric").glob("*.jpg"))
    ink_flags = [is_ink(patch, BACKGROUND_COLOR) for field in fields for patch in split_into_patches(field)]
    assert len(ink_flags) > 1000
    assert not any(ink_flags)


def test_ink_is_excluded_unless_overridden_and_dropped_stain_is_counted(tmp_path):
    pixels = draw_pen_stroke(create_background(256, 1024), PEN_COLORS["blue"])
    pixels[100:130, 600:630] = pixels[100:110, 900:910] = 60, 30, 120
    write_tiff(tmp_path / "a.tif", pixels)
    (tmp_path / "cohort.csv").write_text("slide,label\na.tif,II")
    dataset = thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset")
    assert dataset.patches[["x", "ink", "ignored"]].to_numpy().tolist() == [[0, True, True], [512, False, False]]
    assert dataset.slides["stain_dropped"].item() * 256**2 == pytest.approx(10**2, rel=0.5)
    assert "pen ink: 1" in dataset.format_summary()
    (tmp_path / "cohort.answers.csv").write_text("slide,region,y,x,size,answer\na.tif,0,0,0,256,keep")
    assert (
        list(thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset", overwrite=True).patches["label"])
        == ["II"] * 2
    )
