"""Measure the time and memory of `detect` and of exporting its output, up to a million nuclei."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.inputs import write_pattern_slide
from benchmarks.scale import ensure_input, time_command
from thyroscope.synthetic.blood import BloodFeatures, draw_blood, sample_blood
from thyroscope.synthetic.canvas import Canvas
from thyroscope.synthetic.groups import BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP, draw_group
from thyroscope.synthetic.optics import Optics
from thyroscope.synthetic.stains import sample_stain

PATTERN_SIZE = 1536
GROUP_SPACING = 256


def draw_cellular_pattern() -> tuple[np.ndarray, int]:
    """Return a square of closely packed cell groups in blood, and its number of nuclei."""
    rng = np.random.default_rng(0)
    canvas = Canvas(PATTERN_SIZE, PATTERN_SIZE, rng)
    kinds = BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP
    for index, position in enumerate(np.ndindex(PATTERN_SIZE // GROUP_SPACING, PATTERN_SIZE // GROUP_SPACING)):
        draw_group(canvas, GROUP_SPACING * np.add(position, 0.5), 100, kinds[index % len(kinds)])
    draw_blood(canvas, sample_blood(canvas, BloodFeatures(), ~canvas.cell_mask))
    pixels = Optics().capture_image(sample_stain("romanowsky", rng, 0).compute_transmittance(canvas), rng)
    # The shift puts groups on the borders between bags.
    return np.roll(pixels, (100, 100), (0, 1)), len(canvas.centers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    directory = parser.parse_args().output_directory
    pattern, pattern_count = draw_cellular_pattern()
    for target_count in (100_000, 1_000_000):
        repeat_count = int(np.ceil(np.sqrt(target_count / pattern_count)))
        size = repeat_count * PATTERN_SIZE
        path = ensure_input(
            directory / f"{size}.svs", partial(write_pattern_slide, pattern=pattern, height=size, width=size)
        )
        title = f"{repeat_count**2 * pattern_count} rendered nuclei in {(size // 256) ** 2} patches"
        time_command(f"{title}, detect", "detect", path, output_path=directory / "cells")
        for file_format in ("csv", "geojson"):
            arguments = "export", directory / "cells" / path.stem, "--to", file_format, "--overwrite"
            time_command(f"{title}, export {file_format}", *arguments, output_path=directory / f"cells.{file_format}")


if __name__ == "__main__":
    main()
