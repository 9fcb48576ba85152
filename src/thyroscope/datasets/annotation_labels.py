"""Derive patch labels from a slide's annotations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from thyroscope.arrays import Indices, Mask
from thyroscope.classes import IGNORE
from thyroscope.cohorts.aliases import Aliases, format_unknown_classes_error
from thyroscope.errors import FileError, format_name_list
from thyroscope.slides.annotations.annotation import Annotation, split_geometry
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.annotations.placement import assign_regions, is_outside
from thyroscope.slides.annotations.predictions import exclude_predictions
from thyroscope.slides.slide import Slide

MIN_STAIN_COVERAGE = 0.25
"""The fraction of a patch's stained pixels that the polygons of one class must cover to label it."""

type StainMaskReader = Callable[[int], Mask]


class _UnusedCause(Enum):
    """Why an annotation labels no patch. A value completes "annotations that ..."."""

    NO_CLASS = "have no class"
    LINE = "are lines"
    OUTSIDE_SLIDE = "lie outside the slide"
    NO_PATCH = "lie on no kept patch"


class AnnotationLabeler:
    """A spatial index of one slide's points and polygons, ranked by class severity. Ignore outranks every class.

    Args:
        slide: The annotated slide.
        paths: Its annotation files.
        classes: The class names, least severe first.
        aliases: The user's alternative names for the classes.

    Raises:
        FileError: An annotation has an unknown class, or all of them lie outside `slide`.
    """

    def __init__(self, slide: Slide, paths: Sequence[Path], classes: Sequence[str], aliases: Aliases) -> None:
        self._file_names = ", ".join(map(str, paths))
        self._labels_by_rank = [*classes, IGNORE]
        self._ignore_rank = len(classes)
        self._prediction_warnings: list[str] = []
        annotations = []
        for path in paths:
            accepted, warnings = exclude_predictions(load_annotations(path, include_predictions=True), path)
            annotations += assign_regions(accepted, slide, path)
            self._prediction_warnings += warnings

        labels = {annotation.label for annotation in annotations if annotation.label}
        class_by_label = {label: aliases.match_class(label, classes) for label in labels}
        if unknown_labels := sorted(label for label, class_name in class_by_label.items() if class_name is None):
            raise FileError(f"{self._file_names}: {format_unknown_classes_error(unknown_labels, classes)}")

        self._usable, self._unused = _partition_annotations(annotations, slide)
        if not self._usable and (outside := self._unused.get(_UnusedCause.OUTSIDE_SLIDE)):
            raise FileError(
                f"{self._file_names}: every annotation lies outside the slide ({_format_titles(outside)}). "
                "Check that the annotations belong to this slide."
            )
        class_names = [class_by_label[annotation.label or ""] or IGNORE for annotation in self._usable]
        self._ranks = np.array([self._labels_by_rank.index(name) for name in class_names], int)
        self._regions = np.array([annotation.region for annotation in self._usable], int)
        self._geometries = np.array([annotation.geometry for annotation in self._usable], object)
        self._tree = shapely.STRtree(self._geometries)
        self.has_classes = bool((self._ranks < self._ignore_rank).any())
        """Whether any usable annotation has a class other than Ignore."""

    def list_warnings(self) -> list[str]:
        """Return one warning for each cause of annotations that label no patch. Call it after `label_patches`."""
        return self._prediction_warnings + [
            f"{self._file_names}: skipped annotations that {cause.value} ({len(annotations)}): "
            f"{_format_titles(annotations)}."
            for cause, annotations in self._unused.items()
            if annotations
        ]

    def build_table(self) -> pd.DataFrame:
        """Return the `region`, `label` and `geometry` of each usable point and polygon."""
        labels = np.array(self._labels_by_rank)[self._ranks]
        return pd.DataFrame({"region": self._regions, "label": labels, "geometry": self._geometries})

    def has_class_in_square(self, region: int, y: int, x: int, size: int) -> bool:
        """Return whether an annotation other than Ignore intersects the square at (`y`, `x`), in level-0 pixels."""
        indices = self._find_intersecting(region, shapely.box(x, y, x + size, y + size))
        return bool((self._ranks[indices] < self._ignore_rank).any())

    def label_patches(self, locations: pd.DataFrame, read_stain_mask: StainMaskReader) -> list[str | None]:
        """Return each patch's most severe applicable label, or None if no annotation applies.

        Args:
            locations: One row per patch, with `region`, `y`, `x` and `size` in level-0 pixels.
            read_stain_mask: Returns the (height, width) mask of stained pixels for a row position. It is called
                only for patches that a polygon covers partially.
        """
        labels: list[str | None] = []
        intersected_indices: set[int] = set()
        for position, (region, y, x, size) in enumerate(locations[["region", "y", "x", "size"]].to_numpy()):
            patch_box = shapely.box(x, y, x + size, y + size)
            indices = self._find_intersecting(region, patch_box)
            intersected_indices.update(indices)
            stain_mask = None
            label = None
            for rank in np.unique(self._ranks[indices])[::-1]:
                geometries = self._geometries[indices[self._ranks[indices] == rank]]
                if not any(_applies_unconditionally(geometry, patch_box) for geometry in geometries):
                    stain_mask = read_stain_mask(position) if stain_mask is None else stain_mask
                    if _compute_stain_coverage(geometries, patch_box, stain_mask) < MIN_STAIN_COVERAGE:
                        continue
                label = self._labels_by_rank[rank]
                break
            labels.append(label)
        self._unused[_UnusedCause.NO_PATCH] = [
            self._usable[index]
            for index in np.flatnonzero(self._ranks < self._ignore_rank)
            if index not in intersected_indices
        ]
        return labels

    def _find_intersecting(self, region: int, box: BaseGeometry) -> Indices:
        """Return the indices of the usable annotations of scan region `region` that intersect `box`."""
        indices: Indices = self._tree.query(box, predicate="intersects")
        return indices[np.flatnonzero(self._regions[indices] == region)]


def _partition_annotations(
    annotations: Sequence[Annotation], slide: Slide
) -> tuple[list[Annotation], dict[_UnusedCause, list[Annotation]]]:
    """Split multi-part geometries, and return the usable points and polygons, and the rest by cause."""
    usable = []
    unused: dict[_UnusedCause, list[Annotation]] = defaultdict(list)
    regions = list(slide.each_region())
    for annotation in annotations:
        if not annotation.label:
            unused[_UnusedCause.NO_CLASS] += [] if annotation.tags else [annotation]
            continue
        for geometry in split_geometry(annotation.geometry):
            part = replace(annotation, geometry=geometry)
            if not geometry.area and geometry.geom_type != "Point":
                unused[_UnusedCause.LINE].append(part)
            elif is_outside(part, regions):
                unused[_UnusedCause.OUTSIDE_SLIDE].append(part)
            else:
                usable.append(part)
    return usable, unused


def _format_titles(annotations: Sequence[Annotation]) -> str:
    return format_name_list([annotation.title for annotation in annotations])


def _applies_unconditionally(geometry: BaseGeometry, patch_box: BaseGeometry) -> bool:
    """Return whether `geometry`, which intersects `patch_box`, labels the patch regardless of stain coverage."""
    if isinstance(geometry, shapely.Point):
        # Patches are half-open, so a point on a shared border belongs to only one.
        _, _, right, bottom = patch_box.bounds
        return geometry.x < right and geometry.y < bottom
    return patch_box.covers(geometry) or geometry.covers(patch_box)


def _compute_stain_coverage(geometries: NDArray[np.object_], patch_box: BaseGeometry, stain_mask: Mask) -> float:
    """Return the fraction of the pixels in `stain_mask` that lie inside any of `geometries`."""
    left, top, right, _ = patch_box.bounds
    # A stride of 2 is accurate enough for a fraction, and four times as fast.
    rows, columns = np.nonzero(stain_mask[::2, ::2])
    scale = (right - left) / len(stain_mask)
    x = left + (2 * columns + 0.5) * scale
    y = top + (2 * rows + 0.5) * scale
    is_covered = np.zeros(len(x), bool)
    for geometry in geometries:
        if geometry.area > 0:
            shapely.prepare(geometry)
            is_covered |= shapely.contains_xy(geometry, x, y)
    return float(is_covered.mean()) if len(x) else 0.0
