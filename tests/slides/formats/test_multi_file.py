"""Missing, duplicated and truncated files in MRXS, DICOM and OME-Zarr slides."""

import shutil

import numpy as np
import pytest
import zarr

from tests.scanners.multi_file import write_dicom, write_mrxs, write_zarr
from tests.synthetic import create_texture
from thyroscope import ThyroscopeError, open_slide
from thyroscope.slides.formats.registry import find_slides

PIXELS = create_texture(192, 256, 1)
OTHER_PIXELS = create_texture(192, 256, 2)


@pytest.mark.parametrize("missing_file", ["Slidedat.ini", "Index.dat", "Data0000.dat"])
def test_mrxs_error_names_the_missing_file(tmp_path, missing_file):
    path = write_mrxs(tmp_path / "a.mrxs", PIXELS)
    (tmp_path / "a" / missing_file).unlink()
    with pytest.raises(ThyroscopeError, match=f"needs .*{missing_file}"):
        open_slide(path)


def test_dicom_series_in_one_directory_open_separately_from_any_file(tmp_path):
    for name, pixels in (("a{}.dcm", PIXELS), ("b{}.DCM", OTHER_PIXELS)):
        write_dicom(tmp_path, [pixels], name, "raw")
    (tmp_path / "README").write_text("not DICOM")
    assert find_slides(tmp_path) == [tmp_path / "a0.dcm", tmp_path / "b0.DCM"]
    for name, pixels in (("a0.dcm", PIXELS), ("a2.dcm", PIXELS), ("b1.DCM", OTHER_PIXELS)):
        with open_slide(tmp_path / name) as slide:
            assert np.array_equal(slide.levels[0].compute(), pixels)
            assert "Confidential" not in str(slide.describe())
    with pytest.raises(ThyroscopeError, match="directory of 2 DICOM slides"):
        open_slide(tmp_path)


def test_duplicate_dicom_file_is_not_a_focal_plane(tmp_path):
    write_dicom(tmp_path, [PIXELS])
    shutil.copy(tmp_path / "1.dcm", tmp_path / "1 - Copy.dcm")
    with open_slide(tmp_path) as slide:
        assert slide.planes == 1


@pytest.mark.parametrize("codec", ["jpeg", "raw"])
@pytest.mark.parametrize("length", [0, 200, 500, 700, 5000, -10])
def test_dicom_with_truncated_level_0_is_rejected(tmp_path, codec, length):
    write_dicom(tmp_path, [PIXELS], codec=codec)
    (tmp_path / "1.dcm").write_bytes((tmp_path / "1.dcm").read_bytes()[:length])
    with pytest.raises(ThyroscopeError, match="truncated"):
        open_slide(tmp_path)


@pytest.mark.parametrize(
    ("split", "missing_indices", "message"),
    [("frames", "1", "part of a level"), (None, "12", "only the slide's label")],
)
def test_dicom_with_missing_files_is_rejected(tmp_path, split, missing_indices, message):
    write_dicom(tmp_path, [PIXELS], split=split)
    for index in missing_indices:
        (tmp_path / f"{index}.dcm").unlink()
    with pytest.raises(ThyroscopeError, match=message):
        open_slide(tmp_path)


def test_zarr_scale_without_unit_has_no_mpp(tmp_path):
    with open_slide(write_zarr(tmp_path / "a.zarr", [PIXELS], unit=None)) as slide:
        assert slide.mpp is None


def test_zarr_fingerprint_depends_on_pixels(tmp_path):
    paths = write_zarr(tmp_path / "a.zarr", [PIXELS]), write_zarr(tmp_path / "b.zarr", [OTHER_PIXELS])
    with open_slide(paths[0]) as first, open_slide(paths[1]) as second:
        assert first.compute_fingerprint().content != second.compute_fingerprint().content


def test_unknown_zarr_codec_is_named_as_unsupported(tmp_path):
    for file in write_zarr(tmp_path / "a.zarr", [PIXELS]).glob("s*/zarr.json"):
        file.write_text(file.read_text().replace('"zstd"', '"future-codec"'))
    with pytest.raises(ThyroscopeError, match=r"unsupported variant.*future-codec"):
        open_slide(tmp_path / "a.zarr")


def test_zarr_array_without_multiscales_is_rejected(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=PIXELS)
    with pytest.raises(ThyroscopeError, match="not an OME-Zarr image"):
        open_slide(tmp_path / "a.zarr")
