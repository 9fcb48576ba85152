"""Progress reporting. A job is a generator that yields events and returns its outcome. Closing it cancels it."""

import logging
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Progress[Partial]:
    """`done` of `total` steps of `stage` are complete. `partial` holds the results of the latest steps, if any."""

    stage: str
    done: float
    total: float
    partial: Partial | None = None


@dataclass(frozen=True)
class LogMessage:
    """A message for the user. `warning` marks one that affects the reliability of the outcome."""

    text: str
    warning: bool = False


class CommandMessage(LogMessage):
    """The command line that reproduces an action."""

    @classmethod
    def from_arguments(cls, *arguments: object, **options: object) -> Self:
        """Build a shell-quoted `thyroscope` command, omitting `options` that are None or False."""
        command = ["thyroscope", *map(str, arguments)]
        for name, value in options.items():
            if value is not None and value is not False:
                command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return cls(subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command))


class DeviceMessage(LogMessage):
    """The name of the device that a job has selected."""


type Event = Progress[Any] | LogMessage
type Job[Outcome] = Generator[Event, None, Outcome]
type StreamingJob[Partial, Outcome] = Generator[Progress[Partial] | LogMessage, None, Outcome]
"""A job whose progress events carry partial results of type `Partial`."""


def log_messages(event: Event) -> None:
    """Send `event` to the "thyroscope" logger if it is a `LogMessage`."""
    if isinstance(event, LogMessage):
        logging.getLogger("thyroscope").log(logging.WARNING if event.warning else logging.INFO, event.text)


def run_job[Outcome](job: Job[Outcome], on_event: Callable[[Event], None] = log_messages) -> Outcome:
    """Run `job` to completion, passing each event to `on_event`. If `on_event` raises, the job is canceled."""
    with closing(job):
        while True:
            try:
                event = next(job)
            except StopIteration as stop:
                outcome: Outcome = stop.value
                return outcome
            on_event(event)


def run_subjob[Outcome](job: Job[Outcome], title: str) -> Job[Outcome]:
    """Run `job` inside another job, prefixing its stages with `title` and dropping its partial results."""
    outcomes = []

    def forward_events() -> Job[None]:
        outcomes.append((yield from job))

    with closing(forward_events()) as stream:
        for event in stream:
            yield Progress(f"{title}: {event.stage}", event.done, event.total) if isinstance(event, Progress) else event
    return outcomes[0]


class IntervalTimer:
    """A timer for periodic actions, such as saving a checkpoint."""

    default_seconds = 10.0

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = self.default_seconds if seconds is None else seconds
        self._start_time = time.monotonic()

    def is_due(self) -> bool:
        """Return whether the interval has elapsed, and restart the timer if it has."""
        if is_due := time.monotonic() >= self._start_time + self._seconds:
            self._start_time = time.monotonic()
        return is_due


class EtaEstimator:
    """Estimates the remaining time of the current stage from its mean throughput."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._first_progress: Progress[None] = Progress("", 0, 0)
        self._start_time = 0.0

    def describe(self, progress: Progress[Any]) -> str:
        """Record `progress` and return text such as "3 min left", or "" while the throughput is unknown."""
        if progress.stage != self._first_progress.stage:
            self._first_progress = Progress(progress.stage, progress.done, 0)
            self._start_time = self._clock()
        if progress.done <= self._first_progress.done:
            return ""
        seconds_per_step = (self._clock() - self._start_time) / (progress.done - self._first_progress.done)
        return f"{format_duration(seconds_per_step * (progress.total - progress.done))} left"


def format_duration(seconds: float) -> str:
    """Format `seconds` in a suitable unit, such as "45 s", "3 min", "1.5 h" or "4 days"."""
    for unit, unit_seconds, max_count in (("s", 1, 90), ("min", 60, 90)):
        if seconds < unit_seconds * max_count:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds / 3600:.1f} h" if seconds < 72 * 3600 else f"{seconds / 86400:.0f} days"
