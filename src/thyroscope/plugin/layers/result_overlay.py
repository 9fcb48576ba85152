"""The layers that display a prediction result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from napari.layers import Image, Layer
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Pixels
from thyroscope.geometry import Location
from thyroscope.plugin.layers.factory import build_overlay_options, create_category_layer, create_heatmap_layer
from thyroscope.plugin.layers.heat_source import HeatSource
from thyroscope.plugin.layers.raster import RasterTile, create_raster_layer
from thyroscope.plugin.layers.renderers import render_grad_cams, render_outlines, render_unreadable
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.results.colors import (
    ATTENTION_COLORMAP,
    NOVELTY_COLORMAP,
    PROBABILITY_COLORMAP,
    UNCERTAINTY_COLORMAP,
)
from thyroscope.results.columns import get_probability_column
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.results.result import Result, ResultSpec

CLASS_LAYER = "Class"
BAG_CLASS_LAYER = "Bag class"
UNCERTAINTY_LAYER = "Uncertainty"
ATTENTION_LAYER = "Attention"
NOVELTY_LAYER = "Novelty"
GRAD_CAM_LAYER = "Grad-CAM"
OUTLINES_LAYER = "Outlines"
SMOOTH_LAYER = "Heat map"

_GRAD_CAM_STRIDE = 2
_MAX_CACHED_GRAD_CAMS = 2000


@dataclass(frozen=True)
class HeatmapSpec:
    """The patch table column that a heatmap layer displays, its colormap, and the end labels of its color bar."""

    column: str
    colormap: str
    min_label: str
    max_label: str


class OverlayShape(StrEnum):
    """How the selected values are drawn. The values are titles."""

    SMOOTH = "On cells"
    GRID = "Patch grid"
    GRID_OUTLINES = "Grid outlines"


@dataclass(frozen=True)
class OverlayStyle:
    """The user's display settings, which persist from result to result."""

    layer_name: str = CLASS_LAYER
    min_confidence: float = 0
    """The class layers hide predictions whose confidence, in [0, 1], is lower."""
    shape: OverlayShape = OverlayShape.SMOOTH
    shows_groups: bool = True
    shows_nuclei: bool = False


def build_heatmap_specs(result_spec: ResultSpec) -> dict[str, HeatmapSpec]:
    """Return the heatmaps that a result supports, by layer name."""
    specs = {
        f"Probability of {name}": HeatmapSpec(get_probability_column(name), PROBABILITY_COLORMAP, "0", "1")
        for name in result_spec.classes
    }
    specs[UNCERTAINTY_LAYER] = HeatmapSpec("uncertainty", UNCERTAINTY_COLORMAP, "confident", "uncertain")
    specs["Entropy"] = HeatmapSpec("entropy", UNCERTAINTY_COLORMAP, "confident", "uncertain")
    if result_spec.is_ensemble:
        specs["Disagreement"] = HeatmapSpec("disagreement", UNCERTAINTY_COLORMAP, "folds agree", "folds differ")
    specs["Embedding norm"] = HeatmapSpec(
        "embedding_norm", f"{UNCERTAINTY_COLORMAP}_r", "low: uncertain", "high: confident"
    )
    if result_spec.has_bag_head:
        specs[ATTENTION_LAYER] = HeatmapSpec("attention_score", ATTENTION_COLORMAP, "low", "high")
    specs[NOVELTY_LAYER] = HeatmapSpec("novelty", NOVELTY_COLORMAP, "typical", "novel")
    return specs


class ResultOverlay:
    """Displays a finished or running prediction. Each name has a layer per scan region, created on first use.

    Args:
        transform: The slide's transform.
        heatmaps: The per-patch values. Call `refresh` after changing them.
        add_layers: Adds layers to the viewer, skipping those that it already has.
    """

    def __init__(
        self, transform: WorldTransform, heatmaps: Heatmaps, add_layers: Callable[[Iterable[Layer]], None]
    ) -> None:
        self.heatmaps = heatmaps
        self.heatmap_specs = build_heatmap_specs(heatmaps.spec)
        class_layer_names = [CLASS_LAYER, BAG_CLASS_LAYER] if heatmaps.spec.has_bag_head else [CLASS_LAYER]
        self.layer_names = [*class_layer_names, *self.heatmap_specs, GRAD_CAM_LAYER]
        self.finished_result: Result | None = None
        self.grad_cams: dict[Location, Pixels] = {}
        self._transform = transform
        self._add_layers = add_layers
        self._style = OverlayStyle()
        self._heat_source = HeatSource(heatmaps, transform, None)
        self._layers_by_name: dict[str, list[Layer]] = {}

    def list_layers(self) -> list[Layer]:
        return [layer for layers in self._layers_by_name.values() for layer in layers]

    def has_layers(self, name: str) -> bool:
        return name in self._layers_by_name

    def clear(self) -> None:
        self.heatmaps.clear()
        self.finished_result = None
        self.grad_cams = {}

    def apply_style(self, style: OverlayStyle, is_hidden: bool) -> None:
        """Show only the layer that `style` selects. Stacked layers would blend into colors that the legend lacks."""
        self._style = style
        shape = OverlayShape.GRID if style.layer_name == GRAD_CAM_LAYER else style.shape
        names = {OverlayShape.SMOOTH: SMOOTH_LAYER, OverlayShape.GRID_OUTLINES: OUTLINES_LAYER}
        visible_name = names.get(shape, style.layer_name)
        for name, layers in self._layers_by_name.items():
            for layer in layers:
                if layer.visible != (is_visible := name == visible_name and not is_hidden):
                    layer.visible = is_visible
        if not is_hidden:
            self.ensure_layers(visible_name, is_visible=True)
            self.refresh()

    def ensure_layers(self, name: str, is_visible: bool = False) -> None:
        """Add the layers called `name` to the viewer. `is_visible` applies only if they have to be created."""
        if name not in self._layers_by_name:
            regions = range(len(self.heatmaps.class_codes))
            self._layers_by_name[name] = [self._create_layer(name, region, is_visible) for region in regions]
        self._add_layers(self._layers_by_name[name])

    def refresh(self) -> None:
        """Update every layer's data and contrast limits from `heatmaps`, and redraw it."""
        for name, layers in self._layers_by_name.items():
            for region, layer in enumerate(layers):
                if name in (CLASS_LAYER, BAG_CLASS_LAYER):
                    layer.data[:] = self._filter_class_codes(name, region)
                elif name in self.heatmap_specs and isinstance(layer, Image):
                    limits = self.heatmaps.get_limits(self.heatmap_specs[name].column)
                    if tuple(layer.contrast_limits) != limits:
                        layer.contrast_limits_range = layer.contrast_limits = limits
                layer.refresh(extent=False)

    def add_grad_cams(self, grad_cams: Iterable[tuple[Location, Floats]]) -> None:
        """Display (location, heatmap) pairs with values in [0, 1], and evict the oldest beyond the cache's limit."""
        quantized = {
            location: (255 * heatmap[::_GRAD_CAM_STRIDE, ::_GRAD_CAM_STRIDE]).astype(np.uint8)
            for location, heatmap in grad_cams
        }
        self.grad_cams = dict(list((self.grad_cams | quantized).items())[-_MAX_CACHED_GRAD_CAMS:])
        self.refresh()

    def _create_layer(self, name: str, region: int, is_visible: bool) -> Layer:
        grid = self.heatmaps.spec.grids[region]
        renderers = {
            GRAD_CAM_LAYER: self._render_grad_cams,
            OUTLINES_LAYER: self._render_outlines,
            SMOOTH_LAYER: self._render_smooth,
        }
        downsample = 1 if name in renderers else grid.bag_size if name == BAG_CLASS_LAYER else grid.size
        options = build_overlay_options(name, self._transform, region, downsample) | {"visible": is_visible}
        if name in (CLASS_LAYER, BAG_CLASS_LAYER):
            return create_category_layer(self._filter_class_codes(name, region), self.heatmaps.legend, options)
        if spec := self.heatmap_specs.get(name):
            values = self.heatmaps.values[spec.column][region]
            return create_heatmap_layer(values, spec.colormap, self.heatmaps.get_limits(spec.column), options)
        return create_raster_layer((grid.height, grid.width), partial(renderers[name], region), options)

    def _filter_class_codes(self, name: str, region: int) -> NDArray[np.uint8]:
        """Return a class layer's codes, with 0 for Nondiagnostic and below the minimum confidence."""
        heatmaps = self.heatmaps
        if name == BAG_CLASS_LAYER:
            codes = heatmaps.bag_class_codes[region]
            uncertainty = heatmaps.bag_uncertainty[region]
        else:
            codes = heatmaps.class_codes[region]
            uncertainty = heatmaps.values["uncertainty"][region]
        is_uncertain = uncertainty > 1 - self._style.min_confidence
        is_hidden = (is_uncertain & (codes <= len(heatmaps.spec.classes))) | (codes == heatmaps.nondiagnostic_code)
        return np.where(is_hidden, np.uint8(0), codes)

    def _render_smooth(self, region: int, tile: RasterTile) -> None:
        """Draw the selected values on the cells. At high power, a class is shown by outlines alone."""
        name, heatmaps, source = self._style.layer_name, self.heatmaps, self._get_heat_source()
        grid = heatmaps.spec.grids[region]
        if spec := self.heatmap_specs.get(name):
            source.render_values(region, tile, spec.column, spec.colormap)
        elif name == CLASS_LAYER and source.cells:
            source.render_group_classes(region, tile, self._style.min_confidence)
        elif source.is_low_power(region, tile):
            size = grid.bag_size if name == BAG_CLASS_LAYER else grid.size
            source.render_grid_classes(region, tile, self._filter_class_codes(name, region), size)
        else:
            self._render_outlines(region, tile)
        render_unreadable(tile, heatmaps.class_codes[region] == heatmaps.unreadable_code, grid.size)

    def _get_heat_source(self) -> HeatSource:
        cells = self.finished_result.cells if self.finished_result else None
        if (source := self._heat_source).cells is not cells:
            self._heat_source = source = HeatSource(self.heatmaps, self._transform, cells)
        return source

    def _render_grad_cams(self, region: int, tile: RasterTile) -> None:
        grad_cams = {location: heatmap for location, heatmap in self.grad_cams.items() if location.region == region}
        render_grad_cams(tile, grad_cams)

    def _render_outlines(self, region: int, tile: RasterTile) -> None:
        name = self._style.layer_name
        grid = self.heatmaps.spec.grids[region]
        cell_colors: NDArray[Any]
        if spec := self.heatmap_specs.get(name):
            normalized = Normalize(*self.heatmaps.get_limits(spec.column))(self.heatmaps.values[spec.column][region])
            cell_colors = colormaps[spec.colormap](normalized, bytes=True)
        else:
            cell_colors = self.heatmaps.palette[self._filter_class_codes(name, region)]
        render_outlines(tile, cell_colors, grid.bag_size if name == BAG_CLASS_LAYER else grid.size)
