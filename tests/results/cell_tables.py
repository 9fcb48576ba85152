"""Results whose nuclei are circles at known positions, built without the detector."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import thyroscope
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.nuclei.assembly import assemble_cells
from thyroscope.nuclei.morphometry import measure_shapes
from thyroscope.nuclei.records import NUCLEUS_DTYPE, TOTALS_DTYPE, VERTEX_DTYPE, CellRecords
from thyroscope.results.cell_result import CellManifest, CellResult
from thyroscope.results.result import SlideManifest

MPP = 0.5
RADIUS = 4
SPACING = 12
DETECTOR_FINGERPRINT = "0123456789abcdef"
# The area in µm² of a regular polygon with 24 vertices.
NUCLEAR_AREA = 12 * (RADIUS * MPP) ** 2 * np.sin(2 * np.pi / 24)


def create_cells(rows, region_count=1):
    """Return cells with 0.25 mm² of blood and 0.125 mm² of acellular stain.

    Each of `rows` is the (region, plane, y, nucleus count, is blurred) of nuclei that lie `SPACING` apart, from
    x = `SPACING`. A row of five or more is a group.
    """
    nuclei, vertices = [], []
    for region, plane, y, count, is_blurred in rows:
        row = np.zeros(count, NUCLEUS_DTYPE)
        columns = {"region": region, "plane": plane, "y": y, "x": SPACING * np.arange(1, count + 1), "radii": RADIUS}
        columns |= {"chromatin_density": 0.5, "score": 0.875, "blurred": is_blurred}
        for name, values in (columns | measure_shapes(np.full((1, 24), RADIUS * MPP))).items():
            row[name] = values
        nuclei.append(row)
        left, right = SPACING - RADIUS, SPACING * count + RADIUS
        corners = [(y - RADIUS, left), (y - RADIUS, right), (y + RADIUS, right), (y + RADIUS, left)]
        vertices += [(region, *corner, index == 0, False) for index, corner in enumerate(corners)]
    records = CellRecords(
        np.concatenate([np.empty(0, NUCLEUS_DTYPE), *nuclei]),
        np.array(vertices, VERTEX_DTYPE),
        np.array([(1000, 250_000, 125_000, 0, 0, 0, 0)], TOTALS_DTYPE),
    )
    return assemble_cells(records, [MPP] * region_count, DETECTOR_FINGERPRINT)


def load_format_1_result(directory):
    """Copy the stored project to `directory`, and load its result: three VI patches on the slide 1.tif."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", directory)
    return thyroscope.load_result(directory / "thyroscope-project" / "results" / "model-1" / "1")


def add_cells(result, cells, malignant_probabilities, is_reliable=True, region_count=1):
    """Return the format-1 `result` with `cells`, whose groups have `malignant_probabilities`."""
    probabilities = pd.Series(malignant_probabilities, dtype=float)
    groups = cells.groups.assign(
        label=(probabilities > 0.5).map({False: "II", True: "VI"}).astype("str").where(probabilities.notna()),
        p_II=1 - probabilities,
        p_VI=probabilities,
        uncertainty=np.minimum(probabilities, 1 - probabilities),
        reliable=is_reliable,
    )
    layout = result.manifest.layout.model_copy(update={"grids": result.manifest.layout.grids * region_count})
    update = {"cells": cells.summary, "cellularity": None, "layout": layout, "slide_mpps": [MPP] * region_count}
    return replace(result, manifest=result.manifest.model_copy(update=update), cells=replace(cells, groups=groups))


def create_cell_result(result, cells, unreadable=(), region_count=1):
    """Return `cells` as the output of `detect` for the slide of `result`. `unreadable` lists patch locations."""
    fields = result.manifest.model_dump(include=set(SlideManifest.model_fields) - {"format_version"})
    manifest = CellManifest(**fields | {"slide_mpps": [MPP] * region_count}, cells=cells.summary)
    return CellResult(**vars(cells), manifest=manifest, unread=pd.DataFrame(unreadable, columns=LOCATION_COLUMNS))
