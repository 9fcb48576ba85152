"""The stored evaluation of a model that was trained in a project."""

import json
from dataclasses import dataclass
from pathlib import Path

from thyroscope.evaluation.predictions import PATCH
from thyroscope.progress import Job, Progress
from thyroscope.reports.evaluation import METRICS_FILE, REPORT_FILE, EvaluationManifest
from thyroscope.reports.text import build_summary_rows, format_notes
from thyroscope.storage import wrap_load_errors
from thyroscope.workflows.project.project import COMPARISON_FILE, get_evaluation_directory


@dataclass(frozen=True)
class ModelSummary:
    name: str
    rows: list[tuple[str, str]]
    """The title and value of each test metric."""
    notes: list[str]
    comparison_text: str
    """The comparison with the previous model, or "" if there is none."""
    report: Path
    """The HTML evaluation report."""
    figures: list[Path]
    """The report's plots, as SVG files."""
    classes: list[str]
    confusion: list[list[int]]
    """The patch counts by label and prediction. It is empty if the model has no patch head."""


def load_model_summary_job(model_path: Path) -> Job[ModelSummary | None]:
    """Return the summary of the model at `model_path`, or None if it has no stored evaluation."""
    yield Progress("Loading metrics", 0, 1)
    directory = get_evaluation_directory(model_path)
    if not (manifest := EvaluationManifest.find(directory)):
        return None
    with wrap_load_errors(directory):
        metrics = json.loads((directory / METRICS_FILE).read_bytes())
        rows, notes = build_summary_rows(metrics), format_notes(metrics["notes"])
        comparison_text = "".join(path.read_text("utf-8") for path in directory.glob(COMPARISON_FILE))
    return ModelSummary(
        model_path.name,
        rows,
        notes,
        comparison_text,
        report=directory / REPORT_FILE,
        figures=[directory / f"{name}.svg" for name in manifest.figures],
        classes=metrics["classes"],
        confusion=metrics[PATCH]["confusion"] if PATCH in metrics else [],
    )
