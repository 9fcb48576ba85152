"""Run the detector on the patches of a batch of bags, and convert its output into records."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.geometry import Color
from thyroscope.nuclei.channels import AREA_STRIDE, Channel
from thyroscope.nuclei.detections import Detections, Detector
from thyroscope.nuclei.morphometry import measure_chromatin_density, measure_shapes
from thyroscope.nuclei.records import NUCLEUS_DTYPE, CellRecords
from thyroscope.nuclei.window_maps import WindowMaps
from thyroscope.nuclei.windows import Windows, plan_window_batches
from thyroscope.slides.levels import DecodedTiles
from thyroscope.slides.slide import Slide

MAX_DETECTION_MPP = 2.0
"""The detector does not run on a slide with larger pixels."""
# A window also reports the nuclei this many detector pixels outside its patches, so that none falls between windows.
_OVERLAP = 8
_EDGE_TOLERANCE = 2


@dataclass(frozen=True)
class CellAnalyzer:
    """Runs `detector` on one scan `region`, which must have a pixel size, in bags of `bag_side` patches."""

    detector: Detector
    region: Slide
    background_color: Color
    bag_side: int

    def analyze_patches(
        self, locations: Indices, rows: Indices, patches: Sequence[Pixels], is_ink: Mask, decoded_tiles: DecodedTiles
    ) -> tuple[CellRecords, Mask]:
        """Return the cells in some of N patches, and an (N,) mask of those among them that hold only blood.

        Args:
            locations: The (N, 5) `LOCATION_COLUMNS` of the patches.
            rows: The one or more patches to analyze.
            patches: The pixels of the N patches, which are used if the surroundings are unreadable.
            is_ink: (N,) whether each patch is under pen ink.
            decoded_tiles: The tiles that reading `patches` left, which are not decoded again.
        """
        assert self.region.mpp
        records, is_blood = [], np.zeros(len(locations), bool)
        for windows, pixels in plan_window_batches(self.region, locations, rows, self.bag_side, self.detector):
            windows.read_pixels(pixels, self.region, self.background_color, patches, decoded_tiles)
            detections = self.detector.detect(pixels)
            maps = WindowMaps(windows, detections, self.region.mpp)
            totals, is_blood[windows.patch_rows] = maps.measure_patches()
            vertices = maps.trace_cohesive_cells()
            vertices["region"] = self.region.region
            nuclei = self._build_nucleus_records(windows, detections, pixels, is_ink[windows.patch_rows])
            records.append(CellRecords(nuclei, vertices, totals))
        return CellRecords.concatenate(records), is_blood & ~is_ink

    def _build_nucleus_records(
        self, windows: Windows, detections: Detections, pixels: Pixels, is_ink: Mask
    ) -> NDArray[np.void]:
        assert self.region.mpp
        nearest_patches, distances = _find_nearest_patches(windows, detections)
        scales = windows.scales[detections.image_indices]
        level_0_centers = windows.origins[detections.image_indices] + detections.centers * scales
        # A nucleus that the slide's edge cuts merges with its mirror image, so its center can lie just outside.
        clipped_centers = level_0_centers.clip(0, np.subtract(self.region.shape, 1))
        is_on_slide = (np.abs(clipped_centers - level_0_centers) < _EDGE_TOLERANCE * scales).all(axis=1)
        rows = np.flatnonzero(is_on_slide & (distances < _OVERLAP))
        indices, centers, radii = detections.image_indices[rows], detections.centers[rows], detections.radii[rows]
        map_rows, map_columns = (centers // AREA_STRIDE).astype(int).T
        is_present = detections.maps[indices, :, map_rows, map_columns].T > 0.5
        level_0_radii = radii * scales[rows].mean(axis=1, keepdims=True)
        values = measure_shapes(self.region.mpp * level_0_radii) | {
            "region": self.region.region,
            "plane": windows.planes[indices],
            "y": clipped_centers[rows, 0],
            "x": clipped_centers[rows, 1],
            "chromatin_density": measure_chromatin_density(pixels, indices, centers, radii, self.background_color),
            "score": detections.scores[rows],
            "blurred": is_present[Channel.BLURRED],
            "obscured": is_present[Channel.BLOOD] | is_ink[nearest_patches[rows]],
            "unfamiliar": is_present[Channel.UNFAMILIAR],
            "is_in_window": distances[rows] < 0,
            "radii": level_0_radii,
        }
        nuclei = np.empty(len(rows), NUCLEUS_DTYPE)
        for name, column in values.items():
            nuclei[name] = column
        return nuclei


def _find_nearest_patches(windows: Windows, detections: Detections) -> tuple[Indices, NDArray[np.floating]]:
    """Return the patch of its own window that is nearest to each nucleus, and its distance, negative inside it."""
    counts = np.bincount(windows.patch_windows)
    members = (counts.cumsum() - counts)[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    (top, left), (bottom, right) = windows.patch_bounds[members].transpose(2, 3, 0, 1)[:, :, detections.image_indices]
    y, x = detections.centers.T[..., None]
    distances = np.maximum(np.maximum(top - y, y - bottom), np.maximum(left - x, x - right))
    return members[detections.image_indices, distances.argmin(axis=1)], distances.min(axis=1)
