"""Open each slide of a cohort once, so that every problem is reported before extraction starts."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from thyroscope.cohorts.aliases import Aliases
from thyroscope.cohorts.cohort import Cohort
from thyroscope.cohorts.duplicates import ThumbnailDescriptor, describe_thumbnail
from thyroscope.cohorts.records import SlideRecord
from thyroscope.datasets.annotation_labels import AnnotationLabeler
from thyroscope.errors import FileError, raise_problems
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.preprocessing.background import check_brightfield
from thyroscope.preprocessing.config import resolve_mpp_overrides
from thyroscope.progress import Job, Progress
from thyroscope.slides.slide import open_slide
from thyroscope.storage import Fingerprint, compute_digest

_MAX_CROP_SIZE = 512
"""An image up to this many pixels across in a class directory is a crop, which may show no background at all."""


@dataclass(frozen=True, kw_only=True)
class SlideSource:
    """A cohort's slide that opened successfully, with the metadata that extraction and labeling need."""

    record: SlideRecord
    fingerprint: Fingerprint
    shapes: list[tuple[int, int]]
    """The (height, width) of each scan region, in level-0 pixels."""
    recorded_mpps: list[float | None]
    """The pixel size that the file records for each scan region, in µm."""
    labeler: AnnotationLabeler | None
    """None if the slide has no annotation files."""
    thumbnail_descriptor: ThumbnailDescriptor | None
    thumbnail_hash: str | None
    has_icc_profile: bool
    """Whether conversion to sRGB changes the slide's pixels."""

    @property
    def area(self) -> int:
        """The total area of the scan regions, in level-0 pixels."""
        return sum(height * width for height, width in self.shapes)

    @cached_property
    def annotations_fingerprint(self) -> str | None:
        """A digest of the annotation files. It includes their names, which can specify a scan region."""
        paths = self.record.annotations
        return compute_digest([path.name for path in paths], astuple(Fingerprint.from_files(*paths))) if paths else None

    @property
    def mpps(self) -> list[float | None]:
        """The pixel size of each scan region in µm. A value from the user overrides the recorded one."""
        return [self.record.mpp or mpp for mpp in self.recorded_mpps]


def check_slides(
    cohort: Cohort, classes: Sequence[str], aliases: Aliases, mpp: float | None
) -> Job[tuple[list[SlideSource], dict[str, str]]]:
    """Open every slide of `cohort` and load its annotations.

    Args:
        cohort: The slides to check.
        classes: The class names, least severe first.
        aliases: The user's alternative names for the classes.
        mpp: The pixel size that the user specified, in µm, or None. See `resolve_mpp_overrides`.

    Returns:
        The usable slides, and the error message of each other slide by its name.

    Raises:
        FileError: An annotation file is invalid, or no slide is usable.
    """
    slide_errors = {}
    annotation_errors = {}

    def load_source(record: SlideRecord) -> SlideSource | None:
        try:
            with open_slide(record.path) as slide:
                is_crop = cohort.from_class_directories and max(slide.shape) <= _MAX_CROP_SIZE
                check_brightfield(slide, check_pixels=not is_crop)
                regions = list(slide.each_region())
                labeler = None
                if record.annotations:
                    try:
                        labeler = AnnotationLabeler(slide, record.annotations, classes, aliases)
                    except FileError as error:
                        annotation_errors[record.name] = str(error)
                has_icc_profile = any(region.color_profile.converter for region in regions)
                fingerprint = slide.compute_fingerprint()
                thumbnail_descriptor, thumbnail_hash = describe_thumbnail(slide)
                return SlideSource(
                    record=record,
                    fingerprint=fingerprint,
                    shapes=[region.shape for region in regions],
                    recorded_mpps=[region.mpp for region in regions],
                    labeler=labeler,
                    thumbnail_descriptor=thumbnail_descriptor,
                    thumbnail_hash=thumbnail_hash,
                    has_icc_profile=has_icc_profile,
                )
        except FileError as error:
            slide_errors[record.name] = str(error)
            return None

    sources = []
    with closing(map_prefetched(load_source, cohort.records, get_reader_count())) as loaded_sources:
        for done_count, loaded_source in enumerate(loaded_sources, start=1):
            if loaded_source:
                sources.append(loaded_source)
            yield Progress("Checking the slides", done_count, len(cohort.records))
    if annotation_errors or not sources:
        raise_problems(message for _, message in sorted((slide_errors | annotation_errors).items()))
    mpp_overrides = resolve_mpp_overrides([all(source.mpps) for source in sources], mpp)
    sources = [
        replace(source, record=replace(source.record, mpp=source.record.mpp or mpp_override))
        for source, mpp_override in zip(sources, mpp_overrides, strict=True)
    ]
    return sources, dict(sorted(slide_errors.items()))
