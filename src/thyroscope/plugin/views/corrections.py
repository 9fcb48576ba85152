"""A view in which the user corrects the detected nuclei of a few fields, and fine-tunes the detector on them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import shapely.affinity
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QCheckBox, QListWidget
from shapely.geometry.base import BaseGeometry

from thyroscope.errors import UsageError
from thyroscope.plugin.layers.camera import get_visible_bounds, zoom_to_bounds
from thyroscope.plugin.layers.corrections import CORRECTIONS_LEGEND
from thyroscope.plugin.state.corrector import Corrector
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_label, create_row
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.legend import create_swatch_legend
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.progress import LogMessage
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.workflows.project.adaptation import MAX_FIELD_SIZE, fine_tune_project_job, outline_field_job, plan_field
from thyroscope.workflows.project.corrections import CorrectedField, CorrectionStore
from thyroscope.workflows.project.detector import select_detector

# The size of the view as a multiple of that of the field which it shows.
_VIEW_SCALE = 1.06
_HINT = (
    "Add about four typical fields, some with blood. In each, click a missed nucleus to add it, and a wrong outline "
    "to remove it. Then confirm the field. Edits are saved automatically."
)


class CorrectionView(DetailView):
    """`on_detector_selected` is called when a newly fine-tuned detector has become the project's."""

    def __init__(self, context: PanelContext, on_detector_selected: Callable[[], None]) -> None:
        super().__init__("Correct nuclei")
        self._context = context
        self._on_detector_selected = on_detector_selected
        self._listed_fields: list[CorrectedField] = []
        self.corrector = Corrector(context.project_state)
        self.add_button = create_button(
            "[F] Add field", f"Detect the nuclei in the middle of the view, at most {MAX_FIELD_SIZE:g} µm across."
        )
        self.confirm_button = create_button(
            "[C] Confirm field", "Every nucleus in the field is marked, and nothing else.", is_checkable=True
        )
        self.undo_button = create_button("Undo", "Ctrl+Z")
        self.delete_button = create_button("Delete field")
        self.outlines_checkbox = QCheckBox("[S] Show outlines")
        self.outlines_checkbox.setChecked(True)
        self.field_list = QListWidget()
        self.field_list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.field_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.field_list.setTextElideMode(Qt.TextElideMode.ElideLeft)
        self.summary_label = create_label()
        self.fine_tune_button = create_button("Fine-tune detector", "Train on the confirmed fields.")
        self.detection_job_bar = JobBar(context.message_log)
        for widget in (
            create_label(_HINT),
            create_row(self.add_button, self.confirm_button, self.undo_button),
            self.detection_job_bar,
            create_swatch_legend(CORRECTIONS_LEGEND),
            create_row(self.outlines_checkbox, self.delete_button),
            self.field_list,
            self.summary_label,
            self.fine_tune_button,
        ):
            self.body_layout.addWidget(widget, stretch=int(widget is self.field_list))
        self._connect_signals()
        context.navigator.add_view(self)

    def open(self) -> None:
        self.corrector.store.reload()
        self._context.navigator.open_view(self)

    def _connect_signals(self) -> None:
        context, corrector = self._context, self.corrector
        catch_errors = context.message_log.catch_errors
        for keys, button in (
            ("F", self.add_button),
            ("C", self.confirm_button),
            ("S", self.outlines_checkbox),
            ("Ctrl+Z", self.undo_button),
        ):
            add_shortcut(self, keys, button.click)
        self.detection_job_bar.connect_button(self.add_button, self._add_field)
        context.job_bar.connect_button(self.fine_tune_button, self._fine_tune)
        self.confirm_button.clicked.connect(lambda: corrector.apply_edit(self._toggle_confirmation))
        self.delete_button.clicked.connect(lambda: corrector.apply_edit(self._delete_field))
        self.undo_button.clicked.connect(lambda: corrector.apply_edit(self._undo))
        self.outlines_checkbox.toggled.connect(corrector.set_outlines_visible)
        self.field_list.clicked.connect(catch_errors(self._show_listed_field))
        corrector.changed.connect(self._update_controls)
        corrector.failed.connect(context.message_log.show_error)
        context.navigator.changed.connect(lambda: corrector.set_active(context.navigator.open_views[-1:] == [self]))

    def _add_field(self) -> None:
        """Detect the nuclei in the view, and save the field even if the slide has changed since."""
        viewer_state = self._context.viewer_state
        slide = viewer_state.require_slide()
        if not (name := self._context.project_state.get_slide_name()):
            raise UsageError("Corrections are stored in a project. Open one of the project's slides.")
        if not all(region.mpp for region in slide.each_region()):
            self._context.loader.prompt_for_pixel_size(self._context.message_log.catch_errors(self._add_field))
            return
        center = viewer_state.camera.get_view_center(slide)
        assert center
        store = self.corrector.store
        area = plan_field(
            slide.get_region(center.region),
            viewer_state.camera.get_visible_plane(),
            get_visible_bounds(viewer_state.viewer, viewer_state.transform, center.region),
            [field.area for field in store.list_fields(name)],
        )

        def on_done(outlines: list[BaseGeometry]) -> None:
            store.add_field(name, area, outlines)
            self.outlines_checkbox.setChecked(True)
            self.corrector.select_area(name, area)
            if slide is viewer_state.slide and self.corrector.is_active:
                self._zoom_to_area(area)

        device = self._context.device_selector.requested_device
        self.detection_job_bar.start(partial(outline_field_job, store.project, slide, area, device), on_done=on_done)

    def _toggle_confirmation(self, store: CorrectionStore) -> None:
        if field := self.corrector.selected_field:
            store.set_confirmed(field, not field.is_confirmed)

    def _delete_field(self, store: CorrectionStore) -> None:
        if field := self.corrector.selected_field:
            store.delete_field(field)

    def _undo(self, store: CorrectionStore) -> None:
        if (field := store.undo()) and field != self.corrector.selected_field:
            self._show_field(field)

    def _show_listed_field(self) -> None:
        self._show_field(self._listed_fields[self.field_list.currentRow()])

    def _show_field(self, field: CorrectedField) -> None:
        self.corrector.select_area(field.slide, field.area)
        self._context.loader.open_project_slide(field.slide, on_opened=partial(self._zoom_to_area, field.area))

    def _zoom_to_area(self, area: Annotation) -> None:
        viewer_state = self._context.viewer_state
        left, top, right, bottom = shapely.affinity.scale(area.geometry, _VIEW_SCALE, _VIEW_SCALE).bounds
        bounds = top, left, bottom, right
        zoom_to_bounds(viewer_state.viewer, viewer_state.transform, area.region or 0, area.plane, bounds)

    def _fine_tune(self) -> None:
        project = self._context.project_state.require_project()

        def on_done(detector_path: Path) -> None:
            select_detector(project, detector_path)
            self._on_detector_selected()
            text = f"The project now uses {detector_path.name}. A model keeps its own detector until it is retrained."
            self._context.message_log.show_message(LogMessage(text))

        device = self._context.device_selector.requested_device
        self._context.job_bar.start(partial(fine_tune_project_job, project, device), on_done=on_done)

    def _update_controls(self) -> None:
        store = self.corrector.store
        selected = self.corrector.selected_field
        self._listed_fields = store.list_fields()
        self.field_list.clear()
        self.field_list.addItems([_describe_field(field) for field in self._listed_fields])
        if selected:
            self.field_list.setCurrentRow(self._listed_fields.index(selected))
        self.confirm_button.setChecked(bool(selected and selected.is_confirmed))
        self.confirm_button.setText("[C] Confirmed" if self.confirm_button.isChecked() else "[C] Confirm field")
        self.confirm_button.setEnabled(selected is not None)
        self.delete_button.setEnabled(selected is not None)
        self.undo_button.setEnabled(store.can_undo)
        confirmed = [field for field in self._listed_fields if field.is_confirmed]
        self.summary_label.setText(
            f"Confirmed fields: {len(confirmed)} of {len(self._listed_fields)}. "
            f"Nuclei in them: {sum(len(field.nuclei) for field in confirmed)}."
        )


def _describe_field(field: CorrectedField) -> str:
    nucleus_count = len(field.nuclei)
    nuclei = "1 nucleus" if nucleus_count == 1 else f"{nucleus_count} nuclei"
    return f"{Path(field.slide).name}: {nuclei}, {'confirmed' if field.is_confirmed else 'unconfirmed'}"
