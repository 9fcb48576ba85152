"""Errors for intact files in a variant of their format that no reader supports."""

import re
from pathlib import Path

from thyroscope.errors import FileError

# OpenSlide's "Unsupported or missing image file" covers damaged files too.
_UNSUPPORTED_MESSAGE = re.compile(
    r"unsupported(?! or missing)|not supported|not implemented|unknown codec|codec not available|unrecognized image",
    re.IGNORECASE,
)


def create_unsupported_error(path: Path, variant: str, remedy: str = "Export it as an RGB OME-TIFF.") -> FileError:
    """Return an error that names the unsupported `variant` of the file `path`, followed by `remedy`."""
    return FileError(f"{path} is an unsupported variant of its format: {variant}. {remedy}")


def is_unsupported_error(error: Exception) -> bool:
    """Return whether a library raised `error` for a feature that it lacks."""
    is_unknown_codec = type(error).__name__ == "UnknownCodecError"
    return is_unknown_codec or isinstance(error, NotImplementedError) or bool(_UNSUPPORTED_MESSAGE.search(str(error)))
