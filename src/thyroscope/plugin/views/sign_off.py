"""The view in which a reader signs the current case, amends it or adds a second reading, and exports its report."""

from functools import partial
from pathlib import Path

import numpy as np
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QButtonGroup, QFileDialog, QLineEdit, QPlainTextEdit, QRadioButton, QSizePolicy

from thyroscope.classes import BETHESDA, format_slide_label
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_caption, create_row
from thyroscope.plugin.widgets.gallery import Gallery
from thyroscope.plugin.widgets.icons import WARNING_COLOR
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.progress import LogMessage
from thyroscope.reading.assessment import get_finding_title
from thyroscope.reading.evidence import has_unsigned_changes
from thyroscope.reading.frames import Frame, read_frame
from thyroscope.reading.sign_offs import CaseHistory, EntryKind
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.workflows.preferences import load_preferences, update_preferences
from thyroscope.workflows.project.case_report import UNSIGNED_CHANGES_TEXT
from thyroscope.workflows.project.cases import Case, sign_case_job
from thyroscope.workflows.project.panel_jobs import export_case_report_job

_BUTTON_TEXTS = {
    EntryKind.DIAGNOSIS: "Sign",
    EntryKind.AMENDMENT: "Sign amendment",
    EntryKind.SECOND_READING: "Sign second reading",
}
_PIN_SIZE = 72
_DRAFT_DELAY_MS = 1000


class SignOffView(DetailView):
    """No category is preselected, so the model's suggestion never becomes a diagnosis by default."""

    def __init__(self, context: PanelContext) -> None:
        super().__init__("Sign-off")
        self._context = context
        self._state = state = context.reading_state
        self._reading: SlideReading | None = None
        """The slide that the comment belongs to."""
        self._pins: list[int | Frame] = []
        """The row of each pinned finding, and the frame of each pinned view."""
        self.category_buttons = {name: QRadioButton(format_slide_label(name)) for name in BETHESDA}
        self._button_group = QButtonGroup(self)
        self.comment_field = QPlainTextEdit()
        self.comment_field.setPlaceholderText("Comment")
        self.comment_field.setTabChangesFocus(True)
        self.comment_field.setStyleSheet("QPlainTextEdit { border: 1px solid gray; border-radius: 2px; }")
        self.pin_gallery = Gallery(context.message_log, _PIN_SIZE)
        self.pin_gallery.setFixedHeight(_PIN_SIZE + 32)
        self.unpin_button = create_button("Unpin", "Remove the selected images from the report.")
        self.reader_field = QLineEdit(load_preferences().reader)
        self.reader_field.setPlaceholderText("Your name")
        self.sign_button = create_button("Sign", "An entry cannot be edited or deleted, but it can be amended.")
        self.sign_button.setStyleSheet("QPushButton { font-weight: bold; }")
        self.export_button = create_button("Export PDF…")
        self.history_field = QPlainTextEdit()
        self.history_field.setReadOnly(True)
        for field in (self.comment_field, self.history_field):
            field.setMinimumHeight(54)
            field.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Ignored)
        self._pins_caption = create_caption()
        self.changes_label = create_caption(UNSIGNED_CHANGES_TEXT)
        self.changes_label.setStyleSheet(f"font-size: 11px; border-left: 3px solid {WARNING_COLOR}; padding-left: 3px;")
        self.body_layout.addWidget(self.changes_label)
        self.job_bar = JobBar(context.message_log)
        self._draft_timer = QTimer(self)
        self._draft_timer.setSingleShot(True)
        self.header_layout.addWidget(self.export_button)
        for button in self.category_buttons.values():
            self._button_group.addButton(button)
            self.body_layout.addWidget(button)
        self.body_layout.addWidget(self.comment_field, stretch=1)
        pins_header = create_row(self._pins_caption, self.unpin_button, stretched=self._pins_caption)
        for widget in (pins_header, self.pin_gallery, create_row(self.reader_field, self.sign_button), self.job_bar):
            self.body_layout.addWidget(widget)
        self.body_layout.addWidget(self.history_field, stretch=1)
        catch_errors = context.message_log.catch_errors
        self.job_bar.connect_button(self.sign_button, self._sign_case)
        self.job_bar.connect_button(self.export_button, self._export_report)
        self.unpin_button.clicked.connect(catch_errors(self._unpin_selected))
        self.reader_field.textChanged.connect(self._show_history)
        self.comment_field.textChanged.connect(lambda: self._draft_timer.start(_DRAFT_DELAY_MS))
        self._draft_timer.timeout.connect(catch_errors(self.save_draft))
        state.case_changed.connect(catch_errors(self._show_case))
        state.history_changed.connect(self._show_history)
        state.marks_changed.connect(self._show_pins)
        state.history_changed.connect(self._show_pins)
        add_shortcut(self, "P", catch_errors(partial(state.toggle_mark, "is_pinned")))
        context.navigator.add_view(self)

    def open(self) -> None:
        self._state.require_case()
        self._context.navigator.open_view(self)
        self._show_pins()

    def save_draft(self) -> None:
        self._draft_timer.stop()
        if self._reading:
            self._reading.save_draft_comment(self.comment_field.toPlainText())

    def _show_case(self) -> None:
        """Save the previous slide's comment, and reset the form, so that nothing is signed for the wrong case."""
        try:
            self.save_draft()
        finally:
            case = self._state.case
            self._reading = case.reading if case else None
            self.comment_field.setPlainText(case.reading.saved.draft_comment if case else "")
            self.comment_field.setEnabled(case is not None)
            self._clear_category()
            names = [*case.get_identifiers().values(), case.reading.slide.path.name] if case else []
            self.title_label.setText(" · ".join(names))
            self._show_pins()

    def _clear_category(self) -> None:
        self._button_group.setExclusive(False)
        for button in self.category_buttons.values():
            button.setChecked(False)
        self._button_group.setExclusive(True)

    def _show_history(self) -> None:
        history = self._state.history
        self.sign_button.setText(_BUTTON_TEXTS[history.get_next_kind(self.reader_field.text())])
        blocks = (
            f"{entry.kind}: {format_slide_label(entry.category)}\n{entry.format_signature()}\n{entry.comment}"
            for entry in reversed(history.entries)
        )
        self.history_field.setPlainText("\n\n".join(block.strip() for block in blocks) or "Not signed yet.")

    def _show_pins(self) -> None:
        if not (reading := self._reading) or not self.isVisible():
            self.pin_gallery.hide()
            self.changes_label.hide()
            return
        diagnosis = self._state.history.diagnosis
        self.changes_label.setVisible(bool(diagnosis and has_unsigned_changes(reading, diagnosis.slides)))
        pins: list[int | Frame] = [*np.flatnonzero(reading.findings["is_pinned"]).tolist(), *reading.saved.pinned_views]
        self._pins = pins
        frames = [
            (pin if isinstance(pin, Frame) else reading.get_frame(pin)).add_surroundings(reading.slide.mpp)
            for pin in pins
        ]
        titles = ["Field" if isinstance(pin, Frame) else get_finding_title(reading.get_row(pin)) for pin in pins]
        self.pin_gallery.show_images(
            range(len(pins)),
            read_image=lambda index: read_frame(reading.regions[frames[index].region], frames[index], _PIN_SIZE),
            get_caption=titles.__getitem__,
        )
        text = (
            f"Pinned on this slide: {len(pins)}"
            if pins
            else "No image is pinned. To pin a group, select it and press P."
        )
        self._pins_caption.setText(text)
        self.pin_gallery.setVisible(bool(pins))
        self.unpin_button.setVisible(bool(pins))

    def _unpin_selected(self) -> None:
        reading = self._state.require_case().reading
        for pin in [self._pins[index] for index in self.pin_gallery.get_selected_keys()]:
            if isinstance(pin, Frame):
                reading.unpin_view(pin)
            else:
                reading.update_mark(pin, is_pinned=False)
        self._state.marks_changed.emit()

    def _get_model_path(self) -> Path | None:
        """Return the model whose predictions for the specimen's other slides may be shown."""
        state = self._context.project_state
        return None if state.is_current_slide_blinded() else state.model_path

    def _sign_case(self) -> None:
        case = self._state.require_case()
        self.save_draft()
        create_job = partial(
            sign_case_job,
            case,
            reader=self.reader_field.text(),
            category=next((name for name, button in self.category_buttons.items() if button.isChecked()), None),
            comment=self.comment_field.toPlainText(),
            model_path=self._get_model_path(),
        )
        self.job_bar.start(create_job, on_done=partial(self._finish_signing, case))

    def _finish_signing(self, case: Case, history: CaseHistory) -> None:
        entry, context = history.entries[-1], self._context
        update_preferences(reader=entry.reader)
        if self._reading and self._reading.fingerprint == case.reading.fingerprint:
            self.comment_field.clear()
            self._clear_category()
            self._state.set_history(history)
            self.save_draft()
        case.reading.save_draft_comment("")
        context.message_log.error_resolved.emit()
        context.message_log.show_message(LogMessage(f"{entry.kind} signed: {format_slide_label(entry.category)}."))
        if case.project and case.project is context.project_state.project:
            context.project_state.record_signed_category(case.slide_name, entry.category)

    def _export_report(self) -> None:
        case, model_path = self._state.require_case(), self._get_model_path()
        options = QFileDialog.Option.DontConfirmOverwrite
        default_path = str(case.reading.slide.path.with_name(f"{case.reading.slide.path.stem}-report.pdf"))
        if filename := QFileDialog.getSaveFileName(self, "Export", default_path, "PDF (*.pdf)", options=options)[0]:
            path = Path(filename if filename.lower().endswith(".pdf") else f"{filename}.pdf")
            if case.project and model_path:
                self._context.project_state.mark_predictions_shown([case.slide_name])
            create_job = partial(export_case_report_job, case, model_path, path)
            self.job_bar.start_with_overwrite_prompt(create_job, on_done=self._context.message_log.show_message)
