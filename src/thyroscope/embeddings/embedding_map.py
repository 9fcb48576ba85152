"""A two-dimensional map of patches or cell groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from thyroscope.arrays import Indices, Pixels
from thyroscope.results.colors import get_class_colors

MOSAIC_SIDE = 16
THUMBNAIL_SIZE = 96
CLASS_COLUMNS = ("label", "prediction")
MISSING_COLOR = "#d8d8d8"


@dataclass(frozen=True, kw_only=True)
class Mosaic:
    """One thumbnail for each occupied cell of a grid over the map."""

    rows: Indices
    """Positions in the map's table."""
    cells: Indices
    """(N, 2) x, y indices in the grid."""
    images: Sequence[Pixels]
    field_um: float | None
    """The width of each image."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingMap:
    """The result of `map_embeddings`.

    Attributes:
        table: One row per point, with its `slide`, `patient`, location, `label`, `prediction`, covariates, and
            `map_x` and `map_y` from 0 to 1. For a dataset, the index is that of its `patches`.
        classes: The class names, least severe first.
        covariates: The cohort's columns that have few values, such as stain and site.
        separation: For `label` and each covariate, how often a point's ten nearest neighbors from other patients share
            its value: 0 is chance, and 1 is always.
        label_errors: A dataset's labeled patches that a model which did not train on their patient contradicts, with
            the likeliest error first.
        mosaic: Thumbnails of evenly spaced points.
    """

    table: pd.DataFrame
    classes: tuple[str, ...]
    covariates: tuple[str, ...]
    separation: Mapping[str, float]
    label_errors: pd.DataFrame
    mosaic: Mosaic

    @property
    def color_columns(self) -> list[str]:
        """The columns that can color the points."""
        return [name for name in (*CLASS_COLUMNS, "patient", *self.covariates) if self.table[name].notna().any()]

    @property
    def warnings(self) -> list[str]:
        """A sentence for each covariate that the map separates by more than by class."""
        label_separation = self.separation.get("label")
        return [
            f"The map separates by {name} ({value:.2f}) more than by class ({label_separation:.2f}), so the model may "
            f"have learned the {name}."
            for name, value in self.separation.items()
            if label_separation is not None and name != "label" and value > max(label_separation, 0)
        ]

    def format_summary(self) -> str:
        """Return a paragraph with the number of points, the separations and any warnings."""
        sentences = [f"Points: {len(self.table):,}."]
        if self.separation:
            values = (f"{'class' if name == 'label' else name} {value:.2f}" for name, value in self.separation.items())
            sentences.append(f"Separation, from 0 (chance) to 1: {', '.join(values)}.")
        return " ".join(sentences + self.warnings)

    def get_colors(self, column: str, custom_colors: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return the color of each value of `column`."""
        values = sorted(self.table[column].dropna().unique())
        known = dict(zip(self.classes, get_class_colors(self.classes, custom_colors), strict=True))
        colormap = colormaps["tab10" if len(values) <= colormaps["tab10"].N else "tab20"]
        colors = dict(zip(values, cycle(to_hex(colormap(index)) for index in range(colormap.N)), strict=False))
        return colors | {name: known[name] for name in values if name in known and column in CLASS_COLUMNS}
