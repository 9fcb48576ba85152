"""The viewer's camera and pointer, in a slide's level-0 pixels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from napari.components import ViewerModel
from numpy.typing import NDArray

from thyroscope.arrays import Floats
from thyroscope.defaults import MPP_AT_1X
from thyroscope.geometry import Location, Point
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.reading.frames import Frame

LEFT_BUTTON = 1
HIT_TOLERANCE_PX = 8
"""The maximum distance from a click to what it selects, in screen pixels."""
_MAX_FRAME_MAGNIFICATION = 40
_FRAME_FILL_FRACTION = 0.8
_PATCHES_ACROSS_CANVAS = 3
_CLICK_TOLERANCE_PX = 4


def get_visible_bounds(
    viewer: ViewerModel, transform: WorldTransform, region: int
) -> tuple[float, float, float, float]:
    """Return the canvas's (top, left, bottom, right) in the level-0 pixels of `region`."""
    camera = viewer.scene.camera
    half_extent = np.array(viewer.canvas.size) / 2 / camera.zoom
    corners = np.add(camera.center[-2:], [-half_extent, half_extent]) / transform.get_viewer_scale()
    top, left, bottom, right = transform.to_level_0(region, corners).ravel()
    return top, left, bottom, right


def get_visible_frame(viewer: ViewerModel, transform: WorldTransform) -> Frame:
    """Return the canvas's field of view, on the scan region at its center."""
    region = transform.to_slide_point(viewer.scene.camera.center).region
    bounds = map(float, get_visible_bounds(viewer, transform, region))
    return Frame(region, transform.get_plane(viewer.dims.point), *bounds)


def to_canvas_pixels(
    viewer: ViewerModel, transform: WorldTransform, region: int, points_xy: Floats
) -> NDArray[np.float64]:
    """Convert (N, 2) x, y points from the level-0 pixels of `region` to the canvas's."""
    camera = viewer.scene.camera
    positions = transform.from_level_0(region, points_xy[:, ::-1]) * transform.get_viewer_scale()
    return np.asarray(((positions - camera.center[-2:]) * camera.zoom + np.divide(viewer.canvas.size, 2))[:, ::-1])


def center_on_point(viewer: ViewerModel, transform: WorldTransform, point: Point) -> None:
    position = transform.from_level_0(point.region, np.array(point[1:])) * transform.get_viewer_scale()
    viewer.scene.camera.center = tuple(position)


def show_frame(viewer: ViewerModel, transform: WorldTransform, frame: Frame, mpp: float | None) -> None:
    """Center `frame` at 40×, or at the highest lower magnification at which it is whole."""
    min_height, min_width = np.multiply(viewer.canvas.size, MPP_AT_1X / _MAX_FRAME_MAGNIFICATION / mpp if mpp else 1)
    height, width = frame.height / _FRAME_FILL_FRACTION, frame.width / _FRAME_FILL_FRACTION
    bounds = frame.resize(max(height, min_height), max(width, min_width)).bounds
    zoom_to_bounds(viewer, transform, frame.region, frame.plane, bounds)


def zoom_to_location(viewer: ViewerModel, transform: WorldTransform, location: Location) -> None:
    """Center the camera on `location`, zoom to show its neighbors, and select its focal plane."""
    margin = location.size * (_PATCHES_ACROSS_CANVAS - 1) / 2
    top, left = location.y - margin, location.x - margin
    size = _PATCHES_ACROSS_CANVAS * location.size
    zoom_to_bounds(viewer, transform, location.region, location.plane, (top, left, top + size, left + size))


def zoom_to_bounds(
    viewer: ViewerModel, transform: WorldTransform, region: int, plane: int, bounds: tuple[float, float, float, float]
) -> None:
    """Fit the camera to (top, left, bottom, right) `bounds` in the level-0 pixels of `region`, and select `plane`."""
    corners = transform.from_level_0(region, np.reshape(bounds, (2, 2))) * transform.get_viewer_scale()
    viewer.scene.camera.center = tuple(corners.mean(axis=0))
    viewer.scene.camera.zoom = (np.array(viewer.canvas.size) / (corners[1] - corners[0])).min()
    if viewer.dims.ndim > 2:
        viewer.dims.set_point(-3, plane)


def detect_click(event: Any, on_click: Callable[[], None]) -> Iterator[None]:
    """Call `on_click` if the left button is released without a drag. Yield from this in a napari drag callback."""
    press_position = np.array(event.pos)
    is_left_button = event.button == LEFT_BUTTON
    has_moved = False
    yield
    while event.type == "mouse_move":
        has_moved |= np.abs(event.pos - press_position).max() > _CLICK_TOLERANCE_PX
        yield
    if is_left_button and not has_moved:
        on_click()
