"""The Select tool: select an annotation, move it, and edit its vertices."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import shapely
from psygnal import Signal
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from thyroscope.geometry import Point
from thyroscope.plugin.layers.camera import HIT_TOLERANCE_PX, LEFT_BUTTON, detect_click
from thyroscope.plugin.layers.sketches import Sketch
from thyroscope.plugin.state.project import ProjectState
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.annotations.vertices import Vertex, delete_vertex, find_vertex, insert_vertex, move_vertex
from thyroscope.workflows.project.annotation_store import AnnotationStore

type Edit = Callable[[AnnotationStore], object]

_SKETCH_KEY = "annotation"
_MIN_EDITABLE_SIZE_PX = 40
"""A drag moves an annotation that is smaller on screen, instead of one of its vertices."""
_MIN_DRAG_PX = 3


class AnnotationSelection:
    """Holds the selected annotation. `apply_edit` saves an edit of the current store."""

    changed = Signal()

    def __init__(self, project_state: ProjectState, apply_edit: Callable[[Edit], None]) -> None:
        self.annotation: Annotation | None = None
        self._project_state = project_state
        self._viewer_state = project_state.viewer_state
        self._apply_edit = apply_edit
        project_state.annotations_changed.connect(self._deselect_if_removed)

    def select(self, annotation: Annotation | None) -> None:
        self.annotation = annotation
        self._show_geometry(annotation.geometry if annotation else None)
        self.changed.emit()

    def update(self, **changes: Any) -> None:
        """Save `changes` to the fields of the selected annotation, which stays selected."""
        if annotation := self.annotation:
            self._apply_edit(lambda store: self.select(store.update_annotation(annotation, **changes)))

    def delete(self) -> None:
        if annotation := self.annotation:
            self._apply_edit(lambda store: store.apply_edit([annotation], []))

    def handle_mouse_press(self, event: Any) -> Iterator[None]:
        """Edit the selected annotation if the press is on it. Otherwise a click selects, and a drag pans."""
        point = self._viewer_state.transform.to_slide_point(event.position)
        pixel_size = self._viewer_state.camera.get_screen_pixel_size(point.region)
        tolerance = HIT_TOLERANCE_PX * pixel_size
        annotation, start = self.annotation, (point.x, point.y)
        if not annotation or annotation.region != point.region or not _is_near(annotation.geometry, start, tolerance):
            yield from detect_click(event, lambda: self._select_at(point, tolerance))
            return
        geometry, vertex = annotation.geometry, None
        left, top, right, bottom = geometry.bounds
        if max(right - left, bottom - top) >= _MIN_EDITABLE_SIZE_PX * pixel_size or not geometry.length:
            vertex = find_vertex(geometry, start, tolerance)
            if event.button != LEFT_BUTTON:
                if vertex:
                    self.update(geometry=delete_vertex(geometry, vertex))
                return
            if not vertex and (inserted := insert_vertex(geometry, start, tolerance / 2)):
                geometry, vertex = inserted
        if event.button == LEFT_BUTTON:
            edited = yield from self._drag(event, point, geometry, vertex, _MIN_DRAG_PX * pixel_size)
            if edited is None:
                self._select_at(point, tolerance)
            else:
                self.update(geometry=edited)
                self.select(self.annotation)  # Restores the outline if the edit was refused.

    def _drag(
        self, event: Any, start: Point, geometry: BaseGeometry, vertex: Vertex | None, min_distance: float
    ) -> Generator[None, None, BaseGeometry | None]:
        """Return `geometry` with `vertex`, or all of it, moved by the drag. Return None for a click."""
        camera, edited = self._viewer_state.viewer.scene.camera, None
        camera.mouse_pan = False
        try:
            while event.type != "mouse_release":
                yield
                point = self._viewer_state.transform.to_slide_point(event.position)
                dx, dy = point.x - start.x, point.y - start.y
                if point.region == start.region and (edited is not None or max(abs(dx), abs(dy)) >= min_distance):
                    target = vertex and (vertex[0] + dx, vertex[1] + dy)
                    edited = move_vertex(geometry, vertex, target) if vertex and target else translate(geometry, dx, dy)
                    self._show_geometry(edited)
        finally:
            camera.mouse_pan = True
        return edited

    def _select_at(self, point: Point, tolerance: float) -> None:
        store = self._project_state.annotation_store
        self.select(store.find_annotation(point, tolerance) if store else None)

    def _show_geometry(self, geometry: BaseGeometry | None) -> None:
        region = (self.annotation and self.annotation.region) or 0
        sketch = None if geometry is None else Sketch(region, geometry, has_handles=True)
        self._viewer_state.set_sketch(_SKETCH_KEY, sketch)

    def _deselect_if_removed(self) -> None:
        store = self._project_state.annotation_store
        if self.annotation and not (store and any(other is self.annotation for other in store.annotations)):
            self.select(None)


def _is_near(geometry: BaseGeometry, point: Vertex, tolerance: float) -> bool:
    return bool(shapely.dwithin(geometry, shapely.Point(point), tolerance))
