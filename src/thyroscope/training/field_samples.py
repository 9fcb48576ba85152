"""Convert fields of marked nuclei into samples for fine-tuning the cell detector."""

from dataclasses import replace

import cv2
import numpy as np
import shapely

from thyroscope.arrays import Floats, Mask
from thyroscope.datasets.field_images import FieldImage
from thyroscope.inference.detector import CellDetector
from thyroscope.nuclei.channels import MAP_STRIDE, Channel
from thyroscope.nuclei.outlines import RAY_COUNT, fit_radii
from thyroscope.slides.levels import resize_image
from thyroscope.training.detector_samples import UNKNOWN, DetectorSample, create_sample

# A nucleus whose center is outside a field is not marked, but may reach this many map pixels into it.
_BORDER_WIDTH = 3
# The farthest that the detector may move a point, in pixels. Beyond that, it has outlined a neighbor.
_MAX_POINT_SHIFT = 3.0


def outline_nuclei(image: FieldImage, detector: CellDetector) -> tuple[Floats, Floats]:
    """Return the (N, 2) y, x centers and (N, RAY_COUNT) radii of `image.nuclei`. `detector` outlines the points."""
    centers = shapely.get_coordinates(shapely.centroid(np.array(image.nuclei, object)))[:, ::-1]
    radii = np.empty((len(centers), RAY_COUNT))
    for index, nucleus in enumerate(image.nuclei):
        if isinstance(nucleus, shapely.Polygon):
            centers[index], radii[index] = fit_radii(nucleus)
    if (is_point := _flag_points(image)).any():
        outline_centers, radii[is_point] = detector.outline_points(image.pad_pixels(), centers[is_point])
        shifts = outline_centers - centers[is_point]
        distances = np.linalg.norm(shifts, axis=1, keepdims=True)
        centers[is_point] += shifts * _MAX_POINT_SHIFT / np.maximum(distances, _MAX_POINT_SHIFT)
    return centers, radii


def create_field_sample(image: FieldImage, centers: Floats, radii: Floats, zoom: float = 1.0) -> DetectorSample:
    """Return a sample that is supervised only inside the field, enlarged by the factor `zoom`.

    `centers` and `radii` are from `outline_nuclei`. The outlines of points shape only the maps' targets.
    """
    height, width = (round(zoom * size) for size in image.pixels.shape[:2])
    scale = np.divide((height, width), image.pixels.shape[:2])
    sample = create_sample(resize_image(image.pixels, height, width), centers * scale, radii * zoom)
    rows, columns = ((np.arange(size) + 0.5) * MAP_STRIDE for size in sample.targets.shape[:2])
    is_inside = shapely.contains_xy(image.geometry, columns / scale[1], rows[:, None] / scale[0])
    is_interior = cv2.erode(is_inside.astype(np.uint8), np.ones((2 * _BORDER_WIDTH + 1,) * 2, np.uint8)) > 0
    is_known = is_interior | (is_inside & (sample.targets[..., Channel.CENTER] > 0))
    sample.targets[~is_known] = UNKNOWN
    is_outlined = ~_flag_points(image)
    return replace(sample, centers=sample.centers[is_outlined], radii=sample.radii[is_outlined])


def _flag_points(image: FieldImage) -> Mask:
    return np.array([not isinstance(nucleus, shapely.Polygon) for nucleus in image.nuclei], bool)
