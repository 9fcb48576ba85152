"""Run a job on a background thread, and queue its events for the UI thread."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from thyroscope.progress import LogMessage, Progress, StreamingJob, run_job

_POLL_INTERVAL_SECONDS = 0.1


class CancelledError(Exception):
    """The job was canceled before it finished."""


class Worker[Partial, Outcome]:
    """Runs the job that `create_job` returns. When the thread ends, either `outcome` or `error` is set.

    `create_job` is called on the background thread too, because it may import torch.
    """

    outcome: Outcome

    def __init__(self, create_job: Callable[[], StreamingJob[Partial, Outcome]]) -> None:
        self.error: Exception | None = None
        self.is_paused = False
        """While this is set, the job blocks at its next event."""
        self.first_partial_handled = threading.Event()
        """The job blocks after its first partial result until this is set. Layers are created faster meanwhile."""
        self._events: SimpleQueue[Progress[Partial] | LogMessage] = SimpleQueue()
        self._cancel_requested = threading.Event()
        # Not a daemon thread: terminating a thread inside torch at exit aborts the process.
        self._thread = threading.Thread(target=self._run, args=(create_job,), name="thyroscope-job")
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def cancel(self) -> None:
        """Stop the job at its next event."""
        self._cancel_requested.set()

    def drain_events(self) -> list[Progress[Partial] | LogMessage]:
        """Remove and return the queued events, oldest first."""
        return [self._events.get() for _ in range(self._events.qsize())]

    def _run(self, create_job: Callable[[], StreamingJob[Partial, Outcome]]) -> None:
        try:
            self.outcome = run_job(create_job(), self._enqueue_event)
        except Exception as error:
            self.error = error

    def _enqueue_event(self, event: Progress[Partial] | LogMessage) -> None:
        while not self._should_stop() and self.is_paused:
            self._cancel_requested.wait(_POLL_INTERVAL_SECONDS)
        if self._should_stop():
            raise CancelledError
        self._events.put(event)
        while isinstance(event, Progress) and event.partial is not None and not self._should_stop():
            if self.first_partial_handled.wait(_POLL_INTERVAL_SECONDS):
                break

    def _should_stop(self) -> bool:
        return self._cancel_requested.is_set() or not threading.main_thread().is_alive()
