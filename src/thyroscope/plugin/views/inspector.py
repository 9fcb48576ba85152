"""Patch-level details of a result: a view of the clicked patch, and Grad-CAM for the visible patches."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QLabel

from thyroscope.classes import format_patch_label
from thyroscope.geometry import Location
from thyroscope.plugin.layers.camera import detect_click, get_visible_bounds
from thyroscope.plugin.layers.result_overlay import GRAD_CAM_LAYER, ResultOverlay
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_caption, create_column, create_pixmap, create_row
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.progress import LogMessage
from thyroscope.workflows.project.explanation import (
    MODEL_REQUIRED_MESSAGE,
    ExplanationInputs,
    explain_patches_job,
    inspect_patch_job,
)

if TYPE_CHECKING:
    from thyroscope.workflows.inspection import Inspection

_PATCH_IMAGE_SIZE = 200
_HEATMAP_IMAGE_SIZE = 150
_MAX_VISIBLE_GRAD_CAMS = 150
_DEBOUNCE_MS = 200


class InspectorView(DetailView):
    def __init__(self, context: PanelContext) -> None:
        super().__init__("Patch")
        self._context = context
        self._viewer_state = context.viewer_state
        self._viewer = context.viewer_state.viewer
        self.patch_image = _create_image_label(_PATCH_IMAGE_SIZE)
        self.grad_cam_image = _create_image_label(_HEATMAP_IMAGE_SIZE)
        self.attention_image = _create_image_label(_HEATMAP_IMAGE_SIZE)
        self.details_label = create_caption()
        self.details_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._inspection_job_bar = JobBar(context.message_log, hidden_parent=self)
        self._grad_cam_job_bar = JobBar(context.message_log, hidden_parent=self)
        self.body_layout.addWidget(create_row(self.patch_image, self.details_label))
        self.body_layout.addWidget(
            create_row(
                create_column(QLabel("Grad-CAM"), self.grad_cam_image),
                create_column(QLabel("Bag attention"), self.attention_image),
            )
        )
        self.class_buttons = ClassButtons(context.project_state, context.message_log, is_compact=True)
        self.class_buttons.setToolTip("Label the outlined cell group for retraining.")
        self.class_buttons.class_selected.connect(
            lambda name: context.message_log.catch_errors(partial(self._label_group, name))()
        )
        self.body_layout.addWidget(self.class_buttons)
        self.body_layout.addStretch()
        self._debounce_timer = QTimer(self)
        self._debounce_timer.setSingleShot(True)
        self._debounce_timer.timeout.connect(self._compute_visible_grad_cams)
        camera = self._viewer.scene.camera
        self._camera_events = camera.events.center, camera.events.zoom
        for signal in (*self._camera_events, self._viewer_state.style_changed, self._viewer_state.result_changed):
            signal.connect(self._on_view_changed)
        self._viewer_state.result_changed.connect(self._on_result_changed)
        self._viewer.mouse_drag_callbacks.append(self._on_mouse_press)
        context.navigator.add_view(self)

    def disconnect_viewer(self) -> None:
        """Remove this view's callbacks from the viewer, which outlives the panel."""
        for event in self._camera_events:
            event.disconnect(self._on_view_changed)
        if self._on_mouse_press in self._viewer.mouse_drag_callbacks:
            self._viewer.mouse_drag_callbacks.remove(self._on_mouse_press)

    def _inspect_patch(self, location: Location | None) -> None:
        if location and (overlay := self._viewer_state.result_overlay):
            create_job = partial(inspect_patch_job, self._get_explanation_inputs(overlay), location)
            self._inspection_job_bar.start(create_job, on_done=partial(self._show_inspection, location))

    def _get_explanation_inputs(self, overlay: ResultOverlay) -> ExplanationInputs:
        return ExplanationInputs(
            slide=self._viewer_state.require_slide(),
            heatmaps=overlay.heatmaps,
            result=overlay.finished_result,
            model_path=self._context.project_state.model_path,
            device=self._context.device_selector.requested_device,
        )

    def _find_location(self, event: Any) -> Location | None:
        """Return the predicted patch under a napari mouse `event`, if there is one."""
        if not (overlay := self._viewer_state.result_overlay):
            return None
        return overlay.heatmaps.find_location(self._viewer_state.transform.to_slide_point(event.position))

    def _on_mouse_press(self, viewer: object, event: Any) -> Iterator[None]:
        if self._context.navigator.current_page is PageName.PREDICT and not self._viewer_state.is_measuring:
            yield from detect_click(event, partial(self._on_click, event))

    def _on_click(self, event: Any) -> None:
        self._context.reading_state.select_at(self._viewer_state.transform.to_slide_point(event.position))
        self._inspect_patch(self._find_location(event))

    def _label_group(self, label: str) -> None:
        state = self._context.reading_state
        state.label_selection(label)
        saved_label = state.require_case().reading.get_row(state.require_selection())["reader_label"]
        text = f"Labeled as {format_patch_label(saved_label)}." if saved_label else "The label was removed."
        self._context.message_log.show_message(LogMessage(text))

    def _show_inspection(self, location: Location, inspection: "Inspection") -> None:
        self.title_label.setText(f"Patch at y {location.y}, x {location.x}")
        self.details_label.setText(inspection.text.replace("\n", "\n\n"))
        self.patch_image.setPixmap(create_pixmap(inspection.patch, _PATCH_IMAGE_SIZE))
        for label, pixels, fallback_text in (
            (self.grad_cam_image, inspection.grad_cam_overlay, MODEL_REQUIRED_MESSAGE),
            (self.attention_image, inspection.bag, "No bag head"),
        ):
            label.setText(fallback_text)
            if pixels is not None:
                label.setPixmap(create_pixmap(pixels, _HEATMAP_IMAGE_SIZE))
        self._context.navigator.open_view(self)

    def _on_result_changed(self) -> None:
        if not self._viewer_state.result_overlay:
            self._inspection_job_bar.discard_job()
            self._context.navigator.close_view(self)

    def _on_view_changed(self) -> None:
        self._grad_cam_job_bar.discard_job()
        if self._viewer_state.style.layer_name == GRAD_CAM_LAYER and not self._viewer_state.are_overlays_hidden:
            self._debounce_timer.start(_DEBOUNCE_MS)

    def _compute_visible_grad_cams(self) -> None:
        """Compute the missing Grad-CAM heatmaps of the visible patches, nearest to the view's center first."""
        slide = self._viewer_state.slide
        overlay = self._viewer_state.result_overlay
        if not (slide and overlay and (center := self._viewer_state.camera.get_view_center(slide))):
            return
        bounds = get_visible_bounds(self._viewer, self._viewer_state.transform, center.region)
        visible_locations = overlay.heatmaps.find_locations(center.region, *bounds)
        nearest = sorted(visible_locations, key=lambda location: math.dist(location.center, center))
        if missing := [location for location in nearest[:_MAX_VISIBLE_GRAD_CAMS] if location not in overlay.grad_cams]:
            create_job = partial(explain_patches_job, self._get_explanation_inputs(overlay), missing)
            self._grad_cam_job_bar.start(create_job, on_partials=overlay.add_grad_cams)


def _create_image_label(size: int) -> QLabel:
    label = QLabel()
    label.setWordWrap(True)
    label.setFixedSize(size, size)
    return label
