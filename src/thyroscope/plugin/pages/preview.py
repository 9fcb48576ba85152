"""The Tile page's preview of the tissue threshold on the current slide."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QCheckBox, QVBoxLayout, QWidget

from thyroscope.plugin.layers.preview_overlay import PREVIEW_LEGEND
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_label
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.legend import create_swatch_legend
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.workflows.project.cell_jobs import preview_tiling_job

_DEBOUNCE_MS = 150


class ThresholdPreview(QWidget):
    """While active and enabled, displays the patches that the settings from `get_tiling` keep and drop."""

    def __init__(self, context: PanelContext, get_tiling: Callable[[], TilingConfig]) -> None:
        super().__init__()
        self._context = context
        self._viewer_state = context.viewer_state
        self._get_tiling = get_tiling
        self._is_active = False
        self.enabled_checkbox = QCheckBox("Preview on the slide")
        self.enabled_checkbox.setChecked(True)
        self.status_label = create_label()
        self._job_bar = JobBar(context.message_log, hidden_parent=self)
        self._debounce_timer = QTimer(self)
        self._debounce_timer.setSingleShot(True)
        self._debounce_timer.timeout.connect(self._update_preview)
        self.enabled_checkbox.toggled.connect(self.schedule_update)
        context.viewer_state.slide_changed.connect(self.schedule_update)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (self.enabled_checkbox, create_swatch_legend(PREVIEW_LEGEND), self.status_label):
            layout.addWidget(widget)

    def set_active(self, is_active: bool) -> None:
        if is_active != self._is_active:
            self._is_active = is_active
            self._update_preview()

    def schedule_update(self) -> None:
        """Cancel the running preview, and restart it once the settings stop changing."""
        self._job_bar.discard_job()
        self._debounce_timer.start(_DEBOUNCE_MS)

    def _update_preview(self) -> None:
        slide = self._viewer_state.slide
        self.status_label.setText("" if slide else "Open a slide to preview the threshold.")
        if slide and self._is_active and self.enabled_checkbox.isChecked():
            self.status_label.setText("Scanning the slide…")
            project_state = self._context.project_state
            create_job = partial(
                preview_tiling_job,
                slide,
                self._get_tiling(),
                project_state.project if project_state.get_slide_name() else None,
                device=self._context.device_selector.requested_device,
                get_view_center=partial(self._viewer_state.camera.get_view_center, slide),
            )
            self._job_bar.start(
                create_job,
                on_done=self._on_preview_done,
                on_partials=partial(self._viewer_state.update_preview, slide),
            )
        else:
            self._job_bar.discard_job()
            self._viewer_state.clear_preview()

    def _on_preview_done(self, summary: str) -> None:
        self.status_label.setText(summary)
        self._viewer_state.outline_preview_bags()
