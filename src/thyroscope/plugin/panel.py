"""The dock widget, which creates the shared state and assembles the pages, job bars and message log."""

from collections import deque
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path

from napari.components import ViewerModel
from qtpy.QtCore import QEvent, QTimer
from qtpy.QtGui import QHideEvent, QShowEvent
from qtpy.QtWidgets import QApplication, QMainWindow, QSizePolicy, QVBoxLayout, QWidget

from thyroscope.errors import FileError
from thyroscope.plugin.pages.annotate import AnnotatePage
from thyroscope.plugin.pages.predict import PredictPage
from thyroscope.plugin.pages.read import ReadPage
from thyroscope.plugin.pages.review import ReviewPage
from thyroscope.plugin.pages.slides import SlidesPage
from thyroscope.plugin.pages.tile import TilePage
from thyroscope.plugin.pages.train import TrainPage
from thyroscope.plugin.state.annotator import Tool
from thyroscope.plugin.state.project import PageName, ProjectState
from thyroscope.plugin.state.reading import ReadingState
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.toolbar import Toolbar
from thyroscope.plugin.views.start_page import get_project_title
from thyroscope.plugin.views.worklist import WorklistView
from thyroscope.plugin.widgets.case_loader import CaseLoader
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.device import DeviceSelector
from thyroscope.plugin.widgets.factory import create_button, create_caption, create_column, create_row
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.loader import Loader
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.plugin.widgets.navigation import Navigator
from thyroscope.plugin.window_layout import WindowLayout
from thyroscope.slides.slide import Slide
from thyroscope.workflows.demo.run import Demo, demo_job
from thyroscope.workflows.preferences import load_preferences
from thyroscope.workflows.view import Viewable

_MIN_WIDTH = 376
_LOG_HEIGHT = 150
_DEFER_MS = 20


class Panel(QWidget):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self._deferred_callbacks: deque[Callable[[], None]] = deque()
        self._defer_timer = QTimer(self)
        self._defer_timer.setSingleShot(True)
        self._defer_timer.timeout.connect(self._call_deferred)
        # napari passes a proxy that wraps every layer it returns, which breaks identity comparisons.
        self.viewer_state = ViewerState(getattr(napari_viewer, "__wrapped__", napari_viewer), self._defer)
        self.destroyed.connect(self.viewer_state.close)
        self.project_state = ProjectState(self.viewer_state)
        self.reading_state = ReadingState(self.project_state)
        self.message_log = MessageLog()
        self.navigator = Navigator()
        self.job_bar = JobBar(self.message_log)
        self.background_job_bar = JobBar(self.message_log)
        self.loader = Loader(self.project_state, self.message_log)
        self.device_selector = DeviceSelector(self.message_log)
        context = PanelContext(
            viewer_state=self.viewer_state,
            project_state=self.project_state,
            reading_state=self.reading_state,
            message_log=self.message_log,
            job_bar=self.job_bar,
            loader=self.loader,
            navigator=self.navigator,
            device_selector=self.device_selector,
        )
        self._case_loader = CaseLoader(self.project_state, self.reading_state, self.message_log)
        self.toolbar = Toolbar(context)
        self.worklist_view = WorklistView(context)
        self.slides_page = SlidesPage(context)
        self.annotate_page = AnnotatePage(context)
        self.tile_page = TilePage(context)
        self.train_page = TrainPage(context, self.tile_page.curation_view.open)
        self.predict_page = PredictPage(context, self.background_job_bar)
        self.read_page = ReadPage(context, self.predict_page.analyze_slide)
        self.review_page = ReviewPage(context, self.train_page.start_training, self.tile_page.curation_view.open)
        self.next_action_button = create_button("", "Open the page for this step.")
        self.window_layout = WindowLayout(context, self.toolbar, self.read_page.gallery_pane, self)
        self.log_button = IconButton("console", "Messages, commands and the device", text="Log", is_checkable=True)
        self.copy_command_button = create_button("Copy command")
        self._last_command = ""
        self._build_layout()
        self._connect_signals()
        self.navigator.show_page(PageName.SLIDES)
        self._update_next_action()

    def open_inputs(self, viewable: Viewable | None, model_path: Path | None, project_path: Path | None) -> None:
        """Open the arguments of `thyroscope view`: first the project, and then the model and the slide."""
        if project_path:
            open_remaining = partial(self.open_inputs, viewable, model_path, None)
            self.loader.open_project(project_path, on_opened=open_remaining if viewable or model_path else None)
            return
        if model_path:
            self.project_state.set_model_path(model_path.resolve())
        if viewable and viewable.result:
            self.navigator.show_page(PageName.READ)
        elif model_path:
            self.navigator.show_page(PageName.PREDICT)
        if viewable:
            self.viewer_state.open_slide(viewable)

    def run_demo(self, slide: Slide) -> None:
        """Train the demo's model in the background, and display its result on `slide`."""

        def on_done(demo: Demo) -> None:
            self.project_state.set_model_path(demo.model)
            self.viewer_state.show_result(slide, demo.result)
            self.navigator.show_page(PageName.READ)

        self.navigator.show_page(PageName.PREDICT)
        self.job_bar.start_with_overwrite_prompt(demo_job, on_done=on_done)

    def showEvent(self, event: QShowEvent | None) -> None:
        dock = self.parent()
        if dock and isinstance(window := dock.parent(), QMainWindow):
            self.window_layout.attach(window)
        super().showEvent(event)

    def hideEvent(self, event: QHideEvent | None) -> None:
        # This is the only event that the panel receives when the window closes.
        self._save_pending_work()
        super().hideEvent(event)

    def changeEvent(self, event: QEvent | None) -> None:
        # When the dock is closed, napari unparents the panel without destroying it.
        if event and event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.tile_page.preview.set_active(False)
            self.tile_page.detector_selector.correction_view.corrector.set_active(False)
            self.annotate_page.annotator.select_tool(Tool.MOVE)
            self.predict_page.inspector_view.disconnect_viewer()
            self.read_page.disconnect_viewer()
            self.window_layout.detach()
            self._save_pending_work()
            self.viewer_state.close()
            for job_bar in (*self.findChildren(JobBar), *self.read_page.gallery_pane.findChildren(JobBar)):
                job_bar.discard_job()
        super().changeEvent(event)

    def _save_pending_work(self) -> None:
        self._case_loader.save_coverage()
        self.message_log.catch_errors(self.read_page.sign_off_view.save_draft)()

    def _defer(self, callback: Callable[[], None]) -> None:
        """Queue `callback`. The window processes its events after each one, because many of them add a layer."""
        self._deferred_callbacks.append(callback)
        if not self._defer_timer.isActive():
            self._defer_timer.start(_DEFER_MS)

    def _call_deferred(self) -> None:
        try:
            self._deferred_callbacks.popleft()()
        finally:
            if self._deferred_callbacks:
                self._defer_timer.start(_DEFER_MS)

    def _connect_signals(self) -> None:
        navigator = self.navigator
        catch_errors = self.message_log.catch_errors
        navigator.changed.connect(self._prepare_device)
        self.log_button.toggled.connect(self._prepare_device)
        self.toolbar.worklist_button.clicked.connect(catch_errors(self.worklist_view.open))
        self.toolbar.open_menu.aboutToShow.connect(self._fill_open_menu)
        for button in self.annotate_page.tool_buttons.values():
            button.clicked.connect(lambda: self.toolbar.ruler_button.setChecked(False))
        self.read_page.gallery_requested.connect(self.window_layout.show_gallery)
        start_page = self.window_layout.start_page
        start_page.open_project_button.clicked.connect(self.slides_page.open_project_button.click)
        start_page.open_slide_button.clicked.connect(self.slides_page.open_slide_button.click)
        start_page.demo_button.clicked.connect(
            lambda: self.viewer_state.viewer.open_sample("napari-thyroscope", "demo")
        )
        start_page.project_selected.connect(self._open_recent_project)
        self.next_action_button.clicked.connect(
            lambda: navigator.show_page(self.project_state.suggest_next_action().page)
        )
        self.message_log.command_shown.connect(self._set_last_command)
        self.copy_command_button.clicked.connect(self._copy_last_command)
        # Closes the views, which display the previous project.
        self.project_state.project_changed.connect(lambda: navigator.show_page(navigator.current_page))
        for signal in (self.project_state.status_changed, self.viewer_state.result_changed, navigator.changed):
            signal.connect(catch_errors(self._update_next_action))

    def _prepare_device(self) -> None:
        if self.navigator.current_page.runs_networks or self.log_button.isChecked():
            self.device_selector.ensure_resolved()

    def _fill_open_menu(self) -> None:
        menu = self.toolbar.open_menu
        menu.clear()
        for button in (self.slides_page.open_project_button, self.slides_page.open_slide_button):
            menu.addAction(button.text(), button.click)
        menu.addSeparator()
        for directory in map(Path, load_preferences().recent_projects):
            menu.addAction(
                get_project_title(directory).replace("&", "&&"), partial(self._open_recent_project, directory)
            )

    def _open_recent_project(self, directory: Path) -> None:
        if directory.exists():
            self.message_log.catch_errors(partial(self.slides_page.open_project, str(directory)))()
        else:
            self.message_log.show_error(FileError(f"{directory} was moved or deleted, or its drive is not connected."))

    def _update_next_action(self) -> None:
        action = self.project_state.suggest_next_action()
        self.next_action_button.setText(f"Next: {action.instruction}")
        self.next_action_button.setVisible(
            not self.navigator.open_views and self.navigator.current_page is not PageName.READ
        )

    def _set_last_command(self, command: str) -> None:
        self._last_command = command
        self.copy_command_button.setEnabled(True)
        self.copy_command_button.setToolTip(f"<p>{escape(command)}</p>")

    def _copy_last_command(self) -> None:
        if clipboard := QApplication.clipboard():
            clipboard.setText(self._last_command)

    def _build_layout(self) -> None:
        for page in (
            self.slides_page,
            self.annotate_page,
            self.tile_page,
            self.train_page,
            self.predict_page,
            self.read_page,
            self.review_page,
        ):
            self.navigator.add_page(page)
        self.next_action_button.setStyleSheet("QPushButton { text-align: left; font-weight: bold; }")
        self.next_action_button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.copy_command_button.setEnabled(False)
        self.copy_command_button.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        log_section = create_column(self.message_log, create_row(self.device_selector, self.copy_command_button))
        log_section.setFixedHeight(_LOG_HEIGHT)
        log_section.hide()
        self.log_button.toggled.connect(log_section.setVisible)
        disclaimer = create_caption("For research, not diagnosis.")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 0, 4, 0)
        layout.setSpacing(3)
        layout.addWidget(self.toolbar)
        layout.addWidget(self.navigator, stretch=1)
        for widget in (self._case_loader, self.loader, self.background_job_bar, self.job_bar, self.next_action_button):
            layout.addWidget(widget)
        layout.addWidget(log_section)
        layout.addWidget(create_row(disclaimer, self.log_button, stretched=disclaimer))
        self.setMinimumWidth(_MIN_WIDTH)
        # With any other policy, napari adds a stretch that takes up to half of the height.
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
