"""The panel's jobs that explain a displayed result. Each imports torch, which takes seconds, only when it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from thyroscope.arrays import Floats
from thyroscope.errors import UsageError
from thyroscope.geometry import Location
from thyroscope.progress import Job, StreamingJob
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.results.result import Result
from thyroscope.slides.slide import Slide
from thyroscope.workflows.project.prediction import load_cached_model

if TYPE_CHECKING:
    from thyroscope.models.model import Model
    from thyroscope.workflows.inspection import Inspection

MODEL_REQUIRED_MESSAGE = "Grad-CAM needs the model that produced this result. Select it under Predict."


@dataclass(frozen=True, kw_only=True)
class ExplanationInputs:
    slide: Slide
    heatmaps: Heatmaps
    result: Result | None
    """None if the prediction is unfinished."""
    model_path: Path | None
    """The selected model, which may differ from the model that produced the result."""
    device: str


def inspect_patch_job(inputs: ExplanationInputs, location: Location) -> Job["Inspection"]:
    """Inspect the patch at `location`. Grad-CAM is omitted unless the selected model produced the result."""
    from thyroscope.workflows.inspection import inspection_job

    return inspection_job(inputs.slide, inputs.heatmaps, location, _load_matching_model(inputs))


def explain_patches_job(
    inputs: ExplanationInputs, locations: Sequence[Location]
) -> StreamingJob[tuple[Location, Floats], None]:
    """Yield each of `locations` with its Grad-CAM heatmap. The selected model must have produced the result."""
    from thyroscope.workflows.inspection import grad_cams_job

    if not (model := _load_matching_model(inputs)):
        raise UsageError(MODEL_REQUIRED_MESSAGE)
    return grad_cams_job(inputs.slide, inputs.heatmaps, locations, model, inputs.device)


def _load_matching_model(inputs: ExplanationInputs) -> "Model | None":
    """Return the selected model, or None if its fingerprint or classes differ from the result's."""
    if inputs.model_path is None:
        return None
    model, fingerprint = load_cached_model(inputs.model_path)
    if inputs.result and inputs.result.manifest.model_fingerprint != fingerprint:
        return None
    return model if model.classes == inputs.heatmaps.spec.classes else None
