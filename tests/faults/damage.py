"""Seeded file fuzzing. `python -m tests.faults.damage ROUNDS` corrupts every format ROUNDS times."""

import faulthandler
import json
import logging
import random
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

import thyroscope
from tests.scanners.catalog import WRITERS
from tests.synthetic import write_annotations
from thyroscope.cohorts.aliases import Aliases
from thyroscope.cohorts.cohort import load_cohort
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.tiler import SlideTiler

MAX_CPU_SECONDS = 5
HANG_TIMEOUT_SECONDS = 60
MAX_MEMORY_BYTES = 4 * 2**30
_BOUNDARY_VALUES = [b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\0\0\1\0", b"\1\0\0\0"]
_JSON_TOKENS = [b"null", b"[]", b"{}", b"-1", b"1e999", b"NaN", b"9" * 30, b'""', b"true", b"[[]]"]
_VERTICES = '<Vertex X="1" Y="2"/><Vertex X="30" Y="2"/><Vertex X="9" Y="40"/>'
_TABLE = pd.DataFrame({"slide": ["a.tif", "b.tif"], "patient": "P", "label": "II", "mpp": 0.5, "fold": 1})
OTHER_WRITERS = {
    "a.geojson": lambda path: write_annotations(path, ("VI", shapely.box(1, 2, 30, 40)), (None, shapely.Point(5, 6))),
    "imagescope.xml": lambda path: path.write_text(
        '<Annotations><Annotation Name="VI" LineColor="255"><Regions>'
        f'<Region Type="0">{_VERTICES}</Region><Region Type="0" NegativeROA="1">{_VERTICES}</Region>'
        '<Region Type="2"><Vertex X="1" Y="2"/><Vertex X="8" Y="9"/></Region></Regions></Annotation></Annotations>'
    ),
    "asap.xml": lambda path: path.write_text(
        '<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="VI" Color="#ff0000">'
        + _VERTICES.replace("Vertex", 'Coordinate Order="1"')
        + "</Annotation></Annotations></ASAP_Annotations>"
    ),
    "cohort.csv": lambda path: _TABLE.to_csv(path, index=False),
    "cohort.xlsx": lambda path: _TABLE.to_excel(path, index=False),
}


def corrupt_bytes(content, rng):
    """Return `content` with random mutations, mostly near either end, where headers and offset tables are."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 3, 10])):
        max_offset = min(len(data), rng.choice([64, 512, 2048, len(data)]))
        offset = rng.choice([rng.randrange(max_offset), len(data) - 1 - rng.randrange(max_offset)])
        mutation = rng.randrange(6)
        if mutation == 0:
            data[offset] ^= 1 << rng.randrange(8)
        elif mutation == 1:
            data[offset : offset + 4] = rng.choice(_BOUNDARY_VALUES)
        elif mutation == 2:
            data[offset : offset + 512] = bytes(len(data[offset : offset + 512]))
        elif mutation == 3:
            data[offset] = rng.randrange(256)
        elif mutation == 4 and (digits := [index for index, byte in enumerate(data[:4096]) if 48 <= byte <= 57]):
            offset = rng.choice(digits)
            data[offset : offset + 1] = rng.choice(_JSON_TOKENS)
        elif rng.random() < 0.3:
            del data[offset + 1 :]
    return bytes(data)


def load_file(path):
    if path.suffix in (".geojson", ".xml"):
        thyroscope.save_annotations(thyroscope.load_annotations(path), path.with_name("out.json"), overwrite=True)
    elif path.suffix in (".csv", ".xlsx"):
        load_cohort(path, ("II", "VI"), Aliases({}))
    else:
        with thyroscope.open_slide(path) as slide:
            json.dumps(slide.describe())
            slide.compute_fingerprint()
            for region in slide.each_region():
                for level in range(len(region.stored_levels[0])):
                    assert region.read(0, 0, 448, 640, level).shape == (448, 640, 3)
            tiler = SlideTiler(slide, TilingConfig())
            plan = next(tiler.plan_batches(tiler.iterate_origins(), 1))
            pixels = np.empty((len(plan.locations), plan.region.planes, 256, 256, 3), np.uint8)
            tiler.read_patches(pixels, plan.region, plan.locations[:, 2:4], {})


def fuzz_format(name, directory, round_count):
    """Corrupt and load a file of format `name` `round_count` times.

    Returns:
        The descriptions of unexpected failures, and the number of rounds that raised a `ThyroscopeError`.
    """
    directory.mkdir()
    (WRITERS | OTHER_WRITERS)[name](directory / name)
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    failures = []
    rejected_count = 0
    # Oversample Zarr metadata files, which the chunks far outnumber.
    files += [file for file in files if file.name.startswith((".z", "zarr."))] * 5
    for slide_name in ("a.tif", "b.tif"):
        (directory / slide_name).touch()
    for seed in range(round_count):
        rng = random.Random(f"{name} {seed}")
        content = (file := rng.choice(files)).read_bytes()
        file.write_bytes(corrupt_bytes(content, rng))
        start_time = time.process_time()
        try:
            load_file(directory / name)
        except thyroscope.ThyroscopeError:
            rejected_count += 1
        except Exception as error:
            failures.append(f"{name}, seed {seed}: {error!r:.150}")
        if (cpu_seconds := time.process_time() - start_time) > MAX_CPU_SECONDS:
            failures.append(f"{name}, seed {seed}: took {cpu_seconds:.0f} s of CPU time")
        faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True)
        file.write_bytes(content)
    shutil.rmtree(directory, ignore_errors=True)
    return failures, rejected_count


def limit_memory():
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


if __name__ == "__main__":
    limit_memory()
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    round_count = int(sys.argv[1])
    names = sys.argv[2:] or [*WRITERS, *OTHER_WRITERS]
    all_failures = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, name in enumerate(names):
            failures, rejected_count = fuzz_format(name, Path(temporary_directory, str(index)), round_count)
            print(f"{name}: {rejected_count} of {round_count} refused", *failures, sep="\n  ", flush=True)
            all_failures += failures
    sys.exit(bool(all_failures))
