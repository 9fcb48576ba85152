"""Writers of Hamamatsu VMS and VMU slides at 0.5 µm."""

import struct

import numpy as np
from PIL import Image

from tests.scanners.tiffs import BLACK_IMAGE, downsample_by_2

_COLUMN_WIDTH = 32


def _write_ini(path, section, pixels, entries):
    entries |= {"PhysicalWidth": 500 * pixels.shape[1], "PhysicalHeight": 500 * pixels.shape[0], "SourceLens": 20}
    path.write_text("".join([f"[{section}]\n", *(f"{key}={value}\n" for key, value in entries.items())]))


def write_vms(path, pixels):
    """Write `pixels` as two JPEG files side by side, with a map and a macro image."""
    left, right = np.hsplit(pixels, 2)
    images = {"ImageFile": left, "ImageFile(1,0)": right, "MapFile": downsample_by_2(pixels), "MacroImage": BLACK_IMAGE}
    names = {key: f"{path.stem}-part-{index}.jpg" for index, key in enumerate(images)}
    for key, image in images.items():
        Image.fromarray(image).save(path.with_name(names[key]), quality=97, subsampling=0, restart_marker_blocks=8)
    _write_ini(
        path, "Virtual Microscope Specimen", pixels, {"NoLayers": 1, "NoJpegColumns": 2, "NoJpegRows": 1} | names
    )


def write_vmu(path, pixels):
    """Write `pixels` as 12-bit NGR files, which store one narrow column after another."""
    images = {"ImageFile": pixels, "MapFile": downsample_by_2(pixels)}
    names = {key: f"{path.stem}-part-{index}.ngr" for index, key in enumerate(images)}
    for key, image in images.items():
        height, width = image.shape[:2]
        columns = np.stack(np.hsplit(image, width // _COLUMN_WIDTH)).astype("<u2") << 4
        header = struct.pack("<2s2xiii8xi", b"GN", width, height, _COLUMN_WIDTH, 28)
        path.with_name(names[key]).write_bytes(header + columns.tobytes())
    entries = {"NoLayers": 1, "BitsPerPixel": 36, "PixelOrder": "RGB"} | names
    _write_ini(path, "Uncompressed Virtual Microscope Specimen", pixels, entries)
