"""The Predict page: detect the current slide's cells, or run a model on it or on every slide of the project."""

from functools import partial
from pathlib import Path

from magicgui.widgets import CheckBox
from qtpy.QtWidgets import QComboBox, QFileDialog

from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.errors import FileError, MissingPixelSizeError
from thyroscope.plugin.pages.detection import detect_current_slide
from thyroscope.plugin.pages.result_export import export_result
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.views.inspector import InspectorView
from thyroscope.plugin.widgets.cell_controls import CellControls
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import (
    create_button,
    create_caption,
    create_directory_field,
    create_form,
    create_row,
    get_field_path,
)
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.legend import OverlayControls
from thyroscope.plugin.widgets.navigation import Page
from thyroscope.progress import LogMessage
from thyroscope.results.columns import PartialResult
from thyroscope.results.result import Result, ResultSpec
from thyroscope.workflows.project.prediction import predict_project_job, predict_slide_job, preload_model_job


class PredictPage(Page):
    """`background_job_bar` runs the prediction of all slides, which pauses while a foreground job runs."""

    def __init__(self, context: PanelContext, background_job_bar: JobBar) -> None:
        super().__init__(PageName.PREDICT)
        self._context = context
        self._project_state = context.project_state
        self._viewer_state = context.viewer_state
        self._message_log = context.message_log
        self._background_job_bar = background_job_bar
        self._default_output_text = ""
        self._preloaded_path: Path | None = None
        self.model_combo_box = QComboBox()
        self.model_combo_box.setPlaceholderText("No model yet")
        self.browse_model_button = create_button("Another model…")
        self.output_field = create_directory_field(
            "Results", "The output directory for slides outside the project. Leave it blank to save nothing."
        )
        self.allow_coarse_checkbox = CheckBox(
            text="Allow coarse slides", tooltip="Accept pixels more than twice the model's pixel size."
        )
        self.ensemble_checkbox = CheckBox(
            text="Average the folds",
            tooltip="For a cross-validated model. It is slower, and adds a Disagreement layer.",
        )
        self.codes_checkbox = CheckBox(text="Export with codes for names")
        self.predict_button = create_button("Predict", "Predict the current slide, starting with the visible area.")
        self.detect_button = create_button("Detect cells", "Count and measure nuclei and groups. It needs no model.")
        self.predict_all_button = create_button("All slides", "Predict the project's slides in the background.")
        self.export_button = create_button("Export…", "A report, GeoJSON for QuPath, or CSV.")
        self.overlay_controls = OverlayControls(context.viewer_state)
        self.cell_controls = CellControls(context.viewer_state)
        self.summary_label = create_caption()
        self.inspector_view = InspectorView(context)
        self.preload_job_bar = JobBar(context.message_log, hidden_parent=self)
        self.set_widgets(
            [
                create_row(self.model_combo_box, self.browse_model_button, stretched=self.model_combo_box),
                create_row(
                    self.predict_button,
                    self.predict_all_button,
                    self.detect_button,
                    self.export_button,
                ),
                self.overlay_controls,
                self.cell_controls,
                self.summary_label,
            ],
            advanced=[
                create_form(self.output_field),
                self.ensemble_checkbox,
                self.allow_coarse_checkbox,
                self.codes_checkbox,
            ],
        )
        catch_errors = context.message_log.catch_errors
        context.job_bar.connect_button(self.predict_button, self._predict_slide)
        context.job_bar.connect_button(self.export_button, lambda: export_result(context, self.codes_checkbox.value))
        context.job_bar.connect_button(self.detect_button, partial(detect_current_slide, context, self._show_cells))
        context.job_bar.failed.connect(self._on_job_failed)
        context.job_bar.busy_changed.connect(background_job_bar.set_paused)
        background_job_bar.connect_button(self.predict_all_button, self._predict_project)
        self.browse_model_button.clicked.connect(catch_errors(self._browse_for_model))
        self.model_combo_box.activated.connect(
            catch_errors(lambda: self._project_state.set_model_path(self.model_combo_box.currentData()))
        )
        context.navigator.changed.connect(self._preload_model)
        self._project_state.model_changed.connect(self._on_model_changed)
        self._project_state.project_changed.connect(background_job_bar.discard_job)
        self._viewer_state.result_changed.connect(self._update_summary)
        self._viewer_state.cells_changed.connect(self._update_summary)
        self._update_summary()

    def analyze_slide(self) -> None:
        """Predict the current slide or, if no prediction can be shown, detect its cells."""
        if self._project_state.model_path and not self._project_state.is_current_slide_blinded():
            self._predict_slide()
        else:
            detect_current_slide(self._context)

    def _browse_for_model(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Select a model directory"):
            if not (Path(directory) / "model.json").exists():
                raise FileError(f"{directory} is not a model. Select the directory that contains model.json.")
            self._project_state.set_model_path(Path(directory))

    def _on_model_changed(self) -> None:
        """List the models, preload the selected one, and update the output directory unless it was edited."""
        project = self._project_state.project
        model_path = self._project_state.model_path
        self.model_combo_box.clear()
        for path in dict.fromkeys([*(project.list_models() if project else []), *filter(None, [model_path])]):
            self.model_combo_box.addItem(path.name, path)
            if path == model_path:
                self.model_combo_box.setCurrentIndex(self.model_combo_box.count() - 1)
        if not model_path:
            return
        self._preload_model()
        if self.output_field.line_edit.value == self._default_output_text:
            if project and model_path.is_relative_to(project.directory):
                default_directory = project.get_results_directory(model_path)
            else:
                default_directory = model_path.parent / "results"
            self.output_field.line_edit.value = self._default_output_text = str(default_directory)

    def _preload_model(self) -> None:
        model_path = self._project_state.model_path
        if model_path and model_path != self._preloaded_path and self._context.navigator.current_page.runs_networks:
            self._preloaded_path = model_path
            self.preload_job_bar.start(partial(preload_model_job, model_path))

    def _update_summary(self) -> None:
        state = self._viewer_state
        text = "Unfinished: part of the slide has no predictions yet." if state.result_overlay else ""
        if state.finished_result:
            text = "Hover over the slide for a patch's scores, and click it for Grad-CAM. The suggestion is under Read."
        self.summary_label.setText(text)

    def _show_cells(self) -> None:
        self._viewer_state.update_style(shows_nuclei=True)
        if self._context.navigator.is_page_visible(self.name):
            self._context.navigator.show_page(PageName.READ)

    def _on_job_failed(self, error: Exception) -> None:
        slide = self._viewer_state.slide
        if isinstance(error, MissingPixelSizeError) and slide and not slide.mpp:
            self._context.loader.prompt_for_pixel_size(on_opened=self.predict_button.click)

    def _predict_slide(self) -> None:
        slide = self._viewer_state.require_slide()
        model_path = self._project_state.require_model_path()
        project = self._project_state.project
        if project and (slide_name := self._project_state.get_slide_name()):
            output_directory: Path | None = project.get_results_directory(model_path)
            row = project.rows[slide_name]
        else:
            output_directory = get_field_path(self.output_field)
            row = {}
        slide_input = SlideInput(
            slide.path, mpp=slide.stated_mpp, patient=row.get("patient") or None, specimen=row.get("specimen") or None
        )
        create_job = partial(
            predict_slide_job,
            slide_input,
            model_path,
            output_directory,
            device=self._context.device_selector.requested_device,
            ensemble=self.ensemble_checkbox.value,
            allow_coarse=self.allow_coarse_checkbox.value,
            get_view_center=partial(self._viewer_state.camera.get_view_center, slide),
        )

        def on_partials(partials: list[ResultSpec | PartialResult]) -> None:
            if model_path == self._project_state.model_path and not self._project_state.is_current_slide_blinded():
                self._viewer_state.update_result(slide, partials)

        def on_done(result: Result) -> None:
            self._add_results(model_path, [result])
            if result.path:
                save_status = f"Saved at {result.path}."
            elif output_directory:
                save_status = "Not saved: another job is writing this result."
            else:
                save_status = "Not saved: no results directory is set."
            self._message_log.show_message(LogMessage(f"Predicted {slide.path.name}. {save_status}"))
            if slide is self._viewer_state.slide and self._context.navigator.is_page_visible(self.name):
                self._context.navigator.show_page(PageName.READ)
            if len(result.unread):
                self._message_log.show_message(LogMessage(f"{result.reasons[0]}.", warning=True))

        self._viewer_state.update_style(is_hidden=False)
        self._context.job_bar.start_with_overwrite_prompt(create_job, on_done=on_done, on_partials=on_partials)

    def _predict_project(self) -> None:
        project = self._project_state.require_project()
        model_path = self._project_state.require_model_path()
        create_job = partial(
            predict_project_job,
            project,
            model_path,
            device=self._context.device_selector.requested_device,
            ensemble=self.ensemble_checkbox.value,
            allow_coarse=self.allow_coarse_checkbox.value,
        )

        def on_done(errors: list[str]) -> None:
            for error in errors:
                # Only the job for a single slide offers the Replace button.
                text = error.replace("--overwrite", "the Predict button, with that slide open")
                self._message_log.show_message(LogMessage(text, warning=True))
            self._message_log.show_message(LogMessage(f"Predicted the project. Slides with errors: {len(errors)}."))

        self._background_job_bar.start(create_job, on_done=on_done, on_partials=partial(self._add_results, model_path))
        self._background_job_bar.set_paused(self._context.job_bar.is_busy)

    def _add_results(self, model_path: Path, results: list[Result]) -> None:
        """Record `results`, unless `model_path`, which produced them, is no longer the selected model."""
        if model_path == self._project_state.model_path:
            for result in results:
                self._project_state.add_result(result)
