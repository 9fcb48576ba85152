"""The state of a napari viewer: its current slide and that slide's overlays."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from psygnal import Signal

from thyroscope.errors import UsageError
from thyroscope.geometry import Grid, Point
from thyroscope.plugin.layers.alignment import lock_alignment
from thyroscope.plugin.layers.annotation_ownership import (
    find_annotation_layers,
    rebuild_for_reopened_slide,
    switch_annotation_layers,
)
from thyroscope.plugin.layers.annotations import create_annotation_layer_data, extract_annotations
from thyroscope.plugin.layers.cell_overlay import GROUPS_LAYER, NUCLEI_LAYER, CellOverlay
from thyroscope.plugin.layers.factory import (
    DETECTION_KEY,
    ON_TOP_KEY,
    OVERLAY_KEY,
    READER_OVERLAY_KEY,
    SLIDE_KEY,
    create_slide_layer_data,
    find_topmost_slide,
)
from thyroscope.plugin.layers.preview_overlay import PreviewOverlay
from thyroscope.plugin.layers.result_overlay import (
    ATTENTION_LAYER,
    CLASS_LAYER,
    GRAD_CAM_LAYER,
    NOVELTY_LAYER,
    UNCERTAINTY_LAYER,
    OverlayShape,
    OverlayStyle,
    ResultOverlay,
)
from thyroscope.plugin.layers.sketches import Sketch
from thyroscope.plugin.layers.transform import WorldTransform
from thyroscope.plugin.state.camera import CameraState
from thyroscope.preprocessing.batches import BagBatch
from thyroscope.results.cell_result import CellResult
from thyroscope.results.columns import PartialResult
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.results.result import Result, ResultSpec
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.slide import Slide
from thyroscope.workflows.view import Viewable

_HIDDEN_LAYERS = CLASS_LAYER, UNCERTAINTY_LAYER, ATTENTION_LAYER, NOVELTY_LAYER


class ViewerState:
    """Tracks the current slide, which is the topmost slide among the viewer's layers, however it was opened.

    Methods that take a `slide` do nothing unless it is the current slide, so a job that finishes late cannot draw on
    another slide.

    Args:
        viewer: The napari viewer.
        defer: Schedules a callback for after the window has processed its events. By default, calls it immediately.
    """

    slide_changed = Signal()
    result_changed = Signal()
    cells_changed = Signal()
    style_changed = Signal()
    layers_changed = Signal()
    sketches_changed = Signal()

    def __init__(
        self, viewer: ViewerModel, defer: Callable[[Callable[[], None]], None] = lambda callback: callback()
    ) -> None:
        self.viewer = viewer
        self.slide: Slide | None = None
        self.camera = CameraState(viewer)
        self.result_overlay: ResultOverlay | None = None
        self.detection: CellResult | None = None
        """The current slide's cells from `detect`."""
        self.cell_overlay: CellOverlay | None = None
        """Displays the finished result's cells or, if it has none, `detection`."""
        self.style = OverlayStyle()
        self.custom_colors: dict[str, str] = {}
        """The open project's colors for its custom classes."""
        self.are_overlays_hidden = False
        self.sketches: dict[str, Sketch] = {}
        self.is_measuring = False
        """Whether the ruler has the pointer."""
        self.defer = defer
        self._has_had_slide = False
        self._is_layer_list_visible = True
        self._preview_overlay: PreviewOverlay | None = None
        self.result_changed.connect(self._update_cell_overlay)
        lock_alignment(viewer)
        events = viewer.layers.events
        self._layer_events = events.inserted, events.removed, events.reordered
        for event in self._layer_events:
            event.connect(self._on_layers_changed, position="last")
        self._on_layers_changed()

    def close(self) -> None:
        """Disconnect from the viewer, leaving its layers as they are."""
        for event in self._layer_events:
            event.disconnect(self._on_layers_changed)
        self.camera.close()

    def open_slide(self, viewable: Viewable) -> None:
        """Replace every slide and overlay in the viewer with the slide of `viewable` and its result, if any."""
        slide = viewable.slide
        self.remove_layers(layer for layer in self.viewer.layers if layer.metadata.keys() & {SLIDE_KEY, OVERLAY_KEY})
        for data, options, _ in create_slide_layer_data(viewable):
            self.viewer.add_image(data, **options)
        if slide.planes > 1:
            self.viewer.dims.set_point(-3, slide.planes // 2)
        for layer in list(self.viewer.layers):
            if (replacements := rebuild_for_reopened_slide(layer, slide)) is not None:
                self.remove_layers([layer])
                self.add_layers(replacements)
        self.camera.fit_view()
        if isinstance(viewable.result, CellResult):
            self.show_detection(slide, viewable.result)
        elif viewable.result:
            self.defer(partial(self.show_result, slide, viewable.result))

    @property
    def transform(self) -> WorldTransform:
        return self.camera.transform

    def require_slide(self) -> Slide:
        """Return the current slide, or raise `UsageError` if there is none."""
        if self.slide is None:
            raise UsageError("Open a slide first, under Slides.")
        return self.slide

    def set_sketch(self, key: str, sketch: Sketch | None) -> None:
        """Draw `sketch` over the canvas in place of the previous one with `key`, until the slide changes."""
        if self.sketches.pop(key, None) or sketch:
            self.sketches |= {key: sketch} if sketch else {}
            self.sketches_changed.emit()

    def show_annotations(self, slide: Slide, name: str, annotations: Sequence[Annotation]) -> None:
        """Add `annotations` as Shapes and Points layers called `name`."""
        if slide is self.slide:
            self.add_layers(Layer.create(*data) for data in create_annotation_layer_data(annotations, slide, name))

    def collect_annotations(self) -> list[Annotation]:
        """Return the annotations in the current slide's Shapes and Points layers, whether imported or drawn."""
        layers = find_annotation_layers(self.viewer.layers, self.slide)
        return extract_annotations([layer.as_layer_data_tuple() for layer in layers], self.slide)

    @property
    def finished_result(self) -> Result | None:
        """The displayed result, or None if there is none or it is unfinished."""
        return self.result_overlay.finished_result if self.result_overlay else None

    def describe_point(self, point: Point, is_detailed: bool = True) -> list[str]:
        """Return a paragraph for the nucleus, the group and the patch at `point`, or a line for the first two."""
        if self.are_overlays_hidden:
            return []
        paragraphs = self.cell_overlay.describe_point(point) if self.cell_overlay else []
        if not is_detailed:
            return [paragraph.partition("\n")[0] for paragraph in paragraphs]
        if (overlay := self.result_overlay) and (location := overlay.heatmaps.find_location(point)):
            paragraphs.append(f"Patch: {overlay.heatmaps.describe_patch(location)}")
        return paragraphs

    def show_detection(self, slide: Slide, detection: CellResult) -> None:
        """Display the output of `detect`, whenever no finished result has cells of its own."""
        if slide is self.slide:
            self.detection = detection
            self._update_cell_overlay()

    def show_result(self, slide: Slide, result: Result) -> None:
        """Display a finished `result`."""
        if slide is self.slide:
            overlay = self._reset_result_overlay(result.manifest.layout)
            overlay.finished_result = result
            self.update_result(slide, [PartialResult(result.patches, result.bags, result.unread)])
            self.result_changed.emit()
            self.defer(partial(self._add_hidden_layers, overlay))

    def set_layer_list_visible(self, is_visible: bool) -> None:
        """Hidden layers are added only for napari's layer list, because adding each blocks the window."""
        self._is_layer_list_visible = is_visible
        if self.result_overlay and self.finished_result:
            self.defer(partial(self._add_hidden_layers, self.result_overlay))
        self._request_cell_layers()

    def update_result(self, slide: Slide, partials: Iterable[ResultSpec | PartialResult]) -> None:
        """Display the partial results of a running prediction. A `ResultSpec` starts a new, empty overlay."""
        if slide is not self.slide:
            return
        for update in partials:
            if isinstance(update, ResultSpec):
                self._reset_result_overlay(update)
                self.result_changed.emit()
            elif self.result_overlay:
                self.result_overlay.heatmaps.paint(update)
        if self.result_overlay:
            self.result_overlay.refresh()

    def clear_result(self) -> None:
        if overlay := self.result_overlay:
            self.result_overlay = None
            self.remove_layers(overlay.list_layers())
            self.result_changed.emit()

    def update_style(self, *, is_hidden: bool = False, **changes: Any) -> None:
        """Apply `changes` to the fields of `style`, and show the overlays unless `is_hidden`."""
        self.style = replace(self.style, **changes)
        self.are_overlays_hidden = is_hidden
        if self._preview_overlay:
            for layer in self._preview_overlay.list_layers():
                layer.visible = not is_hidden
        if self.result_overlay:
            self.result_overlay.apply_style(self.style, is_hidden=is_hidden or self._preview_overlay is not None)
        if self.cell_overlay:
            self._apply_cell_style(self.cell_overlay)
            self._request_cell_layers()
        self.style_changed.emit()

    def update_preview(self, slide: Slide, partials: Iterable[tuple[Grid, ...] | BagBatch]) -> None:
        """Display the partial results of a threshold preview. A tuple of grids starts a new, empty overlay."""
        if slide is not self.slide:
            return
        for update in partials:
            if isinstance(update, tuple):
                self._reset_preview_overlay(slide, update)
            elif self._preview_overlay:
                self._preview_overlay.add_batch(update)
        if self._preview_overlay:
            self._preview_overlay.refresh()

    def outline_preview_bags(self) -> None:
        if self._preview_overlay:
            self._preview_overlay.outline_bags()

    def clear_preview(self) -> None:
        if self._preview_overlay:
            self.remove_layers(self._preview_overlay.list_layers())
            self._preview_overlay = None
            self.update_style(is_hidden=self.are_overlays_hidden)

    def add_layers(self, layers: Iterable[Layer]) -> None:
        """Insert the `layers` that the viewer lacks, below any layer with a higher `ON_TOP_KEY`."""
        active_layer = self.viewer.layers.selection.active
        for layer in layers:
            if layer not in self.viewer.layers:
                ranks = (other.metadata.get(ON_TOP_KEY, 0) for other in self.viewer.layers)
                top_indices = (index for index, rank in enumerate(ranks) if rank > layer.metadata.get(ON_TOP_KEY, 0))
                self.viewer.layers.insert(next(top_indices, len(self.viewer.layers)), layer)
        # Restoring the selection keeps napari's layer controls and editing tools off the overlays.
        if active_layer is not None:
            self.viewer.layers.selection.active = active_layer

    def remove_layers(self, layers: Iterable[Layer]) -> None:
        for layer in reversed(list(layers)):
            if layer in self.viewer.layers:
                self.viewer.layers.remove(layer)

    def _reset_result_overlay(self, spec: ResultSpec) -> ResultOverlay:
        """Return an empty overlay for `spec`. A matching overlay is reused, to preserve the user's layer opacities."""
        overlay = self.result_overlay
        if overlay and overlay.heatmaps.spec == spec:
            overlay.clear()
        else:
            self.remove_layers(overlay.list_layers() if overlay else [])
            overlay = ResultOverlay(self.transform, Heatmaps(spec, self.custom_colors), self.add_layers)
            self.result_overlay = overlay
        layer_name = self.style.layer_name if self.style.layer_name in overlay.layer_names else CLASS_LAYER
        self.update_style(is_hidden=self.are_overlays_hidden, layer_name=layer_name)
        return overlay

    def _add_hidden_layers(self, overlay: ResultOverlay) -> None:
        """Add the first missing one of `_HIDDEN_LAYERS`, and defer the others."""
        names = (name for name in _HIDDEN_LAYERS if name in overlay.layer_names and not overlay.has_layers(name))
        if overlay is self.result_overlay and self._is_layer_list_visible and (name := next(names, None)):
            overlay.ensure_layers(name)
            self.defer(partial(self._add_hidden_layers, overlay))

    def _update_cell_overlay(self) -> None:
        result = self.finished_result
        cells = (result and result.cells) or self.detection
        previous_overlay = self.cell_overlay
        if cells is (previous_overlay and previous_overlay.cells):
            return
        self.cell_overlay = None
        self.remove_layers(previous_overlay.list_layers() if previous_overlay else [])
        if cells and self.slide:
            classes = result.manifest.layout.classes if result and result.cells else ()
            self.cell_overlay = CellOverlay(self.slide, cells, classes, self.custom_colors)
            self._request_cell_layers()
        self.cells_changed.emit()

    def _add_cell_layers(self, overlay: CellOverlay, name: str) -> None:
        if overlay is self.cell_overlay and name not in overlay.layers_by_name:
            self.remove_layers(layer for layer in self.viewer.layers if READER_OVERLAY_KEY in layer.metadata)
            overlay.layers_by_name[name] = [Layer.create(*data) for data in overlay.create_layer_data(name)]
            self._apply_cell_style(overlay)
            self.add_layers(overlay.layers_by_name[name])

    def _request_cell_layers(self) -> None:
        """Defer adding each missing cell layer that is selected, or that napari's layer list should offer."""
        for name, is_selected in self._get_cell_selection().items():
            overlay = self.cell_overlay
            if overlay and name not in overlay.layers_by_name and (is_selected or self._is_layer_list_visible):
                self.defer(partial(self._add_cell_layers, overlay, name))

    def _get_cell_selection(self) -> dict[str, bool]:
        return {GROUPS_LAYER: self.style.shows_groups, NUCLEI_LAYER: self.style.shows_nuclei}

    def _apply_cell_style(self, overlay: CellOverlay) -> None:
        for name, layers in overlay.layers_by_name.items():
            is_selected = self._get_cell_selection()[name]
            is_visible = is_selected and not self.are_overlays_hidden
            for layer in layers:
                if layer.visible != is_visible:
                    layer.visible = is_visible
            if is_visible:
                self.add_layers(layers)  # The user may have deleted them.
        style = self.style
        has_heatmap = self.finished_result is not None and style.shape is OverlayShape.SMOOTH
        has_heatmap &= style.layer_name != GRAD_CAM_LAYER
        if (overlay.min_confidence, overlay.has_heatmap) != (style.min_confidence, has_heatmap):
            overlay.min_confidence, overlay.has_heatmap = style.min_confidence, has_heatmap
            overlay.refresh_groups()

    def _reset_preview_overlay(self, slide: Slide, grids: tuple[Grid, ...]) -> None:
        if self._preview_overlay and self._preview_overlay.grids == grids:
            self._preview_overlay.clear()
        else:
            self.remove_layers(self._preview_overlay.list_layers() if self._preview_overlay else [])
            self._preview_overlay = PreviewOverlay(slide, grids)
        self.add_layers(self._preview_overlay.list_layers())
        self.update_style(is_hidden=self.are_overlays_hidden)

    def _on_layers_changed(self) -> None:
        self.layers_changed.emit()
        slide = find_topmost_slide(self.viewer.layers)
        if slide is self.slide:
            return
        previous_slide = self.slide
        self.slide = slide
        self.sketches = {}
        self.camera.set_slide(slide)
        self.result_overlay = self._preview_overlay = self.cell_overlay = None
        slide_metadata = (layer.metadata for layer in self.viewer.layers if layer.metadata.get(SLIDE_KEY) is slide)
        self.detection = next((metadata.get(DETECTION_KEY) for metadata in slide_metadata), None)
        if slide:
            self.viewer.canvas.overlays.scale_bar.visible = True
        # Without a slide, stale overlays are harmless, and napari may be in the middle of removing them.
        if slide and self._has_had_slide:
            self.remove_layers(layer for layer in self.viewer.layers if OVERLAY_KEY in layer.metadata)
        self._has_had_slide = True
        switch_annotation_layers(self.viewer.layers, previous_slide, slide)
        self.sketches_changed.emit()
        self.slide_changed.emit()
        self.cells_changed.emit()
        self.result_changed.emit()
