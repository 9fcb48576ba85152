import sys

import napari
import npe2
import numpy as np
import pytest

from tests.plugin.driver import TIMEOUT_SECONDS, PanelDriver, list_job_threads
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_tiff
from thyroscope.plugin.launch import SWITCH_INTERVAL_SECONDS


@pytest.fixture(scope="session", autouse=True)
def discover_plugins():
    """napari discovers plugins when it opens a window, but not for a `ViewerModel`."""
    npe2.PluginManager.instance().discover()


@pytest.fixture(scope="package", autouse=True)
def shorten_switch_interval():
    """Use the interval that `open_window` sets. With the default, the window waits for the GIL while a job runs."""
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    yield
    sys.setswitchinterval(switch_interval)


@pytest.fixture
def driver(qtbot):
    """A driver for a new window. The test fails if a job outlives the window."""
    viewer = napari.Viewer()
    yield PanelDriver(viewer)
    viewer.close()
    qtbot.waitUntil(lambda: not list_job_threads(), timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="session")
def large_slide(tmp_path_factory):
    """A slide of 200 × 200 stained patches, for tests that act while a prediction runs."""
    pixels = np.tile(draw_spots(create_background(PATCH_SIZE, PATCH_SIZE), {(0, 0): "II"}), (200, 200, 1))
    return write_tiff(tmp_path_factory.mktemp("large") / "large.tif", pixels, downsamples=(8,), tile=(256, 256))
