"""Expand a command's slide arguments (files, directories and cohort tables) into a list of slides."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from thyroscope.cohorts.aliases import get_aliases_path, load_aliases
from thyroscope.cohorts.parser import parse_cohort_table
from thyroscope.cohorts.paths import PathResolver
from thyroscope.cohorts.records import SlideRecord
from thyroscope.cohorts.specimens import fill_down_patients, get_specimen_key
from thyroscope.cohorts.spreadsheet import TABLE_SUFFIXES
from thyroscope.errors import FileError, raise_problems
from thyroscope.preprocessing.config import resolve_mpp_overrides
from thyroscope.progress import Job, LogMessage
from thyroscope.slides.formats.registry import describe_skipped_files, find_slides
from thyroscope.slides.slide import check_pixel_size, open_slide


@dataclass(frozen=True)
class SlideInput:
    path: Path
    mpp: float | None = None
    """The pixel size override in µm/px."""
    patient: str | None = None
    specimen: str | None = None
    has_duplicate_stem: bool = False
    """Whether a previous slide in the list has the same stem."""
    table: Path | None = None
    """The cohort table that lists the slide, if any."""


def get_slide_stem(slide: Path) -> str:
    """Return the name of the file or directory `slide` without its format suffix."""
    # A DICOM directory may be given as ".", and the dots in its name are not suffix separators.
    return slide.resolve().name.removesuffix(".zarr") if slide.is_dir() else slide.stem


def list_slides(
    sources: Sequence[Path], mpp: float | None, aliases_path: Path | None = None, encoding: str | None = None
) -> Job[list[SlideInput]]:
    """Return each slide of `sources` once. A source is a slide, a directory or a cohort table."""
    check_pixel_size(mpp)
    slides_by_path: dict[Path, SlideInput] = {}
    for source in sources:
        if source.is_dir():
            yield from (LogMessage(text, warning=True) for text in describe_skipped_files(source))
            source_slides = list(map(SlideInput, find_slides(source)))
        elif source.suffix.lower() in TABLE_SUFFIXES:
            source_slides = _list_table(source, aliases_path, encoding)
        else:
            source_slides = [SlideInput(source)]
        if not source_slides:
            raise FileError(f"{source} contains no slides. Check the path.")
        for slide in source_slides:
            path = slide.path.resolve()
            slides_by_path[path] = _merge_duplicates(slides_by_path[path], slide) if path in slides_by_path else slide
    first_paths: dict[str, Path] = {}
    slides = [
        replace(slide, has_duplicate_stem=first_paths.setdefault(get_slide_stem(slide.path).casefold(), path) != path)
        for path, slide in slides_by_path.items()
    ]
    if mpp is None:
        return slides
    mpp_overrides = resolve_mpp_overrides([bool(slide.mpp) or _has_recorded_mpp(slide.path) for slide in slides], mpp)
    return [replace(slide, mpp=slide.mpp or override) for slide, override in zip(slides, mpp_overrides, strict=True)]


def _list_table(table: Path, aliases_path: Path | None, encoding: str | None) -> list[SlideInput]:
    aliases = load_aliases(aliases_path or get_aliases_path(table))
    records = parse_cohort_table(table, aliases, PathResolver(), classes=None, encoding=encoding)
    specimens = ["" if record.extras["specimen"] == record.name else record.extras["specimen"] for record in records]
    patients = fill_down_patients(
        ["" if record.patient == record.name else record.patient for record in records], specimens
    )
    if any(patients):
        _check_patients_are_unambiguous(table, records, patients, specimens)
    return [
        SlideInput(record.path, mpp=record.mpp, patient=patient or None, specimen=specimen or None, table=table)
        for record, patient, specimen in zip(records, patients, specimens, strict=True)
    ]


def _check_patients_are_unambiguous(
    table: Path, records: Sequence[SlideRecord], patients: Sequence[str], specimens: Sequence[str]
) -> None:
    """Raise if a slide has no patient and its specimen name occurs in other rows, which may be another patient's."""
    keys = [get_specimen_key("", None, specimen) for specimen in specimens]
    run_counts = Counter(key for (key, _), _ in groupby(zip(keys, patients, strict=True)))
    raise_problems(
        f"{table}: {record.name} has no patient, and specimen '{specimen}' occurs in other rows. Fill in its patient."
        for record, patient, specimen, key in zip(records, patients, specimens, keys, strict=True)
        if specimen and not patient and run_counts[key] > 1
    )


def _merge_duplicates(first: SlideInput, second: SlideInput) -> SlideInput:
    """Combine two mentions of one slide. The result does not depend on their order, and a conflict raises."""
    merged, swapped = (
        replace(
            primary,
            **{name: vars(primary)[name] or vars(fallback)[name] for name in ("mpp", "patient", "specimen", "table")},
        )
        for primary, fallback in ((first, second), (second, first))
    )
    if len({(slide.mpp, get_specimen_key("", slide.patient, slide.specimen)) for slide in (merged, swapped)}) > 1:
        raise FileError(
            f"{first.table} and {second.table} give {first.path.name} different values of patient, specimen or mpp. "
            "Correct one of them."
        )
    return merged


def _has_recorded_mpp(path: Path) -> bool:
    try:
        with open_slide(path) as slide:
            return all(region.mpp for region in slide.each_region())
    except FileError:
        return True  # The error is reported when the slide is processed.
