"""The current user's preferences, which apply to every project."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from platformdirs import user_config_path

from thyroscope.errors import FileError
from thyroscope.storage import Manifest

_MAX_RECENT_PROJECTS = 8


class Preferences(Manifest):
    kind: ClassVar[str] = "preferences"

    inputs: str = ""
    recent_projects: tuple[str, ...] = ()
    """Project directories, most recent first."""
    reader: str = ""
    """The name of the user's last sign-off."""


def load_preferences() -> Preferences:
    return Preferences.find(user_config_path("thyroscope")) or Preferences()


def update_preferences(**changes: Any) -> None:
    """Save `changes`, if the configuration directory is writable."""
    directory = user_config_path("thyroscope")
    with suppress(OSError, FileError):
        directory.mkdir(parents=True, exist_ok=True)
        load_preferences().model_copy(update=changes).write(directory)


def add_recent_project(directory: Path) -> None:
    directories = dict.fromkeys([str(directory), *load_preferences().recent_projects])
    update_preferences(recent_projects=tuple(directories)[:_MAX_RECENT_PROJECTS])
