"""Reading many rectangles into one buffer, where tiles that coincide with them are decoded in place."""

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests.synthetic import corrupt_tile, create_texture, write_tiff
from thyroscope import open_slide
from thyroscope.slides.formats.shared_file import SharedFile

FILL = (1, 2, 3)
ORIGINS = np.array([(y, x) for y in (0, 64, 128) for x in (0, 64, 128, 192)])


def write_jpeg_tiff(directory):
    return write_tiff(directory / "a.tif", create_texture(200, 300), compression="jpeg")


def read_squares(slide, origins, decoded_tiles):
    outputs = np.zeros((len(origins), 64, 64, 3), np.uint8)
    return outputs, slide.read_batch(list(outputs), 0, np.array(origins), (64, 64), FILL, decoded_tiles)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_jpeg_tiff(tmp_path_factory.mktemp("slide"))


coordinates = st.integers(-1, 4).map(lambda index: 64 * index) | st.integers(-64, 256)


@given(st.lists(st.tuples(coordinates, coordinates), min_size=1, max_size=12))
def test_any_squares_equal_tifffile(path, origins):
    padded = np.full((400, 400, 3), FILL, np.uint8)
    padded[64:264, 64:364] = tifffile.imread(path)
    with open_slide(path) as slide:
        outputs, errors = read_squares(slide, origins, {})
    assert not errors
    np.testing.assert_array_equal(outputs, [padded[y + 64 : y + 128, x + 64 : x + 128] for y, x in origins])


def test_adjacent_tiles_are_read_in_one_call_and_reused(path, monkeypatch):
    read, offsets = SharedFile.read, []
    with open_slide(path) as slide:
        monkeypatch.setattr(
            SharedFile, "read", lambda file, offset, size: offsets.append(offset) or read(file, offset, size)
        )
        outputs, _ = read_squares(slide, ORIGINS, decoded_tiles := {})
        (straddling,), _ = read_squares(slide, [(32, 32)], decoded_tiles)
    assert len(offsets) == 1
    np.testing.assert_array_equal(straddling[:32, :32], outputs[0, 32:, 32:])


@pytest.mark.parametrize("keep_fraction", [0, 0.5, 0.9])
def test_damaged_tile_fails_alone(path, tmp_path, keep_fraction):
    corrupt_tile(damaged_path := write_jpeg_tiff(tmp_path), 1, keep_fraction)
    with open_slide(path) as slide, open_slide(damaged_path) as damaged_slide:
        (expected, _), (actual, errors) = (read_squares(item, ORIGINS, {}) for item in (slide, damaged_slide))
    assert list(errors) == [1]
    np.testing.assert_array_equal(np.delete(actual, 1, axis=0), np.delete(expected, 1, axis=0))
