"""The Review page: correct the model's most uncertain predictions, retrain, and analyze the project."""

from collections.abc import Callable
from functools import partial

import pandas as pd

from thyroscope.datasets.dataset import Dataset
from thyroscope.defaults import DEFAULT_REVIEW_COUNT
from thyroscope.plugin.pages.cohort_tools import CohortTools
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.views.embedding_map import RowOpener
from thyroscope.plugin.views.patients import ensure_patient_ids
from thyroscope.plugin.views.review_queue import ReviewQueueView
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button, create_label, create_row, create_separator
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import Page
from thyroscope.workflows.project.panel_jobs import build_review_queue_job, prepare_retraining_job


class ReviewPage(Page):
    def __init__(self, context: PanelContext, start_training: Callable[[], None], open_rows: RowOpener) -> None:
        super().__init__(PageName.REVIEW)
        self._context = context
        self.start_button = create_button("Start review")
        self.retrain_button = create_button("Retrain")
        self.queue_view = ReviewQueueView(context)
        self.cohort_tools = CohortTools(context, open_rows)
        self._preparation_job_bar = JobBar(context.message_log, hidden_parent=self)
        hint_label = create_label(
            f"Label up to {DEFAULT_REVIEW_COUNT} fields of cells that the model is least sure of. Test patients are "
            "excluded, so Retrain can compare metrics before and after. Previous models are kept."
        )
        self.set_widgets(
            [hint_label, create_row(self.start_button, self.retrain_button), create_separator(), self.cohort_tools]
        )
        context.job_bar.connect_button(self.start_button, self._start_review)
        context.job_bar.connect_button(self.retrain_button, start_training)
        context.job_bar.busy_changed.connect(lambda _: self._preparation_job_bar.discard_job())

    def _start_review(self) -> None:
        context = self._context
        project, model_path = context.project_state.require_project(), context.project_state.require_model_path()
        device = context.device_selector.requested_device

        def on_done(outcome: tuple[Dataset, pd.DataFrame]) -> None:
            self.queue_view.open(*outcome)
            self._preparation_job_bar.start(partial(prepare_retraining_job, model_path, *outcome, device))

        create_job = partial(build_review_queue_job, project, model_path, device)
        ensure_patient_ids(context, lambda: context.job_bar.start(create_job, on_done=on_done))
