"""The layers that cover a Z-stack with its extended-focus image."""

from collections.abc import Sequence

import dask.array as da
from napari.layers import Image, Layer

from thyroscope.plugin.layers.factory import SLIDE_KEY, build_overlay_options
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.slides.slide import Slide

_EXTENDED_FOCUS_KEY = "thyroscope_extended_focus"


def find_extended_focus_layers(state: ViewerState) -> list[Layer]:
    return [layer for layer in state.viewer.layers if _EXTENDED_FOCUS_KEY in layer.metadata]


def show_extended_focus(state: ViewerState, slide: Slide, pyramids: Sequence[list[da.Array]]) -> None:
    """Add the pyramid of each scan region of `slide` directly above its layers, if it is still the current slide."""
    if slide is not state.slide or find_extended_focus_layers(state):
        return
    layers, active_layer = state.viewer.layers, state.viewer.layers.selection.active
    index = 1 + max(index for index, layer in enumerate(layers) if SLIDE_KEY in layer.metadata)
    for region, levels in enumerate(pyramids):
        options = build_overlay_options("Extended focus", state.transform, region)
        options["metadata"][_EXTENDED_FOCUS_KEY] = True
        options |= {"rgb": True, "contrast_limits": (0, 255), "interpolation2d": "linear", "cache": False}
        layers.insert(index, Image(levels if len(levels) > 1 else levels[0], multiscale=len(levels) > 1, **options))
    layers.selection.active = active_layer
