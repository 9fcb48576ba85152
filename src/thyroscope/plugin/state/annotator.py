"""The annotation tools: turn mouse events into edits of the `AnnotationStore`, and display its annotations."""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
import shapely
from napari.layers import Layer
from psygnal import Signal
from shapely.geometry.base import BaseGeometry

from thyroscope.errors import ThyroscopeError
from thyroscope.geometry import Point, get_bag_origin
from thyroscope.plugin.layers.camera import HIT_TOLERANCE_PX, LEFT_BUTTON, detect_click
from thyroscope.plugin.layers.raster import RasterTile, create_outline_layer_data
from thyroscope.plugin.layers.renderers import AnnotationRenderer
from thyroscope.plugin.layers.sketches import Sketch
from thyroscope.plugin.state.annotation_selection import AnnotationSelection, Edit
from thyroscope.plugin.state.project import ProjectState
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.workflows.project.annotation_store import NO_CLASS, AnnotationStore, get_annotation_colors
from thyroscope.workflows.project.tiling import get_effective_tiling

_STROKE_SKETCH_KEY = "stroke"
_SUBTRACT_COLOR = "#ffffff"


class Tool(StrEnum):
    """The annotation tools. The values are their titles."""

    SELECT = "Select"
    GROUP = "Group"
    POLYGON = "Polygon"
    BRUSH = "Brush"
    SUBTRACT = "Subtract"
    POINT = "Point"
    BAG = "Bag"
    RELABEL = "Relabel"
    ERASE = "Erase"
    MOVE = "Move"


_BRUSHES = Tool.BRUSH, Tool.SUBTRACT


class Annotator:
    """Applies the active `tool` with the active `label` to the current slide."""

    failed = Signal(ThyroscopeError)
    cell_group_requested = Signal(Point, float)
    """Emitted by the Group tool, with the click's tolerance in level-0 pixels. The receiver outlines it in a job."""

    def __init__(self, project_state: ProjectState) -> None:
        self.tool = Tool.MOVE
        self.label: str | None = None
        self.tag: str | None = None
        """A finding tag that new annotations get instead of `label`."""
        self.selection = AnnotationSelection(project_state, self.apply_edit)
        self.brush_width = 30.0
        """In screen pixels."""
        self._project_state = project_state
        self._viewer_state = project_state.viewer_state
        self._viewer = project_state.viewer_state.viewer
        self._displayed_store: AnnotationStore | None = None
        self._layers: list[Layer] = []
        self._renderers: list[AnnotationRenderer] = []
        self._stroke: list[Point] = []
        """The vertices of the unfinished polygon or brush stroke."""
        self._stroke_width = 0.0
        """In level-0 pixels. 0 for a polygon."""
        self._saved_double_click_callbacks: list[Any] = []
        project_state.annotations_changed.connect(self._update_layers)
        self._viewer_state.style_changed.connect(self._update_visibility)

    def select_tool(self, tool: Tool) -> None:
        """Activate `tool`. All tools but Move disable napari's double-click zoom, and the brush disables panning."""
        viewer = self._viewer
        was_drawing = self.tool is not Tool.MOVE
        is_drawing = tool is not Tool.MOVE
        self.tool = tool
        self.cancel_stroke()
        if is_drawing and not was_drawing:
            viewer.mouse_drag_callbacks.append(self._on_mouse_press)
            self._saved_double_click_callbacks = list(viewer.mouse_double_click_callbacks)
            viewer.mouse_double_click_callbacks[:] = [self._on_double_click]
            viewer.scene.camera.events.mouse_pan.connect(self._disable_pan_for_brush)
        elif was_drawing and not is_drawing:
            viewer.mouse_drag_callbacks.remove(self._on_mouse_press)
            viewer.mouse_double_click_callbacks[:] = self._saved_double_click_callbacks
            viewer.scene.camera.events.mouse_pan.disconnect(self._disable_pan_for_brush)
        if is_drawing and (active_layer := viewer.layers.selection.active) is not None:
            active_layer.mode = "pan_zoom"
        viewer.scene.camera.mouse_pan = tool not in _BRUSHES
        if tool not in (Tool.SELECT, Tool.SUBTRACT):
            self.selection.select(None)

    def apply_edit(self, edit: Edit) -> None:
        """Call `edit` with the current slide's store and redraw, or emit `failed` if it raises a user error."""
        try:
            store = self._project_state.require_annotation_store()
            edit(store)
        except ThyroscopeError as error:
            self.failed.emit(error)
        else:
            self._project_state.set_annotation_store(store)
            if self._viewer_state.are_overlays_hidden:
                self._viewer_state.update_style(is_hidden=False)

    def get_label_changes(self, annotation: Annotation) -> dict[str, Any]:
        """Return the fields that give `annotation` the active label, or that toggle the active tag."""
        if not self.tag:
            return {"label": self.label, "colour": None}
        other_tags = tuple(tag for tag in annotation.tags if tag != self.tag)
        return {"tags": other_tags if self.tag in annotation.tags else (*other_tags, self.tag)}

    def finish_stroke(self) -> None:
        """Save the unfinished polygon or brush stroke as an annotation, unless it has no area."""
        stroke = self._stroke
        width = self._stroke_width
        self.cancel_stroke()
        points_xy = [(point.x, point.y) for point in stroke]
        if width and points_xy:
            path = shapely.LineString([points_xy[0], *points_xy])
            area = path.buffer(width / 2, quad_segs=4).simplify(width / 50)
            if self.tool is Tool.SUBTRACT:
                self.apply_edit(partial(self._subtract_area, stroke[0].region, area))
            else:
                self._add_annotation(stroke[0].region, area, merge=True)
        elif len(set(points_xy)) > 2 and shapely.MultiPoint(points_xy).convex_hull.area:
            self._add_annotation(stroke[0].region, shapely.Polygon(points_xy))

    def cancel_stroke(self) -> None:
        if self._stroke:
            self._set_stroke([])

    def undo(self) -> None:
        """Remove the last vertex of an unfinished stroke, or else undo the last edit."""
        if self._stroke:
            self._set_stroke(self._stroke[:-1])
        else:
            self.apply_edit(AnnotationStore.undo)

    def _on_mouse_press(self, viewer: object, event: Any) -> Iterator[None]:
        if self._viewer_state.is_measuring:
            return
        if self.tool is Tool.SELECT:
            yield from self.selection.handle_mouse_press(event)
            return
        if self.tool not in _BRUSHES or event.button != LEFT_BUTTON:
            yield from detect_click(event, lambda: self.apply_edit(partial(self._on_click, self._get_point(event))))
            return
        self._stroke_width = self.brush_width * self._viewer_state.camera.get_screen_pixel_size(
            self._get_point(event).region
        )
        while event.type != "mouse_release":
            self._extend_stroke(self._get_point(event))
            yield
        self.finish_stroke()

    def _on_double_click(self, viewer: object, event: Any) -> None:
        self.finish_stroke()

    def _on_click(self, point: Point, store: AnnotationStore) -> None:
        tolerance = HIT_TOLERANCE_PX * self._viewer_state.camera.get_screen_pixel_size(point.region)
        if self.tool is Tool.POLYGON:
            self._stroke_width = 0
            if len(self._stroke) > 2 and np.linalg.norm(np.subtract(point, self._stroke[0])) < tolerance:
                self.finish_stroke()
            else:
                self._extend_stroke(point)
        elif self.tool is Tool.GROUP:
            self.cell_group_requested.emit(point, tolerance)
        elif self.tool is Tool.POINT:
            self._add_annotation(point.region, shapely.Point(point.x, point.y))
        elif self.tool is Tool.BAG:
            tiling = get_effective_tiling(self._project_state.require_project())
            bag_size = tiling.create_grid(store.slide.get_region(point.region), allow_coarse=True).bag_size
            left, top = get_bag_origin(point.x, bag_size), get_bag_origin(point.y, bag_size)
            self._add_annotation(point.region, shapely.box(left, top, left + bag_size, top + bag_size))
        elif annotation := store.find_annotation(point, tolerance):
            if self.tool is Tool.ERASE:
                store.apply_edit([annotation], [])
            else:
                store.update_annotation(annotation, **self.get_label_changes(annotation))

    def _subtract_area(self, region: int, area: BaseGeometry, store: AnnotationStore) -> None:
        """Subtract `area` from the selected annotation, whose remainder stays selected, or else from all."""
        selected = self.selection.annotation
        if selected is None:
            store.subtract_area(region, area)
        elif selected.region == region and selected.geometry.area and selected.geometry.intersects(area):
            if (remainder := selected.geometry.difference(area)).is_empty:
                store.apply_edit([selected], [])
            else:
                self.selection.select(store.update_annotation(selected, geometry=remainder))

    def _add_annotation(self, region: int, geometry: BaseGeometry, merge: bool = False) -> None:
        """Save `geometry` with the active label. With `merge`, unite it with touching annotations of that label."""
        plane = self._viewer_state.camera.get_visible_plane()
        self.apply_edit(lambda store: store.add_annotation(self.label, region, plane, geometry, merge, self.tag))

    def _extend_stroke(self, point: Point) -> None:
        if not self._stroke or point.region == self._stroke[0].region:
            self._set_stroke([*self._stroke, point])

    def _set_stroke(self, stroke: list[Point]) -> None:
        self._stroke, sketch = stroke, None
        if stroke and (project := self._project_state.project):
            colors = get_annotation_colors(project.settings.classes, self._viewer_state.custom_colors)
            color = _SUBTRACT_COLOR if self.tool is Tool.SUBTRACT else colors[self.label or NO_CLASS]
            line = shapely.LineString([(point.x, point.y) for point in (stroke[0], *stroke)])
            sketch = Sketch(stroke[0].region, line, color, has_handles=True, width=self._stroke_width)
        self._viewer_state.set_sketch(_STROKE_SKETCH_KEY, sketch)

    def _get_point(self, event: Any) -> Point:
        return self._viewer_state.transform.to_slide_point(event.position)

    def _disable_pan_for_brush(self) -> None:
        """Disable panning again: napari enables it whenever the layer selection changes."""
        if self.tool in _BRUSHES:
            self._viewer.scene.camera.mouse_pan = False

    def _update_layers(self) -> None:
        """Display the current store's annotations, in a raster layer for each scan region."""
        store = self._project_state.annotation_store
        if store is not self._displayed_store:
            # If the slide has changed, `ViewerState` removes its layers.
            is_same_slide = self._displayed_store and self._displayed_store.slide is self._viewer_state.slide
            stale_layers = self._layers if is_same_slide else []
            self._displayed_store = store
            self._set_stroke([])
            self._layers = []
            self._viewer_state.remove_layers(stale_layers)
        if not store:
            return
        colors = store.get_label_colors()
        self._renderers = [
            AnnotationRenderer([annotation for annotation in store.annotations if annotation.region == region], colors)
            for region in range(store.slide.region_count)
        ]
        if not self._layers and store.annotations:
            for region in store.slide.each_region():
                transform, render = self._viewer_state.transform, partial(self._render, region.region)
                data = create_outline_layer_data("Annotations", transform, region.region, region.shape, render, rank=2)
                self._layers.append(Layer.create(*data))
        self._viewer_state.add_layers(self._layers)
        self._update_visibility()
        self._refresh_layers()

    def _update_visibility(self) -> None:
        is_visible = not self._viewer_state.are_overlays_hidden
        for layer in self._layers:
            if layer.visible != is_visible:
                layer.visible = is_visible

    def _refresh_layers(self) -> None:
        for layer in self._layers:
            layer.refresh(extent=False, thumbnail=False)

    def _render(self, region: int, tile: RasterTile) -> None:
        # A slice, because a layer of the previous slide may have a higher region index.
        for renderer in self._renderers[region : region + 1]:
            renderer.render(tile)
