"""Olympus VSI: tile grid origins, regions, channels, and missing or damaged files."""

import shutil

import numpy as np
import openreadout
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests.scanners.olympus import CHANNEL_AXIS, Stack, get_ets_path, write_vsi
from tests.synthetic import create_texture
from thyroscope import ThyroscopeError, open_slide

PIXELS = create_texture(150, 200)


@pytest.fixture
def vsi_path(tmp_path):
    return write_vsi(tmp_path / "case 1.vsi", Stack([PIXELS]), Stack([PIXELS], mpp=0.25, codec="jpeg2000"))


@given(st.integers(-70, 200), st.integers(-70, 200))
def test_pixels_match_openreadout_for_any_tile_origin(tmp_path_factory, top, left):
    stack = Stack([PIXELS, PIXELS[::-1].copy()], origin=(top, left), gaps={(0, 0)}, mpp=0.274, codec="jpeg2000")
    path = write_vsi(tmp_path_factory.mktemp("vsi") / "a.vsi", stack)
    with open_slide(path) as slide, openreadout.File(path) as reference:
        assert slide.mpp == pytest.approx(reference.images[2]["physical_size"]["x"])
        for plane in (0, 1):
            assert np.array_equal(slide.read(0, 0, 150, 200, plane=plane), reference.read_plane(2, z=plane))


def test_mpp_is_read_per_region(vsi_path):
    with open_slide(vsi_path) as slide:
        assert [region["mpp"] for region in slide.describe()["regions"]] == pytest.approx([0.5, 0.25])


@pytest.mark.parametrize("name", ["case 1.vsi", "renamed.tif"])
def test_missing_pixel_directory_is_named_instead_of_opening_the_thumbnail(vsi_path, tmp_path, name):
    (tmp_path / "elsewhere").mkdir()
    copied_path = shutil.copy(vsi_path, tmp_path / "elsewhere" / name)
    assert tifffile.imread(copied_path).shape == (4, 4)
    with pytest.raises(ThyroscopeError, match=f"directory _{copied_path.stem}_, which is missing"):
        open_slide(copied_path)


def test_missing_region_is_reported_when_opening_another_region(vsi_path):
    shutil.rmtree(get_ets_path(vsi_path, 1).parent)
    with pytest.raises(ThyroscopeError, match=r"Copy _case 1_/stack10002/frame_t\.ets"):
        open_slide(vsi_path, region=0)


def test_overview_and_label_files_are_optional(vsi_path, tmp_path):
    for stack in ("stack1", "stack2"):
        shutil.rmtree(tmp_path / "_case 1_" / stack)
    with open_slide(vsi_path) as slide:
        assert np.array_equal(slide.levels[0].compute(), PIXELS)


def test_slide_without_scan_regions_is_rejected(tmp_path):
    with pytest.raises(ThyroscopeError, match="no scan of the specimen"):
        open_slide(write_vsi(tmp_path / "a.vsi"))


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.5, 0.999])
def test_error_names_the_truncated_ets_file(vsi_path, kept_fraction):
    content = get_ets_path(vsi_path, 1).read_bytes()
    get_ets_path(vsi_path, 1).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ThyroscopeError, match=r"stack10002.frame_t\.ets is truncated"):
        open_slide(vsi_path)


def test_truncated_vsi_file_is_rejected(vsi_path):
    content = vsi_path.read_bytes()
    for length in range(1, content.rindex("FocusMap".encode("utf-16-le")) - 100, 7):
        vsi_path.write_bytes(content[:length])
        with pytest.raises(ThyroscopeError, match="truncated"):
            open_slide(vsi_path)


def test_jpeg_2000_tile_with_zeroed_end_is_unreadable(vsi_path):
    content = bytearray(get_ets_path(vsi_path, 1).read_bytes())
    end = content.index(b"\xff\xd9\xff\x4f") + 2
    content[end - 1500 : end] = bytes(1500)
    get_ets_path(vsi_path, 1).write_bytes(content)
    with open_slide(vsi_path, region=1) as slide, pytest.raises(ThyroscopeError, match="y 0, x 0"):
        slide.read(0, 0, 8, 8)


def test_channels_are_composited_into_one_plane(tmp_path):
    channels = [16 * PIXELS[..., index].astype(np.uint16) for index in (0, 1)]
    with open_slide(write_vsi(tmp_path / "a.vsi", Stack(channels, axis=CHANNEL_AXIS))) as slide:
        assert slide.planes == 1
        assert np.array_equal(
            slide.levels[0].compute(), np.dstack([0 * PIXELS[..., 0], PIXELS[..., 1], PIXELS[..., 0]])
        )
