"""The `Annotation` type and geometry helpers."""

from dataclasses import dataclass

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.classes import normalize_name
from thyroscope.geometry import Color

# The name of a predicted object is "Predicted: <class>", optionally followed by " | <name given by a user>".
PREDICTION_PREFIX = "Predicted: "
NAME_SEPARATOR = " | "
TAG_SEPARATOR = ";"


@dataclass(frozen=True)
class Annotation:
    """A labeled shape on a slide.

    Attributes:
        label: The class name as the file spells it, or None if unclassified.
        geometry: A shapely geometry in (x, y) level-0 pixels.
        colour: The RGB display color, or None.
        name: The object's name or comment, or None.
        region: The index of the scan region, or None if the file does not specify it.
        plane: The index of the focal plane.
        is_on_canvas: Whether the coordinates are relative to OpenSlide's origin, as in ASAP, instead of the scan
            region's.
        nucleus: The outline of the nucleus, if the object is a QuPath cell. It is read, but not saved.
        tags: Findings outside the severity order, such as "Colloid". They label no patch.
    """

    label: str | None
    geometry: BaseGeometry
    colour: Color | None = None
    name: str | None = None
    region: int | None = None
    plane: int = 0
    is_on_canvas: bool = False
    nucleus: BaseGeometry | None = None
    tags: tuple[str, ...] = ()

    @property
    def note(self) -> str:
        """The part of `name` that a user wrote."""
        return (self.name or "") if self.predicted_label is None else (self.name or "").partition(NAME_SEPARATOR)[2]

    @property
    def predicted_label(self) -> str | None:
        """The class that a model predicted, if `name` records one."""
        if self.name and self.name.startswith(PREDICTION_PREFIX):
            return self.name.removeprefix(PREDICTION_PREFIX).partition(NAME_SEPARATOR)[0]
        return None

    @property
    def is_prediction(self) -> bool:
        """Whether `label` is a model's output that no person has changed or accepted."""
        return self.predicted_label is not None and normalize_name(self.predicted_label) == normalize_name(
            self.label or ""
        )

    @property
    def title(self) -> str:
        """A description for messages, such as "'VI' at x 120, y 340"."""
        left, top, right, bottom = self.geometry.bounds
        location = "" if self.geometry.is_empty else f" at x {(left + right) / 2:.0f}, y {(top + bottom) / 2:.0f}"
        display_name = self.name or self.label
        return (repr(display_name) if display_name else "an unnamed annotation") + location


def parse_tags(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(TAG_SEPARATOR))))


def repair_geometry(geometry: BaseGeometry) -> BaseGeometry:
    """Return a valid 2D version of `geometry`, as freehand outlines often self-intersect.

    Raises:
        ValueError: If `geometry` is invalid because a coordinate is not finite.
    """
    geometry_2d = shapely.force_2d(geometry) if geometry.has_z else geometry
    if geometry_2d.is_valid:
        return geometry_2d
    if not np.isfinite(shapely.get_coordinates(geometry_2d)).all():
        raise ValueError("some coordinates are not finite")
    return shapely.make_valid(geometry_2d, method="structure")


def split_geometry(geometry: BaseGeometry) -> list[BaseGeometry]:
    """Return the non-empty points, lines and polygons that `geometry` consists of."""
    return [part for part in shapely.get_parts(shapely.get_parts(geometry)) if not part.is_empty]
