"""Import the libraries of the package's optional extras."""

import importlib
from types import ModuleType

from thyroscope.errors import FileError


def import_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Return the module `module_name`, or raise `FileError` with the command that installs `extra` for `purpose`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise FileError(
            f'{purpose} requires the {extra} extra. Install it with: pip install "napari-thyroscope[{extra}]"'
        ) from error
