"""A dialog that fills in missing patient IDs, which are required before a dataset is split."""

from collections.abc import Callable

from qtpy.QtWidgets import QDialog, QRadioButton, QVBoxLayout

from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button, create_label, create_row
from thyroscope.workflows.project.patients import PATIENT_RULES, find_slides_without_patient, suggest_patients


def ensure_patient_ids(context: PanelContext, on_complete: Callable[[], object]) -> None:
    """Call `on_complete` once every slide has a patient ID: immediately, or after the user accepts the dialog."""
    if find_slides_without_patient(context.project_state.require_project()):
        PatientsDialog(context, on_complete).open()
    else:
        on_complete()


class PatientsDialog(QDialog):
    """Offers rules that derive patient IDs from slide paths, and previews the selected rule."""

    def __init__(self, context: PanelContext, on_complete: Callable[[], object]) -> None:
        super().__init__(context.navigator)
        self._project_state = context.project_state
        self._project = context.project_state.require_project()
        self._on_complete = on_complete
        self.setWindowTitle("Patient IDs")
        self.rule_buttons = {rule: QRadioButton(rule) for rule in PATIENT_RULES}
        self.preview_label = create_label("Select a rule, or enter the patient IDs in the slide table.")
        self.preview_label.setMinimumHeight(3 * self.fontMetrics().height())
        self.apply_button = create_button("Apply and continue")
        self.apply_button.setEnabled(False)
        self.manual_button = create_button("Enter manually")
        explanation_label = create_label(
            f"Slides without a patient ID: {len(find_slides_without_patient(self._project))}. A patient's slides must "
            "all be in the same split, or the test metrics will be too optimistic."
        )
        button_row = create_row(self.manual_button, self.apply_button)
        layout = QVBoxLayout(self)
        for widget in (explanation_label, *self.rule_buttons.values(), self.preview_label, button_row):
            layout.addWidget(widget)
        for button in self.rule_buttons.values():
            button.clicked.connect(self._preview_rule)
        self.apply_button.clicked.connect(context.message_log.catch_errors(self._apply_rule))
        self.manual_button.clicked.connect(self.reject)
        self.manual_button.clicked.connect(lambda: context.navigator.show_page(PageName.SLIDES))
        self.finished.connect(self.deleteLater)

    def _suggest_patients(self) -> dict[str, str]:
        """Return the selected rule's patient ID for each slide that has none."""
        rule = next(rule for rule, button in self.rule_buttons.items() if button.isChecked())
        return suggest_patients(self._project, rule)

    def _preview_rule(self) -> None:
        patients_by_slide = self._suggest_patients()
        slide, patient = next(iter(patients_by_slide.items()))
        patient_count = len(set(patients_by_slide.values()))
        self.preview_label.setText(f"Patients: {patient_count}. Example: {slide.rpartition('/')[2]} → '{patient}'.")
        self.apply_button.setEnabled(True)

    def _apply_rule(self) -> None:
        self.accept()
        self._project.edit_rows({slide: {"patient": patient} for slide, patient in self._suggest_patients().items()})
        self._project_state.status_changed.emit()
        self._on_complete()
