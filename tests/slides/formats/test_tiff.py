"""Orientations, series layouts, empty data and vendor variants of TIFF-based slides."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image, ImageOps

from tests.batches import list_batches
from tests.scanners.tiffs import write_bif, write_philips, write_scn
from tests.synthetic import compute_mean_abs_difference, create_background, create_texture, write_svs
from thyroscope import ThyroscopeError, open_slide
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.slides.formats.metadata import is_specimen

PIXELS = create_texture(200, 296)
TILED_OPTIONS = {"tile": (64, 64), "photometric": "rgb", "metadata": None}


def downsample_image(pixels, factor):
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def orient_with_pillow(pixels, orientation):
    image = Image.fromarray(pixels)
    image.getexif()[274] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("layout", [{"tile": (48, 64)}, {"rowsperstrip": 48, "compression": "zlib"}, {}])
def test_orientation_is_applied_to_every_level(tmp_path, orientation, layout):
    levels = [PIXELS, downsample_image(PIXELS, 2)]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(levels[0], extratags=[(274, "H", 1, orientation, False)], metadata=None, **layout)
        writer.write(levels[1], subfiletype=1, metadata=None, **layout)
    with open_slide(tmp_path / "a.tif") as slide:
        for index, stored in enumerate(levels):
            expected = orient_with_pillow(stored, orientation)
            assert slide.stored_levels[0][index].shape == expected.shape[:2]
            assert np.array_equal(slide.read(0, 0, *expected.shape[:2], level=index), expected)


def write_series(path, series):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for pixels, mpp in series:
            metadata = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            writer.write(pixels, **TILED_OPTIONS | {"metadata": metadata})
    return path


def get_level_widths(path):
    with open_slide(path) as slide:
        return [[level["width"] for level in region["levels"]] for region in slide.describe()["regions"]]


@pytest.mark.parametrize("get_mpp", [lambda factor: factor / 2, lambda factor: 0.5, lambda factor: None])
@pytest.mark.parametrize("order", [range(6), (0, 3, 4, 1, 5, 2)])
def test_flattened_pyramids_of_equal_shape_become_two_regions(tmp_path, get_mpp, order):
    regions = PIXELS, create_texture(200, 296, seed=5)
    series = [(downsample_image(pixels, factor), get_mpp(factor)) for pixels in regions for factor in (1, 2, 4)]
    path = write_series(tmp_path / "a.ome.tif", [series[index] for index in order])
    assert get_level_widths(path) == [[296, 148, 74]] * 2
    with open_slide(path, region=1) as slide:
        assert np.array_equal(slide.read(0, 0, 50, 74, level=2), series[5][0])


@pytest.mark.parametrize("mpp", [0.5, 1.0, None])
def test_separate_scan_with_the_shape_of_a_level_stays_a_region(tmp_path, mpp):
    path = write_series(tmp_path / "a.ome.tif", [(PIXELS, 0.5), (create_texture(100, 148, seed=5), mpp)])
    assert get_level_widths(path) == [[296], [148]]


def test_associated_images_are_identified_by_name():
    associated_names = ["macro mask image", "Label_Image", "a.czi #3 label image", "a.scn [macro]", "SlidePreview"]
    associated_names += ["a.vsi - Sample Mask", "focus map", "Thumbnail 2", "overview image #1", "a.svs_macro"]
    specimen_names = [
        "",
        "20x_BF_01",
        "label-free scan",
        "macrofollicular",
        "a.ndpi #2",
        "label.svs",
        "macro.vsi - 40x",
    ]
    assert [name for name in associated_names + specimen_names if is_specimen(name)] == specimen_names


def clear_tiles(path, page_index, tile_indices):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("TileOffsets", "TileByteCounts"):
            tag = tiff.pages[page_index].tags[name]
            tag.overwrite([0 if index in tile_indices else value for index, value in enumerate(tag.value)])


def test_empty_tiles_of_reduced_levels_are_computed_and_unscanned_areas_stay_unscanned(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for factor in (1, 2, 4):
            writer.write(
                downsample_image(PIXELS, factor), compression="zlib", subfiletype=int(factor > 1), **TILED_OPTIONS
            )
    for page_index, tile_indices in enumerate([{1}, {0, 2, 5}, {0, 1}]):
        clear_tiles(path, page_index, tile_indices)
    expected = PIXELS.copy()
    expected[:64, 64:128] = 10, 20, 30
    with open_slide(path) as slide:
        for level in (1, 2):
            actual = slide.read(0, 0, 200 >> level, 296 >> level, level, fill=(10, 20, 30))
            assert np.abs(actual.astype(int) - downsample_image(expected, 2**level)).max() <= 1


def test_empty_tile_of_a_reduced_philips_level_is_computed(tmp_path):
    pixels = create_texture(256, 256)
    clear_tiles(write_philips(tmp_path / "a.tiff", pixels), 1, {0})
    with open_slide(tmp_path / "a.tiff") as slide:
        assert compute_mean_abs_difference(slide.read(0, 0, 64, 64, level=1), downsample_image(pixels, 2)[:64, :64]) < 3


@pytest.mark.parametrize("empty_plane", range(3))
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16), np.uint16(257)])
def test_empty_plane_does_not_affect_bit_depth_background_or_plane_selection(tmp_path, empty_plane, scale):
    planes = np.stack([create_background(100, 100, 230)] * 3)
    planes[empty_plane] = 0
    tifffile.imwrite(tmp_path / "a.ome.tif", planes * scale, **TILED_OPTIONS | {"metadata": {"axes": "ZYXS"}})
    with open_slide(tmp_path / "a.ome.tif") as slide:
        tiler = SlideTiler(slide, TilingConfig(patch_size=64))
        (batch,) = list_batches(slide, tiler.tiling)
    assert tiler.background_color == (230, 230, 230)
    assert not batch.stained.any()


@pytest.mark.parametrize("directions", [("LEFT", "UP"), ("RIGHT", "DOWN"), ("LEFT", "DOWN")])
def test_bif_joint_directions_match_openslide_on_right_and_up(tmp_path, directions):
    pixels = create_texture(304, 400)
    reference_path = write_bif(tmp_path / "reference.bif", pixels, level_count=3)
    with (
        open_slide(write_bif(tmp_path / "a.bif", pixels, directions, 3)) as slide,
        OpenSlide(reference_path) as reference,
    ):
        assert len(slide.stored_levels[0]) == 3
        for level, size in enumerate(reference.level_dimensions):
            assert slide.stored_levels[0][level].shape == size[::-1]
            expected = np.asarray(reference.read_region((0, 0), level, size))[..., :3]
            assert np.array_equal(slide.read(0, 0, *size[::-1], level), expected)


def test_scn_macro_that_is_smaller_than_the_collection_is_not_a_region(tmp_path):
    path = write_scn(tmp_path / "a.scn", {(512, 512): [PIXELS]})
    path.write_bytes(path.read_bytes().replace(b'<collection sizeX="2048000"', b'<collection sizeX="4096000"'))
    assert get_level_widths(path) == [[296, 148]]


@pytest.mark.parametrize(
    "description",
    ["Motic V1.0.0 296x200|AppMag = 40|MPP = 0.26", "KFBIO\r\nscan|MPP=0,26|Date = 1", "Aperio Leica|MPP = 2.6e-1"],
)
@pytest.mark.parametrize("layout", [TILED_OPTIONS, {"metadata": None}])
def test_aperio_pixel_size_is_read_under_any_header(tmp_path, description, layout):
    tifffile.imwrite(tmp_path / "a.svs", PIXELS, description=description, **layout)
    with open_slide(tmp_path / "a.svs") as slide:
        assert slide.mpp == 0.26


def test_qptiff_pyramid_is_selected_over_a_larger_macro_image(tmp_path):
    options = TILED_OPTIONS | {"software": "PerkinElmer-QPI", "resolution": (2e4, 2e4), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as writer:
        for pixels in (PIXELS, PIXELS[::8, ::8], PIXELS[::2, ::2], create_background(400, 400)):
            writer.write(pixels, description="<PerkinElmer-QPI-ImageDescription/>", **options)
    assert get_level_widths(tmp_path / "a.qptiff") == [[296, 148]]


def test_avs_pages_of_equal_shape_are_focal_planes(tmp_path):
    planes = PIXELS, create_texture(200, 296, seed=5)
    with tifffile.TiffWriter(tmp_path / "a.avs") as writer:
        for pixels in (
            *planes,
            *(plane[::2, ::2] for plane in planes),
            create_background(30, 30),
            create_background(40, 90),
        ):
            writer.write(pixels, extratags=[(65000, "s", 0, "<Argos.Scan.Metadata/>", False)], **TILED_OPTIONS)
    with open_slide(tmp_path / "a.avs") as slide:
        assert np.array_equal(slide.read(0, 0, 100, 148, level=1, plane=1), planes[1][::2, ::2])


def write_unknown_compression(path):
    with tifffile.TiffFile(write_svs(path, PIXELS), mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)


@pytest.mark.parametrize(
    ("name", "write", "variant"),
    [
        ("a.svs", write_unknown_compression, "compression JBIG"),
        ("a.tif", lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path), "SEPARATED"),
        ("a.bif", lambda path: write_bif(path, PIXELS, ("DIAGONAL", "UP")), "DIAGONAL"),
        ("a.ndpis", lambda path: path.write_text("[NanoZoomer Digital Pathology Image Set]"), "NDPIS"),
        ("a.jpg", lambda path: path.write_bytes(imagecodecs.jpeg8_encode(PIXELS.astype("u2"), bitspersample=12)), "12"),
    ],
)
def test_unsupported_variant_is_named(tmp_path, name, write, variant):
    write(tmp_path / name)
    with pytest.raises(ThyroscopeError, match=f"unsupported variant.*{variant}"):
        open_slide(tmp_path / name)
