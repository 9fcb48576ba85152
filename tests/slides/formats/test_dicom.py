"""DICOM transfer syntaxes, fragments, padded levels and sparse frames."""

import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, encaps, uid
from pydicom.pixels.encoders import RLELosslessEncoder

from tests.scanners.dicom import write_instance
from tests.scanners.multi_file import TILE_SIZE, create_dataset, encode_jpeg, split_into_tiles, write_dicom
from tests.synthetic import compute_mean_abs_difference, create_texture
from thyroscope import ThyroscopeError, open_slide

PIXELS = create_texture(150, 200)


def measure_read_error(path, expected=PIXELS):
    with open_slide(path) as slide:
        assert slide.shape == expected.shape[:2]
        return compute_mean_abs_difference(slide.read(0, 0, *slide.shape), expected)


def convert_to_ycbcr(tile):
    return np.asarray(Image.fromarray(tile).convert("YCbCr"))


def encode_422(tile):
    pairs = convert_to_ycbcr(tile).reshape(-1, 6)
    return pairs[:, [0, 3, 1, 2]].tobytes()


def encode_rle(tile):
    layout = {
        "rows": TILE_SIZE,
        "columns": TILE_SIZE,
        "samples_per_pixel": 3,
        "number_of_frames": 1,
        "planar_configuration": 0,
    }
    samples = {"bits_allocated": 8, "bits_stored": 8, "pixel_representation": 0, "photometric_interpretation": "RGB"}
    return RLELosslessEncoder.encode(tile.tobytes(), encoding_plugin="pydicom", **layout, **samples)


encode_j2k = partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True)
encode_lossless_jpeg = partial(imagecodecs.jpeg8_encode, lossless=True, colorspace="RGB", outcolorspace="RGB")
CODECS = {
    "implicit": (uid.ImplicitVRLittleEndian, "RGB", np.ndarray.tobytes, 0),
    "native-ybr": (uid.ExplicitVRLittleEndian, "YBR_FULL", lambda tile: convert_to_ycbcr(tile).tobytes(), 1.5),
    "native-422": (uid.ExplicitVRLittleEndian, "YBR_FULL_422", encode_422, 4),
    "encapsulated": ("1.2.840.10008.1.2.1.98", "RGB", np.ndarray.tobytes, 0),
    "deflate": ("1.2.840.10008.1.2.8.1", "RGB", lambda tile: zlib.compress(tile.tobytes(), wbits=-15), 0),
    "rle": (uid.RLELossless, "RGB", encode_rle, 0),
    "rle-ybr": (uid.RLELossless, "YBR_FULL", lambda tile: encode_rle(convert_to_ycbcr(tile)), 1.5),
    "jpeg-extended": (uid.JPEGExtended12Bit, "YBR_FULL_422", encode_jpeg, 3),
    "jfif-labeled-rgb": (uid.JPEGBaseline8Bit, "RGB", encode_jpeg, 3),
    "jpeg-lossless": (uid.JPEGLosslessSV1, "RGB", encode_lossless_jpeg, 0),
    "jpeg-lossless-ybr": (uid.JPEGLossless, "YBR_FULL", lambda tile: encode_lossless_jpeg(convert_to_ycbcr(tile)), 1.5),
    "jpeg-ls": (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode, 0),
    "jpeg-ls-near": (uid.JPEGLSNearLossless, "RGB", partial(imagecodecs.jpegls_encode, level=2), 2),
    "j2k-rct": (uid.JPEG2000Lossless, "YBR_RCT", encode_j2k, 0),
    "j2k-rct-labeled-ybr": (uid.JPEG2000Lossless, "YBR_FULL", encode_j2k, 0),
    "j2k-ybr": (uid.JPEG2000Lossless, "YBR_FULL", lambda tile: encode_j2k(convert_to_ycbcr(tile), mct=False), 1.5),
    "htj2k": (uid.HTJ2KLossless, "YBR_RCT", partial(imagecodecs.htj2k_encode, reversible=True), 0),
    "jpeg-xl": ("1.2.840.10008.1.2.4.110", "RGB", partial(imagecodecs.jpegxl_encode, lossless=True, effort=1), 0),
    "jpeg-xl-jpeg": (
        "1.2.840.10008.1.2.4.111",
        "YBR_FULL_422",
        lambda tile: imagecodecs.jpegxl_encode_jpeg(encode_jpeg(tile)),
        3,
    ),
}


@pytest.mark.parametrize("name", CODECS)
def test_transfer_syntax_decodes_to_the_written_pixels(tmp_path, name):
    syntax, photometric, encode, tolerance = CODECS[name]
    path = write_instance(tmp_path / "a.dcm", PIXELS, syntax, encode, PhotometricInterpretation=photometric)
    assert measure_read_error(path) <= tolerance


def test_planar_and_inverted_samples_are_converted(tmp_path):
    path = write_instance(
        tmp_path / "a.dcm", PIXELS, encode=lambda tile: tile.transpose(2, 0, 1).tobytes(), PlanarConfiguration=1
    )
    assert measure_read_error(path) == 0
    write_instance(path, 255 - PIXELS[..., :1], PhotometricInterpretation="MONOCHROME1")
    assert measure_read_error(path, PIXELS[..., [0, 0, 0]]) == 0


def test_instance_without_image_type_or_dimension_organization_is_a_full_level(tmp_path):
    dataset = dcmread(path := write_instance(tmp_path / "a.dcm", PIXELS))
    del dataset.ImageType, dataset.DimensionOrganizationType
    dataset.save_as(path)
    assert measure_read_error(path) == 0


@pytest.mark.parametrize("name", ["jfif-labeled-rgb", "jpeg-ls", "j2k-rct", "jpeg-xl"])
@pytest.mark.parametrize(
    "encapsulate",
    [
        partial(encaps.encapsulate, fragments_per_frame=3),
        partial(encaps.encapsulate, fragments_per_frame=3, has_bot=False),
        encaps.encapsulate_extended,
    ],
)
def test_fragments_are_joined_with_any_offset_table(tmp_path, name, encapsulate):
    syntax, _, encode, tolerance = CODECS[name]
    assert (
        measure_read_error(write_instance(tmp_path / "a.dcm", PIXELS, syntax, encode, encapsulate=encapsulate))
        <= tolerance
    )


def test_padded_levels_are_cropped_even_if_their_stored_shapes_are_equal(tmp_path):
    pixels = create_texture(160, 160)
    levels = [np.asarray(Image.fromarray(pixels).reduce(factor)) for factor in (1, 2, 4, 8)]
    write_instance(tmp_path / "0.dcm", pixels)
    for index, level in enumerate(levels[1:], start=1):
        padded = np.pad(level, ((0, -len(level) % TILE_SIZE), (0, -len(level) % TILE_SIZE), (0, 0)))
        write_instance(tmp_path / f"{9 - index}.dcm", padded, mpp=0.5 * 2**index)
    with open_slide(tmp_path) as slide:
        assert slide.planes == 1
        for actual, expected in zip(slide.levels, levels, strict=True):
            assert np.array_equal(actual.compute(), expected)


@pytest.mark.parametrize("mpp", [0.5, 1.25, 1.5])
def test_wrong_spacing_of_an_unpadded_level_does_not_crop_it(tmp_path, mpp):
    write_instance(tmp_path / "0.dcm", PIXELS)
    write_instance(tmp_path / "1.dcm", PIXELS[::2, ::2], mpp=mpp)
    with open_slide(tmp_path) as slide:
        assert [level.shape[:2] for level in slide.levels] == [(150, 200), (75, 100)]


def write_sparse_stack(directory, planes, get_z_offset, x_shift=0):
    """Write shuffled frames, without the tile at row 0, column 1."""
    frames = [
        (z, *index, tile)
        for z, plane in enumerate(planes)
        for index, tile in split_into_tiles(plane).items()
        if index != (0, 1)
    ]
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    dataset = dcmread(path := write_instance(directory / "a.dcm", planes[0], DimensionOrganizationType="TILED_SPARSE"))
    dataset.NumberOfFrames = len(frames)
    dataset.PixelData = b"".join(tile.tobytes() for *_, tile in frames)
    positions = (
        create_dataset(
            RowPositionInTotalImagePixelMatrix=1 + TILE_SIZE * row,
            ColumnPositionInTotalImagePixelMatrix=1 + (TILE_SIZE - x_shift) * column,
            ZOffsetInSlideCoordinateSystem=get_z_offset(z, column),
        )
        for z, row, column, _ in frames
    )
    dataset.PerFrameFunctionalGroupsSequence = [
        create_dataset(PlanePositionSlideSequence=[position]) for position in positions
    ]
    dataset.save_as(path)
    return path


@pytest.mark.parametrize("get_z_offset", [lambda z, column: 6 * z - 2, lambda z, column: z + column / 4])
def test_sparse_z_stack_has_its_planes_in_order(tmp_path, get_z_offset):
    planes = [create_texture(128, 192, seed) for seed in range(3)]
    with open_slide(write_sparse_stack(tmp_path, planes, get_z_offset)) as slide:
        assert slide.planes == 3
        for index, expected in enumerate(planes):
            expected[:TILE_SIZE, TILE_SIZE : 2 * TILE_SIZE] = 255
            assert np.array_equal(slide.read(0, 0, 128, 192, plane=index), expected)


def test_tile_missing_from_a_sparse_reduced_level_is_computed_from_level_0(tmp_path):
    pixels = create_texture(128, 256)
    write_dicom(tmp_path, [pixels], codec="raw", gaps={(0, 1)})
    pixels[:TILE_SIZE, TILE_SIZE : 2 * TILE_SIZE] = 255
    with open_slide(tmp_path) as slide:
        assert (
            compute_mean_abs_difference(slide.read(0, 128, 64, 64, level=1), Image.fromarray(pixels[:, 128:]).reduce(2))
            < 0.5
        )


@pytest.mark.parametrize(
    ("write", "variant"),
    [
        (lambda path: write_instance(path, PIXELS, uid.MPEG2MPML), "MPEG2"),
        (lambda path: write_instance(path, PIXELS, uid.ExplicitVRBigEndian), "Big Endian"),
        (lambda path: write_instance(path, PIXELS[..., :1], PhotometricInterpretation="PALETTE COLOR"), "PALETTE"),
        (lambda path: write_instance(path, PIXELS, PixelRepresentation=1), "signed 8-bit"),
        (lambda path: write_sparse_stack(path.parent, [PIXELS], lambda z, column: 0, x_shift=8), "overlap"),
    ],
)
def test_unsupported_variant_is_named(tmp_path, write, variant):
    with pytest.raises(ThyroscopeError, match=f"unsupported variant.*{variant}"):
        open_slide(write(tmp_path / "a.dcm"))
