"""Load the slides, patients and labels of a cohort from a table or from class directories."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from thyroscope.classes import BETHESDA, IGNORE
from thyroscope.cohorts.aliases import Aliases, format_unknown_classes_error
from thyroscope.cohorts.identity import normalize_patient_id
from thyroscope.cohorts.parser import parse_cohort_table
from thyroscope.cohorts.paths import PathResolver
from thyroscope.cohorts.records import SlideRecord
from thyroscope.cohorts.spreadsheet import TABLE_SUFFIXES
from thyroscope.errors import FileError, raise_problems
from thyroscope.slides.formats.registry import describe_skipped_files, find_slides


@dataclass(frozen=True)
class Cohort:
    records: list[SlideRecord]
    knows_patients: bool
    """Whether patient IDs were given. If not, each slide counts as a separate patient."""
    from_class_directories: bool
    left_out: dict[str, int]
    """The number of excluded slides by label: Ignore, or a Bethesda category that is not among the classes."""
    excluded_records: list[SlideRecord]
    """The excluded slides with a Bethesda category. Their slide labels are used for evaluation, never for training."""
    notes: list[str]
    """Warnings about input that was corrected or skipped."""


def load_cohort(source: Path, classes: Sequence[str], aliases: Aliases, encoding: str | None = None) -> Cohort:
    """Load and validate a cohort.

    Args:
        source: A cohort table, or a directory with one subdirectory of images per class.
        classes: The class names, from least to most severe.
        aliases: Alternative names of classes and columns.
        encoding: The text encoding of a CSV or TSV table. Default: UTF-8.
    """
    is_directory = source.is_dir()
    resolver = PathResolver()
    if not is_directory and source.suffix.lower() not in TABLE_SUFFIXES:
        raise FileError(f"{source} is not a cohort. Give a CSV or xlsx table, or a directory of class directories.")
    if is_directory:
        records = _list_class_directories(source, aliases, resolver, classes)
    else:
        records = parse_cohort_table(source, aliases, resolver, classes, encoding)
    skipped_messages = describe_skipped_files(source)
    included = []
    excluded = []
    excluded_counts = Counter[str]()
    for record in records:
        label = record.label and aliases.match_class(record.label, classes)
        if record.label and label == IGNORE:
            category = aliases.match_class(record.label, list(BETHESDA)) or IGNORE
            excluded_counts[category] += 1
            excluded += [replace(record, label=category)] if category != IGNORE else []
        else:
            included.append(replace(record, label=label))
    if not included and not any(record.annotations for record in excluded):
        problem = f"{source} has no slides of the classes {','.join(classes)}. Check it and --classes."
        raise_problems([problem, *skipped_messages])
    knows_patients = any(
        normalize_patient_id(record.patient) != normalize_patient_id(record.name) for record in records
    )
    notes = [*dict.fromkeys(resolver.notes), *skipped_messages]
    return Cohort(
        records=included,
        knows_patients=knows_patients,
        from_class_directories=is_directory,
        left_out=dict(sorted(excluded_counts.items())),
        excluded_records=excluded,
        notes=notes,
    )


def _list_class_directories(
    directory: Path, aliases: Aliases, resolver: PathResolver, classes: Sequence[str]
) -> list[SlideRecord]:
    """Return a record for each slide under `directory`, labeled with the name of its top-level subdirectory."""
    records = []
    problems = {}
    for path in find_slides(directory):
        name = path.relative_to(directory).as_posix()
        class_name = name.partition("/")[0]
        if not (directory / class_name).is_dir() or path == directory:
            problems[directory] = f"{path} is not in a class directory. Move it into one, or give a cohort table."
        elif aliases.match_class(class_name, classes):
            annotations = resolver.find_annotations(path)
            records.append(SlideRecord(name=name, path=path, patient=name, label=class_name, annotations=annotations))
        else:
            problems[directory / class_name] = (
                f"{directory / class_name}: {format_unknown_classes_error([class_name], classes)}"
            )
    raise_problems(problems.values())
    return records
