"""The append-only history of sign-offs. Each entry is a file that is written once."""

import uuid
from collections.abc import Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from pydantic import AwareDatetime

from thyroscope.classes import normalize_name
from thyroscope.errors import ThyroscopeError
from thyroscope.reading.evidence import ImageFiles, SlideEvidence
from thyroscope.settings import Settings
from thyroscope.storage import FORMAT_VERSION, wrap_os_errors, write_file

SIGN_OFF_DIRECTORY = "sign-offs"


class EntryKind(StrEnum):
    DIAGNOSIS = "Diagnosis"
    AMENDMENT = "Amendment"
    SECOND_READING = "Second reading"


class CaseStatus(StrEnum):
    NOT_SIGNED = "Not signed"
    SIGNED = "Signed"
    AMENDED = "Amended"
    CONCORDANT = "Concordant"
    DISCORDANT = "Discordant"
    SLIDES_CHANGED = "Slides changed"
    """The specimen has a slide that its diagnosis does not cover."""


class SignOff(Settings):
    format_version: int = FORMAT_VERSION
    number: int
    """The position in its case's history, from 1. Unlike `time`, it does not depend on a machine's clock."""
    kind: EntryKind
    reader: str
    time: AwareDatetime
    category: str
    comment: str
    slides: Sequence[SlideEvidence]
    """Every slide of the specimen. The entry belongs to the first, which was open when it was signed."""

    def format_signature(self) -> str:
        return f"{self.reader}, {self.time:%Y-%m-%d %H:%M} UTC{self.time:%:z}"


class CaseHistory(NamedTuple):
    entries: Sequence[SignOff] = ()
    """Oldest first."""
    has_changed_slides: bool = False

    @property
    def current_entries(self) -> list[SignOff]:
        """Each reader's latest entry. The first is the diagnosis: that of the reader who signed first."""
        return list({normalize_name(entry.reader): entry for entry in self.entries}.values())

    @property
    def diagnosis(self) -> SignOff | None:
        return next(iter(self.current_entries), None)

    @property
    def status(self) -> CaseStatus:
        entries = self.current_entries
        if not entries:
            return CaseStatus.NOT_SIGNED
        if self.has_changed_slides:
            return CaseStatus.SLIDES_CHANGED
        if len(entries) > 1:
            return CaseStatus.DISCORDANT if len({entry.category for entry in entries}) > 1 else CaseStatus.CONCORDANT
        return CaseStatus.AMENDED if len(self.entries) > 1 else CaseStatus.SIGNED

    def get_next_kind(self, reader: str) -> EntryKind:
        """Return the kind of entry that `reader` would add."""
        if not self.entries:
            return EntryKind.DIAGNOSIS
        has_signed = any(normalize_name(entry.reader) == normalize_name(reader) for entry in self.entries)
        return EntryKind.AMENDMENT if has_signed else EntryKind.SECOND_READING


def load_sign_offs(root: Path) -> tuple[dict[Path, SignOff], list[str]]:
    """Return every entry under `root` by path, oldest first within a case, and a warning for each unreadable file."""
    entries, warnings = {}, []
    for path in (root / SIGN_OFF_DIRECTORY).glob("[!.]*.json"):
        try:
            entries[path] = SignOff.model_validate_json(path.read_bytes())
        except (OSError, ValueError, ThyroscopeError):
            warnings.append(f"{path} is damaged or from a newer version, so a sign-off is not shown. Restore the file.")
    return dict(sorted(entries.items(), key=lambda item: (item[1].number, item[1].time))), warnings


def append_sign_off(root: Path, entry: SignOff, files: ImageFiles) -> None:
    """Write the images and then `entry`, so that no entry lacks an image. The caller locks the directory."""
    directory = root / SIGN_OFF_DIRECTORY
    for name, content in files.items():
        write_file(directory / name, content)
    name = f"{entry.time:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}.json"
    write_file(directory / name, entry.model_dump_json(indent=1).encode())


def load_image_files(root: Path, entries: Collection[SignOff]) -> ImageFiles:
    files = {}
    for name in {image.file for entry in entries for slide in entry.slides for image in slide.images}:
        path = root / SIGN_OFF_DIRECTORY / Path(name).name
        with wrap_os_errors(path):
            files[name] = path.read_bytes()
    return files
