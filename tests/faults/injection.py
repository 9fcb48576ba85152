"""Run a command in a child process, and inject a fault at a selected file system change."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import shapely

_FILE_CHANGE_EVENTS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.utime", "shutil.rmtree"}
# The fork server imports these modules once, instead of once per child process.
_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    _CONTEXT.set_forkserver_preload(
        [f"thyroscope.workflows.{name}" for name in ("tile", "train", "predict_all", "export")]
        + [
            "thyroscope.cli.app",
            "thyroscope.workflows.project.opening",
            "thyroscope.workflows.project.annotation_store",
        ]
        + [
            "torch._dynamo",
            "timm",
            "sklearn.linear_model",
            "sklearn.model_selection",
            "pyarrow.parquet",
            "zarr",
            "pytest",
        ]
    )


@dataclass
class ProcessOutcome:
    exit_code: int
    output: str
    change_count: int


def run_with_fault(command, directory, fault=None, change_number=0, delay_seconds=0.0):
    """Run `command`, a CLI command or `annotate`, in a child process and return its outcome.

    Args:
        command: The command-line arguments.
        directory: The directory in which file system changes are counted.
        fault: "kill", "Ctrl-C", "full disk", "read-only" or None.
        change_number: The 1-based change at which the fault is injected.
        delay_seconds: The delay between that change and a kill.
    """
    log_path = directory.with_name("output.txt")
    change_count = _CONTEXT.Value("i", 0, lock=False)
    process = _CONTEXT.Process(
        target=_run_command,
        args=(list(map(str, command)), str(directory), log_path, change_count, fault, change_number, delay_seconds),
    )
    process.start()
    process.join(300)
    if process.is_alive():
        process.kill()
        raise TimeoutError(log_path.read_text("utf-8"))
    return ProcessOutcome(process.exitcode, log_path.read_text("utf-8"), change_count.value)


def _run_command(command, directory, log_path, change_count, fault, change_number, delay_seconds):
    from thyroscope import progress
    from thyroscope.cli.app import app, main
    from thyroscope.training import loop, stages

    sys.stdout = sys.stderr = log_path.open("w", buffering=1, encoding="utf-8")
    progress.IntervalTimer.default_seconds = loop._CHECKPOINT_INTERVAL_SECONDS = 0
    stages._HEAD_STEP_COUNT = 6
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def inject_fault(event, arguments):
        is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (is_writing or event in _FILE_CHANGE_EVENTS) or not str(arguments[0]).startswith(directory):
            return
        change_count.value += 1
        if fault == "kill" and change_count.value == change_number:
            threading.Timer(delay_seconds, psutil.Process().kill).start() if delay_seconds else psutil.Process().kill()
        elif fault == "Ctrl-C" and change_count.value == change_number:
            signal.raise_signal(signal.SIGINT)
        elif fault == "full disk" and change_count.value >= change_number and is_writing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        elif fault == "read-only":
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    sys.addaudithook(inject_fault)
    app.command()(annotate)
    sys.argv = ["thyroscope", *command]
    main()


def annotate(slides: Path):
    """Add the missing point annotations at x = 0 to 5 to each slide in `slides`, logging each save."""
    from thyroscope import open_slide
    from thyroscope.cli.console import run_with_progress
    from thyroscope.progress import LogMessage
    from thyroscope.workflows.project.annotation_store import AnnotationStore
    from thyroscope.workflows.project.opening import open_project_job

    def annotate_job():
        project = yield from open_project_job(slides)
        for name in list(project.rows):
            with open_slide(project.get_record(name).path) as slide:
                store = AnnotationStore(project, name, slide)
                for x in range(len(store.annotations), 6):
                    store.add_annotation("VI", 0, 0, shapely.Point(x, 1))
                    yield LogMessage("Annotation saved")

    run_with_progress(annotate_job())
