"""The figure of nuclear measurements by category."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from thyroscope.nuclei.measurement_formats import MORPHOLOGY_FORMATS
from thyroscope.reports.plots import escape_label


def plot_measurements(
    patients: pd.DataFrame, comparison: pd.DataFrame, categories: Sequence[str], title: str
) -> Figure:
    """Plot a box and a point per patient for each measurement and each of `categories`."""
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    figure.suptitle(title)
    q_values = comparison.groupby("measurement")["q_value"].first().dropna()
    rng = np.random.default_rng(0)
    for axes, (name, measurement) in zip(figure.subplots(2, 3).flat, MORPHOLOGY_FORMATS.items(), strict=True):
        samples = [patients.loc[patients["category"] == category, name].dropna() for category in categories]
        labels = [f"{escape_label(key)}\nn = {len(values)}" for key, values in zip(categories, samples, strict=True)]
        axes.boxplot(samples, tick_labels=labels, showfliers=False, medianprops={"color": "black"})
        for position, values in enumerate(samples, start=1):
            axes.plot(position + rng.uniform(-0.12, 0.12, len(values)), values, ".", color="#0072b2", alpha=0.6)
        axes.set(
            ylabel=measurement.heading, title=f"Kruskal–Wallis q = {q_values[name]:.2g}" if name in q_values else ""
        )
    return figure
