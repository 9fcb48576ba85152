"""Load the current slide's case in the background, and record and save what the reader views."""

from contextlib import suppress
from functools import partial

from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QApplication, QWidget

from thyroscope.errors import ThyroscopeError
from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.state.reading import ReadingState
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.reading.coverage import Coverage
from thyroscope.workflows.project.cases import open_case_job

_DWELL_MS = 300
"""A field counts as viewed once it has been still for this long."""
_SAVE_INTERVAL_MS = 3000


class CaseLoader(QWidget):
    def __init__(self, project_state: ProjectState, reading_state: ReadingState, message_log: MessageLog) -> None:
        super().__init__()
        self._project_state = project_state
        self._viewer_state = viewer_state = project_state.viewer_state
        self._reading_state = reading_state
        self._job_bar = JobBar(message_log, hidden_parent=self, poll_interval_ms=20)
        self._unsaved_coverage: Coverage | None = None
        self._load_timer, self._dwell_timer, self._save_timer = QTimer(self._job_bar), QTimer(self), QTimer(self)
        for timer, callback in (
            (self._load_timer, self._load_case),
            (self._dwell_timer, reading_state.record_view),
            (self._save_timer, self.save_coverage),
        ):
            timer.setSingleShot(True)
            timer.timeout.connect(callback)
        for signal in (viewer_state.result_changed, viewer_state.cells_changed, project_state.project_changed):
            signal.connect(self._invalidate_case)
        reading_state.reload_requested.connect(self._invalidate_case)
        viewer_state.camera.view_changed.connect(self._restart_dwell_timer)
        reading_state.coverage_changed.connect(self._schedule_save)
        if application := QApplication.instance():
            application.aboutToQuit.connect(self.save_coverage)
        self._invalidate_case()
        self.hide()

    def save_coverage(self) -> None:
        coverage, self._unsaved_coverage = self._unsaved_coverage, None
        # A read-only project can still be viewed.
        with suppress(ThyroscopeError):
            if coverage:
                coverage.save()

    def _invalidate_case(self) -> None:
        """Drop the case immediately, so that nothing of one slide is shown or saved for another."""
        self._job_bar.discard_job()
        self.save_coverage()
        self._reading_state.set_case(None)
        self._load_timer.start(0)

    def _load_case(self) -> None:
        state = self._viewer_state
        if slide := state.slide:
            cells = state.cell_overlay.cells if state.cell_overlay else None
            create_job = partial(open_case_job, slide, self._project_state.project, state.finished_result, cells)
            self._job_bar.start(create_job, on_done=lambda outcome: self._reading_state.set_case(*outcome))

    def _restart_dwell_timer(self) -> None:
        self._dwell_timer.start(_DWELL_MS)

    def _schedule_save(self) -> None:
        if reading := self._reading_state.reading:
            self._unsaved_coverage = reading.coverage
            if not self._save_timer.isActive():
                self._save_timer.start(_SAVE_INTERVAL_MS)
