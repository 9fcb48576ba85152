"""Figures of example patches with their Grad-CAM or attention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from thyroscope.arrays import Floats, Indices, Pixels
from thyroscope.reports.figures import add_scale_bar
from thyroscope.reports.plots import escape_label
from thyroscope.results.colors import ATTENTION_COLORMAP

_PATCH_INCHES = 1.5


@dataclass(frozen=True, kw_only=True)
class GalleryBag:
    """An example bag of the class `label`, with N patches."""

    label: str
    bag_side: int
    positions: Indices
    """The (N, 2) row and column of each patch in the bag."""
    pixels: Sequence[Pixels]
    attention: Floats


def plot_grad_cam_gallery(examples: Mapping[str, Sequence[tuple[Pixels, Floats]]], patch_um: float | None) -> Figure:
    """Plot a row of patches and a row of overlays per class. `examples` maps a class to (patch, heatmap) pairs."""
    column_count = max(map(len, examples.values()))
    figure = Figure(
        figsize=(_PATCH_INCHES * column_count + 0.4, 2 * _PATCH_INCHES * len(examples) + 0.3), layout="constrained"
    )
    figure.suptitle("Grad-CAM")
    grid = figure.subplots(2 * len(examples), column_count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for (name, pairs), patch_row, overlay_row in zip(examples.items(), grid[::2], grid[1::2], strict=True):
        patch_row[0].set_ylabel(escape_label(name))
        for (pixels, heatmap), patch_axes, overlay_axes in zip(pairs, patch_row, overlay_row, strict=False):
            patch_axes.imshow(pixels)
            add_scale_bar(patch_axes, patch_um)
            overlay_axes.imshow(pixels)
            overlay_axes.imshow(heatmap, ATTENTION_COLORMAP, vmin=0, vmax=1, alpha=0.55)
        for axes in (*patch_row[len(pairs) :], *overlay_row[len(pairs) :]):
            axes.set_axis_off()
    return figure


def plot_attention_gallery(bags: Sequence[GalleryBag], patch_um: float | None) -> Figure:
    """Plot each of `bags` beside the attention weights of its patches."""
    figure = Figure(figsize=(4 * _PATCH_INCHES, 2 * _PATCH_INCHES * len(bags) + 0.3), layout="constrained")
    figure.suptitle("Attention within a bag")
    grid = figure.subplots(len(bags), 2, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for bag, (image_axes, attention_axes) in zip(bags, grid, strict=True):
        attention = np.full((bag.bag_side, bag.bag_side), np.nan)
        for (row, column), pixels, weight in zip(bag.positions, bag.pixels, bag.attention, strict=True):
            image_axes.imshow(pixels, extent=(column, column + 1, row + 1, row))
            attention[row, column] = weight
            color = "black" if weight > bag.attention.max() / 2 else "white"
            attention_axes.text(column, row, f"{weight:.2f}", ha="center", va="center", color=color)
        image_axes.set(xlim=(0, bag.bag_side), ylim=(bag.bag_side, 0), ylabel=escape_label(bag.label))
        add_scale_bar(image_axes, patch_um and patch_um * bag.bag_side)
        attention_axes.imshow(attention, ATTENTION_COLORMAP, vmin=0)
    return figure
