"""The Review page's analyses and exports of the whole project."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QCheckBox, QComboBox, QFileDialog, QVBoxLayout, QWidget

from thyroscope.plugin.views.embedding_map import EmbeddingMapWindow, RowOpener
from thyroscope.plugin.views.patients import ensure_patient_ids
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button, create_label, create_row
from thyroscope.progress import Job, LogMessage
from thyroscope.workflows.project.cohort_jobs import (
    export_project_job,
    map_project_job,
    measure_project_job,
    write_project_card_job,
)
from thyroscope.workflows.project.project import Project

_FORMAT_TITLES = {
    "csv": "Tables as CSV",
    "parquet": "Tables as Parquet",
    "h5": "Embeddings for CLAM, TRIDENT",
    "h5ad": "Embeddings as AnnData",
}


class CohortTools(QWidget):
    def __init__(self, context: PanelContext, open_rows: RowOpener) -> None:
        super().__init__()
        self._context = context
        self.map_window = EmbeddingMapWindow(context, open_rows)
        self.map_button = create_button("Map", "Map the dataset's patches by likeness, and find label errors.")
        self.measure_button = create_button("Measurements…", "Compare the predicted slides' nuclei by category.")
        self.card_button = create_button("Model card…", "Save the model's data, metrics and limits as one page.")
        self.format_combo_box = QComboBox()
        for file_format, title in _FORMAT_TITLES.items():
            self.format_combo_box.addItem(title, file_format)
        self.format_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.codes_check_box = QCheckBox("Replace names with codes")
        self.export_button = create_button("Export…", "Export the results of every predicted slide.")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        layout.addWidget(create_label("Analyze the whole project with the selected model."))
        layout.addWidget(create_row(self.map_button, self.measure_button, self.card_button))
        layout.addWidget(create_row(self.format_combo_box, self.export_button, stretched=self.format_combo_box))
        layout.addWidget(self.codes_check_box)
        context.job_bar.connect_button(self.map_button, self._open_map)
        context.job_bar.connect_button(self.measure_button, self._compare_measurements)
        context.job_bar.connect_button(self.card_button, self._write_card)
        context.job_bar.connect_button(self.export_button, self._export_results)

    def _require_unblinded(self) -> tuple[Project, Path]:
        state = self._context.project_state
        project, model_path = state.require_project(), state.require_model_path()
        state.check_unblinded(project.rows)
        return project, model_path

    def _open_map(self) -> None:
        context, (project, model_path) = self._context, self._require_unblinded()
        create_job = partial(map_project_job, project, model_path, context.device_selector.requested_device)

        def start_job() -> None:
            context.project_state.mark_predictions_shown(project.rows)
            context.job_bar.start(create_job, on_done=lambda outcome: self.map_window.open(*outcome))

        ensure_patient_ids(context, start_job)

    def _compare_measurements(self) -> None:
        self._save_in_directory(partial(measure_project_job, *self._require_unblinded()))

    def _write_card(self) -> None:
        state, device = self._context.project_state, self._context.device_selector.requested_device
        create_job = partial(write_project_card_job, state.require_project(), state.require_model_path(), device=device)
        self._save_in_directory(create_job, has_predictions=False)

    def _export_results(self) -> None:
        file_format, pseudonymize = self.format_combo_box.currentData(), self.codes_check_box.isChecked()
        self._save_in_directory(
            partial(export_project_job, *self._require_unblinded(), file_format, pseudonymize=pseudonymize)
        )

    def _save_in_directory(self, create_job: Callable[..., Job[LogMessage]], has_predictions: bool = True) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Save in"):
            state = self._context.project_state
            state.mark_predictions_shown(state.require_project().rows if has_predictions else ())
            self._context.job_bar.start_with_overwrite_prompt(
                partial(create_job, Path(directory)), on_done=self._context.message_log.show_message
            )
