"""Write an evaluation directory: the HTML report, with its figures, metrics and predictions as separate files."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import pandas as pd

from thyroscope.cohorts.spreadsheet import format_csv
from thyroscope.evaluation.formatting import format_metric
from thyroscope.evaluation.metrics import Json
from thyroscope.evaluation.summary import LEAKY_SPLIT, Evaluation
from thyroscope.reports.error_gallery import ErrorGallery
from thyroscope.reports.templates import render_page
from thyroscope.reports.text import Rows, build_metric_tables
from thyroscope.storage import Manifest

REPORT_FILE = "report.html"
METRICS_FILE = "scores.json"


class EvaluationManifest(Manifest):
    kind: ClassVar[str] = "evaluation"

    figures: list[str]
    """The stems of the SVG files."""


def save_report(
    output_directory: Path,
    evaluation: Evaluation,
    *,
    inputs_digest: str,
    metrics: Json,
    svgs: Mapping[str, bytes],
    data_tables: Mapping[str, Rows],
    error_galleries: Mapping[tuple[str, str], ErrorGallery],
) -> None:
    """Write the report's files, and delete the figures that only a previous report in `output_directory` had.

    Args:
        output_directory: The evaluation directory.
        evaluation: The predictions to write to predictions.csv.
        inputs_digest: Identifies the model, dataset and options.
        metrics: The content of scores.json.
        svgs: The figures, by file stem.
        data_tables: Tables that describe the cohort and the model, by caption.
        error_galleries: The misclassified patches, by label and prediction.
    """
    auc_difference = metrics["lead_over_colour"]
    page = render_page(
        "evaluation.html",
        metrics=metrics,
        auc_difference=auc_difference and format_metric(auc_difference["macro_auc"], auc_difference["interval"]),
        metric_tables=build_metric_tables(metrics),
        figures={name: base64.b64encode(svg).decode() for name, svg in svgs.items()},
        data_tables=data_tables,
        error_galleries=error_galleries,
    )
    tables_by_split = {
        "by patient": evaluation.predictions,
        LEAKY_SPLIT: evaluation.leaky,
        "locked": evaluation.locked,
        "aside": evaluation.excluded,
    }
    predictions = pd.concat(table.assign(split=split) for split, table in tables_by_split.items() if len(table))
    previous = EvaluationManifest.find(output_directory)
    manifest = EvaluationManifest(inputs=inputs_digest, figures=list(svgs))
    with manifest.stage_files(output_directory) as staging_directory:
        (staging_directory / REPORT_FILE).write_text(page, encoding="utf-8")
        (staging_directory / METRICS_FILE).write_text(json.dumps(metrics, indent=1), encoding="utf-8")
        (staging_directory / "predictions.csv").write_bytes(format_csv(predictions))
        for name, svg in svgs.items():
            (staging_directory / f"{name}.svg").write_bytes(svg)
    stale_figures = set(previous.figures if previous else []) - set(svgs)
    for path in output_directory.glob("*.svg"):
        if path.stem in stale_figures:
            path.unlink()
