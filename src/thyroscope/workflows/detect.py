"""Find the nuclei and cell groups of slides, without a model."""

from collections.abc import Sequence
from pathlib import Path

from thyroscope.backends.device import select_device
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.geometry import ViewCenterCallback
from thyroscope.inference.cell_finder import CellFinder
from thyroscope.nuclei.weights import load_detector_weights
from thyroscope.progress import Job, StreamingJob, run_job
from thyroscope.results.cell_result import CellManifest, CellResult
from thyroscope.storage import PathLike, check_writable
from thyroscope.workflows.slide_outputs import SlideOutcomes, SlideSaver


def detect_cells(
    slide_path: PathLike,
    mpp: float | None = None,
    *,
    out: PathLike | None = None,
    detector: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> CellResult:
    """Find and measure the nuclei and cell groups of a slide, and assess its adequacy. No model is needed.

    Args:
        slide_path: The slide's path.
        mpp: The slide's pixel size in µm, in place of the one that the file records.
        out: The output directory. The cells are saved at `out/<slide stem>`. If None, nothing is saved.
        detector: The directory of a fine-tuned detector. Default: the shipped one.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace saved cells that were made from other inputs.

    Returns:
        The cells, with the `nuclei` and `groups` tables, `is_adequate` and any `review_reasons`.
    """
    output_directory = None if out is None else Path(out)
    slide_input = SlideInput(Path(slide_path), mpp)
    return run_job(detect_job(slide_input, output_directory, detector=detector, device=device, overwrite=overwrite))


def detect_job(
    slide_input: SlideInput,
    output_directory: Path | None = None,
    *,
    detector: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    get_view_center: ViewCenterCallback | None = None,
) -> Job[CellResult]:
    """Run `detect_cells` as a job, starting with the bags nearest to `get_view_center()`."""
    finder = CellFinder(load_detector_weights(detector), (yield from select_device(device)))
    return (yield from SlideSaver(finder, output_directory, overwrite).save_slide(slide_input, get_view_center))


def detect_all_job(
    slides: Sequence[SlideInput],
    output_directory: Path,
    *,
    detector: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> StreamingJob[CellResult, list[str]]:
    """Save the cells of each of `slides`, and return a message for each that failed or was partly unreadable."""
    check_writable(output_directory)
    finder = CellFinder(load_detector_weights(detector), (yield from select_device(device)))
    outcomes = SlideOutcomes[CellManifest](slides)
    yield from SlideSaver(finder, output_directory, overwrite).save_slides(slides, outcomes)
    return outcomes.list_errors()
