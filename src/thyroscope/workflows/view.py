"""Load a slide, its result and its annotations for display."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import dask.array as da

from thyroscope.errors import FileError, format_name_list
from thyroscope.progress import Job, LogMessage, Progress
from thyroscope.results.cell_result import CellResult, load_any_result
from thyroscope.results.result import Result
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.annotations.placement import assign_regions, is_outside
from thyroscope.slides.annotations.predictions import exclude_predictions
from thyroscope.slides.display import create_display_levels
from thyroscope.slides.slide import Slide, open_slide


@dataclass(frozen=True)
class Viewable:
    """An open slide with its display pyramids and an optional result."""

    slide: Slide
    pyramids: list[list[da.Array]]
    """The levels of each scan region."""
    result: Result | CellResult | None = None
    """The output of `predict` or of `detect`."""


def open_for_viewing(path: Path | None, result_path: Path | None = None, mpp: float | None = None) -> Viewable:
    """Open the slide at `path`, or if that is None, the slide of the result at `result_path`.

    Raises:
        FileError: The result belongs to a different slide.
    """
    result = load_any_result(result_path) if result_path else None
    if result:
        path = path or Path(result.manifest.slide)
        mpp = mpp or result.manifest.stated_mpp
    assert path is not None
    with ExitStack() as on_error:
        slide = on_error.enter_context(open_slide(path, mpp))
        if result and result.manifest.slide_fingerprint != slide.compute_fingerprint().content:
            raise FileError(f"{result_path} is not a result of {path}. It was made from {result.manifest.slide}.")
        viewable = Viewable(slide, [create_display_levels(region) for region in slide.each_region()], result)
        on_error.pop_all()
    return viewable


def load_annotations_job(
    paths: Sequence[Path], slide: Slide | None, include_predictions: bool = False
) -> Job[list[Annotation]]:
    """Load the annotations in `paths`, and assign them to the regions of `slide` unless it is None.

    Set `include_predictions` only for display, since exported predictions must not become labels.
    """
    regions = list(slide.each_region()) if slide else []
    visible = []
    for done, path in enumerate(paths):
        yield Progress("Opening annotations", done, len(paths))
        annotations = load_annotations(path, include_predictions=True)
        if not annotations:
            raise FileError(f"{path} contains no annotations. Check that they were selected when it was exported.")
        if not include_predictions:
            annotations, warnings = exclude_predictions(annotations, path)
            yield from (LogMessage(warning, warning=True) for warning in warnings)
        annotations = assign_regions(annotations, slide, path) if slide else annotations
        if outside := [annotation.title for annotation in annotations if slide and is_outside(annotation, regions)]:
            # Regions are displayed side by side, so these would appear to belong to the adjacent region.
            suffix = ", and are not shown" if len(regions) > 1 else ""
            yield LogMessage(
                f"{path}: annotations lie outside the slide{suffix}: {format_name_list(outside)}.", warning=True
            )
        visible += [annotation for annotation in annotations if len(regions) < 2 or not is_outside(annotation, regions)]
    return visible
