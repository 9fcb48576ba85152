"""Behavior that all slide formats share, on synthetic files."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image

from tests.scanners.catalog import PIXELS, SINGLE_FILE_WRITERS, TILED_OPTIONS, WRITERS, create_tiff_writer
from tests.scanners.kfbio import write_kfb
from tests.scanners.multi_file import write_dicom, write_mrxs, write_zarr
from tests.scanners.olympus import Stack, write_vsi
from tests.scanners.tiffs import write_ndpi, write_scn
from tests.scanners.zeiss import write_czi
from tests.synthetic import compute_mean_abs_difference, create_background, create_texture
from thyroscope import ThyroscopeError, open_slide
from thyroscope.slides.formats.registry import find_slides

SUFFIXES_WITH_MPP = ("svs", "ndpi", "scn", "bif", "philips.tiff", "pyramid.ome.tif", "mrxs", "dicom", "zarr", "vsi")
SUFFIXES_WITH_MPP += ("czi", "kfb", "vms", "vmu")


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    for name, write in WRITERS.items():
        write(directory / name)
    return directory


@pytest.mark.parametrize("name", WRITERS)
def test_pixels_and_mpp_round_trip(slide_directory, name):
    tolerance = 3 if name.startswith("lossy") else 0
    with open_slide(slide_directory / name) as slide:
        assert (slide.shape, slide.planes, len(slide.describe()["regions"])) == ((448, 640), 1, 1)
        assert slide.mpp == (pytest.approx(0.5) if name.endswith(SUFFIXES_WITH_MPP) else None)
        assert isinstance(slide.levels[0], da.Array)
        assert compute_mean_abs_difference(slide.levels[0], PIXELS) <= tolerance
        assert compute_mean_abs_difference(slide.read(201, 333, 247, 300), PIXELS[201:, 333:633]) <= tolerance
        for level in slide.levels[1:]:
            downsample = 640 // level.shape[1]
            assert (
                compute_mean_abs_difference(
                    level,
                    PIXELS.reshape(448 // downsample, downsample, 640 // downsample, downsample, 3).mean(axis=(1, 3)),
                )
                < 9
            )


@pytest.mark.parametrize(
    "name",
    [
        *("lossy.svs", "lossy-rgb.svs", "lossy.ndpi", "lossy.scn", "lossy.bif", "lossy-philips.tiff", "lossy.mrxs"),
        *("tiled.TIF", "pyramid.ome.tif", "lossy-dicom/1.dcm", "jpeg2000-dicom/1", "raw-dicom/1.2.1"),
    ],
)
def test_pixels_match_openslide_within_its_bounds(slide_directory, name):
    with open_slide(slide_directory / name) as slide, OpenSlide(slide_directory / name) as reference:
        origin = [int(reference.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy"]
        assert origin == {"lossy.scn": [1024, 512], "lossy.mrxs": [256, 128]}.get(name, [0, 0])
        assert np.array_equal(
            slide.read(0, 0, 448, 640), np.asarray(reference.read_region(origin, 0, (640, 448)))[..., :3]
        )


def test_find_slides_lists_each_slide_once(slide_directory):
    assert find_slides(slide_directory) == sorted(slide_directory / name for name in WRITERS)


@pytest.mark.parametrize("name", SINGLE_FILE_WRITERS)
@pytest.mark.parametrize("kept_fraction", [0.001, 0.5, 0.98])
def test_truncated_file_is_rejected_on_open(slide_directory, tmp_path, name, kept_fraction):
    content = (slide_directory / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ThyroscopeError, match="truncated"):
        open_slide(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, name) for name in ("lossy.svs", "lossy.ndpi", "lossy.scn", "lossy.bif", "lossy-philips.tiff")),
        ("lossy.mrxs", "lossy/Data0000.dat"),
        ("lossy.vsi", "_lossy_/stack10001/frame_t.ets"),
        ("lossy-dicom", "lossy-dicom/1.dcm"),
        ("lossy-sparse-dicom", "lossy-sparse-dicom/1.dcm"),
    ],
)
def test_corrupt_jpeg_tile_does_not_affect_other_tiles(tmp_path, name, file):
    WRITERS[name](tmp_path / name)
    with open_slide(tmp_path / name) as slide:
        expected = slide.read(0, 0, 448, 640)
        fingerprint = slide.compute_fingerprint()
    content = bytearray((tmp_path / file).read_bytes())
    offset = content.index(b"\xff\xd0" if name.endswith("ndpi") else b"\xff\xda", len(content) // 3) + 40
    # OpenSlide detects only the errors that its decoder raises, such as a missing end marker.
    byte_count = content.index(b"\xff\xd9", offset) + 2 - offset if re.search("bif|mrxs", name) else 100
    content[offset : offset + byte_count] = bytes(byte_count)
    (tmp_path / file).write_bytes(content)

    def check_tile(origin):
        try:
            return np.array_equal(slide.read(*origin, 64, 64), expected[origin[0] :, origin[1] :][:64, :64])
        except ThyroscopeError as error:
            return "the tile at y " in str(error) and "unreadable"

    with open_slide(tmp_path / name) as slide, ThreadPoolExecutor(4) as executor:
        outcomes = list(executor.map(check_tile, [(y, x) for y in range(0, 448, 64) for x in range(0, 640, 64)]))
        assert slide.compute_fingerprint() != fingerprint
    assert set(outcomes) == {True, "unreadable"}
    assert outcomes.count("unreadable") <= 32


def test_zero_run_from_optimized_huffman_tables_is_not_corruption(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif",
        create_background(512, 512),
        tile=(512, 512),
        compression="jpeg",
        compressionargs={"optimize": True},
    )
    assert bytes(500) in (tmp_path / "a.tif").read_bytes()
    with open_slide(tmp_path / "a.tif") as slide:
        assert compute_mean_abs_difference(slide.levels[0], create_background(512, 512)) < 1


GAP = np.s_[64:128, 128:192]
PIXELS_WITH_GAP = PIXELS.copy()
PIXELS_WITH_GAP[GAP] = 0
ALPHA = np.where(PIXELS_WITH_GAP.any(axis=2), 255, 0).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "write", "fill_color"),
    [
        ("a.vsi", lambda path: write_vsi(path, Stack([PIXELS], gaps={(1, 2)})), (240, 235, 230)),
        ("b.vsi", lambda path: write_vsi(path, Stack([PIXELS], gaps={(1, 2)}, codec="raw-bgr")), (240, 235, 230)),
        ("a.mrxs", lambda path: write_mrxs(path, PIXELS, gaps={(1, 2)}), 255),
        ("dicom", lambda path: write_dicom(path, [PIXELS], gaps={(1, 2)}), 255),
        ("a.czi", lambda path: write_czi(path, [[PIXELS]], field_size=64, overlap=0, gaps={(1, 2)}), 255),
        ("a.kfb", lambda path: write_kfb(path, PIXELS, gaps={(1, 2)}), 255),
        ("a.zarr", lambda path: write_zarr(path, [PIXELS_WITH_GAP]), 255),
        ("a.tif", create_tiff_writer(np.dstack([PIXELS_WITH_GAP, ALPHA]), **TILED_OPTIONS), 255),
        ("a.png", lambda path: Image.fromarray(np.dstack([PIXELS_WITH_GAP, ALPHA])).save(path), 255),
    ],
)
def test_unscanned_area_has_the_fill_color(tmp_path, name, write, fill_color):
    write(tmp_path / name)
    expected = PIXELS.copy()
    expected[GAP] = fill_color
    with open_slide(tmp_path / name) as slide:
        assert (slide.read(64, 128, 64, 64) == fill_color).all()
        assert (slide.read(64, 128, 64, 64, fill=(200, 210, 220)) == (200, 210, 220)).all()
        assert compute_mean_abs_difference(slide.levels[0], expected) < 3


PLANES = [create_texture(128, 256, seed) for seed in range(3)]


def write_svs_planes(path):
    options = {"photometric": "rgb", "metadata": None, "description": "Aperio Image Library\nscan"}
    with tifffile.TiffWriter(path) as file:
        for index, plane in enumerate(PLANES):
            file.write(plane, tile=(64, 64), **options)
            if not index:
                file.write(plane[::8, ::8], **options)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.vsi", lambda path: write_vsi(path, Stack(PLANES))),
        ("a.ndpi", lambda path: write_ndpi(path, {0: PLANES[1], -2000: PLANES[0], 2000: PLANES[2]})),
        ("a.scn", lambda path: write_scn(path, {(0, 0): PLANES})),
        ("a.czi", lambda path: write_czi(path, [PLANES])),
        ("a.svs", write_svs_planes),
        ("dicom", lambda path: write_dicom(path, PLANES)),
        ("dicom", lambda path: write_dicom(path, PLANES, split="plane")),
        ("a.zarr", lambda path: write_zarr(path, PLANES)),
        ("a.ome.tif", create_tiff_writer(np.stack(PLANES), metadata={"axes": "ZYXS"}, **TILED_OPTIONS)),
        (
            "b.ome.tif",
            create_tiff_writer(np.stack(PLANES).transpose(3, 0, 1, 2), photometric=1, metadata={"axes": "CZYX"}),
        ),
        (
            "c.ome.tif",
            create_tiff_writer(np.stack(PLANES).transpose(0, 3, 1, 2), photometric=1, metadata={"axes": "ZCYX"}),
        ),
        ("imagej.tif", create_tiff_writer(np.stack(PLANES), imagej=True, metadata={"axes": "ZYXS"})),
        (
            "volume.tif",
            create_tiff_writer(np.stack(PLANES), volumetric=True, tile=(1, 64, 64), metadata=None, photometric="rgb"),
        ),
    ],
)
def test_focal_planes_are_in_z_order(tmp_path, name, write):
    write(tmp_path / name)
    with open_slide(tmp_path / name) as slide:
        assert slide.describe()["planes"] == 3
        for plane, pixels in enumerate(PLANES):
            assert compute_mean_abs_difference(slide.read(0, 0, 128, 256, plane=plane), pixels) < 3
        with pytest.raises(ThyroscopeError, match="planes 0 to 2"):
            slide.read(0, 0, 1, 1, plane=3)


def write_ome_regions(path):
    with tifffile.TiffWriter(path) as file:
        for name, pixels in (("label image", PIXELS), ("a", PLANES[0]), ("x.vsi - Overview", PIXELS), ("b", PLANES[1])):
            file.write(pixels, photometric="rgb", metadata={"Name": name})


def write_zarr_regions(path):
    for index, pixels in enumerate((PLANES[0], PIXELS, PLANES[1])):
        write_zarr(path / str(index), [pixels], "0.4")
    (path / ".zgroup").write_text('{"zarr_format": 2}')
    (path / "OME").mkdir()
    (path / "OME" / ".zgroup").write_text('{"zarr_format": 2}')
    (path / "OME" / "METADATA.ome.xml").write_text('<OME><Image/><Image Name="macro image"/><Image/></OME>')


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.vsi", lambda path: write_vsi(path, Stack(PLANES[:1]), Stack(PLANES[1:2]))),
        ("a.scn", lambda path: write_scn(path, {(900, 0): PLANES[:1], (0, 900): PLANES[1:2]})),
        ("a.czi", lambda path: write_czi(path, [PLANES[:1], PLANES[1:2]])),
        ("a.ome.tif", write_ome_regions),
        ("a.zarr", write_zarr_regions),
    ],
)
def test_regions_exclude_associated_images_and_keep_file_order(tmp_path, name, write):
    write(tmp_path / name)
    for region in (0, 1):
        with open_slide(tmp_path / name, region=region) as slide:
            assert compute_mean_abs_difference(slide.levels[0], PLANES[region]) < 3
    with pytest.raises(ThyroscopeError, match="no region 2: its region count is 2"):
        open_slide(tmp_path / name, region=2)


@pytest.mark.parametrize("name", ["lossy.vsi", "lossy.mrxs", "lossy-dicom", "0.5.ome.zarr"])
def test_copy_of_multi_file_slide_has_the_same_fingerprint(slide_directory, tmp_path, name):
    for entry in (name, "_lossy_", "lossy"):
        (shutil.copytree if (slide_directory / entry).is_dir() else shutil.copy)(
            slide_directory / entry, tmp_path / entry
        )
    with open_slide(slide_directory / name) as original, open_slide(tmp_path / name) as copy:
        assert original.compute_fingerprint().content == copy.compute_fingerprint().content
