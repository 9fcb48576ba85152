"""Rasterize a result into images with one pixel per patch, which can be updated as predictions arrive."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thyroscope.arrays import Indices
from thyroscope.classes import NONDIAGNOSTIC, format_patch_label
from thyroscope.geometry import Grid, Location, Point
from thyroscope.qc.reliability import NOVELTY_THRESHOLD
from thyroscope.results.colors import (
    NOVEL_COLOR,
    UNREADABLE_COLOR,
    convert_to_rgb,
    get_class_colors,
    load_custom_colors,
)
from thyroscope.results.columns import PartialResult, Table, get_probability_column, get_probability_columns
from thyroscope.results.result import Result, ResultSpec

_PATCH_COLUMNS = ("plane", "embedding_norm", "attention", "attention_score", "novelty")
_UNBOUNDED_COLUMNS = ("embedding_norm", "attention_score", "disagreement")
_MIN_VALUE_RANGE = 1e-3


class Heatmaps:
    """The images of one result. Each image attribute is a list with one (rows, columns) array per scan region.

    Args:
        spec: The result's grids, classes and heads.
        custom_colors: The project's saved class colors.

    Attributes:
        legend: The (title, color) of each class, followed by those of novel and unreadable patches.
    """

    def __init__(self, spec: ResultSpec, custom_colors: Mapping[str, str] | None = None) -> None:
        self.spec = spec
        colors = get_class_colors(spec.classes, custom_colors)
        self.legend = [*zip(map(format_patch_label, spec.classes), colors, strict=True)]
        self.legend += [("Needs review: novel", NOVEL_COLOR), ("Could not be read", UNREADABLE_COLOR)]
        self.novel_code = len(spec.classes) + 1
        self.unreadable_code = len(spec.classes) + 2
        self.nondiagnostic_code = spec.classes.index(NONDIAGNOSTIC) + 1 if NONDIAGNOSTIC in spec.classes else 0
        self.palette = np.array([(0, 0, 0, 0), *((*convert_to_rgb(color), 255) for _, color in self.legend)], np.uint8)
        """The RGBA color of each code."""
        self._prediction_columns = [*get_probability_columns(spec.classes), "uncertainty", "entropy"]
        self._prediction_columns += ["disagreement"] if spec.is_ensemble else []
        shapes = [grid.shape for grid in spec.grids]
        bag_shapes = [Grid(grid.height, grid.width, grid.bag_size, 1).shape for grid in spec.grids]
        self.class_codes = [np.zeros(shape, np.uint8) for shape in shapes]
        """Each patch's code: its 1-based index in `legend`, or 0 for background."""
        self.values = {
            column: [np.full(shape, np.nan, np.float32) for shape in shapes]
            for column in (*self._prediction_columns, *_PATCH_COLUMNS)
        }
        """By column of the patch table, each patch's value, or NaN for background."""
        self.bag_class_codes = [np.zeros(shape, np.uint8) for shape in bag_shapes]
        """Each bag's code, with one pixel per bag."""
        self.bag_uncertainty = [np.full(shape, np.nan, np.float32) for shape in bag_shapes]
        """Each bag's uncertainty, with one pixel per bag."""

    @classmethod
    def from_result(cls, result: Result) -> Self:
        heatmaps = cls(result.manifest.layout, load_custom_colors(result.path))
        heatmaps.paint(PartialResult(result.patches, result.bags, result.unread))
        return heatmaps

    def get_limits(self, column: str) -> tuple[float, float]:
        """Return the contrast limits of `column`. An unbounded column uses the range of its values so far."""
        if column not in _UNBOUNDED_COLUMNS:
            class_count = len(self.spec.classes)
            maxima = {
                "uncertainty": 1 - 1 / class_count,
                "entropy": math.log(class_count),
                "novelty": 2 * NOVELTY_THRESHOLD,
            }
            return 0.0, maxima.get(column, 1.0)
        values = np.concatenate([image[~np.isnan(image)] for image in self.values[column]])
        if not len(values):
            return 0.0, 1.0
        minimum = float(values.min())
        return minimum, max(float(values.max()), minimum + _MIN_VALUE_RANGE)

    def clear(self) -> None:
        """Reset every pixel to background."""
        for code_image in (*self.class_codes, *self.bag_class_codes):
            code_image[:] = 0
        for value_image in chain(self.bag_uncertainty, *self.values.values()):
            value_image[:] = np.nan

    def paint(self, partial_result: PartialResult) -> None:
        """Write the rows of `partial_result` into the images, in place."""
        unreadable = partial_result.unread
        _scatter_values(self.class_codes, unreadable, np.full(len(unreadable), self.unreadable_code))
        patches = partial_result.patches
        bags = partial_result.bags
        if not len(patches):
            return
        if self.spec.has_patch_head:
            predictions = patches
            rows = np.arange(len(patches))
        else:
            # Each patch shows the prediction of its bag.
            predictions = bags
            rows = np.unique(patches["bag"], return_inverse=True)[1]
        is_novel = np.asarray(patches["novelty"]) > NOVELTY_THRESHOLD
        codes = np.where(is_novel, self.novel_code, self._compute_class_codes(predictions)[rows])
        _scatter_values(self.class_codes, patches, codes)
        for column in self._prediction_columns:
            _scatter_values(self.values[column], patches, np.asarray(predictions[column])[rows])
        for column in _PATCH_COLUMNS:
            _scatter_values(self.values[column], patches, np.asarray(patches[column]))
        if self.spec.has_bag_head:
            _scatter_values(self.bag_class_codes, bags, self._compute_class_codes(bags))
            _scatter_values(self.bag_uncertainty, bags, np.asarray(bags["uncertainty"]))

    def find_locations(self, region: int, top: float, left: float, bottom: float, right: float) -> list[Location]:
        """Return the classified patches of scan region `region` that intersect a box, given in level-0 pixels."""
        size = self.spec.grids[region].size
        planes = self.values["plane"][region]
        start_row, start_column = (max(0, math.floor(edge / size)) for edge in (top, left))
        stop_row, stop_column = (max(0, math.floor(edge / size) + 1) for edge in (bottom, right))
        indices = np.argwhere(~np.isnan(planes[start_row:stop_row, start_column:stop_column]))
        indices += (start_row, start_column)
        return [
            Location(region=region, plane=int(planes[row, column]), y=row * size, x=column * size, size=size)
            for row, column in indices.tolist()
        ]

    def find_location(self, point: Point) -> Location | None:
        """Return the classified patch that contains `point`, or None."""
        locations = self.find_locations(point.region, top=point.y, left=point.x, bottom=point.y, right=point.x)
        return next(iter(locations), None)

    def get_value(self, location: Location, column: str) -> float:
        image = self.values[column][location.region]
        return float(image[location.y // location.size, location.x // location.size])

    def get_class(self, location: Location) -> str:
        """Return the most probable class of the patch at `location`, even if the patch is novel."""
        return max(self.spec.classes, key=lambda name: self.get_value(location, get_probability_column(name)))

    def describe_patch(self, location: Location) -> str:
        """Return a multi-line description of the prediction for the patch at `location`."""
        get_value = partial(self.get_value, location)
        title = format_patch_label(self.get_class(location))
        lines = [
            f"Needs review: novel (most probable: {title})" if get_value("novelty") > NOVELTY_THRESHOLD else title,
            ", ".join(f"{name} {get_value(get_probability_column(name)):.0%}" for name in self.spec.classes),
            f"Uncertainty {get_value('uncertainty'):.2f}, entropy {get_value('entropy'):.2f}, "
            f"embedding norm {get_value('embedding_norm'):.1f}",
        ]
        if self.spec.is_ensemble:
            lines.append(f"Disagreement between the folds {get_value('disagreement'):.2f}")
        if self.spec.has_bag_head:
            lines.append(f"Attention {get_value('attention'):.0%} of its bag, score {get_value('attention_score'):.2f}")
        return "\n".join(lines)

    def _compute_class_codes(self, table: Table) -> Indices:
        """Return the 1-based index of the most probable class of each row of `table`."""
        probabilities = np.column_stack([table[column] for column in get_probability_columns(self.spec.classes)])
        return np.asarray(1 + probabilities.argmax(axis=1))


def _scatter_values(images: Sequence[NDArray[Any]], locations: Table, values: NDArray[Any]) -> None:
    """Write each of `values` to the pixel of the corresponding row of `locations`. `images` is indexed by region."""
    regions, y, x, size = (np.asarray(locations[column]) for column in ("region", "y", "x", "size"))
    for region in np.unique(regions):
        mask = regions == region
        images[region][y[mask] // size[mask], x[mask] // size[mask]] = values[mask]
