"""The objects that the panel passes to every page and view."""

from dataclasses import dataclass

from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.state.reading import ReadingState
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.widgets.device import DeviceSelector
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.loader import Loader
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.plugin.widgets.navigation import Navigator


@dataclass(frozen=True, kw_only=True)
class PanelContext:
    viewer_state: ViewerState
    project_state: ProjectState
    reading_state: ReadingState
    message_log: MessageLog
    job_bar: JobBar
    """Runs the foreground job, such as tiling, training, or predicting the current slide."""
    loader: Loader
    navigator: Navigator
    device_selector: DeviceSelector
