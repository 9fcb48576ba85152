"""Track the slide that each Shapes or Points layer belongs to."""

from collections.abc import Iterable

from napari.layers import Layer, Points, Shapes

from thyroscope.plugin.layers.annotations import POINTS_LAYER_SUFFIX, create_annotation_layer_data, extract_annotations
from thyroscope.plugin.layers.factory import ANNOTATED_SLIDE_KEY
from thyroscope.slides.slide import Slide


def find_annotation_layers(layers: Iterable[Layer], slide: Slide | None) -> list[Layer]:
    """Return the Shapes and Points layers that belong to `slide`, or that belong to no slide yet."""
    candidates = (layer for layer in layers if isinstance(layer, Shapes | Points))
    return [layer for layer in candidates if (layer.metadata.get(ANNOTATED_SLIDE_KEY) or slide) is slide]


def switch_annotation_layers(layers: Iterable[Layer], previous_slide: Slide | None, slide: Slide | None) -> None:
    """Assign unowned annotation layers to `previous_slide`, and show only those of `slide`.

    Other slides' layers are hidden instead of removed, because they may hold unsaved work.
    """
    if previous_slide:
        for layer in find_annotation_layers(layers, previous_slide):
            layer.metadata[ANNOTATED_SLIDE_KEY] = previous_slide
    if slide:
        for layer in layers:
            if owner := layer.metadata.get(ANNOTATED_SLIDE_KEY):
                layer.visible = owner is slide


def rebuild_for_reopened_slide(layer: Layer, slide: Slide) -> list[Layer] | None:
    """Return replacements for `layer` if it annotates a previous `Slide` object for the file of `slide`, or else None.

    The pixel size, and so the layer's transform, may differ between the two.
    """
    owner = layer.metadata.get(ANNOTATED_SLIDE_KEY)
    if not owner or owner is slide or owner.path != slide.path:
        return None
    annotations = extract_annotations([layer.as_layer_data_tuple()], owner)
    name = layer.name.removesuffix(POINTS_LAYER_SUFFIX)
    return [Layer.create(*data) for data in create_annotation_layer_data(annotations, slide, name)]
