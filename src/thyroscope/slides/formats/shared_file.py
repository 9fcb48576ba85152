"""Thread-safe random access to a file."""

import os
import threading
import weakref
from contextlib import ExitStack
from pathlib import Path

from thyroscope.errors import FileError
from thyroscope.storage import wrap_os_errors


class SharedFile:
    """An open binary file that is closed with `resources`, or when it is garbage-collected."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path = path
        with wrap_os_errors(path):
            self.size = path.stat().st_size
            self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()
        # napari layers outlive any `with` block, so the finalizer closes the file when the last is deleted.
        resources.callback(weakref.finalize(self, self._file.close))

    def read(self, offset: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes at `offset`. Raise `FileError` if the file is too short."""
        self.check_size(offset + byte_count)
        if hasattr(os, "pread"):  # Windows lacks it.
            return os.pread(self._file.fileno(), byte_count, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(byte_count)

    def check_size(self, min_size: int) -> None:
        """Raise `FileError` if the file has fewer than `min_size` bytes."""
        if min_size > self.size:
            raise create_truncated_error(self.path)


def create_truncated_error(path: Path) -> FileError:
    return FileError(f"{path} is truncated: part of it is missing. Copy it again from its source.")
