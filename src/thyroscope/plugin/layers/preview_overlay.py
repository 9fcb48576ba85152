"""The layers of the tissue threshold preview."""

from collections.abc import Sequence

import numpy as np
from napari.layers import Layer

from thyroscope.geometry import Grid
from thyroscope.plugin.layers.factory import (
    build_overlay_options,
    build_square_vectors,
    create_category_layer,
    create_square_layer,
)
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.preprocessing.batches import BagBatch
from thyroscope.results.colors import UNREADABLE_COLOR
from thyroscope.slides.slide import Slide

PREVIEW_LEGEND = [
    ("Kept", "#56b4e9"),
    ("Dropped: faint stain", "#d55e00"),
    ("Dropped: background", "#777777"),
    ("Unreadable", UNREADABLE_COLOR),
    ("Dropped: blood", "#f0e442"),
]
# Codes of the entries of PREVIEW_LEGEND.
_KEPT, _FAINT, _BACKGROUND, _UNREADABLE, _BLOOD = range(1, 6)


class PreviewOverlay:
    """For each scan region, a layer of patch statuses and a layer of bag outlines. Bags are added incrementally."""

    def __init__(self, slide: Slide, grids: Sequence[Grid]) -> None:
        transform = WorldTransform(slide)
        self.grids = grids
        self._status_codes = [np.zeros(grid.shape, np.uint8) for grid in grids]
        self._kept_bag_origins: list[list[tuple[int, int]]] = [[] for _ in grids]
        self._status_layers: list[Layer] = []
        self._bag_layers: list[Layer] = []
        for region, grid in enumerate(grids):
            status_options = build_overlay_options("Threshold", transform, region, grid.size)
            bag_options = build_overlay_options("Bags", transform, region)
            self._status_layers.append(
                create_category_layer(self._status_codes[region], PREVIEW_LEGEND, status_options)
            )
            self._bag_layers.append(create_square_layer(grid.bag_size, bag_options))

    def list_layers(self) -> list[Layer]:
        return [*self._status_layers, *self._bag_layers]

    def clear(self) -> None:
        for codes, origins in zip(self._status_codes, self._kept_bag_origins, strict=True):
            codes[:] = 0
            origins.clear()
        self.outline_bags()

    def add_batch(self, batch: BagBatch) -> None:
        """Record the status of each patch of `batch`. It is displayed at the next `refresh`."""
        rows, columns = (batch.locations[:, 2:4] // self.grids[batch.region].size).T
        conditions = [batch.kept, batch.blood, batch.faint, ~batch.unreadable]
        codes = np.select(conditions, [_KEPT, _BLOOD, _FAINT, _BACKGROUND], _UNREADABLE)
        self._status_codes[batch.region][rows, columns] = codes
        self._kept_bag_origins[batch.region] += map(tuple, batch.bag_origins[batch.count_per_bag(batch.kept) > 0, 1:])

    def refresh(self) -> None:
        for layer in self._status_layers:
            layer.refresh()

    def outline_bags(self) -> None:
        """Outline every bag that has a kept patch."""
        for layer, origins, grid in zip(self._bag_layers, self._kept_bag_origins, self.grids, strict=True):
            layer.data = build_square_vectors(origins, grid.bag_size)
