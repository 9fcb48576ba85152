"""A model's test metrics, in the few lines that a case report shows."""

from collections.abc import Sequence

import pandas as pd

from thyroscope.evaluation.formatting import format_metric, format_proportion
from thyroscope.evaluation.predictions import BAG, PATCH, SLIDE, split_by_level
from thyroscope.evaluation.specimen_metrics import compute_specimen_metrics
from thyroscope.evaluation.summary import compute_table_metrics


def describe_test_metrics(predictions: pd.DataFrame, classes: Sequence[str]) -> tuple[str, ...]:
    """Return lines of labeled fields that summarize the test `predictions` at each level."""
    levels = split_by_level(predictions)
    lines = [f"Test patients: {predictions['patient'].nunique()}."]
    if SLIDE in levels:
        metrics = compute_specimen_metrics(levels[SLIDE], pd.DataFrame(), classes)
        lines += [
            f"Specimens auto-classified: {format_proportion(metrics['decided'])}.",
            f"Accuracy when auto-classified: {format_proportion(metrics['right_of_decided'])}.",
            f"Sensitivity, with needs review as positive: {format_proportion(metrics['sensitivity'])}.",
        ]
    for level, title in ((PATCH, "Test patches"), (BAG, "Test bags")):
        if level in levels:
            metrics = compute_table_metrics(levels[level], classes)
            has_slide_labels = (levels[level]["label_source"] == "slide").any()
            lines.append(
                f"{title}: {metrics['n']}. Accuracy: {metrics['accuracy']:.0%}. "
                f"Macro AUC: {format_metric(metrics['macro_auc'])}."
                + (" Includes labels copied from slides." if has_slide_labels else "")
            )
    return tuple(lines)
