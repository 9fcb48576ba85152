"""Transient shapes that are drawn over the canvas in screen pixels: a selection, a stroke or a ruler."""

from dataclasses import dataclass

from shapely.geometry.base import BaseGeometry

SELECTION_COLOR = "#ffffff"


@dataclass(frozen=True)
class Sketch:
    region: int
    geometry: BaseGeometry
    """In x, y level-0 pixels of the scan region."""
    color: str = SELECTION_COLOR
    has_handles: bool = False
    """Whether each vertex is marked."""
    width: float = 0
    """The width of a translucent brush stroke in level-0 pixels, or 0 for a thin outline."""
    text: str = ""
    """A caption at the last vertex."""
