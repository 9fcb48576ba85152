"""Measure areas and trace cell groups on the detector's maps, for a batch of windows at once."""

import cv2
import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Indices, Mask
from thyroscope.nuclei.blood import flag_blood_areas
from thyroscope.nuclei.channels import AREA_STRIDE, Channel
from thyroscope.nuclei.detections import Detections
from thyroscope.nuclei.groups import MIN_GROUP_NUCLEUS_COUNT, MIN_HOLE_AREA_UM2
from thyroscope.nuclei.outlines import DETECTOR_MPP, RAY_DIRECTIONS
from thyroscope.nuclei.records import VERTEX_DTYPE, create_totals
from thyroscope.nuclei.windows import Windows

_MAP_MPP = AREA_STRIDE * DETECTOR_MPP
# Distances from the nearest nucleus's center, in µm.
_MAX_CYTOPLASM_DISTANCE = 18.0
_MIN_UNRESOLVED_DISTANCE = 32.0
# The edge of a group is easily missed, so a patch this close to a nucleus is not blood alone.
_MIN_BLOOD_NUCLEUS_DISTANCE = 14.0
# Nuclei that are this close, in µm, are cohesive even without visible cytoplasm.
_MAX_NUCLEAR_GAP = 3.0
_MIN_POSSIBLE_PROBABILITY = 0.25
_OPENING_KERNEL = np.ones((2, 2), np.uint8)
# With the margin of a window, these empty rows keep its patches beyond every distance above from other windows.
_GAP_ROW_COUNT = 10


class WindowMaps:
    """The thresholded maps of `windows`, stacked vertically so that each step is one call for all of them.

    One of their pixels spans `AREA_STRIDE` detector pixels. `mpp` is the size of a level-0 pixel.
    """

    def __init__(self, windows: Windows, detections: Detections, mpp: float) -> None:
        self._windows = windows
        self._detections = detections
        self._pixel_areas = (AREA_STRIDE * mpp * windows.scales).prod(axis=1)[windows.patch_windows]
        self._window_height = detections.maps.shape[2] + _GAP_ROW_COUNT
        self._masks = self._threshold_maps(np.s_[:], 0.5)
        # Blur and unfamiliarity are defined only on material.
        self._is_material = self._masks[Channel.CELL : Channel.BLURRED].any(axis=0)
        self._masks[Channel.BLURRED :] &= self._is_material
        starts, stops = np.round(windows.patch_bounds / AREA_STRIDE).astype(int).transpose(1, 0, 2)
        offsets = self._get_offsets(windows.patch_windows)
        (top, left), (bottom, right) = (starts + offsets).T, (np.maximum(stops, starts + 1) + offsets).T
        # A patch's sum is that of an integral image at these corners, with these signs. The transpose paints it.
        self._corners = np.array([top, top, bottom, bottom]), np.array([left, right, left, right])
        self._corner_signs = np.array([[1], [-1], [-1], [1]])
        impulses = np.zeros(self._is_material.shape, np.float32)
        np.add.at(impulses, self._corners, self._corner_signs)
        self._is_covered = cv2.integral(impulses, sdepth=cv2.CV_32F)[1:, 1:] > 0
        self._center_indices = self._locate_points(detections.image_indices, detections.centers)
        is_empty = np.ones(impulses.shape, np.uint8)
        is_empty[self._center_indices] = 0
        self._nucleus_distances = cv2.distanceTransform(is_empty, cv2.DIST_L2, 3)

    def measure_patches(self) -> tuple[NDArray[np.void], Mask]:
        """Return one row of `TOTALS_DTYPE` for all patches, and whether each has blood in focus and nothing else."""
        detections = self._detections
        is_near_nucleus = self._nucleus_distances <= _MIN_BLOOD_NUCLEUS_DISTANCE / _MAP_MPP
        areas = np.column_stack([self._measure_areas(mask) for mask in (is_near_nucleus, *self._masks[Channel.CELL :])])
        is_unresolved = self._masks[Channel.CELL] & (self._nucleus_distances > _MIN_UNRESOLVED_DISTANCE / _MAP_MPP)
        cell, blood, acellular = self._threshold_maps(np.s_[Channel.CELL : Channel.BLURRED], _MIN_POSSIBLE_PROBABILITY)
        is_ambiguous = self._is_material & ((cell & blood) | (acellular & (cell | blood)))
        doubtful_indices = self._locate_points(detections.doubtful_indices, detections.doubtful_points)
        totals = create_totals(
            areas,
            unresolved=self._measure_areas(is_unresolved),
            ambiguous=self._measure_areas(is_ambiguous),
            doubtful_count=self._is_covered[doubtful_indices],
        )
        return totals, (areas[:, Channel.CENTER] == 0) & flag_blood_areas(areas)

    def trace_cohesive_cells(self) -> NDArray[np.void]:
        """Return the `VERTEX_DTYPE` outlines of the cells that form a group, or that may do so with the next window."""
        is_cytoplasm = self._masks[Channel.CELL] & (self._nucleus_distances < _MAX_CYTOPLASM_DISTANCE / _MAP_MPP)
        mask = cv2.erode(is_cytoplasm.view(np.uint8), _OPENING_KERNEL, anchor=(0, 0))
        mask = cv2.dilate(mask, _OPENING_KERNEL, anchor=(1, 1))
        self._draw_nuclei(mask)
        mask = cv2.bitwise_and(mask, self._is_covered.view(np.uint8))
        component_count, labels = cv2.connectedComponents(mask)
        components = np.asarray(labels, np.int32)
        is_kept = np.bincount(components[self._center_indices], minlength=component_count) >= MIN_GROUP_NUCLEUS_COUNT
        is_interior = cv2.erode(self._is_covered.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        is_kept[components[self._is_covered & ~is_interior]] = True
        is_kept[0] = False
        contours, hierarchy = cv2.findContours(
            is_kept.view(np.uint8).take(components), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
        )
        if not contours:
            return np.empty(0, VERTEX_DTYPE)
        lengths = np.fromiter(map(len, contours), np.int64)
        return self._build_rings(np.concatenate(contours)[:, 0, ::-1].astype(np.int64), lengths, hierarchy[0, :, 3])

    def _threshold_maps(self, channels: slice, probability: float) -> Mask:
        """Return the stacked (channels, rows, columns) masks of where the maps exceed `probability`."""
        maps = self._detections.maps[:, channels].swapaxes(0, 1)
        masks = np.zeros((*maps.shape[:2], self._window_height, maps.shape[3]), bool)
        np.greater(maps, probability, out=masks[:, :, : maps.shape[2]])
        return masks.reshape(len(maps), -1, maps.shape[3])

    def _get_offsets(self, window_indices: Indices) -> Indices:
        """Return the (N, 2) position of each window's origin in the stacked maps."""
        return np.outer(window_indices, (self._window_height, 0))

    def _locate_points(self, window_indices: Indices, points: Floats) -> tuple[Indices, Indices]:
        """Return the rows and columns in the stacked maps of `points`, which are in detector pixels."""
        positions = (points // AREA_STRIDE).astype(int).clip(0, np.subtract(self._detections.maps.shape[2:], 1))
        rows, columns = (positions + self._get_offsets(window_indices)).T
        return rows, columns

    def _measure_areas(self, mask: Mask) -> Floats:
        """Return the area of `mask` in each patch, in µm²."""
        counts = (cv2.integral(mask.view(np.uint8))[self._corners] * self._corner_signs).sum(axis=0)
        return np.asarray(counts * self._pixel_areas)

    def _draw_nuclei(self, mask: cv2.typing.MatLike) -> None:
        detections = self._detections
        # OpenCV fills every pixel that an edge passes through, which adds half a pixel to the radius.
        padding = (_MAX_NUCLEAR_GAP - _MAP_MPP) / 2 / DETECTOR_MPP
        # One call leaves small holes where nuclei overlap, so each ring has an edge that connects it to its center.
        rays = [0, *range(0, len(RAY_DIRECTIONS), 2), 0]
        radii = detections.radii[:, rays] + padding
        radii[:, 0] = 0
        vertices = np.round((detections.centers[:, None] + radii[..., None] * RAY_DIRECTIONS[rays]) / AREA_STRIDE - 0.5)
        vertices += self._get_offsets(detections.image_indices)[:, None]
        rows, columns = np.moveaxis(vertices.astype(np.int32), 2, 0)
        # Most nuclei lie in cytoplasm that is already in `mask`, and passing a polygon to OpenCV holds the GIL.
        is_drawn = mask[rows.clip(0, mask.shape[0] - 1), columns.clip(0, mask.shape[1] - 1)].all(axis=1)
        cv2.fillPoly(mask, list(np.dstack([columns, rows])[~is_drawn]), 1)

    def _build_rings(self, points: Indices, lengths: Indices, parents: NDArray[np.integer]) -> NDArray[np.void]:
        """Return the vertex records of contours, given their concatenated y, x `points` in the stacked maps."""
        firsts, is_hole = lengths.cumsum() - lengths, parents >= 0
        following = np.roll(points, -1, axis=0)
        following[firsts + lengths - 1] = points[firsts]
        areas = np.abs(np.add.reduceat(points[:, 0] * following[:, 1] - points[:, 1] * following[:, 0], firsts)) / 2
        order = np.lexsort((is_hole, np.where(is_hole, parents, np.arange(len(parents)))))
        # Most rings are small holes, which `merge_outlines` would fill after spending most of its time on them.
        order = order[~is_hole[order] | (areas[order] * _MAP_MPP**2 >= MIN_HOLE_AREA_UM2)]
        # A ring needs three vertices, so the points of a shorter contour are repeated.
        counts = np.maximum(lengths[order], 3)
        ring_indices = order.repeat(counts)
        steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        points = points[firsts[ring_indices] + steps % lengths[ring_indices]]
        window_indices, points[:, 0] = np.divmod(points[:, 0], self._window_height)
        origins, scales = self._windows.origins[window_indices], self._windows.scales[window_indices]
        vertices = np.zeros(len(points), VERTEX_DTYPE)
        vertices["y"], vertices["x"] = (origins + (points + 0.5) * AREA_STRIDE * scales).T
        vertices["starts_ring"], vertices["is_hole"] = steps == 0, is_hole[ring_indices]
        return vertices
