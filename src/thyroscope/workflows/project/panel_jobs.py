"""The panel's short jobs, which wrap another workflow with a progress event, a command line or a confirmation.

Modules that import torch or scikit-learn, which takes seconds, are imported only when a job is created, on its thread.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import dask.array as da
import pandas as pd

from thyroscope.arrays import Pixels
from thyroscope.cohorts.spreadsheet import write_table
from thyroscope.datasets.dataset import Dataset
from thyroscope.defaults import DEFAULT_REVIEW_COUNT
from thyroscope.models.config import TrainConfig
from thyroscope.progress import CommandMessage, Event, Job, LogMessage, Progress, StreamingJob, run_job
from thyroscope.results.cell_result import CellResult
from thyroscope.results.result import Result
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.annotations.files import save_annotations
from thyroscope.slides.display import create_extended_focus_levels
from thyroscope.slides.slide import Slide
from thyroscope.storage import check_replaceable, write_file
from thyroscope.workflows.export import export_job
from thyroscope.workflows.project.agreement import compute_agreement
from thyroscope.workflows.project.case_report import build_pdf_report
from thyroscope.workflows.project.cases import Case, load_project_histories
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.prediction import load_cached_model
from thyroscope.workflows.project.presets import Preset
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.readings import list_specimens_job
from thyroscope.workflows.project.tiling import tile_project_job
from thyroscope.workflows.project.unblinding import initialize_unblinding_job
from thyroscope.workflows.view import Viewable, open_for_viewing

if TYPE_CHECKING:
    from thyroscope.workflows.project.model_summary import ModelSummary


def resolve_device_name_job(requested_device: str) -> Job[str]:
    """Return the display name of the device that `requested_device`, such as "auto", selects. Yield only warnings."""
    from thyroscope.backends.device import select_device

    events: list[Event] = []
    device = run_job(select_device(requested_device), events.append)
    yield from (event for event in events if isinstance(event, LogMessage) and event.warning)
    return device.name


def load_project_job(source: Path, classes: str, aliases: Mapping[str, str] | None) -> Job[Project]:
    """Open or create the project for `source`, and initialize its record of unblinded specimens."""
    project = yield from open_project_job(source, classes, aliases)
    yield from initialize_unblinding_job(project)
    return project


def open_slide_job(slide_path: Path | None, result_path: Path | None, mpp: float | None) -> Job[Viewable]:
    """Open a slide for display. If `slide_path` is None, open the slide that the result names."""
    yield Progress("Opening", 0, 1)
    viewable = open_for_viewing(slide_path, result_path, mpp)
    yield CommandMessage.from_arguments("view", *filter(None, [slide_path]), result=result_path, mpp=mpp)
    return viewable


def fuse_planes_job(slide: Slide) -> Job[list[list[da.Array]]]:
    """Return the extended-focus pyramid of each scan region of `slide`."""
    pyramids: list[list[da.Array]] = []
    for region in slide.each_region():
        yield Progress("Fusing the focal planes", len(pyramids), slide.region_count)
        pyramids.append(create_extended_focus_levels(region))
    return pyramids


def read_patches_job(read_patch: Callable[[int], Pixels], keys: list[int]) -> StreamingJob[tuple[int, Pixels], None]:
    """Yield each of `keys` with the pixels that `read_patch` returns for it."""
    for done_count, key in enumerate(keys, start=1):
        yield Progress("Reading patches", done_count, len(keys), (key, read_patch(key)))


def train_model_job(project: Project, device: str) -> Job[Path]:
    """Train the project's next model, and return its directory."""
    from thyroscope.workflows.project.training import train_project_job

    return train_project_job(project, device)


def estimate_training_job(
    project: Project, configs: Mapping[Preset, TrainConfig], device: str
) -> Job[tuple[dict[Preset, float], Preset] | None]:
    """Return the training time of each preset, and the recommended one."""
    from thyroscope.workflows.project.preset_costs import estimate_presets_job

    return estimate_presets_job(project, configs, device)


def summarize_model_job(model_path: Path) -> Job["ModelSummary | None"]:
    """Return the summary of a model's evaluation, or None if it has not been evaluated."""
    from thyroscope.workflows.project.model_summary import load_model_summary_job

    return load_model_summary_job(model_path)


def plot_evaluation_job(project: Project, model_path: Path, device: str) -> Job[None]:
    """Add the figures to a model's evaluation report."""
    from thyroscope.workflows.project.training import add_figures_job

    return add_figures_job(project, model_path, device)


def prepare_retraining_job(model_path: Path, dataset: Dataset, queue: pd.DataFrame, device: str) -> Job[None]:
    """Cache a frozen encoder's augmented features of the patches in `queue`, which retraining will need."""
    from thyroscope.backends.device import select_device
    from thyroscope.inference.inputs import load_feature_inputs

    model, patches = load_cached_model(model_path).model, dataset.patches.loc[queue.index]
    if model.manifest.training.is_frozen:
        selected_device = run_job(select_device(device), lambda event: None)
        yield from load_feature_inputs(dataset, model.network, selected_device.torch, patches, patches)


def build_review_queue_job(project: Project, model_path: Path, device: str) -> Job[tuple[Dataset, pd.DataFrame]]:
    """Update the project's dataset, and return it with the patches to review, indexed by dataset row."""
    from thyroscope.workflows.review import review_job

    dataset = yield from tile_project_job(project, device)
    yield CommandMessage.from_arguments("review", model_path, dataset.path, answers=project.overrides_path)
    model = load_cached_model(model_path).model
    queue = yield from review_job(
        model, dataset, count=DEFAULT_REVIEW_COUNT, overrides_path=project.overrides_path, device=device
    )
    return dataset, queue


def export_annotations_job(annotations: Sequence[Annotation], output_path: Path, overwrite: bool) -> Job[LogMessage]:
    """Save `annotations` as GeoJSON, one file for each scan region, and return a confirmation."""
    yield Progress("Saving", 0, 1)
    paths = save_annotations(annotations, output_path, overwrite=overwrite)
    return LogMessage(f"Annotations saved: {len(annotations)}, in {', '.join(map(str, paths))}.")


def export_result_job(
    result: Result | CellResult, slide_path: Path, output_path: Path, *, pseudonymize: bool, overwrite: bool
) -> Job[LogMessage]:
    """Export `result` in the format of the suffix of `output_path`, and return a confirmation.

    With `pseudonymize`, codes replace the names of the slide, patient and specimen.
    """
    file_format = output_path.suffix[1:]
    yield CommandMessage.from_arguments(
        "export", result.path or "RESULT", to=file_format, out=output_path, codes=pseudonymize, overwrite=overwrite
    )
    paths = yield from export_job(
        result, file_format, output_path, pseudonymize=pseudonymize, slide_path=slide_path, overwrite=overwrite
    )
    return LogMessage(f"Saved {', '.join(map(str, paths))}.")


def export_case_report_job(case: Case, model_path: Path | None, output_path: Path, overwrite: bool) -> Job[LogMessage]:
    """Save the PDF report of `case`, and return a confirmation."""
    content = yield from build_pdf_report(case, model_path, pseudonymize=False)
    check_replaceable(output_path, content, overwrite)
    write_file(output_path, content)
    return LogMessage(f"Saved {output_path}.")


def load_worklist_job(project: Project, model_path: Path | None) -> Job[pd.DataFrame]:
    """Return the table of `list_specimens_job`, with each specimen's `CaseHistory` in the column `history`."""
    specimens = yield from list_specimens_job(project, model_path)
    histories = yield from load_project_histories(project)
    return specimens.assign(history=pd.Series([histories[name] for name in specimens["name"]], specimens.index, object))


def export_agreement_job(project: Project, model_path: Path, output_path: Path) -> Job[LogMessage]:
    """Save the project's readings beside the model's predictions as CSV, and return a summary of their agreement."""
    specimens = yield from list_specimens_job(project, model_path)
    table, summary = compute_agreement(project, specimens)
    write_table(output_path, table)
    return LogMessage(f"{summary} Saved at {output_path}.")
