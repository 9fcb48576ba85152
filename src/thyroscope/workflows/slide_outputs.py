"""Compute and save one output per slide. `predict` and `detect` share this."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, cast

from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.errors import FileError
from thyroscope.geometry import ViewCenterCallback
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Job, LogMessage, Progress, StreamingJob, run_subjob
from thyroscope.results.cell_result import CellResult
from thyroscope.results.journal import Journal
from thyroscope.results.result import Result, SlideManifest, describe_unreadable, get_result_directory
from thyroscope.slides.slide import Slide, open_slide
from thyroscope.storage import Fingerprint


class SlideProcessor[Output: (Result, CellResult)](Protocol):
    """Networks that are prepared on a device for any number of slides."""

    @property
    def manifest_type(self) -> type[SlideManifest]: ...

    def create_tiler(self, slide: Slide) -> SlideTiler:
        """Return the tiler of `slide`. Raise `FileError` if the slide is unsuitable."""

    def compute_inputs_digest(self, slide: Slide, fingerprint: Fingerprint) -> str:
        """Return a digest of everything on which the output for `slide` depends."""

    def process_slide(
        self,
        slide: Slide,
        tiler: SlideTiler,
        fingerprint: Fingerprint,
        *,
        get_view_center: ViewCenterCallback | None,
        journal: Journal | None,
    ) -> Job[Output]:
        """Return a new output. See `record_slide` for the keywords."""

    def load_output(self, directory: Path) -> Output:
        """Return a saved output that is current."""

    def update_output(self, output: Output, /, slide_input: SlideInput) -> Output:
        """Return `output` with everything that can change without its digest, such as paths and decision rules."""


@dataclass(frozen=True)
class OpenedSlide:
    slide_input: SlideInput
    slide: Slide
    tiler: SlideTiler
    fingerprint: Fingerprint


class SlideSaver[Output: (Result, CellResult)]:
    """Saves the outputs of `processor` in subdirectories of `output_directory`, or nowhere if that is None."""

    def __init__(self, processor: SlideProcessor[Output], output_directory: Path | None, overwrite: bool) -> None:
        self._processor: SlideProcessor[Output] = processor
        self._output_directory = output_directory
        self._overwrite = overwrite

    def save_slide(self, slide_input: SlideInput, get_view_center: ViewCenterCallback | None = None) -> Job[Output]:
        """Return the slide's output: the saved one if it is current, or else a new one, resumed from any journal."""
        return (yield from self._save_opened(self._open_slide(slide_input), get_view_center))

    def save_slides(
        self, slide_inputs: Sequence[SlideInput], outcomes: "SlideOutcomes[Any]"
    ) -> StreamingJob[Output, None]:
        """Run `save_slide` on each of `slide_inputs`, while the next is being opened. A failure stops no other."""
        with closing(self._open_ahead(slide_inputs)) as futures:
            for index, future in enumerate(futures):
                stage = f"Slide {index + 1} of {len(slide_inputs)}"
                try:
                    output = yield from run_subjob(self._save_opened(future.result()), stage)
                except FileError as error:
                    outcomes.add_error(index, error)
                else:
                    outcomes.add_output(index, output)
                    yield Progress(stage, 1, 1, output)

    def _open_slide(self, slide_input: SlideInput) -> OpenedSlide:
        with ExitStack() as stack:
            slide = stack.enter_context(open_slide(slide_input.path, slide_input.mpp))
            opened = OpenedSlide(slide_input, slide, self._processor.create_tiler(slide), slide.compute_fingerprint())
            stack.pop_all()
        return opened

    def _open_ahead(self, slide_inputs: Sequence[SlideInput]) -> Generator[Future[OpenedSlide], None, None]:
        """Yield each slide once the next one has started to open. If the caller stops early, that one is closed."""
        with ThreadPoolExecutor(1, "thyroscope") as pool:
            futures = (pool.submit(self._open_slide, slide_input) for slide_input in slide_inputs)
            upcoming = next(futures, None)
            try:
                while current := upcoming:
                    upcoming = next(futures, None)
                    yield current
            finally:
                if upcoming and not upcoming.exception():
                    upcoming.result().slide.close()

    def _save_opened(self, opened: OpenedSlide, get_view_center: ViewCenterCallback | None = None) -> Job[Output]:
        processor, slide_input, fingerprint = self._processor, opened.slide_input, opened.fingerprint

        def process_slide(journal: Journal | None) -> Job[Output]:
            output = yield from processor.process_slide(
                opened.slide, opened.tiler, fingerprint, get_view_center=get_view_center, journal=journal
            )
            return processor.update_output(output, slide_input)

        with opened.slide as slide:
            if self._output_directory is None:
                return (yield from process_slide(None))
            directory = get_result_directory(
                self._output_directory,
                slide_input.path,
                fingerprint.content,
                slide_input.has_duplicate_stem,
                processor.manifest_type,
            )
            inputs = processor.compute_inputs_digest(slide, fingerprint)
            is_current = processor.manifest_type.is_current(directory, inputs, self._overwrite)
            # Unreadable patches are retried, because the cause may have been temporary.
            if is_current and (saved := processor.load_output(directory)).unread.empty:
                yield LogMessage(f"{directory} is already up to date.")
                output = processor.update_output(saved, slide_input)
                if output.manifest != saved.manifest:
                    with suppress(FileError):  # A read-only output is still valid.
                        output.manifest.copy_with_directory(directory).write(directory)
                return output
            with processor.manifest_type.claim_directory(directory):
                journal = Journal(directory, inputs)
                output = yield from process_slide(journal)
                output.save(directory)
                journal.finish(is_complete=output.unread.empty)
        return replace(output, path=directory)


class SlideOutcomes[Manifest: SlideManifest]:
    """The manifests and error messages of `slide_inputs`, by index."""

    def __init__(self, slide_inputs: Sequence[SlideInput]) -> None:
        self.manifests: dict[int, Manifest] = {}
        self.errors: dict[int, str] = {}
        self._paths = [slide_input.path for slide_input in slide_inputs]

    def add_error(self, index: int, error: FileError) -> None:
        path = self._paths[index]
        self.errors[index] = str(error) if path.name in str(error) else f"{path}: {error}"

    def add_output(self, index: int, output: Result | CellResult) -> None:
        self.manifests[index] = cast(Manifest, output.manifest)
        if len(output.unread):
            self.errors[index] = (
                f"{self._paths[index]}: {describe_unreadable(output.unread)}. Check its disk or share and run this "
                "again, or copy or scan it again."
            )

    def list_errors(self) -> list[str]:
        return [message for _, message in sorted(self.errors.items())]
