"""Keep the slide, its overlays and its annotation layers at the coordinates from `WorldTransform`."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import napari
import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer, Points, Shapes
from napari.utils.notifications import show_warning

PLACEMENT_KEY = "thyroscope_placement"
"""Metadata key of a layer whose transform is locked. Its value is the layer's `scale`, `translate` and `units`."""

_TRANSFORM_ATTRIBUTES = ("scale", "translate", "rotate", "shear", "affine", "units")
_TRANSFORM_WARNING = "Thyroscope's layers cannot be moved, scaled or rotated. Check the position of any other layers."
_AXES_WARNING = "3D display and axis reordering are unavailable while a Thyroscope layer is visible."

_locked_viewers: WeakValueDictionary[int, ViewerModel] = WeakValueDictionary()
_locked_layers: WeakSet[Layer] = WeakSet()


def lock_alignment(viewer: ViewerModel) -> None:
    """Lock the transform of every present and future layer with `PLACEMENT_KEY`, and the axes while one is visible."""
    if id(viewer) in _locked_viewers:
        return
    _locked_viewers[id(viewer)] = viewer

    def restore_axes() -> None:
        _restore_axes(viewer)

    def lock_new_layers() -> None:
        for layer in viewer.layers:
            if PLACEMENT_KEY in layer.metadata and layer not in _locked_layers:
                _locked_layers.add(layer)
                _lock_transform(layer)
                _lock_mode(layer)
                layer.events.visible.connect(restore_axes, position="last")
        restore_axes()

    viewer.layers.events.inserted.connect(lock_new_layers, position="last")
    for event in (viewer.dims.events.ndisplay, viewer.dims.events.order):
        event.connect(restore_axes, position="last")
    lock_new_layers()


def lock_current_viewer() -> None:
    """Apply `lock_alignment` to the current viewer, which may receive layers from a reader without having a panel."""
    if viewer := napari.current_viewer():
        lock_alignment(getattr(viewer, "__wrapped__", viewer))


def _restore_axes(viewer: ViewerModel) -> None:
    """Restore the 2D (y, x) display: overlays have no other axes, and a pointer identifies a pixel only in 2D."""
    dims = viewer.dims
    displayed_axes = (dims.ndim - 2, dims.ndim - 1)
    if tuple(dims.displayed) == displayed_axes and dims.ndisplay == 2:
        return
    if any(layer.visible and PLACEMENT_KEY in layer.metadata for layer in viewer.layers):
        dims.update({"ndisplay": 2, "order": tuple(range(dims.ndim))})
        show_warning(_AXES_WARNING)


def _lock_transform(layer: Layer) -> None:
    # A layer that napari derives from this one copies its metadata, but may have another resolution. The empty value
    # locks such a layer at the transform that napari gives it.
    placement = layer.metadata[PLACEMENT_KEY]
    layer.metadata[PLACEMENT_KEY] = {}
    if placement:
        identity = {"rotate": np.eye(layer.ndim), "shear": np.zeros_like(layer.shear), "affine": np.eye(layer.ndim + 1)}
        _set_transform(layer, identity | {name: placement[name] for name in ("scale", "translate")})
    expected = {name: _get_transform_value(layer, name) for name in _TRANSFORM_ATTRIBUTES}

    def restore_transform() -> None:
        if _set_transform(layer, expected):
            show_warning(_TRANSFORM_WARNING)

    for name in _TRANSFORM_ATTRIBUTES:
        getattr(layer.events, name).connect(restore_transform, position="last")


def _get_transform_value(layer: Layer, name: str) -> Any:
    return layer.units if name == "units" else np.array(layer.affine if name == "affine" else getattr(layer, name))


def _set_transform(layer: Layer, values: Mapping[str, Any]) -> bool:
    """Assign `values` to the attributes of `layer`, and return whether any of them changed."""
    has_changed = False
    for name, value in values.items():
        if not np.array_equal(_get_transform_value(layer, name), value):
            setattr(layer, name, value)
            has_changed = True
    return has_changed


def _lock_mode(layer: Layer) -> None:
    """Disable transform mode. Shapes and points keep their other editing modes."""

    def restore_mode() -> None:
        if layer.mode == "transform":
            layer.mode = "pan_zoom"
        if not isinstance(layer, Shapes | Points):
            layer.editable = False

    # napari resets `editable` whenever `data` is assigned.
    for event in (layer.events.mode, layer.events.editable):
        event.connect(restore_mode, position="last")
    restore_mode()
