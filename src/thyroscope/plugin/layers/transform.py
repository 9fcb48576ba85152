"""Conversion between a slide's level-0 pixels and napari's world coordinates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thyroscope.geometry import Point
from thyroscope.slides.slide import Slide

_REGION_GAP_FRACTION = 0.03
"""The gap between scan regions, as a fraction of the widest region's width."""


class WorldTransform:
    """Positions a slide's scan regions from left to right, in file order.

    The world unit is µm, or the pixel if there is no slide or no pixel size. Level-0 coordinates have their origin at
    the corner of the first pixel, and napari's at its center.

    Args:
        slide: The slide, or None.
        get_viewer_unit: Returns the pint unit of the viewer's camera and pointer, or None if it ignores units.
    """

    def __init__(self, slide: Slide | None, get_viewer_unit: Callable[[], Any] = lambda: None) -> None:
        self._get_viewer_unit = get_viewer_unit
        regions = list(slide.each_region()) if slide else []
        self.region_count = len(regions)
        self._plane_count = max((region.planes for region in regions), default=1)
        self._mpps = [region.mpp for region in regions] or [None]
        self._pixel_sizes = [mpp or 1.0 for mpp in self._mpps]
        self._unit = "µm" if any(region.mpp for region in regions) else "pixel"
        widths = np.array([region.shape[1] for region in regions] or [0]) * self._pixel_sizes
        self._gap = _REGION_GAP_FRACTION * widths.max()
        self._x_offsets = np.cumsum([0, *(widths[:-1] + self._gap)])

    def get_placement(self, region: int, downsample: float = 1, has_planes: bool = False) -> dict[str, Any]:
        """Return `scale`, `translate` and `units` for an image layer whose pixel spans `downsample` level-0 pixels."""
        scale = (downsample * self._pixel_sizes[region],) * 2
        translate = tuple(self.from_level_0(region, np.full(2, downsample / 2)).tolist())
        if has_planes:
            return {"scale": (1, *scale), "translate": (0, *translate), "units": ("pixel", self._unit, self._unit)}
        return {"scale": scale, "translate": translate, "units": (self._unit,) * 2}

    def get_mpp(self, region: int) -> float | None:
        return self._mpps[region]

    def get_annotation_placement(self) -> dict[str, Any]:
        """Return the placement of a Shapes or Points layer whose data are QuPath coordinates on the first region."""
        return self.get_placement(0) | {"translate": tuple(self.from_level_0(0, np.zeros(2)).tolist())}

    def from_level_0(self, region: int, points: NDArray[Any]) -> NDArray[np.float64]:
        """Convert (..., 2) `points` in (y, x) from the level-0 pixels of `region` to world coordinates."""
        return np.asarray((points - 0.5) * self._pixel_sizes[region] + (0, self._x_offsets[region]))

    def to_level_0(self, region: int, points: NDArray[Any]) -> NDArray[np.float64]:
        """Convert (..., 2) `points` in (y, x) from world coordinates to the level-0 pixels of `region`."""
        return np.asarray((points - (0, self._x_offsets[region])) / self._pixel_sizes[region] + 0.5)

    def to_slide_point(self, position: Sequence[float]) -> Point:
        """Convert a `position` in the viewer's units to level-0 pixels on the nearest region."""
        world_position = np.array(position[-2:]) / self.get_viewer_scale()
        region = self.get_nearest_region(world_position[-1])
        return Point(region, *self.to_level_0(region, world_position).tolist())

    def get_viewer_scale(self) -> float:
        """Return the viewer's units per world unit. napari uses the smallest unit of any layer, ours or not."""
        unit = self._get_viewer_unit()
        return 1.0 if unit is None else 1 / self.get_unit_scale(unit)

    def get_unit_scale(self, unit: Any) -> float:
        """Return the size of the pint `unit` in world units, or 1 if there is no conversion between them."""
        quantity = 1 * unit
        return float(quantity.m_as(self._unit)) if quantity.is_compatible_with(self._unit) else 1.0

    def get_plane(self, position: Sequence[float]) -> int:
        """Return the focal plane at a world `position`. Other layers may add axes, or extend the range of this one."""
        return min(max(round(float(position[-3])), 0), self._plane_count - 1) if len(position) > 2 else 0

    def get_nearest_region(self, world_x: float) -> int:
        return max(0, int(self._x_offsets.searchsorted(world_x + self._gap / 2)) - 1)
