"""Build cells and results with known geometry, without a detector or a model, for tests and a benchmark."""

import numpy as np
import pandas as pd
import shapely

from thyroscope.classes import DEFAULT_CLASSES
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT, CellSummary
from thyroscope.nuclei.cells import Cells, count_nuclei_in_patches, locate_in_patches
from thyroscope.nuclei.outlines import RAY_COUNT
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.results.decision import SlideRule, decide_slide_category
from thyroscope.results.group_classes import classify_groups, count_group_nuclei
from thyroscope.results.result import ModelCard, Result, ResultManifest, ResultSpec, build_slide_fields

NUCLEUS_RADIUS_UM = 4
SPACING_UM = 12


def build_cell_grid(origins, shape, mpp, regions=0, blurred_groups=()):
    """Return a group at each (y, x) of `origins`: a lattice of `shape` round nuclei, the first at that point.

    A group's outline is `SPACING_UM` outside its outermost nuclear centers. `regions` has each group's scan region.
    """
    origins = np.array(origins, float)
    regions = np.broadcast_to(regions, len(origins))
    offsets = np.argwhere(np.ones(shape)) * SPACING_UM / mpp
    y, x = (origins[:, None] + offsets).reshape(-1, 2).astype(np.float32).T
    is_blurred = np.isin(np.arange(len(origins)), blurred_groups)
    group_numbers = np.arange(len(origins)).repeat(len(offsets))
    measurements = {"plane": 0, "elongation": 1.0, "irregularity": 0.0, "chromatin_density": 0.5}
    nuclear_area = np.pi * NUCLEUS_RADIUS_UM**2
    nuclei = pd.DataFrame(
        {"region": regions[group_numbers].astype(np.int16), "y": y, "x": x, "group": group_numbers} | measurements
    ).assign(
        area_um2=nuclear_area,
        blurred=is_blurred[group_numbers],
        obscured=False,
        unfamiliar=False,
        well_seen=~is_blurred[group_numbers],
    )
    boxes = shapely.box(*origins[:, ::-1].T, *(origins + offsets[-1])[:, ::-1].T)
    outlines = shapely.buffer(boxes, SPACING_UM / mpp, quad_segs=12)
    groups = pd.DataFrame({"group": np.arange(len(origins)), "region": regions} | measurements).assign(
        y=origins[:, 0] + offsets[-1, 0] / 2,
        x=origins[:, 1] + offsets[-1, 1] / 2,
        nucleus_count=len(offsets),
        well_seen_count=len(offsets) * ~is_blurred,
        area_um2=shapely.area(outlines) * mpp**2,
        nuclear_area_um2=nuclear_area,
        nuclear_area_cv=0.0,
        neighbor_distance_um=SPACING_UM,
        crowding=2 * NUCLEUS_RADIUS_UM / SPACING_UM,
        geometry=outlines,
    )
    summary = CellSummary(
        detector="grid",
        mpp=mpp,
        nucleus_count=len(nuclei),
        well_seen_count=int(nuclei["well_seen"].sum()),
        group_count=len(groups),
        adequate_group_count=int((groups["well_seen_count"] >= MIN_ADEQUATE_NUCLEUS_COUNT).sum()),
        **{f"{name}_area_mm2": 0 for name in ("cell", "blood", "acellular", "unfamiliar", "unresolved")},
    )
    radii = np.full((len(nuclei), RAY_COUNT), NUCLEUS_RADIUS_UM / mpp, np.float16)
    return Cells(nuclei.sort_values(["region", "y", "x"], ignore_index=True), groups, radii, summary)


def build_grid_result(slide, cells, group_labels, other_patches=(), slide_label="VI", patch_size=256):
    """Return a result for the first region of `slide`, in which a patch with nuclei has their group's label at 97%.

    `other_patches` has a dict with `y`, `x`, `label` and any other columns for each further or changed patch.
    """
    tiling = TilingConfig(mpp=slide.mpp, patch_size=patch_size)
    origins = (cells.nuclei[["y", "x"]] // patch_size * patch_size).astype(int)
    tables = [origins.assign(label=np.asarray(group_labels)[cells.nuclei["group"]]), pd.DataFrame(other_patches)]
    patches = pd.concat(filter(len, tables)).drop_duplicates(["y", "x"], keep="last", ignore_index=True)
    patches = patches.reindex(columns=["y", "x", "label", "novelty", "blurred"]).astype({"y": int, "x": int})
    patches = patches.assign(
        region=0,
        plane=0,
        size=patch_size,
        bag=0,
        stained=0.5,
        uncertainty=0.03,
        novelty=patches["novelty"].fillna(0.2),
        blurred=patches["blurred"].eq(True),
        **dict.fromkeys(["entropy", "embedding_norm", "attention", "attention_score"], 0.1),
        **{f"p_{name}": np.where(patches["label"] == name, 0.97, 0.01) for name in DEFAULT_CLASSES},
    )
    positions = locate_in_patches(cells.nuclei, patches)
    patches["nucleus_count"] = count_nuclei_in_patches(positions, len(patches))
    probabilities = np.where(np.array(DEFAULT_CLASSES) == slide_label, 0.97, 0.01)
    rule = SlideRule(sensitivity=0.95, threshold=0.5, severe_specimens=20, other_specimens=20)
    category, reasons = decide_slide_category(DEFAULT_CLASSES, probabilities, rule, patches, cells.summary, "")
    grids = (tiling.create_grid(slide),)
    manifest = ResultManifest(
        inputs="grid",
        **build_slide_fields(slide, slide.compute_fingerprint()),
        device="CPU",
        model_fingerprint="0" * 16,
        model_card=ModelCard(),
        tiling=tiling,
        layout=ResultSpec(grids=grids, classes=DEFAULT_CLASSES, has_patch_head=True, has_bag_head=False),
        precision="fp32",
        category=category,
        reasons=[reason.text for reason in reasons],
        reason_details=tuple(reasons),
        probabilities=probabilities.tolist(),
        cells=cells.summary,
    )
    empty = pd.DataFrame(columns=LOCATION_COLUMNS, dtype=int)
    return Result(
        manifest,
        patches,
        empty,
        empty,
        classify_groups(cells, patches, count_group_nuclei(cells, positions, len(patches)), DEFAULT_CLASSES),
    )
