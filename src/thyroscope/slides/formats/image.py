"""Single JPEG, PNG and JPEG 2000 images. Their DPI is ignored, as it does not give the pixel size."""

import re
from contextlib import ExitStack
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from thyroscope.errors import FileError
from thyroscope.slides.formats.compression import decode_jpeg_2000, get_jpeg_2000_shape
from thyroscope.slides.formats.orientation import ORIENTATION_TAG, orient_tiles
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import MAX_TILE_PIXELS
from thyroscope.slides.protocol import Contents, Region, Tiles

_PNG_DEPTH_OFFSET = 24
# A JPEG frame header whose precision is 12 or 16 bits.
_DEEP_JPEG_HEADER = re.compile(rb"\xff[\xc1\xc2\xc3]\0[\x0b\x11]([\x0c\x10])")


def read_jpeg_or_png(path: Path, resources: ExitStack) -> Contents:
    """Read a JPEG or PNG image as a single tile, with its EXIF orientation applied."""
    try:
        image = Image.open(path, formats=("JPEG", "PNG"))
    except Image.DecompressionBombError as error:
        raise FileError(f"{path} is too large to decode at once. Export it as a tiled OME-TIFF.") from error
    except UnidentifiedImageError as error:
        if match := _DEEP_JPEG_HEADER.search(path.read_bytes()):
            raise create_unsupported_error(path, f"JPEG with {match[1][0]}-bit samples") from error
        raise
    with image:
        orientation = 1
        profile = image.info.get("icc_profile")
        is_png = image.format == "PNG"
        # Pillow keeps only the upper 8 of 16 bits, which leaves 12-bit data black.
        if is_png and (data := path.read_bytes())[_PNG_DEPTH_OFFSET] == 16:
            samples = np.atleast_3d(imagecodecs.png_decode(data))
            orientation = image.getexif().get(ORIENTATION_TAG, 1)
        else:
            oriented = ImageOps.exif_transpose(image)
            samples = np.asarray(oriented.convert("RGBA" if oriented.has_transparency_data else "RGB"))
    shape = samples.shape[0], samples.shape[1]
    tiles = orient_tiles(Tiles(shape=shape, tile_shape=shape, decode=lambda row, column: samples), orientation)
    region = Region([[tiles]], mpp=None, icc_profile=profile)
    return Contents(format="PNG" if is_png else "JPEG", regions=[region], list_files=lambda: [path])


def read_jpeg_2000(path: Path, resources: ExitStack) -> Contents:
    """Read a JPEG 2000 image as a single tile."""
    data = path.read_bytes()
    height, width = get_jpeg_2000_shape(data)
    if height * width > MAX_TILE_PIXELS:
        variant = f"JPEG 2000 of {height} × {width} px, over the limit of {MAX_TILE_PIXELS:,} pixels"
        raise create_unsupported_error(path, variant, "Export it as a tiled OME-TIFF.")
    samples = decode_jpeg_2000(data)
    if samples.dtype not in (np.uint8, np.uint16):
        raise create_unsupported_error(path, f"JPEG 2000 with {samples.dtype} samples")
    shape = samples.shape[0], samples.shape[1]
    region = Region([[Tiles(shape=shape, tile_shape=shape, decode=lambda row, column: samples)]], mpp=None)
    return Contents(format="JPEG 2000", regions=[region], list_files=lambda: [path])
