"""Convert the openly licensed photographs that train the shipped detector into samples at 0.5 µm/px.

Each dataset is a subdirectory of one source directory. docs/cells.md credits them, and gives their origins.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely

from thyroscope.arrays import Floats, Mask, Pixels
from thyroscope.nuclei.channels import MAP_STRIDE, Channel
from thyroscope.nuclei.outlines import DETECTOR_MPP, RAY_COUNT, compute_relative_distances, fit_radii
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.training.detector_samples import TARGET_SCALE, UNKNOWN, DetectorSample, create_sample

CRIC_TRAINING_FOLDS = (1, 2, 3)
_POINT_RADIUS = 7.5


def read_resampled(path: Path, mpp: float) -> Pixels:
    is_fine = mpp < DETECTOR_MPP / 4
    pixels = cv2.imread(path, cv2.IMREAD_REDUCED_COLOR_4 if is_fine else cv2.IMREAD_COLOR)[..., ::-1]
    scale = mpp * (4 if is_fine else 1) / DETECTOR_MPP
    resized = cv2.resize(
        pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    )
    return resized[: len(resized) // 2 * 2, : resized.shape[1] // 2 * 2]


def dilate_mask(mask: Mask, radius: int) -> Mask:
    return cv2.dilate(mask.astype(np.uint8), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)) > 0


def create_point_sample(pixels: Pixels, points: Floats, is_unlabeled: Mask) -> DetectorSample:
    """Return a sample with nuclei at the y, x `points`. Others may lie in `is_unlabeled`. No outline is known."""
    sample = create_sample(pixels, points, np.full((len(points), RAY_COUNT), _POINT_RADIUS))
    is_nucleus = sample.targets[..., Channel.CENTER] > 0
    is_unknown = is_unlabeled[::MAP_STRIDE, ::MAP_STRIDE] | dilate_mask(is_nucleus, 4)
    sample.targets[is_unknown & ~is_nucleus, : Channel.BLURRED] = UNKNOWN
    return replace(sample, centers=sample.centers[:0], radii=sample.radii[:0])


def center_on_dark_spot(gray: Pixels, point: Floats) -> Floats:
    """Return the y, x `point` moved by a few pixels at most, toward the centroid of the dark area around it."""
    for _ in range(2):
        window, distances = compute_relative_distances(point, np.full(RAY_COUNT, _POINT_RADIUS + 2), gray.shape)
        weights = (gray[window][distances < 1].max() + 1.0 - gray[window]).clip(0) ** 2 * (distances < 1)
        point = (np.mgrid[window] * weights).sum(axis=(1, 2)) / weights.sum() + 0.5
    return point


def load_cric(directory: Path) -> Iterator[DetectorSample]:
    """Yield Pap fields with points on the epithelial nuclei. Other dark spots may be leukocytes, and are ignored."""
    cohort = pd.read_csv(directory / "cohort.csv")
    for name in cohort.loc[cohort["fold"].isin(CRIC_TRAINING_FOLDS), "slide"]:
        pixels = read_resampled(directory / name, 0.25)
        geometries = [
            annotation.geometry for annotation in load_annotations((directory / name).with_suffix(".geojson"))
        ]
        gray = cv2.GaussianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (0, 0), 2)
        closed = cv2.morphologyEx(gray, cv2.MORPH_CLOSE, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (31, 31)))
        is_dark_spot = dilate_mask(gray < 0.78 * closed, 3)
        points = [center_on_dark_spot(gray, point) for point in shapely.get_coordinates(geometries)[:, ::-1] / 2]
        yield create_point_sample(pixels, np.array(points), is_dark_spot)


def load_zhang(directory: Path) -> Iterator[DetectorSample]:
    """Yield liquid-based Pap fields with outlined nuclei. Their pixel size is estimated from the squamous cells."""
    for path in sorted(directory.glob("dataset/*/test/images/*.jpg")):
        mask = read_resampled(path.parents[1] / "masks" / path.name, 0.65).max(axis=2) > 127
        contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        polygons = [
            shapely.Polygon(contour[:, 0] + 0.5).convex_hull.buffer(0.5) for contour in contours if len(contour) > 8
        ]
        if polygons:
            centers, radii = map(np.array, zip(*map(fit_radii, polygons), strict=True))
            pixels = read_resampled(path, 0.65)
            yield create_sample(pixels, centers, radii, {Channel.BLOOD: np.zeros_like(mask)})


def measure_density(pixels: Pixels) -> Floats:
    """Return the (H, W, 3) optical density relative to the local background."""
    smooth = cv2.GaussianBlur(pixels.astype(np.float32) + 1, (0, 0), 2)
    background = cv2.GaussianBlur(cv2.dilate(smooth, np.ones((71, 71), np.uint8)), (0, 0), 25)
    return np.log(background / (pixels + np.float32(1))).clip(0)


def measure_purple(density: Floats) -> Floats:
    """Return the excess of red and green density over that of the field's red cells. Nuclei have a high value."""
    total = density.sum(axis=2)
    red_cell = np.median(density[total > 0.6 * np.percentile(total, 90)], axis=0)
    excess = density[..., :2].sum(axis=2) - density[..., 2] * red_cell[:2].sum() / max(red_cell[2], 0.02)
    return cv2.GaussianBlur(excess / red_cell[:2].sum(), (0, 0), 2)


def create_blood_sample(pixels: Pixels, points: Floats, is_unlabeled: Mask) -> DetectorSample:
    """Return a sample of blood with nuclei at `points`. Other purple objects are ignored."""
    density = measure_density(pixels)
    green = cv2.GaussianBlur(density[..., 1], (0, 0), 2)
    is_purple = (measure_purple(density) > 0.4) | (green > 1.7 * np.percentile(green, 82))
    is_unlabeled = is_unlabeled | dilate_mask(is_purple, 7)
    sample = create_point_sample(pixels, points, is_unlabeled)
    total = density.sum(axis=2)[::MAP_STRIDE, ::MAP_STRIDE]
    is_known = sample.targets[..., Channel.CENTER] == 0
    sample.targets[is_known, Channel.CELL] = 0
    sample.targets[is_known & (total > 0.6 * np.percentile(total, 90)), Channel.BLOOD] = TARGET_SCALE
    return sample


def load_blood_films(paths: list[Path], mpp: float) -> Iterator[DetectorSample]:
    for path in paths:
        pixels = read_resampled(path, mpp)
        yield create_blood_sample(pixels, np.empty((0, 2)), np.zeros(pixels.shape[:2], bool))


def load_marrow(directory: Path) -> Iterator[DetectorSample]:
    """Yield the illuminated center of each marrow photograph. A nucleus is the darkest part of a cell's box."""
    for path in sorted(directory.glob("data/detection/**/images/*.jpg")):
        label_path = path.parents[1] / "labels" / f"{path.stem}.txt"
        if not label_path.exists():
            continue
        pixels = read_resampled(path, 0.07)
        boxes = np.array(label_path.read_text().split(), float).reshape(-1, 5)[:, [2, 1, 4, 3]]
        boxes *= np.tile(pixels.shape[:2], 2)
        green = cv2.GaussianBlur(pixels[..., 1], (0, 0), 1)
        is_cell, points = np.zeros(green.shape, bool), []
        for y, x, height, width in boxes:
            top, left = max(int(y - height / 2), 0), max(int(x - width / 2), 0)
            window = np.s_[top : int(y + height / 2) + 1, left : int(x + width / 2) + 1]
            is_cell[window] = True
            points.append(
                np.argwhere(green[window] <= np.percentile(green[window], 30)).mean(axis=0) + np.add([top, left], 0.5)
            )
        is_lit = cv2.GaussianBlur(pixels.max(axis=2), (0, 0), 4) > 50
        distances = cv2.distanceTransform(np.pad(is_lit, 1).astype(np.uint8), cv2.DIST_C, 3)[1:-1, 1:-1]
        half_size = int(distances.max()) - 8
        if half_size >= 64:
            top, left = np.subtract(np.unravel_index(distances.argmax(), distances.shape), half_size)
            window = np.s_[top : top + 2 * half_size, left : left + 2 * half_size]
            yield create_blood_sample(pixels[window], np.reshape(points, (-1, 2)) - (top, left), is_cell[window])


LOADERS: dict[str, Callable[[Path], Iterator[DetectorSample]]] = {
    "cric": load_cric,
    "zhang": load_zhang,
    "mmdb": load_marrow,
    "chula": lambda directory: load_blood_films(sorted(directory.glob("Dataset/*.jpg"))[::3], 0.18),
    "mpidb": lambda directory: load_blood_films(sorted(directory.glob("*/img/*.jpg")), 0.065),
}
