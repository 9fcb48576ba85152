"""Open the slide that a result was made from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from thyroscope.errors import FileError
from thyroscope.results.result import SlideManifest
from thyroscope.slides.slide import Slide, open_slide
from thyroscope.storage import PathLike


@contextmanager
def open_result_slide(
    manifest: SlideManifest, slide_path: PathLike | None, *, convert_to_srgb: bool = True
) -> Iterator[Slide]:
    """Open `slide_path`, or by default the path in `manifest`. Raise `FileError` unless it is the same slide."""
    if not slide_path and not Path(manifest.slide).exists():
        raise FileError(f"{manifest.slide}: the result's slide was not found. Pass its current path with --slide.")
    with open_slide(slide_path or manifest.slide, manifest.stated_mpp, convert_to_srgb=convert_to_srgb) as slide:
        if slide.compute_fingerprint().content != manifest.slide_fingerprint:
            raise FileError(f"{slide.path} is not the slide of this result. Pass the original with --slide.")
        yield slide
