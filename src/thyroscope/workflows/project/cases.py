"""A case is the specimen of a slide. It is stored in the slide's project, or else in the user's data directory."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from platformdirs import user_data_path

from thyroscope.classes import BETHESDA
from thyroscope.errors import FileError, UsageError
from thyroscope.nuclei.cells import Cells
from thyroscope.progress import Job, LogMessage, Progress
from thyroscope.reading.assessment import Assessment
from thyroscope.reading.evidence import ImageFiles, SlideEvidence, collect_evidence, count_pins
from thyroscope.reading.marks import SlideMarks, get_marks_directory, lock_new_directory
from thyroscope.reading.sign_offs import (
    SIGN_OFF_DIRECTORY,
    CaseHistory,
    EntryKind,
    SignOff,
    append_sign_off,
    load_image_files,
    load_sign_offs,
)
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.results.reasons import Reason
from thyroscope.results.result import Result
from thyroscope.slides.slide import Slide, open_slide
from thyroscope.storage import wrap_os_errors, write_file
from thyroscope.workflows.project.cell_jobs import load_saved_cells_job
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.slide_identity import get_patients, get_slide_key, group_slides_by_specimen
from thyroscope.workflows.project.slide_status import load_saved_result_job


@dataclass(frozen=True)
class Case:
    reading: SlideReading
    """The open slide."""
    project: Project | None
    """None unless the project lists the slide."""
    slide_name: str
    """The slide's name in the project, or else its absolute path."""

    @classmethod
    def open(cls, slide: Slide, project: Project | None, result: Result | None, cells: Cells | None) -> Self:
        name = project.find_slide_name(slide.path) if project else None
        fingerprint = slide.compute_fingerprint().content
        if not (project and name):
            return cls(
                SlideReading(slide, fingerprint, _get_user_root(), result, cells), None, str(slide.path.resolve())
            )
        _import_user_records(project.directory, fingerprint)
        return cls(SlideReading(slide, fingerprint, project.directory, result, cells), project, name)

    def list_slide_names(self) -> list[str]:
        """Return the names of the specimen's slides, starting with the open one."""
        names = group_slides_by_specimen(self.project).get(self.slide_name, []) if self.project else []
        return list(dict.fromkeys([self.slide_name, *names]))

    def get_identifiers(self) -> dict[str, str]:
        """Return the known "Patient" and "Specimen"."""
        patient = specimen = None
        if self.project and self.slide_name in self.project.rows:
            patient = get_patients(self.project)[self.slide_name]
            specimen = self.project.rows[self.slide_name].get("specimen")
        elif result := self.reading.result:
            patient, specimen = result.manifest.patient, result.manifest.specimen
        return {title: name for title, name in (("Patient", patient), ("Specimen", specimen)) if name}

    def load_history(self) -> Job[CaseHistory]:
        """Return the entries that were signed on this slide's content, or on any slide that the specimen lists."""
        entries, warnings = load_sign_offs(self.reading.root)
        yield from (LogMessage(text, warning=True) for text in warnings)
        project, fingerprint = self.project, self.reading.fingerprint

        def get_keys(names: Iterable[str]) -> set[str]:
            return {get_slide_key(project, name) for name in names} if project else set()

        names = self.list_slide_names()
        keys = get_keys(names)
        history = CaseHistory(
            [
                entry
                for entry in entries.values()
                if entry.slides[0].fingerprint == fingerprint or get_keys([entry.slides[0].slide]) & keys
            ]
        )
        if not (diagnosis := history.diagnosis):
            return history
        is_covered = any(slide.fingerprint == fingerprint for slide in diagnosis.slides)
        are_others_covered = get_keys(names[1:]) <= get_keys(slide.slide for slide in diagnosis.slides)
        return history._replace(has_changed_slides=not (is_covered and are_others_covered))


def open_case_job(
    slide: Slide, project: Project | None, result: Result | None, cells: Cells | None
) -> Job[tuple[Case, CaseHistory]]:
    yield Progress("Opening the case", 0, 1)
    case = Case.open(slide, project, result, cells)
    return case, (yield from case.load_history())


def load_project_histories(project: Project) -> Job[dict[str, CaseHistory]]:
    """Return the history of each slide's specimen, by slide name. It does not depend on any model."""
    entries, warnings = load_sign_offs(project.directory)
    yield from (LogMessage(text, warning=True) for text in warnings)
    slides_by_name = group_slides_by_specimen(project)
    keys = {name: get_slide_key(project, name) for name in slides_by_name}
    first_name_by_key = {keys[name]: slides[0] for name, slides in slides_by_name.items()}
    entries_by_first_name: dict[str | None, list[SignOff]] = defaultdict(list)
    for entry in entries.values():
        entries_by_first_name[first_name_by_key.get(get_slide_key(project, entry.slides[0].slide))].append(entry)
    histories = {}
    for name, slides in slides_by_name.items():
        history = CaseHistory(entries_by_first_name[slides[0]])
        covered_keys = (
            {get_slide_key(project, slide.slide) for slide in history.diagnosis.slides} if history.diagnosis else set()
        )
        histories[name] = history._replace(has_changed_slides=any(keys[slide] not in covered_keys for slide in slides))
    return histories


def collect_case_evidence(case: Case, model_path: Path | None) -> Job[tuple[list[SlideEvidence], ImageFiles]]:
    """Return the evidence of every slide of `case`. The other slides' predictions are those saved for `model_path`."""
    names = case.list_slide_names()
    readings: dict[str, SlideReading | FileError] = {case.slide_name: case.reading}
    with ExitStack() as open_slides:
        for name in names[1:]:
            assert case.project is not None
            try:
                readings[name] = yield from open_reading_job(case.project, name, model_path, open_slides)
            except FileError as error:
                readings[name] = error
        has_pins = any(count_pins(reading) for reading in readings.values() if isinstance(reading, SlideReading))
        slides: list[SlideEvidence] = []
        files: ImageFiles = {}
        for name, reading in readings.items():
            yield Progress("Collecting the images", len(slides), len(names))
            if isinstance(reading, FileError):
                yield LogMessage(str(reading), warning=True)
                reason = Reason(text="this slide could not be opened")
                slides.append(SlideEvidence(slide=name, assessment=Assessment(reasons=[reason])))
            else:
                evidence, slide_files = collect_evidence(name, reading, uses_defaults=not has_pins)
                slides.append(evidence)
                files |= slide_files
    return slides, files


def sign_case_job(
    case: Case, *, reader: str, category: str | None, comment: str, model_path: Path | None
) -> Job[CaseHistory]:
    """Append a diagnosis, an amendment or a second reading, as the history implies, and return the new history."""
    if not (reader := " ".join(reader.split())):
        raise UsageError("Enter your name to sign.")
    if category not in BETHESDA:
        raise UsageError("Select a Bethesda category to sign.")
    slides, files = yield from collect_case_evidence(case, model_path)
    with lock_new_directory(case.reading.root / SIGN_OFF_DIRECTORY):
        history = yield from case.load_history()
        if (kind := history.get_next_kind(reader)) is EntryKind.AMENDMENT and not comment.strip():
            raise UsageError("An amendment needs a comment that gives its reason.")
        entry = SignOff(
            number=1 + max((entry.number for entry in history.entries), default=0),
            kind=kind,
            reader=reader,
            time=datetime.now().astimezone().replace(microsecond=0),
            category=category,
            comment=comment.strip(),
            slides=slides,
        )
        append_sign_off(case.reading.root, entry, files)
    history = CaseHistory([*history.entries, entry], history.has_changed_slides)
    return history._replace(has_changed_slides=False) if history.diagnosis is entry else history


def open_reading_job(project: Project, name: str, model_path: Path | None, open_slides: ExitStack) -> Job[SlideReading]:
    record = project.get_record(name)
    slide = open_slides.enter_context(open_slide(record.path, record.mpp))
    result = (yield from load_saved_result_job(project, model_path, slide)) if model_path else None
    cells = (result and result.cells) or (yield from load_saved_cells_job(project, slide))
    return Case.open(slide, project, result, cells).reading


def _get_user_root() -> Path:
    return user_data_path("thyroscope")


def _import_user_records(root: Path, fingerprint: str) -> None:
    """Copy to the project at `root` what the user entered for a slide while it was open outside any project."""
    source, target = (get_marks_directory(directory, fingerprint) for directory in (_get_user_root(), root))
    if SlideMarks.get_path(source).exists() and not SlideMarks.get_path(target).exists():
        with wrap_os_errors(target):
            shutil.copytree(source, target, dirs_exist_ok=True)
    entries: Mapping[Path, SignOff] = load_sign_offs(_get_user_root())[0]
    directory = root / SIGN_OFF_DIRECTORY
    for path, entry in entries.items():
        if entry.slides[0].fingerprint == fingerprint and not (directory / path.name).exists():
            with lock_new_directory(directory):
                for name, content in (
                    load_image_files(_get_user_root(), [entry]) | {path.name: path.read_bytes()}
                ).items():
                    write_file(directory / name, content)
