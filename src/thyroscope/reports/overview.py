"""Render a slide overview and its heatmaps as one image, without a viewer."""

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from thyroscope.arrays import Pixels
from thyroscope.results.colors import ATTENTION_COLORMAP, UNCERTAINTY_COLORMAP
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.slides.display import create_plane_levels
from thyroscope.slides.slide import Slide

_OUTLINE_COLOR = "#00c853"


def render_overview(
    slide: Slide, heatmaps: Heatmaps, groups: pd.DataFrame | None = None, numbered_groups: pd.DataFrame | None = None
) -> Pixels:
    """Return a 2 × 2 figure of the current region of `slide`: plain, and with class, uncertainty and attention.

    The plain image has the outlines of `groups` and the numbers of `numbered_groups`, which are rows of `Cells.groups`.
    """
    height, width = slide.shape
    region = slide.region
    row_count, column_count = heatmaps.class_codes[region].shape
    patch_size = heatmaps.spec.grids[region].size
    class_colormap = ListedColormap([color for _, color in heatmaps.legend])
    # Each overlay is (values, colormap, color limits).
    overlays = {
        "Slide": None,
        "Class": (
            np.ma.masked_equal(heatmaps.class_codes[region], 0),
            class_colormap,
            (0.5, len(heatmaps.legend) + 0.5),
        ),
        "Uncertainty": (
            heatmaps.values["uncertainty"][region],
            UNCERTAINTY_COLORMAP,
            heatmaps.get_limits("uncertainty"),
        ),
        "Attention": (
            heatmaps.values["attention_score"][region],
            ATTENTION_COLORMAP,
            heatmaps.get_limits("attention_score"),
        ),
    }
    figure = Figure(figsize=(10, np.clip(1.2 + 8.4 * height / width, 4, 7)), dpi=150, layout="compressed")
    overview = _read_overview(slide)
    for axes, (title, overlay) in zip(figure.subplots(2, 2).flat, overlays.items(), strict=True):
        axes.imshow(overview, extent=(0, width, height, 0))
        if overlay:
            values, colormap, limits = overlay
            extent = 0, column_count * patch_size, row_count * patch_size, 0
            image = axes.imshow(values, colormap, clim=limits, extent=extent, alpha=0.6, interpolation="nearest")
            if colormap is not class_colormap:
                figure.colorbar(image, shrink=0.6)
        elif groups is not None and numbered_groups is not None:
            _draw_groups(axes, region, groups, numbered_groups)
        axes.set(title=title, xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    handles = [Patch(color=color, label=title) for title, color in heatmaps.legend]
    figure.legend(handles=handles, loc="outside upper center", ncols=min(len(handles), 4), frameon=False)
    return _rasterize_figure(figure)


def render_group_overview(slide: Slide, groups: pd.DataFrame, numbered_groups: pd.DataFrame) -> Pixels:
    """Return the current region of `slide` with the outlines of `groups` and the numbers of `numbered_groups`."""
    height, width = slide.shape
    figure = Figure(figsize=(10, np.clip(10 * height / width, 2, 6)), dpi=150, layout="compressed")
    axes = figure.subplots()
    axes.imshow(_read_overview(slide), extent=(0, width, height, 0))
    _draw_groups(axes, slide.region, groups, numbered_groups)
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    return _rasterize_figure(figure)


def _read_overview(slide: Slide) -> Pixels:
    return np.asarray(create_plane_levels(slide, slide.planes // 2)[-1])


def _draw_groups(axes: Axes, region: int, groups: pd.DataFrame, numbered_groups: pd.DataFrame) -> None:
    rings = shapely.get_rings(groups.loc[groups["region"] == region, "geometry"].to_numpy())
    axes.add_collection(LineCollection(list(map(shapely.get_coordinates, rings)), color=_OUTLINE_COLOR, linewidth=0.7))
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for number, x, y in numbered_groups.loc[numbered_groups["region"] == region, ["group", "x", "y"]].to_numpy():
        # The offset keeps the number from covering a small group.
        axes.annotate(
            f"{number:.0f}", (x, y), (3, 3), textcoords="offset points", fontsize=8, bbox=box, in_layout=False
        )


def _rasterize_figure(figure: Figure) -> Pixels:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.array(canvas.buffer_rgba())[..., :3].copy()  # type: ignore[no-untyped-call]
