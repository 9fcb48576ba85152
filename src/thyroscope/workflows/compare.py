"""Compare several models on the same test patients."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from thyroscope.backends.device import select_device
from thyroscope.cohorts.spreadsheet import format_csv
from thyroscope.datasets.dataset import Dataset, resolve_dataset
from thyroscope.errors import FileError, UsageError
from thyroscope.evaluation.formatting import format_metric
from thyroscope.evaluation.metrics import METRIC_TITLES, Json
from thyroscope.evaluation.predictions import COLOR_BASELINE, PATCH, split_by_level
from thyroscope.evaluation.summary import (
    LEAKY_SPLIT,
    Evaluation,
    compute_auc_difference,
    compute_metrics_with_intervals,
    compute_table_metrics,
)
from thyroscope.models.model import Model, resolve_model
from thyroscope.progress import Job, Progress, run_job
from thyroscope.reports.text import Rows, format_notes, format_table
from thyroscope.storage import PathLike, check_replaceable, write_file
from thyroscope.workflows.evaluate import gather_predictions, has_stored_predictions

_BASELINE_NAME = "colour only"
"""The `model` value of the color baseline's row."""


def compare(
    models: Sequence[Model | PathLike],
    dataset: Dataset | PathLike,
    *,
    out: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Json:
    """Compare `models` on the same test patients of `dataset`.

    Args:
        models: Models or their directories. Cross-validated models must have the same folds.
        dataset: A dataset or its directory.
        out: A CSV file to write the table to.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Replace `out` if its content differs.

    Returns:
        The output of `thyroscope compare --json`. Its "rows" hold the metrics of each head of each model and of the
        color baseline, with the paired AUC difference from the first model that has that head.
    """
    return run_job(compare_job(models, dataset, None if out is None else Path(out), device=device, overwrite=overwrite))


def compare_job(
    models: Sequence[Model | PathLike],
    dataset: Dataset | PathLike,
    output_path: Path | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
) -> Job[Json]:
    """Run `compare` as a job."""
    if not models:
        raise UsageError("No models to compare. Pass one or more models, and then the dataset.")
    selected_device = yield from select_device(device)
    dataset = resolve_dataset(dataset)
    loaded_models = [resolve_model(model) for model in models]
    # Models trained on different versions of a cohort are compared on the patients that none of them trained on.
    training_patients = {
        patient
        for model in loaded_models
        if not (model.manifest.training.folds and has_stored_predictions(model, dataset))
        for patient in model.find_training_patients(dataset)
    }
    evaluations: dict[str, Evaluation] = {}
    for number, model in enumerate(loaded_models, start=1):
        name = model.path.name if model.path else f"model {number}"
        name = str(model.path) if name in evaluations else name
        evaluations[name] = yield from gather_predictions(
            model, dataset, selected_device, excluded_patients=training_patients
        )
    _check_same_folds(evaluations)
    first = next(iter(evaluations.values()))
    comparison = {
        "rows": (yield from _compute_comparison_rows(evaluations)),
        "patients": int(first.predictions["patient"].nunique()),
        "notes": list(dict.fromkeys(note for evaluation in evaluations.values() for note in evaluation.notes)),
        "copied_share": first.get_slide_labeled_fraction(),
    }
    if output_path:
        header, *rows = _build_table(comparison)
        content = format_csv(pd.DataFrame(rows, columns=header, dtype="str"))
        check_replaceable(output_path, content, overwrite)
        write_file(output_path, content)
    return comparison


def _compute_comparison_rows(evaluations: dict[str, Evaluation]) -> Job[list[Json]]:
    """Return the metrics of each head in `evaluations`, which is keyed by model name, and of the color baseline."""
    first = next(iter(evaluations.values()))
    heads = [
        (name, level, table, evaluation)
        for name, evaluation in evaluations.items()
        for level, table in split_by_level(evaluation.predictions).items()
        if level != COLOR_BASELINE
    ]
    heads.append((_BASELINE_NAME, PATCH, split_by_level(first.predictions)[COLOR_BASELINE], first))
    references: dict[str, tuple[str, pd.DataFrame]] = {}
    rows: list[Json] = []
    for name, level, table, evaluation in heads:
        yield Progress("Bootstrapping", len(rows), len(heads))
        reference_name, reference = references.setdefault(level, (name, table))
        leaky = split_by_level(evaluation.leaky).get(table["level"].iloc[0]) if len(evaluation.leaky) else None
        auc_difference = compute_auc_difference(table, reference, first.classes) if reference is not table else None
        rows.append(
            {"model": name, "level": level}
            | compute_metrics_with_intervals(table, first.classes)
            | {"lead": auc_difference and auc_difference | {"over": reference_name}}
            | {"leaky": None if leaky is None else compute_table_metrics(leaky, first.classes)}
        )
    return rows


def _check_same_folds(evaluations: dict[str, Evaluation]) -> None:
    """Raise `FileError` unless all `evaluations` have the same classes, patients and folds."""

    def get_assignments(evaluation: Evaluation) -> set[tuple[object, ...]]:
        return set(evaluation.predictions.filter(["patient", "fold"]).itertuples(index=False, name=None))

    (first_name, first), *others = evaluations.items()
    mismatched = [
        name
        for name, other in others
        if other.classes != first.classes or get_assignments(other) != get_assignments(first)
    ]
    if mismatched:
        raise FileError(
            f"{', '.join(mismatched)} and {first_name} were not evaluated on the same patients, folds and classes. "
            "Train them all on this dataset with the same --folds."
        )


def _build_table(comparison: Json) -> Rows:
    has_leaky = any(row["leaky"] for row in comparison["rows"])
    # These are also the columns of the CSV file.
    header = ["model", "head", "n", *METRIC_TITLES.values(), "AUC less the first's"]
    table = [[*header, f"AUC, {LEAKY_SPLIT}"] if has_leaky else header]
    for row in comparison["rows"]:
        cells = [row["model"], row["level"], str(row["n"])]
        cells += [
            format_metric(row[key], row["intervals"][key] if key == "macro_auc" else None) for key in METRIC_TITLES
        ]
        cells.append(format_metric(row["lead"]["macro_auc"], row["lead"]["interval"]) if row["lead"] else "")
        if has_leaky:
            cells.append(format_metric(row["leaky"] and row["leaky"]["macro_auc"]))
        table.append(cells)
    return table


def format_comparison(comparison: Json) -> str:
    """Return the output of `compare` as a text table with its notes."""
    heading = f"Patients evaluated: {comparison['patients']}. Parentheses: 95% CI, paired for AUC differences."
    return "\n".join([heading, format_table(_build_table(comparison)), *format_notes(comparison["notes"])])
