"""The Read page: the case card, the selected cell group, and sign-off."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from qtpy.QtCore import Signal  # type: ignore[attr-defined]
from qtpy.QtWidgets import QApplication, QComboBox, QSlider, QWidget

from thyroscope.plugin.layers.camera import detect_click
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.views.gallery_pane import GalleryPane
from thyroscope.plugin.views.sign_off import SignOffView
from thyroscope.plugin.views.similar import SimilarView
from thyroscope.plugin.widgets.case_card import CaseCard
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import (
    add_shortcut,
    create_button,
    create_caption,
    create_column,
    create_label,
    create_row,
    create_separator,
)
from thyroscope.plugin.widgets.finding_inspector import FindingInspector
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.navigation import Page, create_scroll_area
from thyroscope.reading.assessment import Assessment, assess_slide, format_sentence
from thyroscope.reading.selection import get_evidence_filter
from thyroscope.results.reasons import Evidence, Reason


class ReadPage(Page):
    """`analyze_slide` predicts the current slide or, without a model, detects its cells."""

    gallery_requested = Signal()

    def __init__(self, context: PanelContext, analyze_slide: Callable[[], None]) -> None:
        super().__init__(PageName.READ)
        self._context = context
        self._viewer_state = context.viewer_state
        self._state = state = context.reading_state
        self.gallery_pane = GalleryPane(context)
        self.sign_off_view = SignOffView(context)
        self.similar_view = SimilarView(context)
        self.title_label = create_label()
        self.analyze_button = create_button("")
        self.card = CaseCard()
        self.details_button = IconButton(
            "information_outline", "The model and its limits", text="Details for researchers", is_checkable=True
        )
        self.details_label = create_caption()
        self.details_label.hide()
        self.inspector = FindingInspector(context)
        self.status_label = create_label()
        self.sign_button = create_button("Sign off…", "Record a diagnosis, and export the report.")
        self.sign_button.setStyleSheet("QPushButton { font-weight: bold; padding: 6px 14px; }")
        self._card_area = create_scroll_area(
            create_column(self.card, self.analyze_button, self.details_button, self.details_label, is_top_aligned=True)
        )
        self.set_widgets(
            [
                self.title_label,
                self._card_area,
                create_separator(),
                self.inspector,
                create_separator(),
                create_row(self.status_label, self.sign_button, stretched=self.status_label),
            ],
            expanding=self._card_area,
        )
        table = self.gallery_pane.table
        self._arrow_shortcuts = [
            add_shortcut(self, "Left", partial(table.step_selection, -1)),
            add_shortcut(self, "Right", partial(table.step_selection, 1)),
            add_shortcut(self, "Up", partial(table.step_line, -1)),
            add_shortcut(self, "Down", partial(table.step_line, 1)),
        ]
        if isinstance(application := QApplication.instance(), QApplication):
            application.focusChanged.connect(self._on_focus_changed)
        add_shortcut(self, "Esc", partial(state.select_finding, None))
        context.job_bar.connect_button(self.analyze_button, analyze_slide)
        self.sign_button.clicked.connect(context.message_log.catch_errors(self.sign_off_view.open))
        self.inspector.similar_button.clicked.connect(context.message_log.catch_errors(self.similar_view.open))
        self.details_button.toggled.connect(self.details_label.setVisible)
        self.card.evidence_requested.connect(self._show_evidence)
        for signal in (state.case_changed, state.marks_changed, context.project_state.model_changed):
            signal.connect(self._show_case)
        context.project_state.blinding_changed.connect(self._show_case)
        state.history_changed.connect(self._show_status)
        self._viewer_state.viewer.mouse_drag_callbacks.append(self._on_mouse_press)
        self._show_case()
        self._show_status()

    def disconnect_viewer(self) -> None:
        """Remove this page's callback from the viewer, which outlives the panel."""
        if self._on_mouse_press in (callbacks := self._viewer_state.viewer.mouse_drag_callbacks):
            callbacks.remove(self._on_mouse_press)

    def _on_focus_changed(self, previous: QWidget | None, current: QWidget | None) -> None:
        for shortcut in self._arrow_shortcuts:
            shortcut.setEnabled(not isinstance(current, QComboBox | QSlider))

    def _on_mouse_press(self, viewer: object, event: Any) -> Iterator[None]:
        if self._context.navigator.is_page_visible(self.name) and not self._viewer_state.is_measuring:
            transform = self._viewer_state.transform
            yield from detect_click(event, lambda: self._state.select_at(transform.to_slide_point(event.position)))

    def _show_evidence(self, reason: Reason) -> None:
        if reason.evidence is Evidence.MODEL:
            self.details_button.setChecked(True)
            self._viewer_state.defer(partial(self._card_area.ensureWidgetVisible, self.details_label))
        elif reading := self._state.reading:
            self.gallery_requested.emit()
            self._state.select_finding(None)
            self.gallery_pane.apply_filter(get_evidence_filter(reason, reading.findings))
            self.gallery_pane.table.step_selection(0)

    def _show_case(self) -> None:
        project_state, case, slide = self._context.project_state, self._state.case, self._viewer_state.slide
        reading = case.reading if case else None
        assessment = assess_slide(reading) if reading else Assessment()
        names = [*(case.get_identifiers().values() if case else ()), slide.path.name] if slide else []
        self.title_label.setText(" · ".join(names))
        self.card.show_assessment(assessment, self._viewer_state.custom_colors, self._describe_missing_category())
        can_predict = bool(project_state.model_path) and not project_state.is_current_slide_blinded()
        self.analyze_button.setText("Analyze this slide" if can_predict else "Count the cells")
        self.analyze_button.setVisible(bool(reading and not reading.result and (can_predict or not reading.cells)))
        result = reading.result if reading else None
        self.details_button.setVisible(result is not None)
        if result:
            card = result.manifest.model_card
            lines = [
                *(format_sentence(reason.text) for reason in assessment.reasons if not reason.requires_review),
                f"Model: {assessment.model}, trained on {card.patches:,} patches from {card.patients} patients.",
                *card.scores,
            ]
            self.details_label.setText("\n".join(lines))
        else:
            self.details_button.setChecked(False)

    def _describe_missing_category(self) -> str:
        state, project_state = self._viewer_state, self._context.project_state
        if not state.slide:
            return "No slide is open"
        if not self._state.case:
            return "Loading…"
        if project_state.is_current_slide_blinded():
            return "Blind reading: sign to see the suggestion"
        if state.result_overlay:
            return "Unfinished: part of the slide has no prediction"
        return "Not analyzed yet" if project_state.model_path else "No model, so no suggested category"

    def _show_status(self) -> None:
        history = self._state.history
        entry = history.diagnosis
        details = f": Bethesda {entry.category}\n{entry.reader}" if entry else ""
        self.status_label.setText(f"{history.status}{details}" if self._state.case else "")
