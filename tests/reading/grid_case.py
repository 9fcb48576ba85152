"""A project whose first slide has cell groups at known points, with known classes."""

from dataclasses import dataclass

import numpy as np

from tests.cell_grid import build_cell_grid, build_grid_result
from tests.synthetic import create_background, write_tiff
from thyroscope import open_slide
from thyroscope.progress import run_job
from thyroscope.results.result import Result
from thyroscope.slides.slide import Slide
from thyroscope.workflows.project.cases import Case, sign_case_job
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.project import Project

# Each group has 3 × 4 nuclei, 24 px apart. Group 6 straddles two patches, and group 7 is blurred.
ORIGINS = [(100, 100), (100, 600), (100, 1100), (600, 100), (600, 600), (600, 1100), (1100, 220), (1100, 1100)]
LABELS = ["II", "II", "VI", "II", "IV", "II", "II", "II"]
NUCLEUS_COLOR = 60, 30, 120


@dataclass
class GridCase:
    project: Project
    slide: Slide
    result: Result

    def open_case(self, result=None):
        result = result or self.result
        return Case.open(self.slide, self.project, result, result.cells)

    def sign(self, reader, category, comment="", case=None):
        job = sign_case_job(
            case or self.open_case(), reader=reader, category=category, comment=comment, model_path=None
        )
        return run_job(job)


def write_grid_project(directory, slide_label="II"):
    cells = build_cell_grid(ORIGINS, (3, 4), mpp=0.5, blurred_groups=[7])
    pixels = create_background(1536, 1536)
    for y, x in cells.nuclei[["y", "x"]].to_numpy(int):
        pixels[y - 7 : y + 7, x - 7 : x + 7] = NUCLEUS_COLOR
    write_tiff(directory / "a.tif", pixels)
    for name in ("b.tif", "c.tif"):
        write_tiff(directory / name, np.roll(pixels[:256, :256], ord(name[0]), 0))
    (directory / "cohort.csv").write_text("slide,patient,specimen\na.tif,P1,S1\nb.tif,P1,S1\nc.tif,P2,S2")
    slide = open_slide(directory / "a.tif")
    result = build_grid_result(slide, cells, LABELS, slide_label=slide_label)
    return GridCase(run_job(open_project_job(directory)), slide, result)
