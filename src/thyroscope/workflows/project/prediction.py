"""The panel's prediction jobs. Each imports torch, which takes seconds, only when it runs."""

from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from thyroscope.cohorts.slide_list import SlideInput, list_slides
from thyroscope.errors import DirectoryLockedError, OverwriteRequiredError
from thyroscope.geometry import ViewCenterCallback
from thyroscope.progress import CommandMessage, Job, Progress, StreamingJob
from thyroscope.results.columns import PartialResult
from thyroscope.results.result import Result, ResultSpec
from thyroscope.storage import wrap_os_errors
from thyroscope.workflows.project.project import Project

if TYPE_CHECKING:
    from thyroscope.models.model import Model


class CachedModel(NamedTuple):
    model: "Model"
    fingerprint: str


def load_cached_model(model_path: Path) -> CachedModel:
    """Load a model, or return the last model loaded if its path and its manifest's modification time are the same."""
    with wrap_os_errors(model_path):
        return _load_model(model_path, tuple(path.stat().st_mtime_ns for path in model_path.glob("model.json")))


@lru_cache(1)
def _load_model(model_path: Path, modification_times: tuple[int, ...]) -> CachedModel:
    """Load a model. `modification_times` is only a part of the cache key."""
    from thyroscope.models.model import load_model

    model = load_model(model_path)
    return CachedModel(model, model.compute_fingerprint())


def preload_model_job(model_path: Path) -> Job[None]:
    """Import the prediction code and cache the model, so that a later prediction starts immediately."""
    yield Progress("Loading the model", 0, 1)
    import thyroscope.workflows.predict  # noqa: F401

    load_cached_model(model_path)


def predict_slide_job(
    slide_input: SlideInput,
    model_path: Path,
    output_directory: Path | None,
    *,
    device: str,
    ensemble: bool,
    allow_coarse: bool,
    overwrite: bool,
    get_view_center: ViewCenterCallback,
) -> StreamingJob[ResultSpec | PartialResult, Result]:
    """Run `predict_job` with the cached model. The result is not saved if another job has locked its directory."""
    from thyroscope.workflows.predict import predict_job

    yield CommandMessage.from_arguments(
        "predict",
        slide_input.path,
        model=model_path,
        out=output_directory or "results",
        mpp=slide_input.mpp,
        ensemble=ensemble,
        allow_coarse=allow_coarse,
        overwrite=overwrite,
    )
    create_job = partial(
        predict_job,
        slide_input,
        load_cached_model(model_path).model,
        device=device,
        ensemble=ensemble,
        allow_coarse=allow_coarse,
        get_view_center=get_view_center,
    )
    try:
        result = yield from create_job(output_directory, overwrite=overwrite)
    except DirectoryLockedError:
        # `predict_project_job` may be paused on this slide, in which case waiting for the lock would deadlock.
        return (yield from create_job())
    if result.path and not result.manifest.has_embeddings:
        raise OverwriteRequiredError(result.path, "holds a result of an earlier version, which has no embeddings")
    return result


def predict_project_job(
    project: Project, model_path: Path, *, device: str, ensemble: bool, allow_coarse: bool
) -> StreamingJob[Result, list[str]]:
    """Predict every slide of `project`, yielding each `Result`. Return an error message for each slide that failed."""
    from thyroscope.workflows.predict_all import predict_all_job

    output_directory = project.get_results_directory(model_path)
    yield CommandMessage.from_arguments(
        "predict",
        project.table_path,
        model=model_path,
        out=output_directory,
        ensemble=ensemble,
        allow_coarse=allow_coarse,
    )
    slides = yield from list_slides([project.table_path], None)
    model = load_cached_model(model_path).model
    return (
        yield from predict_all_job(
            slides, model, output_directory, device=device, ensemble=ensemble, allow_coarse=allow_coarse
        )
    )
