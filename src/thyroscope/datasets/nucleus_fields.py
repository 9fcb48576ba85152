"""Interpret a slide's annotations as fields in which every nucleus is marked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.classes import IGNORE, normalize_name
from thyroscope.errors import FileError
from thyroscope.slides.annotations.annotation import Annotation, split_geometry
from thyroscope.slides.slide import Slide

NUCLEUS_LABEL = "Nucleus"
FIELD_LABEL = "Field"
UNCONFIRMED_FIELD_LABEL = "Unconfirmed field"
"""A field that is still being corrected. It never trains."""
# Edge lengths of bounding boxes, in µm.
_MAX_NUCLEUS_SIZE = 40.0
_MAX_IMAGE_SIZE = 1200.0
_MAX_FIELD_SIZE = 2000.0
_MIN_FIELD_SIZE = 16.0
# In µm². A smaller polygon marks a position.
_MIN_OUTLINE_AREA = 6.0
# Repairing an outline that touches itself splits off parts below this fraction of the largest part's area.
_MAX_FRAGMENT_FRACTION = 0.25


@dataclass(frozen=True)
class NucleusField:
    """An area of one focal plane. Geometries are in x, y level-0 pixels of the scan `region`."""

    region: int
    plane: int
    geometry: BaseGeometry
    nuclei: tuple[BaseGeometry, ...]
    """A point or a polygon for every nucleus whose center is in `geometry`."""


def has_label(annotation: Annotation, *labels: str) -> bool:
    """Return whether the class of `annotation` is one of `labels`, in any letter case."""
    return normalize_name(annotation.label or "") in map(normalize_name, labels)


def is_field(annotation: Annotation) -> bool:
    """Return whether `annotation` is a confirmed or unconfirmed field."""
    return has_label(annotation, FIELD_LABEL, UNCONFIRMED_FIELD_LABEL)


def select_inside(nuclei: Sequence[Annotation], field: Annotation) -> list[Annotation]:
    """Return those of `nuclei` whose center is in `field`, on its scan region and focal plane."""
    candidates = [item for item in nuclei if (item.region or 0, item.plane) == (field.region or 0, field.plane)]
    centers = shapely.centroid(np.array([nucleus.geometry for nucleus in candidates], object))
    return [candidates[index] for index in np.flatnonzero(shapely.intersects(field.geometry, centers))]


def extract_fields(annotations: Sequence[Annotation], slide: Slide) -> tuple[list[NucleusField], list[str]]:
    """Return the confirmed fields of `slide`, and warnings about the annotations that are not used.

    Args:
        annotations: The slide's annotations with their region indices, including predictions.
        slide: A slide with a pixel size.

    Raises:
        FileError: A field is invalid, or there is none and the slide is too large to be one.
    """
    mpps = [region.mpp or 0.0 for region in slide.each_region()]
    markers = list(filter(_may_mark_nuclei, annotations))
    parts = [part for marker in markers for part in _split_marker(marker, mpps[marker.region or 0])]
    nuclei = [part for part in parts if _measure_size(part.geometry) * mpps[part.region or 0] <= _MAX_NUCLEUS_SIZE]
    warnings = []
    if oversized_count := len(parts) - len(nuclei):
        warnings.append(
            f"{slide.path}: objects over {_MAX_NUCLEUS_SIZE:g} µm across are not taken as nuclei ({oversized_count})."
        )
    areas = [annotation for annotation in annotations if is_field(annotation)]
    if not areas:
        # Only an empty file states that an image has no nuclei, and only a field accepts predictions.
        if annotations and (not nuclei or any(nucleus.is_prediction for nucleus in nuclei)):
            cause = "its nuclei are predictions" if nuclei else "its annotations mark no nuclei"
            return [], [f"{slide.path} is not used, as {cause} and it has no region of class '{FIELD_LABEL}'."]
        areas = list(_cover_image(slide, nuclei))
    unused_count = len(nuclei) - len({id(nucleus) for area in areas for nucleus in select_inside(nuclei, area)})
    if unused_count:
        warnings.append(f"{slide.path}: nuclei outside every field are not used ({unused_count}).")
    confirmed_areas = [
        _subtract_ignored(part, annotations)
        for area in areas
        if has_label(area, FIELD_LABEL)
        for part in _split_field(area, slide.get_region(area.region or 0))
    ]
    fields = [
        NucleusField(
            area.region or 0, area.plane, area.geometry, tuple(item.geometry for item in select_inside(nuclei, area))
        )
        for area in confirmed_areas
        if not area.geometry.is_empty
    ]
    return fields, warnings


def _may_mark_nuclei(annotation: Annotation) -> bool:
    if annotation.is_prediction:
        return has_label(annotation, NUCLEUS_LABEL)
    return not is_field(annotation) and not has_label(annotation, IGNORE)


def _measure_size(geometry: BaseGeometry) -> float:
    left, top, right, bottom = geometry.bounds
    return max(right - left, bottom - top)


def _split_marker(annotation: Annotation, mpp: float) -> Iterator[Annotation]:
    """Yield a point or a polygon for each object that `annotation` marks."""
    parts = split_geometry(annotation.nucleus or annotation.geometry)
    min_area = _MAX_FRAGMENT_FRACTION * max((part.area for part in parts), default=0)
    for part in parts:
        if part.area >= min_area:
            is_position = part.area * mpp**2 < _MIN_OUTLINE_AREA and _measure_size(part) * mpp <= _MAX_NUCLEUS_SIZE
            yield replace(annotation, geometry=part.centroid if is_position else part)


def _cover_image(slide: Slide, nuclei: Sequence[Annotation]) -> Iterator[Annotation]:
    """Yield a field over the whole of a camera image, for each focal plane that has `nuclei`."""
    height, width = slide.shape
    if slide.region_count > 1 or max(height, width) * (slide.mpp or 0) > _MAX_IMAGE_SIZE:
        raise FileError(
            f"{slide.path} has no region of class '{FIELD_LABEL}', and is too large to be one field (over "
            f"{_MAX_IMAGE_SIZE:g} µm across, or several scan regions). Draw a '{FIELD_LABEL}' region around each area "
            "in which every nucleus is marked."
        )
    for plane in sorted({nucleus.plane for nucleus in nuclei} or {0}):
        yield Annotation(FIELD_LABEL, shapely.box(0, 0, width, height), region=0, plane=plane)


def _split_field(field: Annotation, region: Slide) -> Iterator[Annotation]:
    """Yield each polygon of `field`, clipped to `region`. Raise `FileError` if there is none of a usable size."""
    height, width = region.shape
    parts = [part for part in split_geometry(field.geometry & shapely.box(0, 0, width, height)) if part.area]
    sizes = [_measure_size(part) * (region.mpp or 0) for part in parts]
    if not parts or not 0 <= field.plane < region.planes:
        raise FileError(f"{region.path}: {field.title} covers no area of the slide. Check its annotation file.")
    if not _MIN_FIELD_SIZE <= max(sizes) <= _MAX_FIELD_SIZE:
        raise FileError(
            f"{region.path}: {field.title} is {max(sizes):.0f} µm across, and a field must be {_MIN_FIELD_SIZE:g} to "
            f"{_MAX_FIELD_SIZE:g} µm. Check the pixel size (--mpp), or redraw it."
        )
    yield from (
        replace(field, geometry=part) for part, size in zip(parts, sizes, strict=True) if size >= _MIN_FIELD_SIZE
    )


def _subtract_ignored(field: Annotation, annotations: Sequence[Annotation]) -> Annotation:
    ignored = [item.geometry for item in annotations if has_label(item, IGNORE) and item.region == field.region]
    return replace(field, geometry=field.geometry - shapely.union_all(ignored)) if ignored else field
