"""User-facing errors. Each message names the file, the cause and the remedy."""

from collections.abc import Iterable, Sequence
from pathlib import Path

_MAX_LISTED_NAMES = 5


class ThyroscopeError(Exception):
    """Base class of every error caused by user input, such as a missing file or an invalid option."""


class FileError(ThyroscopeError):
    """A file or directory is missing, invalid or inaccessible."""


class UnreadablePixelsError(FileError):
    """A tile could not be decoded. `y` and `x` are in pixels of the pyramid level with shape `level_shape`."""

    def __init__(self, path: Path, y: int, x: int, level_shape: tuple[int, int], cause: str) -> None:
        super().__init__(path, y, x, level_shape, cause)
        self.path = path
        self.y = y
        self.x = x
        self.level_shape = level_shape
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.path}: the tile at y {self.y}, x {self.x} of the {self.level_shape[0]} × {self.level_shape[1]} "
            f"level cannot be read ({self.cause}). Copy or scan it again."
        )


class MissingPixelSizeError(FileError):
    """The operation requires a pixel size, and the slide does not record it."""


class OverwriteRequiredError(FileError):
    """`path` already holds output from different inputs. `reason` follows the path in the message."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}. Choose another name, or replace it with --overwrite."


class DirectoryLockedError(FileError):
    """Another process or thread holds the lock on a directory."""


class UsageError(ThyroscopeError):
    """An option or argument is invalid."""


def format_name_list(names: Sequence[str]) -> str:
    """Join the first few `names` and count the rest, as in "a, b, c, d, e and 12 more"."""
    listed_names = names[:_MAX_LISTED_NAMES]
    omitted_count = len(names) - len(listed_names)
    separator = "; " if any("," in name for name in listed_names) else ", "
    return separator.join(listed_names) + (f" and {omitted_count} more" if omitted_count else "")


def raise_problems(problems: Iterable[str]) -> None:
    """Raise a single `FileError` with one line for each of `problems`. Do nothing if there are none."""
    if message := "\n".join(problems):
        raise FileError(message)
