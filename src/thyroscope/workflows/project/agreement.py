"""Agreement between a reader and a model, with blind readings evaluated separately from the others."""

import pandas as pd

from thyroscope.classes import NEEDS_REVIEW, get_label_scale
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.readings import NOT_PREDICTED, list_unmatched_readings
from thyroscope.workflows.project.unblinding import Blinding

_GROUP_TITLES = {
    Blinding.BLIND: "Blind readings",
    Blinding.UNBLINDED: "Readings after the prediction was shown",
    Blinding.UNKNOWN: "Readings with unknown blinding",
}
_COLUMNS = ["patient", "specimen", "reader", "model", "concern", "agrees", "blind", "note"]


def compute_agreement(project: Project, specimens: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return a table of every reading and a text summary, given the `specimens` table of `list_specimens_job`.

    A reading that cannot be compared with a prediction has no `model`, and its `note` gives the cause.
    """
    readings = specimens[specimens["reader"].notna()]
    is_predicted = readings["is_predicted"]
    predicted = readings[is_predicted].rename(columns={"specimen_category": "model"})
    compared_rows = []
    summaries = []
    for blinding, title in _GROUP_TITLES.items():
        group = predicted[predicted["blind"] == blinding.value]
        classified = group[group["model"] != NEEDS_REVIEW]
        is_concordant = classified["reader"] == classified["model"]
        compared_rows += group.assign(agrees=is_concordant.astype(object)).to_dict("records")
        if len(group) or blinding is Blinding.BLIND:
            summaries.append(f"{title}: {len(group)} ({_summarize_agreement(project, classified)}).")
    uncompared_rows = readings[~is_predicted].assign(note=NOT_PREDICTED).to_dict("records")
    uncompared_rows += [
        {"specimen": reading.slide, "reader": reading.category, "blind": reading.blinding.value, "note": cause}
        for reading, cause in list_unmatched_readings(project)
    ]
    if uncompared_rows:
        summaries.append(f"Readings not compared: {len(uncompared_rows)} (see the note column).")
    table = pd.DataFrame([*compared_rows, *uncompared_rows], columns=_COLUMNS)
    return table.astype(dict.fromkeys(["patient", "specimen", "reader", "model"], "str")), " ".join(summaries)


def _summarize_agreement(project: Project, classified: pd.DataFrame) -> str:
    """Format the concordance of the `reader` and `model` columns of the auto-classified specimens."""
    from thyroscope.evaluation.specimen_metrics import compute_weighted_kappa  # scikit-learn is slow to import

    label_scale = get_label_scale(project.settings.classes)
    kappa = compute_weighted_kappa(classified["reader"], classified["model"], label_scale)
    concordant_count = (classified["reader"] == classified["model"]).sum()
    summary = f"auto-classified: {len(classified)}, concordant: {concordant_count}"
    return summary if kappa is None else f"{summary}, weighted kappa: {kappa:.2f}"
