"""A project's directory layout, cohort table and settings. Every change is saved immediately."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from thyroscope.classes import DEFAULT_CLASSES
from thyroscope.cohorts.aliases import Aliases, get_aliases_path, load_aliases
from thyroscope.cohorts.parser import Row, parse_row, read_raw_rows
from thyroscope.cohorts.paths import PathResolver
from thyroscope.cohorts.records import SlideRecord
from thyroscope.cohorts.spreadsheet import write_table
from thyroscope.datasets.label_overrides import STORED_OVERRIDE_KEY, get_overrides_path, load_overrides, save_overrides
from thyroscope.models.config import TrainConfig
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.storage import LOCK_TIMEOUT_SECONDS, Manifest, compute_digest, lock_directory, wrap_os_errors

TABLE_FILE = "cohort.csv"
COMPARISON_FILE = "before-and-after.txt"
SHIPPED_DETECTOR = ""
"""The `detector` setting after the user has selected the shipped detector."""
_LEADING_COLUMNS = ["slide", "patient", "specimen", "label"]


class ProjectManifest(Manifest):
    """The settings in project.json. Paths are as `Project.format_path` returns them."""

    kind: ClassVar[str] = "project"

    inputs: str = ""
    slides_folder: str | None = None
    """The directory that is scanned for new slides whenever the project is opened."""
    removed: tuple[str, ...] = ()
    """The slides that were removed from the table, which that scan skips."""
    classes: tuple[str, ...] = DEFAULT_CLASSES
    tiling: TilingConfig = TilingConfig()
    allow_coarse: bool = False
    max_patches: int | None = None
    detector: str | None = None
    """A fine-tuned cell detector, or `SHIPPED_DETECTOR`. With None, an existing dataset keeps its own."""
    training: TrainConfig = TrainConfig()
    start_from: str | None = None
    """The model to fine-tune."""
    slide: str | None = None
    """The slide that was last open."""
    model: str | None = None
    """The model that is selected for prediction."""
    is_blind: bool = False
    """Whether a specimen's prediction is hidden until it has a reading."""
    finding_tags: tuple[str, ...] = ()
    """The user's own finding tags."""


class Project:
    """The project in `directory`. Each change rereads the file under a lock, so concurrent changes are preserved.

    A `slide` parameter is a slide's name in the cohort table.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.table_path = self.directory / TABLE_FILE
        self.overrides_path = get_overrides_path(self.table_path)
        self.readings_path = self.directory / "readings.csv"
        self.dataset_directory = self.directory / "dataset"
        self.settings = ProjectManifest.read(self.directory)
        self.rows = self._read_rows()
        """The rows of the cohort table, by slide name."""
        self._thread_lock = threading.RLock()
        self._lock_depth = 0

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and processes during a read-modify-write. The lock is reentrant."""
        with (
            self._thread_lock,
            nullcontext() if self._lock_depth else lock_directory(self.directory, LOCK_TIMEOUT_SECONDS),
        ):
            self._lock_depth += 1
            try:
                yield
            finally:
                self._lock_depth -= 1

    def load_aliases(self) -> Aliases:
        return load_aliases(get_aliases_path(self.table_path))

    def reload_rows(self) -> None:
        """Reread `rows` from the cohort table."""
        with self._thread_lock:
            self.rows = self._read_rows()

    def _read_rows(self) -> dict[str, Row]:
        return read_raw_rows(self.table_path, self.load_aliases()) if self.table_path.exists() else {}

    def get_record(self, slide: str, resolver: PathResolver | None = None) -> SlideRecord:
        """Parse the row of `slide`. Pass one `resolver` to many calls to reuse its directory listings."""
        record = parse_row(self.table_path, self.rows[slide], resolver or PathResolver())
        return replace(record, path=Path(os.path.normpath(record.path)))

    def format_path(self, path: Path) -> str:
        """Return `path` as it is stored: relative if it is under the project's parent, so both can move together."""
        path = Path(os.path.normpath(path.absolute()))
        is_under_parent = path.is_relative_to(self.directory.parent)
        return Path(os.path.relpath(path, self.directory)).as_posix() if is_under_parent else path.as_posix()

    def resolve_path(self, stored_path: str) -> Path:
        """Return the absolute form of `stored_path`. This is the inverse of `format_path`."""
        return Path(os.path.normpath(self.directory / stored_path))

    def find_slide_name(self, path: Path) -> str | None:
        """Return the table's name for the slide at `path`, or None if the table does not list it."""
        if (stored_path := self.format_path(path)) in self.rows:
            return stored_path
        candidates = (slide for slide in self.rows if Path(slide).name.casefold() == path.name.casefold())
        return next((slide for slide in candidates if self.get_record(slide).path.resolve() == path.resolve()), None)

    def update_settings(self, **settings: Any) -> None:
        """Set and save fields of `ProjectManifest`."""
        with self.lock():
            saved_settings = ProjectManifest.read(self.directory)
            new_settings = ProjectManifest(**dict(saved_settings) | settings)
            if new_settings != saved_settings:
                new_settings.write(self.directory)
            self.settings = new_settings

    def edit_rows(self, changes: Mapping[str, Row | None]) -> None:
        """Set and save cells, given by slide name and column. An unknown slide gets a row, and None deletes a row."""
        with self.lock():
            rows = self._read_rows()
            for slide, cells in changes.items():
                if cells is None:
                    rows.pop(slide, None)
                else:
                    rows[slide] = rows.get(slide, {"slide": slide}) | cells
            columns = list(dict.fromkeys([*_LEADING_COLUMNS, *(column for row in rows.values() for column in row)]))
            table = pd.DataFrame(list(rows.values()), columns=columns, dtype="str")
            write_table(self.table_path, table)
            self.rows = rows

    def remove_slides(self, slides: list[str]) -> None:
        """Remove `slides` from the table. Their files and annotations are not deleted."""
        with self.lock():
            self.update_settings(removed=(*ProjectManifest.read(self.directory).removed, *slides))
            self.edit_rows(dict.fromkeys(slides))

    def record_overrides(self, overrides: pd.DataFrame) -> pd.DataFrame:
        """Save label `overrides`, and return the rows that would revert them. A missing `answer` deletes one."""
        with self.lock():
            previous = load_overrides(self.overrides_path)
            merged = pd.concat([previous, overrides]).drop_duplicates(STORED_OVERRIDE_KEY, keep="last")
            save_overrides(self.overrides_path, merged.dropna(subset="answer"))
        return overrides[STORED_OVERRIDE_KEY].merge(previous, "left").set_axis(overrides.index)

    def get_annotations_path(self, slide: str) -> Path:
        """Return the file in the project's annotations directory to which edits of `slide` are saved.

        If another slide or file has the same stem, the name ends in a digest of `slide`.
        """
        directory = self.directory / "annotations"
        stored_path = self.rows[slide].get("annotations")
        if stored_path and self.resolve_path(stored_path).parent == directory:
            return self.resolve_path(stored_path)
        # ".region-" in a file name would mark it as the annotations of one scan region.
        stem = Path(slide).stem.replace(".region-", "-region-") or "slide"
        default_path = directory / f"{stem}.geojson"
        is_ambiguous = sum(Path(other).stem.casefold() == Path(slide).stem.casefold() for other in self.rows) > 1
        if is_ambiguous or default_path.exists():
            return directory / f"{stem}-{compute_digest(slide)[:6]}.geojson"
        return default_path

    def list_outputs(self, kind: str) -> list[Path]:
        """Return the finished, numbered directories of a manifest `kind`, such as `models/model-1`, oldest first."""
        directories = (path.parent for path in self.directory.glob(f"{kind}s/{kind}-*/{kind}.json"))
        return sorted((path for path in directories if re.fullmatch(rf"{kind}-\d+", path.name)), key=_parse_number)

    def get_next_output_path(self, kind: str) -> Path:
        last_number = max(map(_parse_number, self.list_outputs(kind)), default=0)
        return self.directory / f"{kind}s" / f"{kind}-{last_number + 1}"

    def list_models(self) -> list[Path]:
        """Return the directories of the models that finished training in this project, oldest first."""
        return self.list_outputs("model")

    def get_next_model_path(self) -> Path:
        return self.get_next_output_path("model")

    def get_results_directory(self, model_path: Path) -> Path:
        """Return the directory of a model's results. For an external model, its name includes a manifest digest."""
        if model_path.parent == self.directory / "models":
            return self.directory / "results" / model_path.name
        with wrap_os_errors(model_path):
            digest = compute_digest((model_path / "model.json").read_bytes())
        return self.directory / "results" / f"{model_path.name}-{digest[:6]}"


def get_evaluation_directory(model_path: Path) -> Path:
    return model_path.with_name(f"{model_path.name}-scores")


def _parse_number(output_path: Path) -> int:
    return int(output_path.name.rpartition("-")[2])
