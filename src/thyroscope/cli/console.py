"""Print progress, log messages and errors to stderr, so that stdout holds only the result."""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import typer

from thyroscope.progress import EtaEstimator, Event, Job, LogMessage, run_job

_LOG_INTERVAL_SECONDS = 30


def print_error(error: Exception | str) -> None:
    print(f"Error: {error}", file=sys.stderr)


def run_for_each_slide(job: Job[list[str]]) -> None:
    """Run a `job` whose partial results are slide results, and print each. Exit with 1 if it returns error messages."""

    def print_result(result: Any) -> None:
        print(f"{result.path}: {result.format_summary()}", flush=True)

    errors = run_with_progress(job, print_result)
    for error in errors:
        print_error(error)
    if errors:
        raise typer.Exit(1)


def run_with_progress[Outcome](job: Job[Outcome], on_partial: Callable[[object], None] | None = None) -> Outcome:
    """Run `job` and return its outcome, passing each partial result to `on_partial`.

    A terminal shows a progress bar. Redirected output gets a line per stage and per logging interval.
    """
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn
    from rich.progress import Progress as ProgressBar

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bar = ProgressBar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[eta]}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=None, eta="")
    eta_estimator = EtaEstimator()
    logged_stage = ""
    logged_at = 0.0

    def report_event(event: Event) -> None:
        nonlocal logged_stage, logged_at
        if isinstance(event, LogMessage):
            console.print(event.text, style="yellow" if event.warning else None)
            return
        if on_partial and event.partial is not None:
            on_partial(event.partial)
        eta = eta_estimator.describe(event)
        bar.update(task, description=event.stage, completed=event.done, total=event.total, eta=eta)
        if bar.disable and (event.stage != logged_stage or time.monotonic() > logged_at + _LOG_INTERVAL_SECONDS):
            console.print(f"{event.stage}: {event.done / event.total:.0%}, {eta}" if eta else event.stage)
            logged_stage = event.stage
            logged_at = time.monotonic()

    try:
        with nullcontext() if bar.disable else bar:
            return run_job(job, report_event)
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        raise
