"""Measure the time to open slides, and the patch read throughput against OpenSlide.

Usage: python -m benchmarks.reading FIELDS [SLIDE...]

FIELDS is a directory of cytology JPEGs, from which a smear is composed. Each SLIDE is included in the open times.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from openslide import OpenSlide

from benchmarks.inputs import write_smear
from tests.scanners.multi_file import write_dicom, write_mrxs, write_zarr
from tests.scanners.olympus import Stack, write_vsi
from tests.scanners.tiffs import write_bif, write_ndpi, write_philips, write_scn
from thyroscope import open_slide
from thyroscope.geometry import Grid

HEIGHT, WIDTH = 8192, 32768
PATCH_SIZE = 256
REPEAT_COUNT = 3
OPEN_SCRIPT = """
import sys, time
start_time = time.perf_counter()
from thyroscope import open_slide
import_end_time = time.perf_counter()
open_slide(sys.argv[1]).read(0, 0, 256, 256)
print(time.perf_counter() - import_end_time, time.perf_counter() - start_time)
"""


def write_slides(directory, field_paths):
    """Write the smear as SVS and VSI, a crop in the other formats and an 8-gigapixel SVS. Return their paths."""
    write_smear(directory / "smear.svs", field_paths, HEIGHT, WIDTH, seed=2)
    pixels = tifffile.imread(directory / "smear.svs")
    jpeg_options = {"compression": "jpeg", "compressionargs": {"level": 80}, "metadata": None}
    tifffile.imwrite(
        directory / "smear-240.svs", pixels, tile=(240, 240), description="Aperio Image Library", **jpeg_options
    )
    write_vsi(
        directory / "smear.vsi",
        Stack([pixels], codec="jpeg", quality=80, tile_size=512, origin=(-1, -34), level_count=5),
    )
    crop = pixels[:4096, :4096]
    write_ndpi(directory / "crop.ndpi", {0: crop})
    write_scn(directory / "crop.scn", {(0, 0): [crop[:2048]]})
    for name, write in {"crop.bif": write_bif, "philips.tiff": write_philips}.items():
        write(directory / name, crop)
    write_mrxs(directory / "crop.mrxs", crop[:896, :1792])
    write_dicom(directory / "dicom", [crop])
    write_zarr(directory / "crop.ome.zarr", [crop[:2048, :2048]])
    tiles = itertools.repeat(bytes(imagecodecs.jpeg8_encode(np.full((240, 240, 3), 240, np.uint8))))
    layout_options = {"shape": (80_000, 100_000, 3), "dtype": "uint8", "tile": (240, 240)}
    tifffile.imwrite(
        directory / "huge.svs", tiles, description="Aperio Image Library", **layout_options, **jpeg_options
    )
    return sorted(path for path in directory.iterdir() if path.suffix or path.name == "dicom")


def measure_open_time(path):
    """Return the median seconds to the first patch in a new process, without and with the imports."""
    timings = [subprocess.check_output([sys.executable, "-c", OPEN_SCRIPT, path]).split() for _ in range(REPEAT_COUNT)]
    return np.median(np.array(timings, float), axis=0)


def read_with_thyroscope(path, origins):
    with open_slide(path) as slide:
        for y, x in origins:
            slide.read(y, x, PATCH_SIZE, PATCH_SIZE)


def read_with_openslide(path, origins):
    with OpenSlide(path) as slide:
        for y, x in origins:
            slide.read_region((x, y), 0, (PATCH_SIZE, PATCH_SIZE))


def measure_throughput(read, path, origins):
    """Return the median patches per second of `read(path, origins)`."""

    def measure_once():
        start_time = time.perf_counter()
        read(path, origins)
        return len(origins) / (time.perf_counter() - start_time)

    return statistics.median(measure_once() for _ in range(REPEAT_COUNT))


def main(field_directory, *extra_slide_paths):
    grid = Grid(HEIGHT, WIDTH, PATCH_SIZE, 4)
    origins_in_bag_order = [
        origin for bag_origin in grid.list_bag_origins() for origin in grid.list_patch_origins(*bag_origin)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for path in [*write_slides(directory, sorted(field_directory.glob("*.jpg"))), *extra_slide_paths]:
            seconds, seconds_with_imports = measure_open_time(path)
            print(f"{path.name}: opens in {seconds:.2f} s, or {seconds_with_imports:.2f} s with imports")
        for order, origins in {"bag by bag": origins_in_bag_order, "row by row": sorted(origins_in_bag_order)}.items():
            for name, svs_name in (("smear.svs",) * 2, ("smear-240.svs",) * 2, ("smear.vsi", "smear.svs")):
                throughput = measure_throughput(read_with_thyroscope, directory / name, origins)
                baseline = measure_throughput(read_with_openslide, directory / svs_name, origins)
                print(
                    f"{name}, {order}: {throughput:.0f} patches/s; "
                    f"OpenSlide on {svs_name}: {baseline:.0f}; speedup {throughput / baseline:.1f}×"
                )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
