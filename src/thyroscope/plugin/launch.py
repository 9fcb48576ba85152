"""Open napari with the panel docked."""

import atexit
import gc
import sys
from pathlib import Path

import napari
from qtpy.QtCore import QTimer

from thyroscope.plugin.panel import Panel
from thyroscope.workflows.view import Viewable

SWITCH_INTERVAL_SECONDS = 0.0005
"""Qt calls into Python hundreds of times to add a layer, and while a job runs each call waits this long for the GIL."""


def dock_panel(viewer: napari.Viewer) -> Panel:
    """Return the panel of `viewer`, creating and docking it if necessary."""
    panel: Panel = viewer.window.add_plugin_dock_widget("napari-thyroscope", "Panel")[1]
    return panel


def open_window() -> tuple[napari.Viewer, Panel]:
    """Open a maximized viewer with the panel, and tune the interpreter for a responsive window.

    This changes the thread switch interval and freezes the garbage collector's generations. Both are process-wide, so
    use `dock_panel` instead in a process that Thyroscope did not start.
    """
    sys.setswitchinterval(min(sys.getswitchinterval(), SWITCH_INTERVAL_SECONDS))
    viewer = napari.Viewer(title="Thyroscope", show=False)
    panel = dock_panel(viewer)
    viewer.show()
    panel.window_layout.use_workstation_layout()
    if (window := panel.window()) and (screen := window.screen()):
        window.setGeometry(screen.availableGeometry())  # Maximizing needs a window manager.
        window.showMaximized()
    # A full collection over the objects of napari, or of the jobs that import torch, would block the window for 0.3 s.
    for job_bar in (panel.device_selector.job_bar, panel.predict_page.preload_job_bar):
        job_bar.busy_changed.connect(lambda _: gc.freeze())
    gc.freeze()
    atexit.register(gc.unfreeze)  # Otherwise triton reports its frozen objects as leaked.
    return viewer, panel


def launch(
    viewable: Viewable | None, model_path: Path | None, project_path: Path | None, extended_focus: bool = False
) -> None:
    """Open a window with the given slide, model and project, and run the event loop until it is closed."""
    _, panel = open_window()
    # Deferred until the window is laid out, so that the slide is fitted to the final size of the canvas.
    QTimer.singleShot(0, lambda: panel.open_inputs(viewable, model_path, project_path))
    if extended_focus:
        panel.viewer_state.slide_changed.connect(lambda: panel.viewer_state.defer(panel.toolbar.request_extended_focus))
    napari.run()
