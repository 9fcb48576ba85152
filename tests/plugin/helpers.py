"""Helpers for the tests that use a viewer without a window."""

from napari.components import ViewerModel

from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.workflows.view import open_for_viewing

PLUGIN_NAME = "napari-thyroscope"
CELL_LAYERS = ["Cell groups", "Nuclei"]
RESULT_LAYERS = ["Heat map", "Class", "Uncertainty", "Attention", "Novelty"]


def create_viewer_state(slide_path):
    """Return the state of a new `ViewerModel` that displays the slide at `slide_path`."""
    state = ViewerState(ViewerModel())
    state.open_slide(open_for_viewing(slide_path))
    return state


def get_layer_names(viewer):
    return [layer.name for layer in viewer.layers]


def get_visible_layer_names(viewer):
    return [layer.name for layer in viewer.layers if layer.visible]
