"""The status of each slide in a project: its thumbnail, annotation counts and saved result."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import imagecodecs
import numpy as np

from thyroscope.arrays import Pixels
from thyroscope.cohorts.paths import PathResolver
from thyroscope.errors import FileError
from thyroscope.progress import Job, Progress, StreamingJob
from thyroscope.results.result import Result, ResultManifest, get_result_directory, load_result
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.display import create_plane_levels
from thyroscope.slides.levels import resize_image
from thyroscope.slides.slide import Slide, open_slide
from thyroscope.storage import compute_digest, wrap_os_errors, write_file
from thyroscope.workflows.project.annotation_store import count_by_class
from thyroscope.workflows.project.project import Project

_THUMBNAIL_SIZE = 96


@dataclass
class SlideStatus:
    slide: str
    """The slide's name in the cohort table."""
    thumbnail: Pixels | None = None
    annotation_counts: Counter[str] = field(default_factory=Counter)
    """The number of annotations of each class."""
    error_message: str = ""
    """The error message, if the slide or its annotations are unreadable."""


def collect_slide_status_job(project: Project) -> StreamingJob[SlideStatus, None]:
    """Yield the status of each slide of `project` as a partial result."""
    resolver = PathResolver()
    aliases = project.load_aliases()
    slides = list(project.rows)
    for done_count, slide in enumerate(slides, start=1):
        if slide not in project.rows:  # It was removed while this job ran.
            continue
        record = project.get_record(slide, resolver)
        status = SlideStatus(slide)
        try:
            status.thumbnail = _load_thumbnail(record.path, project.directory / ".thumbnails")
            annotations = (annotation for path in record.annotations for annotation in load_annotations(path))
            status.annotation_counts = count_by_class(annotations, project.settings.classes, aliases)
        except FileError as error:
            status.error_message = str(error)
        yield Progress("Loading thumbnails", done_count, len(slides), status)


def load_saved_result_job(project: Project, model_path: Path, slide: Slide) -> Job[Result | None]:
    """Return the model's saved result for `slide`, or None unless its fingerprint and pixel size still match."""
    yield Progress("Loading the result", 0, 1)
    results_directory = project.get_results_directory(model_path)
    if not results_directory.exists():
        return None
    fingerprint = slide.compute_fingerprint().content
    directory = get_result_directory(results_directory, slide.path, fingerprint)
    manifest = ResultManifest.find(directory)
    is_current = manifest and (manifest.slide_fingerprint, manifest.stated_mpp) == (fingerprint, slide.stated_mpp)
    return load_result(directory) if is_current else None


def _load_thumbnail(slide_path: Path, cache_directory: Path) -> Pixels:
    """Return a cached or new thumbnail. It comes from the pyramid, never the label image, which can name a patient."""
    with wrap_os_errors(slide_path):
        stat = slide_path.stat()
        cache_path = cache_directory / f"{compute_digest(slide_path.resolve(), stat.st_size, stat.st_mtime_ns)}.png"
    with suppress(OSError, ValueError, imagecodecs.PngError):
        return np.asarray(imagecodecs.png_decode(cache_path.read_bytes()))
    with open_slide(slide_path) as slide:
        overview = np.asarray(create_plane_levels(slide, slide.planes // 2)[-1])
    height, width = (max(1, round(size * _THUMBNAIL_SIZE / max(overview.shape))) for size in overview.shape[:2])
    thumbnail = resize_image(overview, height, width)
    with suppress(OSError, FileError):
        cache_directory.mkdir(exist_ok=True)
        write_file(cache_path, bytes(imagecodecs.png_encode(thumbnail)))
    return thumbnail
