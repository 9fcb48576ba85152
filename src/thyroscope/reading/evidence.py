"""The evidence that a sign-off preserves for each slide: its assessment and its images."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

import imagecodecs
import numpy as np

from thyroscope.reading.assessment import (
    Assessment,
    assess_slide,
    describe_prediction,
    format_measurements,
    get_finding_title,
)
from thyroscope.reading.findings import FindingKind
from thyroscope.reading.frames import Frame, read_frame
from thyroscope.reading.selection import build_sections
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.settings import Settings

type ImageFiles = dict[str, bytes]
"""JPEG content by file name."""

IMAGE_ASPECT_RATIO = 4 / 3
_IMAGE_SIZE = 1000
_JPEG_QUALITY = 92
_DEFAULT_IMAGE_COUNT = 4
_FIELD_TITLE = "Field of view"


class ReportImage(Settings):
    file: str
    frame: Frame
    width_um: float | None
    title: str
    is_pinned: bool
    """False for an image that was selected automatically, because the reader pinned none."""
    reader_label: str | None = None
    prediction: str = ""
    measurements: dict[str, str] = {}  # noqa: RUF012


class SlideEvidence(Settings):
    slide: str
    """The slide's name in the project, or its absolute path outside one."""
    fingerprint: str = ""
    assessment: Assessment
    images: Sequence[ReportImage] = ()


def count_pins(reading: SlideReading) -> int:
    return int(reading.findings["is_pinned"].sum()) + len(reading.saved.pinned_views)


def collect_evidence(name: str, reading: SlideReading, uses_defaults: bool) -> tuple[SlideEvidence, ImageFiles]:
    """Return the evidence of the slide `name`: its pinned images or, if `uses_defaults`, its leading cell groups."""
    files: ImageFiles = {}

    def create_image(frame: Frame, **fields: Any) -> ReportImage:
        pixels, width_um = read_frame(reading.regions[frame.region], frame, _IMAGE_SIZE)
        content = bytes(imagecodecs.jpeg8_encode(pixels, _JPEG_QUALITY))
        files[file := f"{hashlib.sha256(content).hexdigest()[:24]}.jpg"] = content
        return ReportImage(file=file, frame=frame, width_um=width_um, is_pinned=not uses_defaults, **fields)

    images = []
    pinned_rows = np.flatnonzero(reading.findings["is_pinned"]).tolist()
    for row in islice(_iterate_leading_groups(reading), _DEFAULT_IMAGE_COUNT) if uses_defaults else pinned_rows:
        finding, frame = reading.get_row(row), reading.get_frame(row)
        image = create_image(
            frame.add_surroundings(reading.regions[frame.region].mpp, IMAGE_ASPECT_RATIO),
            title=get_finding_title(finding),
            reader_label=finding["reader_label"],
            prediction=describe_prediction(finding),
            measurements=format_measurements(reading, row),
        )
        images.append(image)
    images += [create_image(frame, title=_FIELD_TITLE) for frame in reading.saved.pinned_views]
    evidence = SlideEvidence(
        slide=name, fingerprint=reading.fingerprint, assessment=assess_slide(reading), images=images
    )
    return evidence, files


def has_unsigned_changes(reading: SlideReading, signed_slides: Sequence[SlideEvidence]) -> bool:
    """Return whether the pins, their labels or the adequacy count of `reading` differ from its signed evidence."""
    if not (signed := next((slide for slide in signed_slides if slide.fingerprint == reading.fingerprint), None)):
        return False
    pinned = map(reading.get_row, np.flatnonzero(reading.findings["is_pinned"]).tolist())
    pins = Counter((get_finding_title(finding), finding["reader_label"]) for finding in pinned)
    pins[_FIELD_TITLE, None] += len(reading.saved.pinned_views)
    signed_pins = Counter((image.title, image.reader_label) for image in signed.images if image.is_pinned)
    cellularity = reading.cells and signed.assessment.cellularity
    is_recounted = cellularity and cellularity.counted_group_count != reading.findings["is_counted"].sum()
    return pins != signed_pins or bool(is_recounted)


def _iterate_leading_groups(reading: SlideReading) -> Iterator[int]:
    """Yield the rows of the cell groups, round-robin over the gallery's sections."""
    kinds = reading.findings["kind"].to_numpy()
    sections = (section.rows[kinds[section.rows] == FindingKind.GROUP].tolist() for section in build_sections(reading))
    return (row for rows in zip_longest(*sections) for row in rows if row is not None)
