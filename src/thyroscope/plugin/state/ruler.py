"""The ruler: drag on the slide to measure a distance."""

import math
from collections.abc import Iterator
from typing import Any

import shapely

from thyroscope.plugin.layers.camera import LEFT_BUTTON
from thyroscope.plugin.layers.sketches import Sketch
from thyroscope.plugin.state.viewer import ViewerState

RULER_SKETCH_KEY = "ruler"
_COLOR = "#ffee00"


class Ruler:
    """While it is active, it holds the viewer's pointer, so that no other tool responds to a drag."""

    def __init__(self, viewer_state: ViewerState) -> None:
        self._viewer_state = viewer_state
        self._viewer = viewer_state.viewer

    def set_active(self, is_active: bool) -> None:
        if is_active != self._viewer_state.is_measuring:
            self._viewer_state.is_measuring = is_active
            callbacks = self._viewer.mouse_drag_callbacks
            (callbacks.append if is_active else callbacks.remove)(self._on_mouse_press)
            self._viewer_state.set_sketch(RULER_SKETCH_KEY, None)

    def _on_mouse_press(self, viewer: object, event: Any) -> Iterator[None]:
        state, camera = self._viewer_state, self._viewer.scene.camera
        if event.button != LEFT_BUTTON or not state.slide:
            return
        start = state.transform.to_slide_point(event.position)
        mpp = state.slide.get_region(start.region).mpp
        could_pan, camera.mouse_pan = camera.mouse_pan, False
        try:
            while event.type != "mouse_release":
                yield
                if (end := state.transform.to_slide_point(event.position)).region == start.region:
                    line = shapely.LineString([(start.x, start.y), (end.x, end.y)])
                    text = format_length(math.dist(start, end), mpp)
                    state.set_sketch(RULER_SKETCH_KEY, Sketch(start.region, line, _COLOR, has_handles=True, text=text))
        finally:
            camera.mouse_pan = could_pan


def format_length(length_px: float, mpp: float | None) -> str:
    if not mpp:
        return f"{length_px:,.0f} px"
    length_um = length_px * mpp
    return f"{length_um:.1f} µm" if length_um < 100 else f"{length_um:,.0f} µm"
