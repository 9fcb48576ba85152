"""The layers that display a slide's nuclei and cell groups."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from napari.layers import Layer

from thyroscope.geometry import Point
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.lookup import CellIndex
from thyroscope.plugin.layers.cell_renderers import render_groups, render_nuclei
from thyroscope.plugin.layers.factory import LayerData
from thyroscope.plugin.layers.raster import RasterTile, create_outline_layer_data
from thyroscope.plugin.layers.smooth_heatmap import MIN_LOW_POWER_MPP
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.results.cell_text import describe_group, describe_nucleus
from thyroscope.results.colors import NOVEL_COLOR, UNCLASSIFIED_COLOR, get_class_colors
from thyroscope.slides.slide import Slide

GROUPS_LAYER = "Cell groups"
NUCLEI_LAYER = "Nuclei"
PROPOSAL_COLOR = "#ff40ff"

_MAX_NUCLEUS_TILE_MPP = 1.05
"""Nuclei are not drawn into a tile with larger pixels, in µm."""
_UNCLASSIFIED_CODE, _UNRELIABLE_CODE, _FIRST_CLASS_CODE = 1, 2, 3


class CellOverlay:
    """Displays `cells` on every focal plane of `slide`. Each name has a layer per scan region, created on first use.

    Args:
        slide: The slide.
        cells: Its cells.
        classes: The classes of the groups' `label` column. Empty if there is no model.
        custom_colors: The project's colors for its custom classes.
    """

    def __init__(
        self, slide: Slide, cells: Cells, classes: Sequence[str] = (), custom_colors: Mapping[str, str] | None = None
    ) -> None:
        self.cells = cells
        self.index = CellIndex(cells)
        self.layers_by_name: dict[str, list[Layer]] = {}
        self.proposed_row: int | None = None
        """The group that is proposed for labeling. While there is one, no predicted class is displayed."""
        self.min_confidence = 0.0
        """A group whose confidence is lower is drawn as unclassified."""
        self.has_heatmap = False
        """Whether a heat map shows the groups at low power, where they are then not outlined."""
        self._transform = WorldTransform(slide)
        self._shapes = [region.shape for region in slide.each_region()]
        self._mpps = [region.mpp or cells.summary.mpp for region in slide.each_region()]
        self._plane_counts = [region.planes for region in slide.each_region()]
        self._colors = [UNCLASSIFIED_COLOR, NOVEL_COLOR, *get_class_colors(classes, custom_colors), PROPOSAL_COLOR]
        groups = cells.groups
        self._is_counted = groups["well_seen_count"].to_numpy() >= MIN_ADEQUATE_NUCLEUS_COUNT
        self._color_codes = np.full(len(groups), _UNCLASSIFIED_CODE, np.uint8)
        self._confidences = np.ones(len(groups))
        if classes:
            class_indices = pd.Index(classes).get_indexer(pd.Index(groups["label"]))
            is_reliable = groups["reliable"].to_numpy(bool)
            codes = np.where(is_reliable, _FIRST_CLASS_CODE + class_indices, _UNRELIABLE_CODE)
            self._color_codes[class_indices >= 0] = codes[class_indices >= 0]
            self._confidences[is_reliable] -= groups["uncertainty"].to_numpy(float)[is_reliable]
        self._y, self._x, self._is_well_seen = (cells.nuclei[name].to_numpy() for name in ("y", "x", "well_seen"))

    def list_layers(self) -> list[Layer]:
        return [layer for layers in self.layers_by_name.values() for layer in layers]

    def create_layer_data(self, name: str) -> list[LayerData]:
        """Return the data of each scan region's `GROUPS_LAYER` or `NUCLEI_LAYER`."""
        render = self._render_groups if name == GROUPS_LAYER else self._render_nuclei
        return [
            create_outline_layer_data(name, self._transform, region, shape, partial(render, region), rank=1)
            for region, shape in enumerate(self._shapes)
        ]

    def refresh_groups(self) -> None:
        for layer in self.layers_by_name.get(GROUPS_LAYER, []):
            layer.refresh(extent=False, thumbnail=False)

    def describe_point(self, point: Point) -> list[str]:
        """Return a paragraph for the nucleus at `point` and one for the group, omitting those that do not exist."""
        paragraphs = []
        if nucleus := self.index.find_nearest_nucleus(point, self._mpps[point.region]):
            paragraphs.append(describe_nucleus(self.cells, nucleus.row, self._plane_counts[point.region] > 1))
        if group := self.index.find_nearest_group(point):
            paragraphs.append(describe_group(self.cells, group.row, includes_prediction=self.proposed_row is None))
        return paragraphs

    def _render_nuclei(self, region: int, tile: RasterTile) -> None:
        if tile.downsample[0] * self._mpps[region] <= _MAX_NUCLEUS_TILE_MPP:
            rows = self.index.find_nuclei(region, tile.bounds, self._mpps[region])
            centers = np.column_stack([self._y[rows], self._x[rows]])
            render_nuclei(tile, centers, self.cells.radii[rows], self._is_well_seen[rows])

    def _render_groups(self, region: int, tile: RasterTile) -> None:
        rows = self.index.find_groups(region, tile.bounds)
        if (proposed_row := self.proposed_row) is None:
            if self.has_heatmap and tile.downsample[0] * self._mpps[region] >= MIN_LOW_POWER_MPP:
                rows = rows[self._color_codes[rows] == _UNCLASSIFIED_CODE]
            is_confident = self._confidences[rows] >= self.min_confidence
            codes = np.where(is_confident, self._color_codes[rows], _UNCLASSIFIED_CODE)
        else:
            codes = np.where(rows == proposed_row, len(self._colors), _UNCLASSIFIED_CODE).astype(np.uint8)
        render_groups(tile, self.index.geometries[rows], codes, self._is_counted[rows], self._colors)
