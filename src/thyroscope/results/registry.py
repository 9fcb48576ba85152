"""The record of which slides a results directory covers, and which specimen each belongs to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import ClassVar

from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.cohorts.specimens import get_specimen_key
from thyroscope.cohorts.spreadsheet import read_table
from thyroscope.progress import LogMessage
from thyroscope.results.result import ResultManifest, relocate_path
from thyroscope.storage import Manifest, lock_directory, wrap_os_errors

WORKLIST_FILE = "worklist.csv"
NOT_PREDICTED = "not predicted yet"
# The lock is held while every result's manifest is read.
_LOCK_TIMEOUT_SECONDS = 60


@dataclass
class RegistryEntry:
    """The stored record of one slide. Paths are absolute."""

    path: str
    patient: str | None = None
    specimen: str | None = None
    table: str | None = None
    """The cohort table that last listed the slide."""
    fingerprint: str | None = None
    """The slide's content hash, once it has a result."""
    error: str = NOT_PREDICTED
    """The reason to show while the slide has no result."""
    previous_paths: tuple[str, ...] = ()
    """The paths that the slide had before it was moved."""

    @property
    def specimen_key(self) -> str:
        return get_specimen_key(self.path, self.patient, self.specimen)


class SpecimenRegistry(Manifest):
    """The stored form of `Registry`."""

    kind: ClassVar[str] = "specimens"

    inputs: str = ""
    directory: str
    """The results directory at the time of writing."""
    slides: list[RegistryEntry]


class Registry:
    """The entries of one results directory, reconciled with the results that it holds."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        results = list(filter(None, map(ResultManifest.find, sorted(directory.glob("*/")))))
        self._results = {(result.slide, result.slide_fingerprint): result for result in results}
        self._results_by_fingerprint = {result.slide_fingerprint: result for result in results}
        self.entries: dict[str, RegistryEntry] = {}
        """The entry of each slide, by its path."""
        self._load_entries(results)
        fingerprints = {entry.fingerprint for entry in self.entries.values()}
        for result in results:
            if result.slide not in self.entries and result.slide_fingerprint not in fingerprints:
                self.entries[result.slide] = RegistryEntry(result.slide, result.patient, result.specimen)
            entry = self.entries.get(result.slide)
            if entry and (entry.path, entry.fingerprint) not in self._results:
                entry.fingerprint = result.slide_fingerprint

    def find_result(self, entry: RegistryEntry) -> ResultManifest | None:
        """Return the result for the slide's content. Identical files of one name share a result."""
        fingerprint = entry.fingerprint or ""
        return self._results.get((entry.path, fingerprint)) or self._results_by_fingerprint.get(fingerprint)

    def register_slides(self, slides: Sequence[SlideInput]) -> Iterator[LogMessage]:
        """Add or update the entries of `slides`. A blank patient or specimen keeps the recorded one."""
        for slide in slides:
            path = str(slide.path.resolve())
            previous = self.entries.get(path, RegistryEntry(path))
            updated = self.entries[path] = replace(
                previous,
                patient=slide.patient or previous.patient,
                specimen=slide.specimen or previous.specimen,
                table=str(slide.table.resolve()) if slide.table else previous.table,
            )
            if previous.specimen and previous.specimen_key != updated.specimen_key:
                yield LogMessage(
                    f"{slide.path} was in specimen {_format_specimen(previous)}, "
                    f"and is now in {_format_specimen(updated)}.",
                    warning=True,
                )

    def remove_unlisted(self, slides: Sequence[SlideInput]) -> Iterator[LogMessage]:
        """Remove each slide without a result that its table no longer lists, if the rest of its specimen is listed."""
        table_paths = {str(slide.table.resolve()) for slide in slides if slide.table}
        listed_paths = {str(slide.path.resolve()) for slide in slides if slide.table}
        entries_by_specimen = defaultdict(list)
        for entry in self.entries.values():
            entries_by_specimen[entry.specimen_key].append(entry)
        for members in entries_by_specimen.values():
            unlisted = [entry for entry in members if entry.path not in listed_paths]
            is_specimen_listed = len(unlisted) < len(members)
            if is_specimen_listed and all(
                entry.table in table_paths and not self.find_result(entry) for entry in unlisted
            ):
                for entry in unlisted:
                    del self.entries[entry.path]
                    yield LogMessage(
                        f"{entry.path} is no longer in {entry.table}, and was removed from its specimen.", warning=True
                    )

    def record_outcomes(self, outcomes: Mapping[Path, ResultManifest | str]) -> None:
        """Store each slide's fingerprint or error message, and merge the entries of a slide that has moved."""
        missing_entries = {
            entry.fingerprint: entry
            for entry in self.entries.values()
            if entry.fingerprint and not Path(entry.path).exists()
        }
        for path, outcome in outcomes.items():
            resolved_path = str(path.resolve())
            entry = self.entries.setdefault(resolved_path, RegistryEntry(resolved_path))
            if isinstance(outcome, str):
                entry.error = outcome
                continue
            entry.fingerprint = outcome.slide_fingerprint
            entry.error = NOT_PREDICTED
            if (previous := missing_entries.pop(entry.fingerprint, None)) and previous is not entry:
                moved = replace(
                    entry, patient=entry.patient or previous.patient, specimen=entry.specimen or previous.specimen
                )
                # An identical file in another specimen is not this slide at a new path.
                if not previous.specimen or moved.specimen_key == previous.specimen_key:
                    del self.entries[previous.path]
                    previous_paths = (*previous.previous_paths, previous.path)
                    self.entries[resolved_path] = replace(moved, previous_paths=previous_paths)

    def save(self) -> None:
        SpecimenRegistry(directory=str(self._directory), slides=list(self.entries.values())).write(self._directory)

    def _load_entries(self, results: Sequence[ResultManifest]) -> None:
        """Load the stored entries, or reconstruct those of a format-1 directory, and update paths that moved."""
        previous_directory: str | None
        if SpecimenRegistry.get_path(self._directory).exists():
            stored = SpecimenRegistry.read(self._directory)
            entries = stored.slides
            previous_directory = stored.directory
        else:
            # Later entries win, so a result's patient and specimen replace those of its worklist row.
            entries = _read_format_1_worklist(self._directory / WORKLIST_FILE)
            entries += [
                RegistryEntry(result.slide, result.patient, result.specimen) for result in results if result.specimen
            ]
            saved_directories = (str(PureWindowsPath(result.folder).parent) for result in results if result.folder)
            previous_directory = next(saved_directories, None)
        for entry in entries:
            path = relocate_path(entry.path, previous_directory, self._directory)
            previous_paths = (*entry.previous_paths, entry.path) if path != entry.path else entry.previous_paths
            table = entry.table and relocate_path(entry.table, previous_directory, self._directory)
            self.entries[path] = replace(entry, path=path, table=table, previous_paths=previous_paths)


@contextmanager
def edit_registry(directory: Path) -> Iterator[Registry]:
    """Load the registry of `directory` under a lock. The caller saves it."""
    with wrap_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory, _LOCK_TIMEOUT_SECONDS):
        yield Registry(directory)


def _format_specimen(entry: RegistryEntry) -> str:
    return " ".join(filter(None, (entry.patient, entry.specimen)))


def _read_format_1_worklist(path: Path) -> list[RegistryEntry]:
    """Return an entry for each row of the worklist at `path`, which is format 1's only record of failed slides."""
    rows = read_table(path, str).values() if path.exists() else []
    return [
        RegistryEntry(
            row["slide"], row.get("patient") or None, row.get("specimen") or None, error=row.get("reasons", "")
        )
        for row in rows
        if "specimen_category" in row and row["slide"]
    ]
