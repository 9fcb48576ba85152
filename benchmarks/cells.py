"""Measure the cell detector on real photographs.

    python -m benchmarks.cells FIELD_DIRECTORY CRIC_DIRECTORY [--development] [--adapt]

docs/cells.md gives the origin of the fields, and defines each figure.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import tifffile
from scipy.optimize import linear_sum_assignment

import thyroscope
from benchmarks.fields import FIELD_MPP, Field, load_fields, match_nuclei
from scripts.detector_sources import CRIC_TRAINING_FOLDS
from tests.batches import list_batches
from thyroscope.geometry import Point
from thyroscope.inference.detector import CellDetector, load_cell_detector
from thyroscope.inference.pipeline import PatchPipeline, load_pipeline
from thyroscope.nuclei.weights import load_detector_weights
from thyroscope.preprocessing.cell_groups import outline_cell_group
from thyroscope.preprocessing.config import TilingConfig

CRIC_MPP = 0.25
CRIC_MAX_DISTANCE_UM = 5.0
BLOOD_SQUARE_SIZE = 256
BLOOD_MOSAIC_SIDE = 10


def score_nuclei(fields: list[Field], detector_path: Path | None) -> str:
    counts, area_errors, review_count = np.zeros(3), [], 0
    for field in fields:
        cells = thyroscope.detect_cells(field.path, FIELD_MPP, detector=detector_path)
        nuclei = cells.nuclei
        correct, matches = match_nuclei(field.outlines, nuclei["y"].to_numpy(), nuclei["x"].to_numpy())
        counts += len(correct), len(nuclei), len(field.outlines)
        expected_areas = shapely.area(field.outlines[matches]) * FIELD_MPP**2
        area_errors += list(nuclei["area_um2"].to_numpy()[correct] / expected_areas - 1)
        review_count += bool(cells.review_reasons)
    correct_count, detected_count, expected_count = counts
    precision, recall = correct_count / detected_count, correct_count / expected_count
    return (
        f"F1 {2 * correct_count / (detected_count + expected_count):.3f}, precision {precision:.3f}"
        f", recall {recall:.3f} of {expected_count:.0f}; area error: median absolute "
        f"{np.median(np.abs(area_errors)):.1%}, median {np.median(area_errors):+.1%}; "
        f"{review_count} of {len(fields)} fields need review"
    )


def score_cric(directory: Path, detector_path: Path | None) -> str:
    """Return the recall of the labeled points, each matched to a different detected center."""
    cohort = pd.read_csv(directory / "cohort.csv")
    counts = {}
    for row in cohort[~cohort["fold"].isin(CRIC_TRAINING_FOLDS)].itertuples():
        annotations = thyroscope.load_annotations((directory / row.slide).with_suffix(".geojson"))
        points = shapely.get_coordinates([annotation.geometry for annotation in annotations])
        nuclei = thyroscope.detect_cells(directory / row.slide, CRIC_MPP, detector=detector_path).nuclei
        distances = np.linalg.norm(points[:, None] - nuclei[["x", "y"]].to_numpy(), axis=2) * CRIC_MPP
        is_near = distances < CRIC_MAX_DISTANCE_UM
        found_count = is_near[linear_sum_assignment(is_near, maximize=True)].sum()
        counts[f"fold {row.fold}"] = counts.get(f"fold {row.fold}", 0) + np.array([found_count, len(points)])
    counts["all"] = sum(counts.values())
    return "; ".join(f"{fold}: {found / total:.3f} of {total}" for fold, (found, total) in counts.items())


def score_group_tool(fields: list[Field], detector: CellDetector) -> str:
    """Return the IoU of each reference group with the outline from a click on its most central nucleus."""
    ious = []
    for field in fields:
        with thyroscope.open_slide(field.path, FIELD_MPP) as slide:
            for group in field.build_reference_groups():
                click = min(shapely.centroid(field.outlines), key=group.centroid.distance)
                try:
                    outline = outline_cell_group(slide, Point(0, click.y, click.x), 0, detector)
                except thyroscope.ThyroscopeError:
                    outline = shapely.Polygon()
                ious.append(outline.intersection(group).area / outline.union(group).area)
    return f"mean {np.mean(ious):.2f}, median {np.median(ious):.2f}, {sum(np.less(ious, 0.7))} of {len(ious)} below 0.7"


def score_dropped_patches(fields: list[Field], pipeline: PatchPipeline, patch_mpp: float) -> str:
    """Return how many patches of 256 px at `patch_mpp` are dropped as blood, by what they hold."""
    counts, lost_group_count = np.zeros((3, 2), int), 0
    for field in fields:
        with thyroscope.open_slide(field.path, FIELD_MPP) as slide:
            batches = list_batches(slide, TilingConfig(mpp=patch_mpp, drops_blood=True), pipeline)
        _, _, y, x, size = np.concatenate([batch.locations for batch in batches]).T
        boxes, is_dropped = shapely.box(x, y, x + size, y + size), np.concatenate([batch.blood for batch in batches])
        centers = shapely.centroid(field.outlines)
        holds = shapely.contains(boxes[:, None], centers)
        in_groups = [holds[:, shapely.contains(group, centers)].any(axis=1) for group in field.build_reference_groups()]
        lost_group_count += sum(is_dropped[in_group].all() for in_group in in_groups)
        kinds = np.where(np.any([np.zeros(len(boxes), bool), *in_groups], axis=0), 0, np.where(holds.any(axis=1), 1, 2))
        np.add.at(counts, (kinds, is_dropped.astype(int)), 1)
    titles = "with a group's nucleus", "with only single nuclei", "without a nucleus"
    parts = [f"{title}: {row[1]} of {row.sum()}" for title, row in zip(titles, counts, strict=True)]
    return f"{'; '.join(parts)}; whole groups lost: {lost_group_count}"


def build_blood_mosaic(fields: list[Field]) -> np.ndarray:
    """Return a mosaic of the squares of `fields` that no outline touches, repeated with turns to fill it."""
    squares = []
    for field in fields:
        pixels, nuclei = field.read_pixels(), shapely.union_all(field.outlines)
        for y, x in np.ndindex(*np.floor_divide(pixels.shape[:2], BLOOD_SQUARE_SIZE)):
            top, left = y * BLOOD_SQUARE_SIZE, x * BLOOD_SQUARE_SIZE
            if not nuclei.intersects(shapely.box(left, top, left + BLOOD_SQUARE_SIZE, top + BLOOD_SQUARE_SIZE)):
                squares.append(pixels[top : top + BLOOD_SQUARE_SIZE, left : left + BLOOD_SQUARE_SIZE])
    tiles = [np.rot90(squares[index % len(squares)], index // len(squares)) for index in range(BLOOD_MOSAIC_SIDE**2)]
    return join_tiles(tiles, BLOOD_MOSAIC_SIDE)


def join_tiles(tiles: list[np.ndarray], side: int) -> np.ndarray:
    return np.vstack([np.hstack(tiles[start : start + side]) for start in range(0, side**2, side)])


def describe_mosaic(pixels: np.ndarray, path: Path, arguments: argparse.Namespace) -> str:
    metadata = {"PhysicalSizeX": FIELD_MPP, "PhysicalSizeY": FIELD_MPP}
    tifffile.imwrite(path, pixels, tile=(256, 256), photometric="rgb", ome=True, metadata=metadata)
    text = thyroscope.detect_cells(path, detector=arguments.detector).format_summary()
    return f"{text}\n  {thyroscope.predict(path, arguments.model).format_summary()}" if arguments.model else text


def adapt_detector(fields: list[Field], directory: Path) -> Path:
    """Fine-tune the shipped detector on the outlines of `fields`, and return its directory."""
    rows = ["slide,annotations"]
    for field in fields:
        path = directory / f"{field.path.stem}.geojson"
        thyroscope.save_annotations([thyroscope.Annotation("Nucleus", outline) for outline in field.outlines], path)
        rows.append(f"{field.path.resolve()},{path}")
    (directory / "fields.csv").write_text("\n".join(rows))
    thyroscope.train_detector(directory / "fields.csv", directory / "detector", mpp=FIELD_MPP)
    return directory / "detector"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("field_directory", type=Path)
    parser.add_argument("cric_directory", type=Path)
    parser.add_argument("--development", action="store_true", help="Use the development fields.")
    parser.add_argument("--adapt", action="store_true", help="Also fine-tune on the first four development fields.")
    parser.add_argument("--detector", type=Path)
    parser.add_argument("--model", type=Path, help="Also predict the mosaics with this model.")
    arguments = parser.parse_args()
    fields = load_fields(arguments.field_directory, is_scoring_set=not arguments.development)
    detector = load_cell_detector(load_detector_weights(arguments.detector))
    pipeline = load_pipeline(load_detector_weights(arguments.detector))
    print("Nuclei:", score_nuclei(fields, arguments.detector))
    print("CRIC recall:", score_cric(arguments.cric_directory, arguments.detector))
    print("Group tool IoU:", score_group_tool(fields, detector))
    for patch_mpp in (0.5, FIELD_MPP):
        print(f"Dropped patches at {patch_mpp} µm/px:", score_dropped_patches(fields, pipeline, patch_mpp))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print("Blood mosaic:", describe_mosaic(build_blood_mosaic(fields), directory / "blood.tif", arguments))
        cellular = join_tiles([field.read_pixels() for field in fields[:9]], 3)
        print("Nine fields:", describe_mosaic(cellular, directory / "cellular.tif", arguments))
        if arguments.adapt:
            start_time = time.perf_counter()
            adapted = adapt_detector(load_fields(arguments.field_directory, is_scoring_set=False)[:4], directory)
            print(f"Adapted in {time.perf_counter() - start_time:.0f} s:", score_nuclei(fields, adapted))


if __name__ == "__main__":
    main()
