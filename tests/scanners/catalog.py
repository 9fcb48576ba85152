"""A writer for each slide format and variant, by file name. All of them write the same image."""

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tests.scanners.hamamatsu import write_vms, write_vmu
from tests.scanners.kfbio import write_kfb
from tests.scanners.multi_file import write_dicom, write_mrxs, write_zarr
from tests.scanners.olympus import CODECS, Stack, write_vsi
from tests.scanners.tiffs import write_bif, write_ndpi, write_philips, write_scn
from tests.scanners.zeiss import write_czi
from tests.synthetic import create_background, create_texture, write_svs, write_tiff

PIXELS = create_texture(448, 640)
PLANAR_PIXELS = np.moveaxis(PIXELS, 2, 0)
PIXELS_16_BIT = PIXELS.astype(np.uint16)
TILED_OPTIONS = {"tile": (128, 128), "photometric": "rgb"}


def create_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


# Each writer stores PIXELS at the path that it receives. Names that start with "lossy" use JPEG compression.
SINGLE_FILE_WRITERS = {
    "lossy.svs": lambda path: write_svs(path, PIXELS, "|MPP = 0.5"),
    "lossy-rgb.svs": lambda path: write_svs(path, PIXELS, "|MPP = 0.5", compressionargs={"outcolorspace": "rgb"}),
    "lossy.ndpi": lambda path: write_ndpi(path, {0: PIXELS}),
    "lossy.scn": lambda path: write_scn(path, {(512, 1024): [PIXELS]}),
    "lossy.bif": lambda path: write_bif(path, PIXELS),
    "lossy-left.bif": lambda path: write_bif(path, PIXELS, ("LEFT", "DOWN"), level_count=2),
    "a.czi": lambda path: write_czi(path, [[PIXELS]]),
    "jpeg-xr.czi": lambda path: write_czi(path, [[PIXELS]], is_compressed=True),
    "12-bit.czi": lambda path: write_czi(path, [[PIXELS_16_BIT * 16]]),
    "lossy.kfb": lambda path: write_kfb(path, PIXELS),
    "a.jp2": lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(PIXELS, codecformat="jp2", reversible=True)),
    "a.tf8": create_tiff_writer(PIXELS, bigtiff=True, **TILED_OPTIONS),
    "lossy-philips.tiff": lambda path: write_philips(path, PIXELS),
    "pyramid.ome.tif": lambda path: write_tiff(path, PIXELS, downsamples=(2, 4)),
    "channels.ome.tif": create_tiff_writer(PLANAR_PIXELS, tile=(64, 64), photometric="minisblack"),
    "tiled.TIF": create_tiff_writer(PIXELS, compression="lzw", **TILED_OPTIONS),
    "big.tif": create_tiff_writer(PIXELS, bigtiff=True, byteorder=">", **TILED_OPTIONS),
    "planar.tif": create_tiff_writer(PLANAR_PIXELS, planarconfig="separate", **TILED_OPTIONS),
    "planar-strip.tif": create_tiff_writer(PLANAR_PIXELS, planarconfig="separate", photometric="rgb"),
    "rgba.tif": create_tiff_writer(np.dstack([PIXELS, create_background(448, 640, 255)[..., 0]]), **TILED_OPTIONS),
    "rgbx.tif": create_tiff_writer(
        np.dstack([PIXELS, create_background(448, 640, 0)[..., 0]]), extrasamples=[0], **TILED_OPTIONS
    ),
    "strips.tif": create_tiff_writer(PIXELS, rowsperstrip=48, compression="zlib", predictor=True),
    "lossy-strips.tif": create_tiff_writer(PIXELS, rowsperstrip=48, compression="jpeg", compressionargs={"level": 95}),
    "one-strip.tif": create_tiff_writer(PIXELS),
    "12-bit.tif": create_tiff_writer(PIXELS_16_BIT * 16, **TILED_OPTIONS),
    "14-bit.ome.tif": create_tiff_writer(PIXELS_16_BIT * 64, byteorder=">"),
    "16-bit.tif": create_tiff_writer(PIXELS_16_BIT * 257, compression="zlib", **TILED_OPTIONS),
    "12-bit.png": lambda path: path.write_bytes(imagecodecs.png_encode(PIXELS_16_BIT * 16)),
    "lossy.jpg": lambda path: Image.fromarray(PIXELS).save(path, quality=98, subsampling=0),
    "field 한글.png": lambda path: Image.fromarray(PIXELS).save(path),
}
WRITERS = SINGLE_FILE_WRITERS | {
    "lossy.mrxs": lambda path: write_mrxs(path, PIXELS),
    "lossy.vms": lambda path: write_vms(path, PIXELS),
    "a.vmu": lambda path: write_vmu(path, PIXELS),
    "lossy-dicom": lambda path: write_dicom(path, [PIXELS]),
    "lossy-sparse-dicom": lambda path: write_dicom(path, [PIXELS], gaps=()),
    "jpeg2000-dicom": lambda path: write_dicom(path, [PIXELS], "{}", "jpeg2000"),
    "raw-dicom": lambda path: write_dicom(path, [PIXELS], "1.2.{}", "raw"),
    "split-dicom": lambda path: write_dicom(path, [PIXELS], codec="raw", split="frames"),
    "0.4.ome.zarr": lambda path: write_zarr(path, [PIXELS], "0.4"),
    "0.5.ome.zarr": lambda path: write_zarr(path, [PIXELS]),
    "12-bit.zarr": lambda path: write_zarr(path, [PIXELS_16_BIT * 16]),
    "12-bit.vsi": lambda path: write_vsi(path, Stack([PIXELS_16_BIT * 16])),
    **{
        f"{'lossy' if codec == 'jpeg' else codec}.vsi": lambda path, codec=codec: write_vsi(
            path, Stack([PIXELS], codec=codec, origin=(-2, -34))
        )
        for codec in CODECS
    },
}
