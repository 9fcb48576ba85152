"""Atomic storage of datasets, models and results. A directory is complete once its manifest exists."""

import errno
import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO, ClassVar, Self

from pydantic import Field

from thyroscope.errors import DirectoryLockedError, FileError, OverwriteRequiredError
from thyroscope.settings import Settings

type PathLike = str | os.PathLike[str]

FORMAT_VERSION = 2
LOCK_TIMEOUT_SECONDS = 3.0
"""The timeout for a lock that is held only while a single file is saved."""
_TEMPORARY_PREFIX = ".thyroscope-draft-"
_MAX_SAMPLE_COUNT = 256
_SAMPLE_BYTES = 2**18


def compute_digest(*values: object) -> str:
    """Return a 16-digit hexadecimal hash of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the content of a file, or of the files of a multi-file slide."""

    content: str
    """A path-independent hash. Above 64 MiB or 256 files, it covers evenly spaced samples."""
    modified_ns: int
    """The latest modification time in nanoseconds if `content` is sampled, otherwise 0."""

    @classmethod
    def from_files(cls, *files: Path) -> Self:
        with wrap_os_errors(files[0]):
            file_stats = [file.stat() for file in files]
            sizes = [file_stat.st_size for file_stat in file_stats]
            byte_stride = max(_SAMPLE_BYTES, sum(sizes) // _MAX_SAMPLE_COUNT)
            file_stride = math.ceil(len(files) / _MAX_SAMPLE_COUNT)
            hasher = hashlib.sha256(str(sizes).encode())
            for path, size in zip(files[::file_stride], sizes[::file_stride], strict=True):
                with path.open("rb") as file:
                    for offset in range(0, size, byte_stride):
                        file.seek(offset)
                        hasher.update(file.read(_SAMPLE_BYTES))
        is_sampled = byte_stride > _SAMPLE_BYTES or file_stride > 1
        modified_ns = max(file_stat.st_mtime_ns for file_stat in file_stats) if is_sampled else 0
        return cls(hasher.hexdigest()[:16], modified_ns)


def check_replaceable(path: Path, content: bytes | Iterable[bytes], overwrite: bool) -> None:
    """Raise `OverwriteRequiredError` if `path` exists and differs from `content`, unless `overwrite` is set.

    If `content` is an iterable of chunks, it is consumed only up to the first difference.
    """
    chunks = [content] if isinstance(content, bytes) else content
    with wrap_os_errors(path):
        if overwrite or not path.exists():
            return
        with path.open("rb") as file:
            if any(file.read(len(chunk)) != chunk for chunk in chunks) or file.read(1):
                raise OverwriteRequiredError(path, "already exists")


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, otherwise its nearest existing parent."""
    return next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())


def check_writable(directory: Path) -> None:
    """Raise `FileError` unless `directory` is writable or can be created."""
    ancestor = find_existing_ancestor(directory)
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise FileError(f"{ancestor} is not a writable directory. Choose another.")


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomically(path) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file to write to. It replaces `path` on success, and is deleted otherwise."""
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}")
    with wrap_os_errors(path):
        try:
            with temporary_path.open("wb") as file:
                yield file
            _sync_and_rename(temporary_path, path)
            sync_directory(path.parent)
        finally:
            with suppress(OSError):
                temporary_path.unlink(missing_ok=True)


def _sync_and_rename(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path` to disk before renaming it, so that a power failure cannot leave `path` empty."""
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    temporary_path.replace(path)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a rename in it survives a power failure."""
    # Windows cannot open a directory, and some network file systems do not implement the call.
    if os.name == "nt":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The lock is released if the process dies.

    Raises:
        DirectoryLockedError: The lock was not acquired within `timeout` seconds.
    """
    from filelock import FileLock, Timeout  # slow to import

    lock = FileLock(directory / ".lock")
    with wrap_os_errors(directory):
        try:
            lock.acquire(timeout)
        except Timeout:
            raise DirectoryLockedError(
                f"{directory} is being written by another window or command. Retry when that has finished."
            ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def wrap_os_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `FileError` that names `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileError(f"{path}: no such file. Check the path.") from error
    except OSError as error:
        cause = error.strerror or error
        raise FileError(f"{path}: {cause}. Check the path, its permissions and the free space.") from error


@contextmanager
def wrap_load_errors(path: Path) -> Iterator[None]:
    """Convert any exception to a `FileError` that reports the stored file `path` as missing or damaged."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise FileError(
            f"{path} is missing or damaged ({cause}). Restore it, or recreate it with --overwrite."
        ) from error


@cache
def _get_package_versions() -> dict[str, str]:
    return {name: version(name) for name in ("napari-thyroscope", "torch", "numpy")}


class Manifest(Settings):
    """The metadata and provenance of a stored directory, saved as `<kind>.json`."""

    kind: ClassVar[str]

    format_version: int = FORMAT_VERSION
    made_with: dict[str, str] = Field(default_factory=_get_package_versions)
    inputs: str
    """A digest of every file and setting that the content depends on."""

    @classmethod
    def get_path(cls, directory: Path) -> Path:
        return directory / f"{cls.kind}.json"

    @classmethod
    def get_unfinished_marker(cls, directory: Path) -> Path:
        return directory / f"{cls.kind}.unfinished"

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Load the manifest of `directory`. Raise `FileError` if it is missing, damaged or of a newer format."""
        file = cls.get_path(directory)
        if not file.is_file():
            if cls.get_unfinished_marker(directory).exists():
                raise FileError(f"{directory}: this {cls.kind} is unfinished. Rerun its command to resume.")
            raise FileError(f"{directory} is not a {cls.kind}. Give the directory that contains {file.name}.")
        with wrap_load_errors(file):
            values = json.loads(file.read_bytes())
            if values["format_version"] <= FORMAT_VERSION:
                return cls(**values)
        raise FileError(f"{directory}: this {cls.kind} was made by a newer Thyroscope. Upgrade to open it.")

    @classmethod
    def find(cls, directory: Path) -> Self | None:
        """Return the manifest of `directory`, or None if it has no valid manifest."""
        try:
            return cls.read(directory)
        except FileError:
            return None

    @classmethod
    def is_current(cls, directory: Path, inputs: str, overwrite: bool) -> bool:
        """Return whether `directory` holds the output for the digest `inputs`. Always False with `overwrite`.

        Raises:
            OverwriteRequiredError: It holds the output for other inputs, and `overwrite` is False.
            FileError: It holds unrelated files, or is not writable.
        """
        if cls.get_path(directory).exists():
            if not overwrite:
                if cls.read(directory).inputs == inputs:
                    return True
                raise OverwriteRequiredError(
                    directory, f"holds a previous {cls.kind}, made from other files or settings"
                )
        elif not cls.get_unfinished_marker(directory).exists() and any(directory.glob("[!.]*")):
            raise FileError(f"{directory} holds other files. Choose a new or empty directory for the {cls.kind}.")
        check_writable(directory)
        return False

    @classmethod
    @contextmanager
    def claim_directory(cls, directory: Path) -> Iterator[None]:
        """Create and lock `directory` for a job that ends with `stage_files`, and delete stale temporary files.

        An existing manifest is kept. Without one, the directory is marked unfinished.
        """
        with wrap_os_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory):
            with wrap_os_errors(directory):
                if not cls.get_path(directory).exists():
                    cls.get_unfinished_marker(directory).touch()
                for temporary_path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
                    if temporary_path.is_dir():
                        shutil.rmtree(temporary_path)
                    else:
                        temporary_path.unlink()
            yield

    @classmethod
    def reopen(cls, directory: Path) -> None:
        """Mark `directory` unfinished and delete its manifest."""
        cls.get_unfinished_marker(directory).touch()
        cls.get_path(directory).unlink(missing_ok=True)
        sync_directory(directory)

    def serialize(self) -> bytes:
        """Return the manifest as JSON in the current format, whichever format it was read from."""
        return self.model_copy(update={"format_version": FORMAT_VERSION}).model_dump_json(indent=1).encode()

    def write(self, directory: Path) -> None:
        """Write only the manifest file to `directory`."""
        write_file(self.get_path(directory), self.serialize())

    @contextmanager
    def stage_files(self, directory: Path) -> Iterator[Path]:
        """Yield a staging directory. On success, move its files to `directory`, and the manifest last."""
        staging_parent = directory if directory.exists() else directory.parent
        staging_directory = staging_parent / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}"
        with wrap_os_errors(directory):
            staging_directory.mkdir(parents=True)
            try:
                yield staging_directory
                (manifest_path := self.get_path(staging_directory)).write_bytes(self.serialize())
                directory.mkdir(exist_ok=True)
                sync_directory(directory.parent)
                self.reopen(directory)
                for file in set(staging_directory.iterdir()) - {manifest_path}:
                    _sync_and_rename(file, directory / file.name)
                sync_directory(directory)
                _sync_and_rename(manifest_path, self.get_path(directory))
                sync_directory(directory)
                self.get_unfinished_marker(directory).unlink(missing_ok=True)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
