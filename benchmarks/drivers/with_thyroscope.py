"""Usage: python with_thyroscope.py SLIDE MODEL OUT PRECISION

Every driver prints a JSON report as its last line:

- `seconds`: the total time, without imports.
- `detection_seconds`: the time of tissue detection alone.
- `origins`: the y, x of each predicted patch.

This one adds `prefilter`: the time and the candidate count of the low-resolution pass alone.
"""

import json
import sys
import time

from thyroscope import load_model, open_slide, predict
from thyroscope.inference.pipeline import load_pipeline
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.preprocessing.background import estimate_background_color
from thyroscope.preprocessing.prefilter import Prefilter
from thyroscope.preprocessing.tiler import SlideTiler


def time_prefilter(slide_path, grid, tiling):
    """Return the prefilter's seconds and candidate count, or None if the slide has no prefilter."""
    start_time = time.perf_counter()
    with open_slide(slide_path) as slide:
        prefilter = Prefilter.create(slide, grid, tiling, estimate_background_color(slide))
        if prefilter is None:
            return None
        candidate_counts = map_prefetched(
            lambda origin: prefilter.flag_candidates(slide, *origin).sum(), grid.list_bag_origins(), get_reader_count()
        )
        candidate_count = int(sum(candidate_counts))
    return {"seconds": time.perf_counter() - start_time, "candidates": candidate_count}


def main(slide_path: str, model_path: str, output_directory: str, precision: str) -> None:
    start_time = time.perf_counter()
    result = predict(slide_path, load_model(model_path), out=output_directory, device="cpu", precision=precision)
    seconds = time.perf_counter() - start_time
    tiling = result.manifest.tiling
    grid = result.manifest.layout.grids[0]

    start_time = time.perf_counter()
    with open_slide(slide_path) as slide:
        tiler = SlideTiler(slide, tiling)
        counts = load_pipeline(None, "cpu").map_batches(lambda batch: len(batch.pixels), tiler, tiler.iterate_origins())
        assert sum(counts) == len(result.patches) + result.manifest.blood_patch_count
    detection_seconds = time.perf_counter() - start_time

    report = {
        "seconds": seconds,
        "detection_seconds": detection_seconds,
        "origins": result.patches[["y", "x"]].values.tolist(),
        "prefilter": time_prefilter(slide_path, grid, tiling),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
