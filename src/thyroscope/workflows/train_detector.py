"""Fine-tune the cell detector on fields in which a person has marked every nucleus."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from thyroscope.backends.device import select_device
from thyroscope.cohorts.aliases import get_aliases_path, load_aliases
from thyroscope.cohorts.parser import parse_cohort_table
from thyroscope.cohorts.paths import PathResolver
from thyroscope.cohorts.slide_list import SlideInput, list_slides
from thyroscope.datasets.field_images import FieldImage, read_field_image
from thyroscope.datasets.nucleus_fields import FIELD_LABEL, extract_fields
from thyroscope.defaults import DEFAULT_DETECTOR_STEP_COUNT
from thyroscope.errors import FileError, UsageError, format_name_list, raise_problems
from thyroscope.inference.cell_finder import check_detectable
from thyroscope.nuclei.weights import DETECTOR_FILE, DetectorManifest, DetectorWeights, load_detector_weights
from thyroscope.progress import Job, LogMessage, Progress, run_job
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.annotations.placement import assign_regions
from thyroscope.slides.slide import open_slide
from thyroscope.storage import PathLike, compute_digest
from thyroscope.training.detector_fine_tuning import fine_tune_detector


def train_detector(
    cohort: PathLike,
    out: PathLike,
    *,
    mpp: float | None = None,
    detector: PathLike | None = None,
    steps: int = DEFAULT_DETECTOR_STEP_COUNT,
    seed: int = 0,
    names: PathLike | None = None,
    encoding: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Fine-tune the cell detector on fields in which every nucleus is marked.

    Nuclei are points or small polygons, and fields are regions of class "Field". A camera image without such a region
    is one field.

    Args:
        cohort: A cohort table, or a directory of slides or images with their annotation files.
        out: The detector directory.
        mpp: The pixel size in µm of the slides that record none, or of all slides if each records one.
        detector: The directory of the detector to start from. Default: the shipped one.
        steps: The number of training steps.
        seed: The seed of the crops and the rendered tiles.
        names: The aliases file. Default: beside the cohort.
        encoding: The cohort table's text encoding. Default: UTF-8.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace a detector in `out` that was made from other inputs.

    Returns:
        The detector's directory, for the `detector` argument of `detect_cells`, `tile` and `predict`.
    """
    job = train_detector_job(
        Path(cohort),
        Path(out),
        mpp=mpp,
        detector=detector,
        step_count=steps,
        seed=seed,
        aliases_path=None if names is None else Path(names),
        encoding=encoding,
        device=device,
        overwrite=overwrite,
    )
    return run_job(job)


@dataclass(frozen=True)
class FineTuningInputs:
    """Everything that determines a fine-tuned detector."""

    images: list[FieldImage]
    parent: DetectorWeights
    step_count: int
    seed: int = 0

    def compute_digest(self) -> str:
        hasher = hashlib.sha256()
        for image in self.images:
            hasher.update(image.pixels.tobytes())
            hasher.update(b"".join(geometry.wkb for geometry in (image.geometry, *image.nuclei)))
        return compute_digest(hasher.hexdigest(), self.parent.fingerprint, self.step_count, self.seed)


def train_detector_job(
    source: Path,
    output_directory: Path,
    *,
    mpp: float | None = None,
    detector: PathLike | None = None,
    step_count: int = DEFAULT_DETECTOR_STEP_COUNT,
    seed: int = 0,
    aliases_path: Path | None = None,
    encoding: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Job[Path]:
    """Run `train_detector` as a job. Every file is validated before training starts."""
    if step_count < 1:
        raise UsageError(f"--steps must be at least 1, not {step_count}.")
    if seed < 0:
        raise UsageError(f"--seed must be at least 0, not {seed}.")
    parent = load_detector_weights(detector)
    if parent.path.parent.resolve() == output_directory.resolve():
        raise UsageError(f"{output_directory} is the detector to start from. Choose another --out.")
    images = yield from read_fields_job(source, mpp, aliases_path, encoding)
    inputs = FineTuningInputs(images, parent, step_count, seed)
    yield from fine_tune_and_save_job(inputs, output_directory, device=device, overwrite=overwrite)
    return output_directory


def read_fields_job(
    source: Path, mpp: float | None = None, aliases_path: Path | None = None, encoding: str | None = None
) -> Job[list[FieldImage]]:
    """Return the confirmed fields of the cohort `source`. Raise one error that lists every unusable file."""
    if not source.exists():
        raise FileError(f"{source}: no such file. Check the path.")
    slides = yield from list_slides([source], mpp, aliases_path, encoding)
    resolver = PathResolver()
    if slides[0].table:
        aliases = load_aliases(aliases_path or get_aliases_path(source))
        records = parse_cohort_table(source, aliases, resolver, classes=None, encoding=encoding)
        annotation_paths = {record.path: record.annotations for record in records}
    else:
        annotation_paths = {slide.path: resolver.find_annotations(slide.path) for slide in slides}
    yield from (LogMessage(note, warning=True) for note in dict.fromkeys(resolver.notes))
    images = []
    problems = []
    unannotated_names = []
    for index, slide in enumerate(slides):
        yield Progress("Reading the fields", index, len(slides))
        if not slide.path.exists():
            problems.append(f"{slide.path}: no such file. Paths are relative to the table.")
        elif not annotation_paths[slide.path]:
            unannotated_names.append(slide.path.name)
        else:
            try:
                images += yield from _read_slide_fields(slide, annotation_paths[slide.path])
            except FileError as error:
                problems.append(str(error))
    raise_problems(problems)
    if unannotated_names:
        yield LogMessage(f"Skipped, as they have no annotations: {format_name_list(unannotated_names)}.", warning=True)
    if not any(image.nuclei for image in images):
        raise FileError(
            f"{source} has no marked nuclei in any field. Mark each nucleus with a point or a small polygon, inside "
            f"regions of class '{FIELD_LABEL}', in an annotation file that is named after its slide."
        )
    return images


def fine_tune_and_save_job(
    inputs: FineTuningInputs, output_directory: Path, *, device: str, overwrite: bool
) -> Job[None]:
    """Save the detector for `inputs` in `output_directory`, unless it is already there."""
    inputs_digest = inputs.compute_digest()
    if DetectorManifest.is_current(output_directory, inputs_digest, overwrite):
        load_detector_weights(output_directory)  # Raises if the weights are damaged.
        yield LogMessage(f"{output_directory} is already up to date.")
        return
    selected_device = yield from select_device(device)
    nucleus_count = sum(len(image.nuclei) for image in inputs.images)
    yield LogMessage(f"Fields: {len(inputs.images)}. Nuclei: {nucleus_count}.")
    with DetectorManifest.claim_directory(output_directory):
        content = yield from fine_tune_detector(
            inputs.parent, inputs.images, selected_device.torch, step_count=inputs.step_count, seed=inputs.seed
        )
        weights = DetectorWeights(content, output_directory / DETECTOR_FILE)
        manifest = DetectorManifest(
            inputs=inputs_digest,
            fingerprint=weights.fingerprint,
            parent_fingerprint=inputs.parent.fingerprint,
            field_count=len(inputs.images),
            nucleus_count=nucleus_count,
        )
        with manifest.stage_files(output_directory) as staging_directory:
            weights.save(staging_directory)


def _read_slide_fields(slide_input: SlideInput, annotation_paths: tuple[Path, ...]) -> Job[list[FieldImage]]:
    with open_slide(slide_input.path, slide_input.mpp) as slide:
        check_detectable(slide)
        annotations = [
            annotation
            for path in annotation_paths
            for annotation in assign_regions(load_annotations(path, include_predictions=True), slide, path)
        ]
        fields, warnings = extract_fields(annotations, slide)
        yield from (LogMessage(text, warning=True) for text in warnings)
        return [read_field_image(slide, field) for field in fields]
