"""Keeps a project's colors for its custom classes fixed while the class list changes."""

import json
from contextlib import suppress

from thyroscope.errors import FileError
from thyroscope.results.colors import CLASS_COLORS_FILE, assign_custom_colors, load_custom_colors
from thyroscope.storage import write_file
from thyroscope.workflows.project.project import Project


def update_custom_colors(project: Project) -> dict[str, str]:
    """Assign a color to each custom class of `project` that has none, then save and return the assignment."""
    saved_colors = load_custom_colors(project.directory)
    colors = assign_custom_colors(project.settings.classes, saved_colors)
    if colors != saved_colors:
        # A read-only project's classes cannot change, so it gets the same assignment each time.
        with suppress(FileError):
            write_file(project.directory / CLASS_COLORS_FILE, json.dumps(colors, indent=1).encode())
    return colors
