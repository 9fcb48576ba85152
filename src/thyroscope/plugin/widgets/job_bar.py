"""A widget that runs a job in the background, and displays its progress and a Cancel button."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from qtpy.QtCore import QTimer, Signal  # type: ignore[attr-defined]
from qtpy.QtWidgets import QGridLayout, QProgressBar, QPushButton, QWidget

from thyroscope.errors import OverwriteRequiredError
from thyroscope.plugin.state.worker import CancelledError, Worker
from thyroscope.plugin.widgets.factory import create_label
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.progress import EtaEstimator, LogMessage, Progress, StreamingJob

_PROGRESS_BAR_MAX = 1000
_POLL_INTERVAL_MS = 50
_STREAMING_POLL_INTERVAL_MS = 200
"""The interval after the first partial result. It is longer because each batch redraws the canvas."""


@dataclass(frozen=True, kw_only=True)
class _ActiveJob[Partial, Outcome]:
    worker: Worker[Partial, Outcome]
    on_done: Callable[[Outcome], None] | None
    on_partials: Callable[[list[Partial]], None] | None
    eta_estimator: EtaEstimator


class JobBar(QWidget):
    """Runs at most one job at a time. All callbacks run on the UI thread.

    Args:
        message_log: Receives the job's messages and errors.
        hidden_parent: If given, the bar is never shown, and is destroyed with this widget.
        poll_interval_ms: A fixed interval between callbacks, for a job whose partial results are cheap to display.
    """

    busy_changed = Signal(bool)
    failed = Signal(object)

    def __init__(
        self, message_log: MessageLog, hidden_parent: QWidget | None = None, poll_interval_ms: int | None = None
    ) -> None:
        super().__init__(hidden_parent)
        self._is_always_hidden = hidden_parent is not None
        self._message_log = message_log
        self._poll_interval_ms = poll_interval_ms
        self.stage_label = create_label()
        self.progress_bar = QProgressBar()
        self.cancel_button = QPushButton("Cancel")
        self.replace_button = QPushButton("Replace")
        self._active_job: _ActiveJob[Any, Any] | None = None
        self._retry_with_overwrite: Callable[[], None] | None = None
        self._poll_timer = QTimer(self)
        self._poll_timer.timeout.connect(self._poll_worker)
        self.cancel_button.clicked.connect(self._request_cancel)
        self.replace_button.clicked.connect(lambda: self._retry_with_overwrite and self._retry_with_overwrite())
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        layout.addWidget(self.stage_label, 0, 0, 1, 3)
        for column, widget in enumerate((self.progress_bar, self.replace_button, self.cancel_button)):
            layout.addWidget(widget, 1, column)
        self.hide()

    @property
    def is_busy(self) -> bool:
        return self._active_job is not None

    def connect_button(self, button: QPushButton, start_job: Callable[[], object]) -> None:
        """Call `start_job` when `button` is clicked, logging user errors, and disable `button` while a job runs."""
        button.clicked.connect(self._message_log.catch_errors(start_job))
        self.busy_changed.connect(button.setDisabled)

    def set_paused(self, is_paused: bool) -> None:
        if self._active_job:
            self._active_job.worker.is_paused = is_paused

    def start[Partial, Outcome](
        self,
        create_job: Callable[[], StreamingJob[Partial, Outcome]],
        *,
        on_done: Callable[[Outcome], None] | None = None,
        on_partials: Callable[[list[Partial]], None] | None = None,
    ) -> None:
        """Discard any running job, and start another.

        Args:
            create_job: Returns the job. It is called on the background thread.
            on_done: Receives the outcome, if the job succeeds.
            on_partials: Receives the partial results in batches, so that layers redraw once per batch.
        """
        self.discard_job()
        worker = Worker(create_job)
        self._active_job = _ActiveJob(
            worker=worker, on_done=on_done, on_partials=on_partials, eta_estimator=EtaEstimator()
        )
        # A docked widget receives no close event.
        self.destroyed.connect(worker.cancel)
        self.stage_label.setText("Starting…")
        self.progress_bar.setRange(0, 0)
        self._show_controls(is_prompting=False)
        self._poll_timer.start(self._poll_interval_ms or _POLL_INTERVAL_MS)
        self.busy_changed.emit(True)

    def start_with_overwrite_prompt[Partial, Outcome](
        self,
        create_job: Callable[..., StreamingJob[Partial, Outcome]],
        *,
        on_done: Callable[[Outcome], None],
        on_partials: Callable[[list[Partial]], None] | None = None,
    ) -> None:
        """Start `create_job(overwrite=False)`, unless a job is running.

        If it raises `OverwriteRequiredError`, show a Replace button that starts `create_job(overwrite=True)`.
        """
        if self.is_busy:
            self._message_log.show_message(LogMessage("A job is running. Wait for it, or cancel it.", warning=True))
            return

        def start_job(overwrite: bool) -> None:
            self.start(partial(create_job, overwrite=overwrite), on_done=on_done, on_partials=on_partials)

        start_job(overwrite=False)
        self._retry_with_overwrite = partial(start_job, overwrite=True)

    def discard_job(self) -> None:
        """Cancel any running job, and ignore its remaining events and its outcome."""
        self._retry_with_overwrite = None
        self.hide()
        if self._active_job:
            self._active_job.worker.cancel()
            self.destroyed.disconnect(self._active_job.worker.cancel)
            self._active_job = None
            self._poll_timer.stop()
            self.busy_changed.emit(False)

    def dispatch_events[Partial, Outcome](self, job: _ActiveJob[Partial, Outcome]) -> None:
        """Display the queued events of `job` and call its callbacks. This is all of a job's work on the UI thread."""
        # Read before draining, so that no event can arrive after the last drain.
        has_ended = not job.worker.is_running
        events = job.worker.drain_events()
        progress_events = [event for event in events if isinstance(event, Progress)]
        for event in events:
            if isinstance(event, LogMessage):
                self._message_log.show_message(event)
        if progress_events and self.cancel_button.isEnabled():
            latest = progress_events[-1]
            self.stage_label.setText(": ".join(filter(None, (latest.stage, job.eta_estimator.describe(latest)))))
            self.progress_bar.setRange(0, _PROGRESS_BAR_MAX)
            self.progress_bar.setValue(round(_PROGRESS_BAR_MAX * latest.done / latest.total))
        if partials := [progress.partial for progress in progress_events if progress.partial is not None]:
            self._poll_timer.setInterval(self._poll_interval_ms or _STREAMING_POLL_INTERVAL_MS)
            try:
                if job.on_partials:
                    job.on_partials(partials)
            finally:
                job.worker.first_partial_handled.set()
        if has_ended and job is self._active_job:
            self._finish_job(job)

    def _request_cancel(self) -> None:
        if not self._active_job:
            self.discard_job()  # Dismisses the Replace prompt.
            return
        self._active_job.worker.cancel()
        self.cancel_button.setEnabled(False)
        self.stage_label.setText("Stopping…")

    def _poll_worker(self) -> None:
        if self._active_job:
            self.dispatch_events(self._active_job)

    def _finish_job[Partial, Outcome](self, job: _ActiveJob[Partial, Outcome]) -> None:
        retry_with_overwrite = self._retry_with_overwrite
        error = job.worker.error
        self.discard_job()
        if error is None:
            if job.on_done:
                self._message_log.catch_errors(partial(job.on_done, job.worker.outcome))()
        elif isinstance(error, CancelledError):
            self._message_log.show_message(LogMessage("Canceled."))
        else:
            self._message_log.show_error(error)
            self.failed.emit(error)
        if retry_with_overwrite and isinstance(error, OverwriteRequiredError):
            self._retry_with_overwrite = retry_with_overwrite
            self.stage_label.setText(f"Replace {error.path}?")
            self._show_controls(is_prompting=True)

    def _show_controls(self, is_prompting: bool) -> None:
        self.progress_bar.setVisible(not is_prompting)
        self.replace_button.setVisible(is_prompting)
        self.cancel_button.setEnabled(True)
        self.setVisible(not self._is_always_hidden)
