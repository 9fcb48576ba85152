"""Measures the wall time and peak memory of a subprocess."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class CommandProfile(NamedTuple):
    stdout: str
    seconds: float
    peak_rss: int
    """The peak resident bytes of the command's largest process."""
    peak_private_rss: int
    """The same without mapped files and libraries, which the system can reclaim. Differs only on Linux."""


def profile_command(command: Sequence[str | Path]) -> CommandProfile:
    """Run `command` while polling its memory. Raise `SubprocessError` with its stderr if it fails."""
    peak_rss = peak_private_rss = 0
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start_time = time.perf_counter()
        process = psutil.Popen(command, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for member in (process, *process.children()):
                    memory = member.memory_info()
                    peak_rss = max(peak_rss, memory.rss)
                    peak_private_rss = max(peak_private_rss, memory.rss - getattr(memory, "shared", 0))
                time.sleep(0.01 if time.perf_counter() < start_time + 2 else 0.1)
        seconds = time.perf_counter() - start_time
        for stream in (stdout, stderr):
            stream.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(stderr.read().decode())
        return CommandProfile(stdout.read().decode(), seconds, peak_rss, peak_private_rss)
