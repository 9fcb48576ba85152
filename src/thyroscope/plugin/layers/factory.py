"""Create napari layers for slides and overlays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from napari.layers import Image, Layer, Vectors
from napari.utils.colormaps import Colormap
from numpy.typing import NDArray

from thyroscope.arrays import Pixels
from thyroscope.plugin.layers.alignment import PLACEMENT_KEY, lock_current_viewer
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.slides.slide import Slide
from thyroscope.storage import compute_digest
from thyroscope.workflows.view import Viewable

SLIDE_KEY = "thyroscope_slide"
"""Metadata key of a slide's image layer. Its value is the `Slide`."""
OVERLAY_KEY = "thyroscope_overlay"
"""Metadata key of a layer that is removed when the current slide changes."""
ON_TOP_KEY = "thyroscope_on_top"
"""Metadata key of a layer that stays above overlays added later. Its value is a rank: higher is nearer the top."""
DETECTION_KEY = "thyroscope_detection"
"""Metadata key of a slide's image layer that the reader opened from the output of `detect`, which is its value."""
READER_OVERLAY_KEY = "thyroscope_reader_overlay"
"""Metadata key of an overlay that the reader added, and that the panel replaces with its own."""
ANNOTATED_SLIDE_KEY = "thyroscope_annotations_of"
"""Metadata key of a Shapes or Points layer. Its value is the `Slide` that the layer annotates."""
_REGION_KEY = "thyroscope_region"

type LayerOptions = dict[str, Any]
"""Keyword arguments of a napari layer."""
type LayerData = tuple[Any, LayerOptions, str]
"""napari's (data, options, layer type) tuple."""
type Legend = Sequence[tuple[str, str]]
"""(title, color) pairs."""


def create_slide_layer_data(viewable: Viewable) -> list[LayerData]:
    """Return an image layer for each scan region. Any focal planes are its first axis, which gets a slider."""
    lock_current_viewer()
    slide = viewable.slide
    transform = WorldTransform(slide)
    layers: list[LayerData] = []
    for region, levels in enumerate(viewable.pyramids):
        has_planes = levels[0].ndim == 4
        placement = transform.get_placement(region, has_planes=has_planes)
        options = {
            "name": _format_layer_name(slide.path.name, transform, region),
            "rgb": True,
            "multiscale": len(levels) > 1,
            "contrast_limits": (0, 255),
            "interpolation2d": "linear",
            "axis_labels": ("Focal plane", "y", "x") if has_planes else ("y", "x"),
            "cache": False,  # napari's cache would use a quarter of the system's memory.
            "metadata": {SLIDE_KEY: slide, _REGION_KEY: region, PLACEMENT_KEY: placement},
        }
        data = levels if len(levels) > 1 else levels[0]
        layers.append((data, options | placement, "image"))
    return layers


def find_topmost_slide(layers: Iterable[Layer]) -> Slide | None:
    slides: list[Slide] = [layer.metadata[SLIDE_KEY] for layer in layers if SLIDE_KEY in layer.metadata]
    return slides[-1] if slides else None


def get_overview_pixels(layers: Iterable[Layer], slide: Slide, region: int) -> Pixels | None:
    """Return the coarsest level of the middle focal plane of a scan region, or None if its layer was removed."""
    for layer in layers:
        if layer.metadata.get(SLIDE_KEY) is slide and layer.metadata[_REGION_KEY] == region:
            level = layer.data[-1] if layer.multiscale else layer.data
            return np.asarray(level[len(level) // 2] if level.ndim == 4 else level)
    return None


def build_overlay_options(name: str, transform: WorldTransform, region: int, downsample: float = 1) -> LayerOptions:
    """Return the options of an overlay on `region` whose pixel spans `downsample` level-0 pixels."""
    placement = transform.get_placement(region, downsample)
    metadata = {OVERLAY_KEY: True, PLACEMENT_KEY: placement}
    return {"name": _format_layer_name(name, transform, region), "metadata": metadata} | placement


def create_category_layer(codes: NDArray[np.uint8], legend: Legend, options: LayerOptions) -> Layer:
    """Return a layer of (rows, columns) `codes`, in which 0 is transparent and n has the color of `legend[n - 1]`.

    It is an Image layer, because napari takes half a second to add a Labels layer.
    """
    colors = ["transparent", *(color for _, color in legend)]
    colormap = Colormap(colors, interpolation="zero", name=compute_digest(colors), display_name="classes")
    return _create_scalar_layer(codes, colormap, (0, len(legend)), options | {"opacity": 0.45})


def create_heatmap_layer(
    values: NDArray[np.float32], colormap_name: str, limits: tuple[float, float], options: LayerOptions
) -> Layer:
    """Return a layer of (rows, columns) `values` in a matplotlib colormap. NaN is transparent."""
    colors = colormaps[colormap_name](np.arange(256))
    colormap = Colormap(colors, name=f"thyroscope {colormap_name}", display_name=colormap_name)
    return _create_scalar_layer(values, colormap, limits, options | {"opacity": 0.65})


def create_square_layer(size: int, options: LayerOptions) -> Layer:
    """Return an empty layer for `build_square_vectors`. A Shapes layer takes seconds to add thousands of squares."""
    vectors = build_square_vectors([], size)
    return Vectors(vectors, vector_style="line", edge_width=size / 64, edge_color="black", **options)


def build_square_vectors(origins: Sequence[tuple[int, int]], size: int) -> NDArray[np.float64]:
    """Return the edges of a square of `size` level-0 pixels at each (y, x) origin, as (4 N, 2, 2) napari vectors."""
    edges = size * np.array([[(0, 0), (0, 1)], [(0, 0), (1, 0)], [(1, 0), (0, 1)], [(0, 1), (1, 0)]], float)
    vectors = np.tile(edges, (len(origins), 1, 1))
    vectors[:, 0] += np.repeat(np.reshape(origins, (-1, 2)), 4, axis=0) - 0.5
    return vectors


def _create_scalar_layer(
    values: NDArray[Any], colormap: Colormap, limits: tuple[float, float], options: LayerOptions
) -> Layer:
    defaults = {"interpolation2d": "nearest", "blending": "translucent"}
    return Image(values, rgb=False, colormap=colormap, contrast_limits=limits, **defaults | options)


def _format_layer_name(name: str, transform: WorldTransform, region: int) -> str:
    return f"{name}, region {region}" if transform.region_count > 1 else name
