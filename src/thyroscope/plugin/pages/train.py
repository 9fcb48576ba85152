"""The Train page: train a model on the project's dataset, and display its test metrics."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from magicgui.widgets import ComboBox, FloatSpinBox, SpinBox

from thyroscope.datasets.dataset import Dataset
from thyroscope.defaults import DEFAULT_SENSITIVITY
from thyroscope.models.config import TrainConfig
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.views.embedding_map import RowOpener
from thyroscope.plugin.views.patients import ensure_patient_ids
from thyroscope.plugin.views.training_results import TrainingResultsView
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import (
    create_button,
    create_directory_field,
    create_form,
    create_limit_field,
    create_row,
    get_field_path,
)
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import Page
from thyroscope.plugin.widgets.preset_selector import PresetSelector
from thyroscope.plugin.widgets.training_curves import TrainingCurves
from thyroscope.progress import LogMessage
from thyroscope.recipes import DEFAULT_RECIPE, PAPER_RECIPE, RECIPES
from thyroscope.workflows.project.cohort_jobs import find_test_errors_job
from thyroscope.workflows.project.panel_jobs import (
    estimate_training_job,
    plot_evaluation_job,
    summarize_model_job,
    train_model_job,
)
from thyroscope.workflows.project.presets import Preset

if TYPE_CHECKING:
    from thyroscope.workflows.project.model_summary import ModelSummary

# Each maps a title to a value. The empty string selects the default.
_ARCH_CHOICES = {"Patches, bags and slides": "", "TCS-CNN: patches": "tcs-cnn", "AD-MIL: bags": "ad-mil"}
_RECIPE_CHOICES = {"Default": DEFAULT_RECIPE.name, "Paper": PAPER_RECIPE.name}


class TrainPage(Page):
    def __init__(self, context: PanelContext, open_rows: RowOpener) -> None:
        super().__init__(PageName.TRAIN)
        self._open_rows = open_rows
        self._context = context
        self._project_state = context.project_state
        self._is_summary_stale = False
        self._trained_model_path: Path | None = None
        self._plotted_model_paths: set[Path] = set()
        self.preset_selector = PresetSelector()
        self.arch_field = ComboBox(label="Heads", choices=list(_ARCH_CHOICES.items()))
        self.recipe_field = ComboBox(label="Recipe", choices=list(_RECIPE_CHOICES.items()))
        self.epochs_field = create_limit_field(
            "Epochs", "Automatic", maximum=1000, step=1, tooltip="The maximum for every stage."
        )
        self.folds_field = SpinBox(
            label="Folds", value=1, min=1, max=20, tooltip="1 uses a single test set. More folds run cross-validation."
        )
        self.seed_field = SpinBox(label="Seed", min=0, max=2**31 - 1)
        self.sensitivity_field = FloatSpinBox(
            label="Sensitivity, %",
            value=100 * DEFAULT_SENSITIVITY,
            min=50,
            max=99.9,
            step=1,
            tooltip="The target sensitivity, which sets the threshold for predicting a slide negative.",
        )
        self.start_from_field = create_directory_field("Start from", "Optional: a trained model to fine-tune.")
        self.train_button = create_button("Train")
        self.results_button = create_button("Results…", "The selected model's test metrics and plots.")
        self.curves = TrainingCurves()
        self.results_view = TrainingResultsView(context.navigator)
        self._figure_job_bar = JobBar(context.message_log, hidden_parent=self)
        self._error_job_bar = JobBar(context.message_log, hidden_parent=self)
        self._summary_job_bar = JobBar(context.message_log, hidden_parent=self)
        self.estimate_job_bar = JobBar(context.message_log, hidden_parent=self)
        advanced_form = create_form(
            self.arch_field,
            self.recipe_field,
            self.epochs_field,
            self.folds_field,
            self.seed_field,
            self.sensitivity_field,
            self.start_from_field,
        )
        self.set_widgets(
            [
                self.preset_selector,
                create_row(self.train_button, self.results_button),
                self.curves,
            ],
            advanced=[advanced_form],
        )
        self.recipe_field.changed.connect(lambda name: setattr(self.epochs_field, "value", RECIPES[name].epochs or 0))
        self.results_view.confusion_matrix.errors_selected.connect(
            lambda *cell: context.message_log.catch_errors(partial(self._open_errors, *cell))()
        )
        self.results_button.clicked.connect(self._open_results)
        context.job_bar.connect_button(self.train_button, self.start_training)
        context.project_state.project_changed.connect(self._load_settings)
        context.project_state.model_changed.connect(self._load_model_summary)
        context.navigator.changed.connect(self._refresh_stale_summary)
        for signal in (
            context.navigator.changed,
            context.job_bar.busy_changed,
            context.device_selector.combo_box.currentTextChanged,
            context.project_state.project_changed,
            self.recipe_field.changed,
            self.epochs_field.changed,
            self.folds_field.changed,
        ):
            signal.connect(lambda *_: self._update_estimates())
        self.results_button.setEnabled(False)

    def start_training(self) -> None:
        """Save the fields' values in the project, train its next model, and select that model."""
        context = self._context
        project = self._project_state.require_project()
        self.preset_selector.keep_selection()
        initial_model_path = get_field_path(self.start_from_field)
        project.update_settings(
            training=self._get_train_config(*self.preset_selector.get_encoder(), self.recipe_field.value),
            start_from=project.format_path(initial_model_path) if initial_model_path else None,
        )

        def start_job() -> None:
            context.navigator.show_page(PageName.TRAIN)
            self.results_button.setEnabled(False)
            self._figure_job_bar.discard_job()
            self._plotted_model_paths.clear()
            create_job = partial(train_model_job, project, context.device_selector.requested_device)
            context.job_bar.start(create_job, on_done=on_done, on_partials=self.curves.add_epochs)

        def on_done(model_path: Path) -> None:
            context.message_log.show_message(LogMessage(f"{model_path.name} is ready."))
            self.curves.hide()
            self._trained_model_path = model_path
            self._project_state.set_model_path(model_path)

        ensure_patient_ids(context, start_job)

    def _get_train_config(self, encoder: str | None, fine_tune: bool, recipe: str) -> TrainConfig:
        # The page has no field for the channel widths, so the project's are preserved.
        widths = None if encoder else self._project_state.require_project().settings.training.architecture.widths
        return TrainConfig.from_options(
            arch=self.arch_field.value or None,
            recipe=recipe,
            epochs=int(self.epochs_field.value) or None,
            widths=widths,
            encoder=encoder,
            fine_tune=fine_tune,
            seed=self.seed_field.value,
            sensitivity=round(self.sensitivity_field.value / 100, 4),
            folds=self.folds_field.value if self.folds_field.value > 1 else None,
        )

    def _update_estimates(self) -> None:
        """Estimate each preset's training time, if the page is visible and no job would distort the timing."""
        context, project = self._context, self._project_state.project
        self.estimate_job_bar.discard_job()
        if not project or not context.navigator.is_page_visible(self.name) or context.job_bar.is_busy:
            return
        configs = {
            preset: self._get_train_config(
                preset.encoder, preset.fine_tunes, DEFAULT_RECIPE.name if preset.fine_tunes else self.recipe_field.value
            )
            for preset in Preset
        }
        create_job = partial(estimate_training_job, project, configs, context.device_selector.requested_device)
        self.estimate_job_bar.start(create_job, on_done=self.preset_selector.show_estimates)

    def _load_settings(self) -> None:
        """Fill the fields from the project's settings."""
        project = self._project_state.require_project()
        config = project.settings.training
        is_chosen = config != TrainConfig() or bool(project.list_models() or project.settings.start_from)
        self.preset_selector.show_config(config, is_chosen)
        self.arch_field.value = config.architecture.arch or ""
        self.recipe_field.value = config.recipe
        self.epochs_field.value = config.epochs or 0
        self.folds_field.value = config.folds or 1
        self.seed_field.value = config.seed
        self.sensitivity_field.value = 100 * config.sensitivity
        start_from = project.settings.start_from
        self.start_from_field.line_edit.value = str(project.resolve_path(start_from)) if start_from else ""

    def _open_results(self) -> None:
        self._context.navigator.open_view(self.results_view)

    def _open_errors(self, label: str, prediction: str) -> None:
        def on_done(outcome: tuple[Dataset, pd.DataFrame]) -> None:
            dataset, errors = outcome
            errors = errors[(errors["label"] == label) & (errors["prediction"] == prediction)]
            state.check_unblinded(errors["slide"].unique())
            state.mark_predictions_shown(errors["slide"].unique())
            self._open_rows(dataset, {f"{label} predicted as {prediction}": errors.index.tolist()})

        state = self._project_state
        create_job = partial(find_test_errors_job, state.require_project(), state.require_model_path())
        self._error_job_bar.start(create_job, on_done=on_done)

    def _refresh_stale_summary(self) -> None:
        if self._is_summary_stale:
            self._load_model_summary()

    def _load_model_summary(self) -> None:
        self._summary_job_bar.discard_job()
        self.results_button.setEnabled(False)
        # The job imports scikit-learn, so it waits until the page is opened.
        self._is_summary_stale = self._context.navigator.current_page is not self.name
        if (model_path := self._project_state.model_path) and not self._is_summary_stale:
            on_done = partial(self._show_model_summary, model_path)
            self._summary_job_bar.start(partial(summarize_model_job, model_path), on_done=on_done)

    def _show_model_summary(self, model_path: Path, summary: "ModelSummary | None") -> None:
        """Fill the results view, open it for a model that has just been trained, and draw any missing figures."""
        context, project = self._context, self._project_state.project
        self.results_button.setEnabled(summary is not None)
        if not summary:
            context.navigator.close_view(self.results_view)
            return
        self.results_view.show_summary(summary)
        if model_path == self._trained_model_path and context.navigator.is_page_visible(self.name):
            self._open_results()
        self._trained_model_path = None
        if project and not summary.figures and model_path not in self._plotted_model_paths:
            self._plotted_model_paths.add(model_path)
            create_job = partial(plot_evaluation_job, project, model_path, context.device_selector.requested_device)
            self._figure_job_bar.start(create_job, on_done=lambda _: self._load_model_summary())
