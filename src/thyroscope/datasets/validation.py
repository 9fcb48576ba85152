"""Validate a cohort's table, slides and labels before any patch is extracted."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from thyroscope.cohorts.aliases import Aliases, get_aliases_path, load_aliases
from thyroscope.cohorts.cohort import Cohort, load_cohort
from thyroscope.datasets.dataset import SPLIT_BY_SLIDE, DatasetManifest
from thyroscope.datasets.detector_choice import resolve_detector
from thyroscope.datasets.extraction import PatchExtractor
from thyroscope.datasets.label_overrides import get_overrides_path, load_overrides, normalize_overrides
from thyroscope.datasets.override_matching import find_previous_dataset, match_overrides
from thyroscope.datasets.sources import SlideSource, check_slides
from thyroscope.errors import FileError, UsageError, raise_problems
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import Job, LogMessage
from thyroscope.slides.slide import check_pixel_size
from thyroscope.storage import PathLike


@dataclass(frozen=True, kw_only=True)
class ValidatedCohort:
    """A cohort that is ready for patch extraction."""

    cohort: Cohort
    classes: tuple[str, ...]
    aliases: Aliases
    overrides: pd.DataFrame
    """The user's label overrides, matched to this cohort's slides."""
    override_fingerprints: dict[str, str]
    """The slide fingerprints inferred for overrides that were stored without one."""
    sources: list[SlideSource]
    excluded_sources: list[SlideSource]
    """The slides whose category is not among the classes. Those with labeled patches are also in `sources`."""
    extractor: PatchExtractor
    failures: dict[str, str]
    """The error message of each unusable slide, by slide name."""


def validate_cohort(
    source: Path,
    dataset_directory: Path,
    tiling: TilingConfig,
    classes: tuple[str, ...],
    *,
    mpp: float | None = None,
    allow_coarse: bool = False,
    max_patches: int | None = None,
    new_aliases: Mapping[str, str] | None = None,
    aliases_path: Path | None = None,
    encoding: str | None = None,
    detector_path: PathLike | None = None,
) -> Job[ValidatedCohort]:
    """Load a cohort, open each of its slides, and resolve the tiling configuration.

    Args:
        source: A cohort table, or a directory with one subdirectory per class.
        dataset_directory: The output directory. A dataset already there fixes the pixel size and ICC conversion.
        tiling: The requested configuration. If its `mpp` is None, the cohort's median is used.
        classes: The class names, from least to most severe.
        mpp: The pixel size in µm of the slides that record none, or of all slides if each records one.
        allow_coarse: Accept slides whose pixel size is more than twice that of the patches.
        max_patches: The maximum number of patches per slide.
        new_aliases: Aliases for class and column names, to add to the aliases file.
        aliases_path: The aliases file. Default: beside `source`.
        encoding: The cohort table's text encoding. Default: UTF-8.
        detector_path: The directory of the cell detector. Default: that of the existing dataset, or the shipped one.
    """
    check_pixel_size(mpp)
    if max_patches is not None and max_patches < tiling.bag_side**2:
        raise UsageError(f"--max-patches must be at least {tiling.bag_side**2} (one whole bag), not {max_patches}.")
    if aliases_path and not new_aliases and not aliases_path.is_file():
        raise FileError(f"{aliases_path}: no such file. Check the path.")
    aliases = yield from _update_aliases(aliases_path or get_aliases_path(source), new_aliases or {}, classes)
    cohort = load_cohort(source, classes, aliases, encoding)
    yield from (LogMessage(note, warning=True) for note in cohort.notes)
    if not cohort.knows_patients:
        hint = "" if cohort.from_class_directories else " Add a 'patient' column, or map yours (--map \"ID=patient\")."
        yield LogMessage(f"No patients are named, so metrics will be marked '{SPLIT_BY_SLIDE}'.{hint}", warning=True)
    overrides_path = get_overrides_path(source)
    # Raises for an invalid table before any slide is opened.
    stored_overrides = normalize_overrides(load_overrides(overrides_path), overrides_path, classes, aliases)

    full_cohort = replace(cohort, records=cohort.records + cohort.excluded_records)
    all_sources, failures = yield from check_slides(full_cohort, classes, aliases, mpp)
    excluded_names = {record.name for record in cohort.excluded_records}
    sources = [slide for slide in all_sources if slide.record.name not in excluded_names]
    excluded = [slide for slide in all_sources if slide.record.name in excluded_names]

    fingerprints = pd.DataFrame(
        [(slide.record.name, slide.fingerprint.content) for slide in all_sources], columns=["slide", "fingerprint"]
    )
    previous_dataset = find_previous_dataset(dataset_directory) if len(stored_overrides) else None
    match = match_overrides(overrides_path, fingerprints, previous_dataset)
    overrides = normalize_overrides(match.overrides, overrides_path, classes, aliases)

    # An excluded slide still contributes the patches that an annotation or an override labels.
    reviewed_names = set(overrides.loc[overrides["answer"].isin(classes), "slide"])
    annotated = [
        slide
        for slide in excluded
        if (slide.labeler and slide.labeler.has_classes) or slide.record.name in reviewed_names
    ]
    sources += map(_remove_slide_label, annotated)
    annotated_counts = Counter(str(slide.record.label) for slide in annotated)
    cohort = replace(cohort, left_out=dict(Counter(cohort.left_out) - annotated_counts))
    excluded = [replace(slide, record=replace(slide.record, annotations=()), labeler=None) for slide in excluded]
    if not sources:
        raise_problems(failures.values())
        raise FileError(f"{source} has no slides of the classes {','.join(classes)}. Check it and --classes.")
    yield from (LogMessage(text, warning=True) for text in match.warnings)
    yield from (LogMessage(f"Skipped: {message}", warning=True) for message in failures.values())

    tiling = _resolve_tiling(tiling, all_sources, DatasetManifest.find(dataset_directory))
    tiling, detector = resolve_detector(tiling, detector_path, dataset_directory)
    _check_resolutions(tiling, all_sources, allow_coarse=allow_coarse)
    return ValidatedCohort(
        cohort=cohort,
        classes=classes,
        aliases=aliases,
        overrides=overrides,
        override_fingerprints=match.inferred_fingerprints,
        sources=sources,
        excluded_sources=excluded,
        extractor=PatchExtractor(tiling, allow_coarse, cohort.from_class_directories, max_patches, detector),
        failures=failures,
    )


def _remove_slide_label(source: SlideSource) -> SlideSource:
    """Return `source` unlabeled and as a separate specimen, so that it inherits no other slide's label either."""
    record = source.record
    return replace(source, record=replace(record, label=None, extras=record.extras | {"specimen": record.name}))


def _update_aliases(path: Path, new_aliases: Mapping[str, str], classes: Sequence[str]) -> Job[Aliases]:
    """Add `new_aliases` to the file at `path`, and return all aliases. A failure to save only warns."""
    stored = load_aliases(path)
    aliases = stored.apply_changes(new_aliases, classes)
    if aliases.targets:
        yield LogMessage(f"Aliases in {path}: {'; '.join(map('='.join, aliases.targets.items()))}")
    if aliases.targets != stored.targets:
        try:
            aliases.save(path)
        except FileError as error:
            yield LogMessage(
                f"The aliases are used but not saved. {error} Or save them elsewhere (--names).", warning=True
            )
    return aliases


def _resolve_tiling(tiling: TilingConfig, sources: list[SlideSource], previous: DatasetManifest | None) -> TilingConfig:
    """Return `tiling` with the pixel size and ICC conversion of the `previous` dataset, or the median pixel size.

    Both are fixed at first tiling, so that adding a slide neither resamples the others nor invalidates a model.
    """
    if previous and not previous.tiling.convert_to_srgb:
        tiling = tiling.model_copy(update={"convert_to_srgb": False})
    if tiling.mpp is None and (known_mpps := [mpp for source in sources for mpp in source.mpps[:1] if mpp]):
        tiling = tiling.model_copy(update={"mpp": (previous and previous.tiling.mpp) or statistics.median(known_mpps)})
    return tiling


def _check_resolutions(tiling: TilingConfig, sources: list[SlideSource], *, allow_coarse: bool) -> None:
    """Raise one error that lists every slide whose pixel size is incompatible with `tiling`."""
    problems = []
    for source in sources:
        try:
            for mpp in source.mpps:
                tiling.get_level_0_patch_size(source.record.path, mpp, allow_coarse)
        except FileError as error:
            problems.append(str(error))
    raise_problems(problems)
