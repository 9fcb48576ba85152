"""Conversion of ICC profiles to sRGB, and the tiling setting that records it."""

import json
from io import BytesIO
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from tests.batches import list_batches
from tests.scanners.dicom import write_instance
from tests.scanners.multi_file import create_dataset
from tests.scanners.tiffs import write_bif
from tests.synthetic import compute_mean_abs_difference, create_texture
from thyroscope import open_slide
from thyroscope.geometry import Location
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.settings import Settings
from thyroscope.slides.icc import SrgbConverter

PIXELS = create_texture(160, 160)
ADOBE_RGB = imagecodecs.cms_profile("adobergb")


def convert_adobe_rgb(pixels):
    """Apply the gamma and matrices of Adobe RGB (1998) and IEC 61966-2-1."""
    matrix = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]])
    linear = ((pixels / 255) ** (563 / 256) @ matrix.T).clip(0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def write_tiff(path, profile):
    tifffile.imwrite(path, PIXELS, tile=(64, 64), iccprofile=profile)
    return path


WRITERS = {
    "a.tif": lambda path: write_tiff(path, ADOBE_RGB),
    "a.ome.tif": lambda path: write_tiff(path, ADOBE_RGB),
    "a.bif": lambda path: write_bif(path, PIXELS, icc_profile=ADOBE_RGB),
    "left.bif": lambda path: write_bif(path, PIXELS, ("LEFT", "UP"), icc_profile=ADOBE_RGB),
    "a.dcm": lambda path: write_instance(path, PIXELS, OpticalPathSequence=[create_dataset(ICCProfile=ADOBE_RGB)]),
    "a.png": lambda path: Image.fromarray(PIXELS).save(path, icc_profile=ADOBE_RGB),
    "a.jpg": lambda path: Image.fromarray(PIXELS).save(path, icc_profile=ADOBE_RGB, quality=98),
}


@pytest.mark.parametrize("name", WRITERS)
def test_profile_is_applied_by_default(tmp_path, name):
    WRITERS[name](tmp_path / name)
    with open_slide(tmp_path / name) as converted, open_slide(tmp_path / name, convert_to_srgb=False) as unconverted:
        stored = unconverted.read(0, 0, 160, 160)
        assert compute_mean_abs_difference(stored, PIXELS) < 3
        assert compute_mean_abs_difference(converted.read(0, 0, 160, 160), convert_adobe_rgb(stored)) < 0.6
        assert compute_mean_abs_difference(stored, convert_adobe_rgb(stored)) > 3


def test_lookup_table_matches_little_cms_and_keeps_alpha():
    converter = SrgbConverter(ADOBE_RGB)
    rgba = np.random.default_rng(0).integers(0, 256, (64, 64, 4), np.uint8)
    converter.convert_pixels(np.broadcast_to(np.uint8(1), (4097, 4096, 3)))
    expected = ImageCms.profileToProfile(Image.fromarray(rgba), BytesIO(ADOBE_RGB), ImageCms.createProfile("sRGB"))
    assert np.array_equal(converter.convert_pixels(rgba), expected)


def zero_colorants(profile):
    content = bytearray(profile)
    for tag in (b"rXYZ", b"gXYZ", b"bXYZ"):
        offset = int.from_bytes(content[content.index(tag) + 4 :][:4])
        content[offset + 8 : offset + 20] = bytes(12)
    return bytes(content)


@pytest.mark.parametrize(
    ("profile", "status"),
    [
        (imagecodecs.cms_profile("srgb"), "sRGB"),
        (b"not a profile", "invalid"),
        (ADOBE_RGB[:200], "invalid"),
        (zero_colorants(ADOBE_RGB), "invalid"),
        (imagecodecs.cms_profile("xyz"), "invalid"),
        (imagecodecs.cms_profile("gray", gamma=1.0), "invalid"),
    ],
    ids=["sRGB", "text", "truncated", "zeroed", "XYZ", "grayscale"],
)
def test_srgb_or_invalid_profile_leaves_pixels_as_stored(tmp_path, caplog, profile, status):
    with open_slide(write_tiff(tmp_path / "a.tif", profile)) as slide:
        assert np.array_equal(slide.read(0, 0, 160, 160), PIXELS)
        assert slide.describe()["icc_profile"] == status
    assert ("ICC profile that is invalid" in caplog.text) == (status == "invalid")


@pytest.mark.parametrize("is_opened_converted", [False, True])
@pytest.mark.parametrize("convert_to_srgb", [False, True])
def test_tiling_config_overrides_the_color_space_of_the_open_slide(tmp_path, is_opened_converted, convert_to_srgb):
    tiling = TilingConfig(patch_size=160, threshold=Threshold(min_stained=0), convert_to_srgb=convert_to_srgb)
    with open_slide(write_tiff(tmp_path / "a.tif", ADOBE_RGB), convert_to_srgb=is_opened_converted) as slide:
        (batch,) = list_batches(slide, tiling)
    assert compute_mean_abs_difference(batch.pixels[0], convert_adobe_rgb(PIXELS) if convert_to_srgb else PIXELS) < 0.6


@pytest.mark.parametrize("convert_to_srgb", [False, True])
def test_grad_cam_input_follows_the_tiling_of_the_model(tmp_path, monkeypatch, convert_to_srgb):
    from thyroscope.workflows import inspection  # torch is slow to import

    monkeypatch.setattr(inspection, "compute_grad_cams", lambda model, network, patches, labels: patches)
    model = SimpleNamespace(
        manifest=SimpleNamespace(tiling=TilingConfig(patch_size=160, convert_to_srgb=convert_to_srgb)), network=None
    )
    heatmaps = SimpleNamespace(get_class=lambda location: "II")
    with open_slide(write_tiff(tmp_path / "a.tif", ADOBE_RGB)) as slide:
        (progress,) = inspection.grad_cams_job(slide, heatmaps, [Location(0, 0, 0, 0, 160)], model, "cpu")
    assert (
        compute_mean_abs_difference(progress.partial[1], convert_adobe_rgb(PIXELS) if convert_to_srgb else PIXELS) < 0.6
    )


class Manifest(Settings):
    tiling: TilingConfig


def test_stored_tiling_without_convert_to_srgb_is_unconverted_and_round_trips():
    stored = {"patch_size": 256, "bag_side": 4, "mpp": None, "threshold": Threshold().model_dump()}
    manifest = Manifest(tiling=stored)
    assert not manifest.tiling.convert_to_srgb
    assert json.loads(manifest.model_dump_json()) == {"tiling": stored}
    for tiling in (TilingConfig(), TilingConfig(**stored | {"threshold": Threshold()})):
        assert Manifest(**json.loads(Manifest(tiling=tiling).model_dump_json())).tiling.convert_to_srgb
