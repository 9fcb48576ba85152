"""A second slide, shown beside the current one at the same magnification."""

from functools import partial
from pathlib import Path

from napari.components import ViewerModel
from napari.qt import QtViewer
from qtpy.QtCore import Qt
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QComboBox, QFileDialog, QHBoxLayout, QVBoxLayout, QWidget

from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import format_file_filter
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.slides.formats.registry import SLIDE_SUFFIXES
from thyroscope.workflows.project.panel_jobs import open_slide_job
from thyroscope.workflows.view import Viewable


class ComparisonPane(QWidget):
    """It shows no predictions, so it cannot unblind a specimen."""

    def __init__(self, context: PanelContext) -> None:
        super().__init__()
        self._context = context
        self._main_state = context.viewer_state
        self.viewer_state = ViewerState(ViewerModel())
        self.slide_combo_box = QComboBox()
        self.slide_combo_box.setPlaceholderText("Select a slide")
        self.slide_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.slide_combo_box.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.open_button = IconButton("folder_open_outline", "Compare with another file")
        self.link_button = IconButton("link_variant", "Keep the same magnification", is_checkable=True)
        self.link_button.setChecked(True)
        self.qt_viewer: QtViewer | None = None
        self._job_bar = JobBar(context.message_log, hidden_parent=self)
        self._is_syncing = False
        header = QHBoxLayout()
        header.addWidget(self.slide_combo_box, stretch=1)
        header.addWidget(self.open_button)
        header.addWidget(self.link_button)
        self._layout = QVBoxLayout(self)
        self._layout.setContentsMargins(4, 0, 0, 0)
        self._layout.addLayout(header)
        self._layout.addStretch()
        catch_errors = context.message_log.catch_errors
        self.slide_combo_box.activated.connect(catch_errors(self._open_selected_slide))
        self.open_button.clicked.connect(self._browse_for_slide)
        self.link_button.clicked.connect(self._follow_main_view)
        self._main_state.camera.view_changed.connect(self._follow_main_view)
        self.viewer_state.camera.view_changed.connect(self._lead_main_view)
        context.project_state.project_changed.connect(self._list_slides)

    def showEvent(self, event: QShowEvent | None) -> None:
        self._list_slides()
        super().showEvent(event)

    def _list_slides(self) -> None:
        project, selected = self._context.project_state.project, self.slide_combo_box.currentData()
        self.slide_combo_box.clear()
        for name in project.rows if project else ():
            self.slide_combo_box.addItem(Path(name).name, name)
        self.slide_combo_box.setCurrentIndex(self.slide_combo_box.findData(selected))

    def _open_selected_slide(self) -> None:
        record = self._context.project_state.require_project().get_record(self.slide_combo_box.currentData())
        self._job_bar.start(partial(open_slide_job, record.path, None, record.mpp), on_done=self._show_slide)

    def _browse_for_slide(self) -> None:
        file_filter = format_file_filter("Slides", SLIDE_SUFFIXES)
        if filename := QFileDialog.getOpenFileName(self, "Compare with a slide", "", file_filter)[0]:
            self.slide_combo_box.setCurrentIndex(-1)
            self._job_bar.start(partial(open_slide_job, Path(filename), None, None), on_done=self._show_slide)

    def _show_slide(self, viewable: Viewable) -> None:
        self.slide_combo_box.setPlaceholderText(viewable.slide.path.name)
        if not self.qt_viewer:
            self.qt_viewer = QtViewer(self.viewer_state.viewer)
            self._layout.addWidget(self.qt_viewer, stretch=1)
        # Deferred until the canvas has its size, to which the slide is fitted.
        self._main_state.defer(partial(self._fit_slide, viewable))

    def _fit_slide(self, viewable: Viewable) -> None:
        self._is_syncing = True
        self.viewer_state.viewer.theme = self._main_state.viewer.theme
        self.viewer_state.open_slide(viewable)
        self._is_syncing = False
        self._follow_main_view()

    def _follow_main_view(self) -> None:
        self._copy_magnification(self._main_state, self.viewer_state)

    def _lead_main_view(self) -> None:
        self._copy_magnification(self.viewer_state, self._main_state)

    def _copy_magnification(self, source: ViewerState, target: ViewerState) -> None:
        magnification = source.camera.get_magnification()
        if self._is_syncing or not (magnification and self.link_button.isChecked() and self.isVisible()):
            return
        self._is_syncing = True
        target.camera.set_magnification(magnification)
        self._is_syncing = False
