"""Predict many slides, locally or on a dask cluster, and write their worklist."""

import os
import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from thyroscope.backends.device import select_device
from thyroscope.cluster import Scheduler, map_on_cluster
from thyroscope.cohorts.slide_list import SlideInput, list_slides
from thyroscope.errors import FileError, UsageError
from thyroscope.inference.predictor import PredictionOptions, SlidePredictor
from thyroscope.models.model import Model, load_model, resolve_model
from thyroscope.nuclei.weights import load_detector_weights
from thyroscope.progress import Job, LogMessage, Progress, StreamingJob, run_job
from thyroscope.results.result import Result, ResultManifest, load_result
from thyroscope.results.worklist import register_slides, save_worklist
from thyroscope.storage import PathLike, check_writable
from thyroscope.workflows.slide_outputs import SlideOutcomes, SlideSaver

_predictor_lock = threading.Lock()


def predict_all(
    slides: PathLike | Sequence[PathLike],
    model: Model | PathLike,
    out: PathLike,
    *,
    mpp: float | None = None,
    detector: PathLike | None = None,
    cells: bool = True,
    ensemble: bool = False,
    device: str = "auto",
    precision: str = "auto",
    allow_coarse: bool = False,
    encoding: str | None = None,
    scheduler: Scheduler | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Save a result for each slide, and a worklist of their specimens. A slide that fails does not stop the others.

    Args:
        slides: One or more slides, directories of slides, or cohort tables.
        model: A model or its directory.
        out: The results directory.
        mpp: The pixel size in µm of the slides that record none, or of all slides if every one records it.
        detector: The directory of a cell detector to use in place of the model's own.
        cells: Whether to detect cells. Without them, prediction is faster, but blood is classified too and no slide
            is predicted negative.
        ensemble: Average the patch and bag probabilities over the networks of a model that was trained with `folds`.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto" (the fastest that agrees with fp32), "fp32", "bf16" or "fp16".
        allow_coarse: Accept slides whose pixels are more than twice the model's size.
        encoding: The text encoding of the cohort tables. Default: UTF-8.
        scheduler: "local", a dask scheduler's address, or a dask cluster. If None, this process predicts.
        overwrite: Replace saved results that were made from other inputs.

    Returns:
        One error message for each slide that failed or was partly unreadable.
    """
    sources = [slides] if isinstance(slides, str | os.PathLike) else slides
    return run_job(
        predict_all_job(
            run_job(list_slides(list(map(Path, sources)), mpp, encoding=encoding)),
            model,
            Path(out),
            detector=detector,
            cells=cells,
            ensemble=ensemble,
            device=device,
            precision=precision,
            allow_coarse=allow_coarse,
            overwrite=overwrite,
            scheduler=scheduler,
        )
    )


def predict_all_job(
    slides: Sequence[SlideInput],
    model: Model | PathLike,
    output_directory: Path,
    *,
    detector: PathLike | None = None,
    cells: bool = True,
    ensemble: bool = False,
    device: str = "auto",
    precision: str = "auto",
    allow_coarse: bool = False,
    overwrite: bool = False,
    scheduler: Scheduler | None = None,
) -> StreamingJob[Result, list[str]]:
    """Run `predict_all` as a job. The partial results are each slide's `Result`."""
    model, outcomes = resolve_model(model), SlideOutcomes[ResultManifest](slides)
    check_writable(output_directory)
    weights = None if detector is None else load_detector_weights(detector)
    options = PredictionOptions(
        precision=precision, detector=weights, cells=cells, ensemble=ensemble, allow_coarse=allow_coarse
    )
    if scheduler is None:
        saver = SlideSaver(
            SlidePredictor(model, (yield from select_device(device)), options), output_directory, overwrite
        )
        yield from saver.save_slides((yield from _register_slides(output_directory, slides)), outcomes)
    else:
        if not model.path:
            raise UsageError("Workers load the model from its directory. Save it, and give that.")
        task = _WorkerTask(
            model_path=model.path.resolve(),
            model_fingerprint=model.compute_fingerprint(),
            device=device,
            options=options,
            output_directory=output_directory.resolve(),
            overwrite=overwrite,
        )
        yield from _predict_on_cluster(
            task, (yield from _register_slides(output_directory, slides)), scheduler, outcomes
        )
    errors = outcomes.list_errors()
    by_path = {
        slide.path: outcomes.manifests.get(index) or outcomes.errors[index] for index, slide in enumerate(slides)
    }
    try:
        if output_directory.is_dir():
            yield LogMessage(f"The worklist is at {save_worklist(output_directory, by_path)}")
    except FileError as error:
        errors.append(str(error))
    return errors


def _register_slides(output_directory: Path, slides: Sequence[SlideInput]) -> Job[Sequence[SlideInput]]:
    """Call `register_slides`, unless that would create `output_directory` with no specimen to record."""
    if output_directory.is_dir() or any(slide.specimen for slide in slides):
        return (yield from register_slides(output_directory, slides))
    return slides


@dataclass(frozen=True, kw_only=True)
class _WorkerTask:
    """The picklable function that a dask worker calls: it saves one slide's result and returns the directory."""

    model_path: Path
    model_fingerprint: str
    device: str
    options: PredictionOptions
    output_directory: Path
    overwrite: bool

    def __call__(self, slide: SlideInput) -> Path:
        with _predictor_lock:
            predictor = _load_predictor(self.model_path, self.model_fingerprint, self.device, self.options)
        directory = run_job(SlideSaver(predictor, self.output_directory, self.overwrite).save_slide(slide)).path
        assert directory
        return directory


def _predict_on_cluster(
    task: _WorkerTask, slides: Sequence[SlideInput], scheduler: Scheduler, outcomes: SlideOutcomes[ResultManifest]
) -> StreamingJob[Result, None]:
    slides, done_count = [replace(slide, path=slide.path.absolute()) for slide in slides], 0
    with closing(map_on_cluster(task, slides, scheduler)) as completions:
        for completion in completions:
            result = None
            if completion:
                (index, outcome), done_count = completion, done_count + 1
                if isinstance(outcome, FileError):
                    outcomes.add_error(index, outcome)
                else:
                    outcomes.add_output(index, result := load_result(outcome))
            yield Progress("Predicting on the workers", done_count, len(slides), result)


@lru_cache(1)
def _load_predictor(
    model_path: Path, expected_fingerprint: str, device: str, options: PredictionOptions
) -> SlidePredictor:
    predictor = SlidePredictor(load_model(model_path), run_job(select_device(device)), options)
    if predictor.model_fingerprint != expected_fingerprint:
        raise FileError(f"{model_path} is another model on the worker. Give a directory that all machines share.")
    return predictor
