"""The panel's blind-reading state: the project's readings, and the predictions that this window has shown."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from thyroscope.cohorts.parser import Row
from thyroscope.errors import ThyroscopeError
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.readings import Reading, load_readings, record_reading
from thyroscope.workflows.project.unblinding import record_unblinding


class BlindReading:
    """Caches the project's readings, and records each slide whose prediction is displayed as unblinded."""

    def __init__(self) -> None:
        self._project: Project | None = None
        # Includes slides outside the project, which may join it or belong to the next one opened.
        self._shown_paths: set[Path] = set()
        self._recorded_paths: set[Path] = set()
        self._readings: dict[str, Reading] = {}
        self._cached_rows: dict[str, Row] | None = None

    def set_project(self, project: Project) -> None:
        self._readings = load_readings(project)
        self._cached_rows = project.rows
        self._project = project
        self._recorded_paths = set()
        self.mark_shown([])

    def get_reading(self, slide: str) -> Reading | None:
        """Return the reading of the specimen of `slide`, a name in the table."""
        if self._project and (rows := self._project.rows) is not self._cached_rows:
            if rows != self._cached_rows:
                self._readings = load_readings(self._project)
            self._cached_rows = rows
        return self._readings.get(slide)

    def mark_shown(self, slide_paths: Iterable[Path]) -> None:
        """Record that a prediction for each of `slide_paths` is on screen."""
        self._shown_paths.update(slide_paths)
        # A read-only project can still be viewed. `record_reading` retries, and fails if it cannot write.
        with suppress(ThyroscopeError):
            self._save_shown_paths()

    def record_reading(self, project: Project, slide: str, category: str) -> Reading:
        """Store `category` for the specimen of `slide`, after saving which predictions have been shown."""
        self._save_shown_paths()
        try:
            return record_reading(project, slide, category)
        finally:
            self._cached_rows = None

    def _save_shown_paths(self) -> None:
        if project := self._project:
            pending_paths = self._shown_paths - self._recorded_paths
            if names := {path: name for path in pending_paths if (name := project.find_slide_name(path))}:
                record_unblinding(project, sorted(names.values()))
                self._recorded_paths.update(names)
