"""The state of a viewer's camera: its position, magnification and focal plane on the current slide."""

from typing import Any

import numpy as np
from napari.components import ViewerModel
from psygnal import Signal

from thyroscope.defaults import MPP_AT_1X
from thyroscope.geometry import Point
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.slides.slide import Slide


class CameraState:
    """Reads and moves the camera of `viewer`, in the units of the slide that `set_slide` was last given."""

    view_changed = Signal()
    """Emitted when the camera or the focal plane changes."""

    def __init__(self, viewer: ViewerModel) -> None:
        self.transform = WorldTransform(None)
        self._viewer = viewer
        self._slide: Slide | None = None
        self._fitted_view: tuple[float, ...] = ()
        self._view_events = viewer.scene.camera.events.center, viewer.scene.camera.events.zoom, viewer.dims.events.point
        for event in self._view_events:
            event.connect(self._on_view_changed)

    def close(self) -> None:
        for event in self._view_events:
            event.disconnect(self._on_view_changed)

    def set_slide(self, slide: Slide | None) -> None:
        self._slide = slide
        self.transform = WorldTransform(slide, self._get_viewer_unit)

    def fit_view(self) -> None:
        self._viewer.reset_view()
        self._fitted_view = self._get_view()

    def refit_view(self) -> None:
        """Fit the slide to a resized canvas, unless the camera has moved since it was fitted."""
        if self._fitted_view and np.allclose(self._fitted_view, self._get_view(), rtol=1e-3):
            self.fit_view()

    def get_view_center(self, slide: Slide) -> Point | None:
        """Return the camera's center in level-0 pixels, or None if `slide` is not current. Any thread may call this."""
        return self.transform.to_slide_point(self._viewer.scene.camera.center) if slide is self._slide else None

    def get_visible_plane(self) -> int:
        return self.transform.get_plane(self._viewer.dims.point)

    def get_screen_pixel_size(self, region: int) -> float:
        """Return the size of a screen pixel in the level-0 pixels of `region`."""
        slide_pixel_size = (self.transform.get_mpp(region) or 1) * self.transform.get_viewer_scale()
        return float(1 / self._viewer.scene.camera.zoom / slide_pixel_size)

    def get_magnification(self) -> float | None:
        """Return the equivalent objective magnification, or None without a pixel size."""
        if not (self._slide and self._slide.mpp):
            return None
        return float(MPP_AT_1X * self._viewer.scene.camera.zoom * self.transform.get_viewer_scale())

    def set_magnification(self, magnification: float) -> None:
        if current := self.get_magnification():
            self._viewer.scene.camera.zoom *= magnification / current

    def _get_view(self) -> tuple[float, ...]:
        return self._viewer.scene.camera.zoom, *self._viewer.scene.camera.center

    def _get_viewer_unit(self) -> Any:
        units = self._viewer.dims.units
        return units[-1] if units else None

    def _on_view_changed(self) -> None:
        self.view_changed.emit()
