"""The tool that corrects nuclei: turns clicks into edits of the `CorrectionStore`, and displays its fields."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from napari.layers import Layer
from psygnal import Signal

from thyroscope.errors import ThyroscopeError, UsageError
from thyroscope.geometry import Point
from thyroscope.plugin.layers.camera import detect_click
from thyroscope.plugin.layers.corrections import render_fields
from thyroscope.plugin.layers.factory import ON_TOP_KEY, build_overlay_options
from thyroscope.plugin.layers.raster import RasterTile, create_raster_layer
from thyroscope.plugin.state.project import ProjectState
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.workflows.project.corrections import CorrectedField, CorrectionStore

CORRECTIONS_LAYER = "Corrections"


class Corrector:
    """While it is active, its layers replace the other overlays, and a click in a field adds or removes a nucleus."""

    changed = Signal()
    failed = Signal(ThyroscopeError)

    def __init__(self, project_state: ProjectState) -> None:
        self.is_active = False
        self._store: CorrectionStore | None = None
        self._project_state = project_state
        self._viewer_state = project_state.viewer_state
        self._viewer = project_state.viewer_state.viewer
        self._layers: list[Layer] = []
        self._are_outlines_visible = True
        self._selection: tuple[str, Annotation] | None = None
        """The selected field's slide and area."""
        self._visible_fields: list[CorrectedField] = []
        self._were_overlays_hidden = False
        self._saved_double_click_callbacks: list[Any] = []
        self._viewer_state.slide_changed.connect(self._on_slide_changed)

    @property
    def store(self) -> CorrectionStore:
        """The open project's corrections. Their undo history lasts until another project is opened."""
        project = self._project_state.require_project()
        if not self._store or self._store.project is not project:
            self._store = CorrectionStore(project)
        return self._store

    @property
    def selected_field(self) -> CorrectedField | None:
        """The field that was last added, clicked or chosen, if it is on the current slide."""
        if not self._selection or self._selection[0] != self._project_state.get_slide_name():
            return None
        slide, area = self._selection
        return next((field for field in self.store.list_fields(slide) if _is_same_area(field.area, area)), None)

    def select_area(self, slide: str, area: Annotation) -> None:
        self._selection = slide, area
        self.refresh()

    def set_active(self, is_active: bool) -> None:
        """Take or release the viewer's clicks. Double-click zoom is disabled meanwhile."""
        if is_active == self.is_active:
            return
        self.is_active = is_active
        viewer = self._viewer
        if is_active:
            viewer.mouse_drag_callbacks.append(self._on_mouse_press)
            viewer.dims.events.point.connect(self._schedule_refresh)
            self._saved_double_click_callbacks = list(viewer.mouse_double_click_callbacks)
            viewer.mouse_double_click_callbacks.clear()
            if (active_layer := viewer.layers.selection.active) is not None:
                active_layer.mode = "pan_zoom"
            self._were_overlays_hidden = self._viewer_state.are_overlays_hidden
            self._viewer_state.update_style(is_hidden=True)
        else:
            viewer.mouse_drag_callbacks.remove(self._on_mouse_press)
            viewer.dims.events.point.disconnect(self._schedule_refresh)
            viewer.mouse_double_click_callbacks[:] = self._saved_double_click_callbacks
            self._viewer_state.remove_layers(self._layers)
            self._layers = []
            self._viewer_state.update_style(is_hidden=self._were_overlays_hidden)
        self.refresh()

    def set_outlines_visible(self, is_visible: bool) -> None:
        self._are_outlines_visible = is_visible
        self.refresh()

    def apply_edit(self, edit: Callable[[CorrectionStore], object]) -> None:
        """Call `edit` with the store, or emit `failed` if it raises a user error. Then redraw."""
        try:
            edit(self.store)
        except ThyroscopeError as error:
            self.failed.emit(error)
        self.refresh()

    def refresh(self) -> None:
        """Draw the fields of the current slide's visible focal plane, and emit `changed`."""
        if not self.is_active:
            return
        slide = self._viewer_state.slide
        name = self._project_state.get_slide_name()
        plane = self._viewer_state.camera.get_visible_plane()
        self._visible_fields = [field for field in self.store.list_fields(name) if name and field.area.plane == plane]
        if slide and name and not self._layers:
            for region in filter(lambda region: region.mpp, slide.each_region()):
                options = build_overlay_options(CORRECTIONS_LAYER, self._viewer_state.transform, region.region)
                options["metadata"][ON_TOP_KEY] = 3
                render = partial(self._render, region.region, region.mpp or 0)
                self._layers.append(create_raster_layer(region.shape, render, options))
        self._viewer_state.add_layers(self._layers)
        for layer in self._layers:
            if layer.visible != self._are_outlines_visible:
                layer.visible = self._are_outlines_visible
            layer.refresh(extent=False, thumbnail=False)
        self.changed.emit()

    def _on_slide_changed(self) -> None:
        self._layers = []  # `ViewerState` removes them.
        self._visible_fields = []
        self._schedule_refresh()

    def _schedule_refresh(self) -> None:
        """Refresh later, because napari may be in the middle of inserting or removing a layer."""
        if self.is_active:
            self._viewer_state.defer(self.refresh)

    def _on_mouse_press(self, viewer: object, event: Any) -> Iterator[None]:
        def on_click() -> None:
            point = self._viewer_state.transform.to_slide_point(event.position)
            self.apply_edit(partial(self._toggle_nucleus, point))

        if not self._viewer_state.is_measuring:
            yield from detect_click(event, on_click)

    def _toggle_nucleus(self, point: Point, store: CorrectionStore) -> None:
        name = self._project_state.get_slide_name()
        mpp = self._viewer_state.require_slide().get_region(point.region).mpp
        if not (
            name and mpp and (field := store.find_field(name, point, self._viewer_state.camera.get_visible_plane()))
        ):
            raise UsageError("That point is in no field. Use Add field first.")
        if not self._are_outlines_visible:
            raise UsageError("Show the outlines to correct them.")
        self._selection = name, field.area
        store.toggle_nucleus(field, point, mpp)

    def _render(self, region: int, mpp: float, tile: RasterTile) -> None:
        render_fields(tile, [field for field in self._visible_fields if field.area.region == region], mpp)


def _is_same_area(first: Annotation, second: Annotation) -> bool:
    """Return whether two fields have the same area, whether or not they are confirmed."""
    return (first.region, first.plane, first.geometry) == (second.region, second.plane, second.geometry)
