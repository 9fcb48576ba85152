"""Tile a cohort into a dataset."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from thyroscope.classes import DEFAULT_CLASSES, KEEP, parse_classes
from thyroscope.cluster import Scheduler
from thyroscope.datasets.assembly import (
    assemble_dataset,
    build_linked_slide_table,
    build_slide_table,
    list_warnings,
    report_unused_overrides,
)
from thyroscope.datasets.dataset import EXCLUDED_DIRECTORY, PARTS_DIRECTORY, Dataset, DatasetManifest, load_dataset
from thyroscope.datasets.dispatch import extract_stores
from thyroscope.datasets.extraction import group_into_stores
from thyroscope.datasets.patch_store import PatchStore
from thyroscope.datasets.validation import ValidatedCohort, validate_cohort
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.preprocessing.batches import Pipeline
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.progress import Job, LogMessage, run_job
from thyroscope.storage import PathLike, compute_digest, wrap_os_errors


def tile(
    source: PathLike,
    out: PathLike,
    *,
    classes: str | Sequence[str] = DEFAULT_CLASSES,
    mpp: float | None = None,
    model_mpp: float | None = None,
    recipe: str = "default",
    patch_size: int = 256,
    bag_side: int = 4,
    cutoff: float | None = None,
    min_stained: float | None = None,
    max_patches: int | None = None,
    allow_coarse: bool = False,
    map: Mapping[str, str] | None = None,
    names: PathLike | None = None,
    encoding: str | None = None,
    icc: bool = True,
    drop_blood: bool | None = None,
    detector: PathLike | None = None,
    device: str = "auto",
    scheduler: Scheduler | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Extract labeled patches and bags from a cohort's slides. An interrupted run resumes.

    Args:
        source: A cohort table, or a directory with one subdirectory per class.
        out: The dataset directory.
        classes: The class names, from least to most severe.
        mpp: The pixel size in µm of the slides that record none, or of all slides if each records one.
        model_mpp: The pixel size in µm to extract patches at. Default: the cohort's median.
        recipe: "default", or "paper" for the threshold of Oh et al. (2025).
        patch_size: The patch width and height in pixels.
        bag_side: The bag width and height in patches.
        cutoff: A pixel is stained if its gray level is below this fraction of the background's.
        min_stained: The minimum fraction of stained pixels in a kept patch.
        max_patches: The maximum number of patches per slide.
        allow_coarse: Accept slides whose pixel size is more than twice `model_mpp`.
        map: Aliases for class and column names, such as `{"PTC": "VI"}`. They are saved for later runs.
        names: The aliases file. Default: beside the cohort.
        encoding: The cohort table's text encoding. Default: UTF-8.
        icc: Convert slides that have an ICC profile to sRGB.
        drop_blood: Drop the patches of blood alone. Default: as the dataset in `out` does, or else True, except with
            the paper's recipe.
        detector: The directory of a fine-tuned cell detector. Default: as in `out`, or the shipped one.
        device: Where the threshold and the detector run: "auto", "cpu", "cuda", "cuda:N" or "mps".
        scheduler: "local" for worker processes, or a Dask scheduler to extract patches on.
        overwrite: Replace a dataset in `out` that was made from other inputs.

    Returns:
        The saved dataset.
    """
    threshold = Threshold.from_recipe(recipe, cutoff, min_stained)
    tiling = TilingConfig(
        patch_size=patch_size,
        bag_side=bag_side,
        mpp=model_mpp,
        threshold=threshold,
        convert_to_srgb=icc,
        drops_blood=drop_blood,
    )
    job = tile_job(
        Path(source),
        Path(out),
        tiling,
        classes,
        mpp=mpp,
        allow_coarse=allow_coarse,
        max_patches=max_patches,
        new_aliases=map,
        aliases_path=None if names is None else Path(names),
        encoding=encoding,
        detector=detector,
        device=device,
        scheduler=scheduler,
        overwrite=overwrite,
    )
    return run_job(job)


def tile_job(
    source: Path,
    output_directory: Path,
    tiling: TilingConfig,
    classes: str | Sequence[str] = DEFAULT_CLASSES,
    *,
    mpp: float | None = None,
    allow_coarse: bool = False,
    max_patches: int | None = None,
    new_aliases: Mapping[str, str] | None = None,
    aliases_path: Path | None = None,
    encoding: str | None = None,
    detector: PathLike | None = None,
    device: str = "auto",
    scheduler: Scheduler | None = None,
    overwrite: bool = False,
) -> Job[Dataset]:
    """Run `tile` as a job. Every file is validated before any patch is extracted."""
    validated = yield from validate_cohort(
        source,
        output_directory,
        tiling,
        parse_classes(classes),
        mpp=mpp,
        allow_coarse=allow_coarse,
        max_patches=max_patches,
        new_aliases=new_aliases,
        aliases_path=aliases_path,
        encoding=encoding,
        detector_path=detector,
    )
    return (
        yield from tile_validated_cohort(
            validated, output_directory, overwrite=overwrite, scheduler=scheduler, device=device
        )
    )


def tile_validated_cohort(
    validated: ValidatedCohort,
    output_directory: Path,
    *,
    overwrite: bool,
    scheduler: Scheduler | None = None,
    device: str = "auto",
) -> Job[Dataset]:
    """Extract and label the patches of `validated`, reusing the complete patch stores in `output_directory`."""
    slides = yield from build_linked_slide_table(validated)
    inputs_digest = _compute_inputs_digest(validated)
    previous = DatasetManifest.find(output_directory)
    if previous and previous.inputs != inputs_digest:
        # Adding only slides that failed to open in the previous run does not require --overwrite.
        overwrite |= previous.inputs == _compute_inputs_digest(validated, skipped_slides=previous.failed)
    if DatasetManifest.is_current(output_directory, inputs_digest, overwrite):
        dataset = load_dataset(output_directory)
        # A format-1 dataset has no thumbnail hashes. Adding them rewrites only its tables.
        is_complete = "thumbnail_hash" in dataset.slides and not dataset.slides["unread_patches"].any()
        if is_complete and dataset.manifest.failed == tuple(validated.failures):
            yield LogMessage(f"{output_directory} is already up to date.")
            yield from report_unused_overrides(dataset, validated)
            return dataset
    sources_by_store = {
        output_directory / PARTS_DIRECTORY / validated.extractor.get_store_name(group): group
        for group in group_into_stores(validated.sources)
    }
    if scheduler is None:
        from thyroscope.backends.device import select_device  # torch takes seconds to import

        yield from select_device(device)
    with DatasetManifest.claim_directory(output_directory), wrap_os_errors(output_directory):
        if any(PatchStore.has_unreadable(directory) for directory in sources_by_store):
            # Extracting those stores again shifts their rows, which invalidates the existing tables.
            DatasetManifest.reopen(output_directory)
        extractor = replace(validated.extractor, load_pipeline=partial(_load_pipeline, device=device))
        yield from extract_stores(extractor, sources_by_store, scheduler)
        dataset = yield from assemble_dataset(validated, output_directory, inputs_digest, slides)
        if validated.excluded_sources:
            yield from tile_validated_cohort(
                _select_excluded(validated),
                output_directory / EXCLUDED_DIRECTORY,
                overwrite=True,
                scheduler=scheduler,
                device=device,
            )
        annotations = [
            source.labeler.build_table().assign(slide=source.record.name)
            for source in validated.sources
            if source.labeler
        ]
        dataset.save({directory.name for directory in sources_by_store}, extractor.detector, annotations)
    yield from (LogMessage(text, warning=True) for text in list_warnings(dataset, validated.sources))
    yield from report_unused_overrides(dataset, validated)
    return dataset


def _load_pipeline(weights: DetectorWeights | None, device: str) -> Pipeline:
    from thyroscope.inference.pipeline import load_pipeline  # torch takes seconds to import

    return load_pipeline(weights, device)


def _select_excluded(validated: ValidatedCohort) -> ValidatedCohort:
    """Return a cohort of only the slides whose category is not among the classes."""
    return replace(
        validated,
        cohort=replace(validated.cohort, left_out={}),
        # These slides are evaluated only as specimens, so their patches take no class from an override.
        overrides=validated.overrides.replace({"answer": dict.fromkeys(validated.classes, KEEP)}),
        sources=validated.excluded_sources,
        excluded_sources=[],
        failures={},
    )


def _compute_inputs_digest(validated: ValidatedCohort, skipped_slides: Collection[str] = ()) -> str:
    """Return a digest of everything that determines the dataset, as if `skipped_slides` were not in the cohort."""
    slides = []
    for group in (validated.sources, validated.excluded_sources):
        if sources := [source for source in group if source.record.name not in skipped_slides]:
            slides.append((validated.extractor.get_store_name(sources), build_slide_table(sources).to_dict("list")))
    return compute_digest(
        slides,
        validated.classes,
        validated.aliases.targets,
        validated.cohort.left_out,
        validated.overrides.to_dict("list"),
    )
