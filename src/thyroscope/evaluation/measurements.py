"""Compare nuclear measurements between diagnostic categories, with the patient as the unit."""

from collections.abc import Sequence

import pandas as pd
from scipy.stats import false_discovery_control, kruskal

from thyroscope.nuclei.measurement_formats import MORPHOLOGY_FORMATS


def summarize_patients(groups: pd.DataFrame) -> pd.DataFrame:
    """Return each measurement's median over the `groups` of each `patient` and `category`, and their `group_count`."""
    grouped = groups.groupby(["patient", "category"])
    return grouped[list(MORPHOLOGY_FORMATS)].median().assign(group_count=grouped.size()).reset_index()


def compare_categories(patients: pd.DataFrame, categories: Sequence[str]) -> pd.DataFrame:
    """Return the quartiles of each measurement in each of `categories`, with a Kruskal-Wallis test between them.

    `q_value` is `p_value` after the Benjamini-Hochberg correction. Both are NaN if the test is undefined.
    """
    rows, p_values = [], {}
    for name in MORPHOLOGY_FORMATS:
        samples = {category: patients.loc[patients["category"] == category, name].dropna() for category in categories}
        samples = {category: values for category, values in samples.items() if len(values)}
        if len(samples) > 1 and patients[name].nunique() > 1:
            p_values[name] = kruskal(*samples.values()).pvalue
        rows += [(name, key, len(values), *values.quantile([0.25, 0.5, 0.75])) for key, values in samples.items()]
    columns = ["measurement", "category", "patient_count", "lower_quartile", "median", "upper_quartile"]
    table = pd.DataFrame(rows, columns=columns)
    q_values = dict(zip(p_values, false_discovery_control(list(p_values.values())), strict=True)) if p_values else {}
    return table.assign(p_value=table["measurement"].map(p_values), q_value=table["measurement"].map(q_values))
