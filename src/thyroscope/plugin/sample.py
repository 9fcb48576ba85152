"""The demo, under File > Open Sample."""

import napari

from thyroscope.plugin.launch import dock_panel
from thyroscope.plugin.layers.factory import SLIDE_KEY, LayerData
from thyroscope.plugin.reader import read_slide
from thyroscope.workflows.demo.run import get_default_directory, write_unseen_slide


def open_demo() -> list[LayerData]:
    """Return the layers of the demo's test slide, and start training the demo's model in the panel."""
    layers = read_slide(str(write_unseen_slide(get_default_directory())))
    if viewer := napari.current_viewer():
        dock_panel(viewer).run_demo(layers[0][1]["metadata"][SLIDE_KEY])
    return layers
