"""Predict one slide, and save its result."""

from pathlib import Path

from thyroscope.backends.device import select_device
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.errors import FileError
from thyroscope.geometry import ViewCenterCallback
from thyroscope.inference.predictor import PredictionOptions, SlidePredictor
from thyroscope.models.model import Model, resolve_model
from thyroscope.nuclei.weights import load_detector_weights
from thyroscope.progress import LogMessage, StreamingJob, run_job
from thyroscope.results.columns import PartialResult
from thyroscope.results.registry import SpecimenRegistry
from thyroscope.results.result import (
    Result,
    ResultSpec,
)
from thyroscope.results.worklist import register_slides, save_worklist
from thyroscope.storage import PathLike
from thyroscope.workflows.slide_outputs import SlideSaver


def predict(
    slide: PathLike,
    model: Model | PathLike,
    *,
    out: PathLike | None = None,
    mpp: float | None = None,
    detector: PathLike | None = None,
    cells: bool = True,
    ensemble: bool = False,
    device: str = "auto",
    precision: str = "auto",
    allow_coarse: bool = False,
    overwrite: bool = False,
) -> Result:
    """Classify a slide, its bags and its patches.

    Args:
        slide: The slide's path.
        model: A model or its directory.
        out: The results directory. The result is saved at `out/<slide stem>`. If None, nothing is saved.
        mpp: The slide's pixel size in µm, in place of the one that the file records.
        detector: The directory of a cell detector to use in place of the model's own.
        cells: Whether to detect cells. Without them, prediction is faster, but blood is classified too and no slide
            is predicted negative.
        ensemble: Average the patch and bag probabilities over the networks of a model that was trained with `folds`.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto" (the fastest that agrees with fp32), "fp32", "bf16" or "fp16".
        allow_coarse: Accept a slide whose pixels are more than twice the model's size.
        overwrite: Replace a saved result that was made from other inputs.

    Returns:
        The result, with the suggested `category`, its `reasons`, and the `patches` and `bags` tables.
    """
    return run_job(
        predict_job(
            SlideInput(Path(slide), mpp),
            model,
            None if out is None else Path(out),
            detector=detector,
            cells=cells,
            ensemble=ensemble,
            device=device,
            precision=precision,
            allow_coarse=allow_coarse,
            overwrite=overwrite,
        )
    )


def predict_job(
    slide_input: SlideInput,
    model: Model | PathLike,
    output_directory: Path | None = None,
    *,
    detector: PathLike | None = None,
    cells: bool = True,
    ensemble: bool = False,
    device: str = "auto",
    precision: str = "auto",
    allow_coarse: bool = False,
    overwrite: bool = False,
    get_view_center: ViewCenterCallback | None = None,
) -> StreamingJob[ResultSpec | PartialResult, Result]:
    """Run `predict` as a job, starting with the bags nearest to `get_view_center()`. Any worklist is updated."""
    weights = None if detector is None else load_detector_weights(detector)
    options = PredictionOptions(
        precision=precision, detector=weights, cells=cells, ensemble=ensemble, allow_coarse=allow_coarse
    )
    predictor = SlidePredictor(resolve_model(model), (yield from select_device(device)), options)
    has_worklist = output_directory is not None and SpecimenRegistry.get_path(output_directory).exists()
    if output_directory and has_worklist:
        (slide_input,) = yield from register_slides(output_directory, [slide_input])
    result = yield from SlideSaver(predictor, output_directory, overwrite).save_slide(slide_input, get_view_center)
    if output_directory and has_worklist:
        try:
            save_worklist(output_directory, {slide_input.path: result.manifest})
        except FileError as error:
            yield LogMessage(str(error), warning=True)
    return result
