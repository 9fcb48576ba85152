"""Figures of an embedding map: points, and a mosaic of thumbnails."""

import numpy as np
from matplotlib.figure import Figure

from thyroscope.embeddings.embedding_map import MISSING_COLOR, MOSAIC_SIDE, THUMBNAIL_SIZE, EmbeddingMap
from thyroscope.reports.figures import add_scale_bar
from thyroscope.reports.plots import escape_label
from thyroscope.results.colors import convert_to_rgb

_MAX_LEGEND_ENTRIES = 20
_BORDER_WIDTH = 4


def plot_points(embedding_map: EmbeddingMap, column: str) -> Figure:
    """Plot the map's points in the colors of `column`."""
    figure = Figure(figsize=(7, 5.6), layout="constrained")
    axes = figure.subplots(subplot_kw={"xticks": [], "yticks": [], "aspect": "equal"})
    axes.set(title=f"t-SNE of the embeddings, by {escape_label(column)}", xlim=(-0.03, 1.03), ylim=(1.03, -0.03))
    table, colors = embedding_map.table, embedding_map.get_colors(column)
    layers = [("none", MISSING_COLOR, table[column].isna())]
    layers += [(value, color, table[column] == value) for value, color in colors.items()]
    for title, color, mask in layers:
        if mask.any():
            x, y = table.loc[mask, ["map_x", "map_y"]].to_numpy().T
            axes.scatter(x, y, s=9, color=color, linewidths=0, label=escape_label(title), rasterized=True)
    if len(colors) <= _MAX_LEGEND_ENTRIES:
        figure.legend(loc="outside right upper", markerscale=2)
    return figure


def plot_mosaic(embedding_map: EmbeddingMap, column: str) -> Figure:
    """Plot the map's thumbnails, each framed in its color for `column`."""
    mosaic, colors = embedding_map.mosaic, embedding_map.get_colors(column)
    step = THUMBNAIL_SIZE + 2 * _BORDER_WIDTH
    canvas = np.full((MOSAIC_SIDE, step, MOSAIC_SIDE, step, 3), 255, np.uint8)
    inside = slice(_BORDER_WIDTH, -_BORDER_WIDTH)
    values = embedding_map.table[column].iloc[mosaic.rows]
    for (x, y), image, value in zip(mosaic.cells, mosaic.images, values, strict=True):
        canvas[y, :, x] = convert_to_rgb(colors.get(value, MISSING_COLOR))
        canvas[y, inside, x, inside] = image
    figure = Figure(figsize=(11, 10), layout="constrained")
    axes = figure.subplots(subplot_kw={"xticks": [], "yticks": []})
    axes.imshow(canvas.reshape(MOSAIC_SIDE * step, -1, 3), interpolation="none")
    axes.set_title(f"t-SNE of the embeddings, framed by {escape_label(column)}")
    add_scale_bar(axes, mosaic.field_um and mosaic.field_um * MOSAIC_SIDE * step / THUMBNAIL_SIZE)
    for value, color in list(colors.items())[:_MAX_LEGEND_ENTRIES]:
        axes.plot([], [], "s", color=color, label=escape_label(value))
    figure.legend(loc="outside right upper")
    return figure
