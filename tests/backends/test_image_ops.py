"""The tensor operations that a GPU runs, compared with OpenCV's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.qc.test_ink import PEN_COLORS, draw_pen_stroke
from tests.synthetic import BACKGROUND_COLOR, create_background
from thyroscope.backends.image_ops import TORCH_OPS
from thyroscope.image_ops import OPENCV_OPS
from thyroscope.preprocessing.threshold import StainLevels, Threshold, flag_stained_pixels
from thyroscope.qc.ink import flag_ink
from thyroscope.synthetic.smears import draw_smear

seeds, sizes = st.integers(0, 2**32 - 1), st.integers(17, 70)


def create_images(seed, size, *channels):
    return np.random.default_rng(seed).integers(256, size=(2, size, size, *channels), dtype=np.uint8)


def call_both(name, images, *arguments):
    actual = getattr(TORCH_OPS, name)(torch.from_numpy(images), *arguments)
    return actual.numpy(), getattr(OPENCV_OPS, name)(images, *arguments)


@given(seeds, sizes)
@pytest.mark.parametrize(
    ("name", "channels", "arguments"),
    [
        ("convert_to_gray", [3], []),
        ("blur", [], [5]),
        ("blur", [3], [9]),
        ("dilate", [], [3]),
        ("dilate", [], [33]),
        ("multiply", [], [0.88]),
        ("multiply", [], [255 / 239]),
    ],
)
def test_integer_operations_equal_opencv(name, channels, arguments, seed, size):
    np.testing.assert_array_equal(*call_both(name, create_images(seed, size, *channels), *arguments), strict=True)


@given(seeds, sizes)
def test_opening_and_counting_equal_opencv(seed, size):
    masks = create_images(seed, size) > 2
    np.testing.assert_array_equal(*call_both("open_masks", masks, 11), strict=True)
    np.testing.assert_array_equal(*call_both("count_pixels", masks), strict=True)


@given(seeds, sizes)
def test_float_operations_match_opencv(seed, size):
    images = create_images(seed, size)
    np.testing.assert_allclose(*call_both("measure_gradient_energy", images), rtol=1e-5)
    np.testing.assert_allclose(*call_both("blur", images.astype(np.float32), 3), rtol=1e-5)
    actual, expected = call_both("resize", create_images(seed, 4 * size, 3), size)
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_threshold_and_ink_are_the_same_with_tensors(recipe):
    shading = np.linspace(0.5, 1, 256)[:, None, None] * create_background(256, 256)
    strokes = [draw_pen_stroke(create_background(256, 256), color) for color in PEN_COLORS.values()]
    patches = np.stack([draw_smear([["VI"]], 0, square_size=256).pixels, shading.astype(np.uint8), *strokes])
    levels = Threshold.from_recipe(recipe).compute_levels(BACKGROUND_COLOR)
    tensor, tensor_levels = torch.from_numpy(patches), StainLevels(*torch.tensor(levels).float())
    masks = flag_stained_pixels(OPENCV_OPS, patches, levels)
    assert masks[0].any()
    np.testing.assert_array_equal(flag_stained_pixels(TORCH_OPS, tensor, tensor_levels), masks)
    assert flag_ink(TORCH_OPS, tensor, tensor_levels.background_color).tolist() == [False, False] + [True] * 4
