"""Load projects and slides in the background, followed by the current slide's annotations, cells and result."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QInputDialog, QVBoxLayout, QWidget

from thyroscope.classes import DEFAULT_CLASSES
from thyroscope.errors import FileError
from thyroscope.geometry import Location
from thyroscope.plugin.layers.camera import zoom_to_location
from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.widgets.factory import MAX_MPP
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.results.cell_result import CellResult
from thyroscope.results.result import Result
from thyroscope.slides.slide import Slide
from thyroscope.workflows.preferences import add_recent_project
from thyroscope.workflows.project.annotation_store import AnnotationStore, open_annotation_store_job
from thyroscope.workflows.project.cell_jobs import load_saved_cells_job
from thyroscope.workflows.project.panel_jobs import load_project_job, open_slide_job
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.readings import find_results_job
from thyroscope.workflows.project.slide_status import collect_slide_status_job, load_saved_result_job
from thyroscope.workflows.view import Viewable

type Callback = Callable[[], object]


class Loader(QWidget):
    """Opens projects and slides, and displays the progress of doing so."""

    def __init__(self, project_state: ProjectState, message_log: MessageLog) -> None:
        super().__init__()
        self._project_state = project_state
        self._viewer_state = project_state.viewer_state
        self._message_log = message_log
        self._pending_slide_name: str | None = None
        self.job_bar = JobBar(message_log)
        self._status_job_bar = JobBar(message_log, hidden_parent=self)
        self._result_list_job_bar = JobBar(message_log, hidden_parent=self)
        self._annotation_job_bar = JobBar(message_log, hidden_parent=self)
        self._result_job_bar = JobBar(message_log, hidden_parent=self)
        self._cells_job_bar = JobBar(message_log, hidden_parent=self)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.job_bar)
        self._viewer_state.slide_changed.connect(message_log.catch_errors(self._on_slide_changed))
        project_state.model_changed.connect(self._on_model_changed)
        project_state.blinding_changed.connect(self._load_saved_result)

    def open_project(
        self,
        source: Path,
        *,
        classes: str = ",".join(DEFAULT_CLASSES),
        aliases: Mapping[str, str] | None = None,
        on_opened: Callback | None = None,
    ) -> None:
        """Open or create a project, and open the slide that it last displayed.

        Args:
            source: A directory of slides, a cohort table, or a project's directory.
            classes: The comma-separated classes of a new project.
            aliases: The class and column aliases of a new project.
            on_opened: Called once the project is set. If a slide is open after that call, it stays open.
        """

        def on_done(project: Project) -> None:
            self._project_state.set_project(project)
            add_recent_project(project.directory)
            self._status_job_bar.start(
                partial(collect_slide_status_job, project), on_partials=self._project_state.add_slide_statuses
            )
            if on_opened:
                on_opened()
            if self._project_state.get_slide_name():
                self._on_slide_changed()
            elif project.rows and not (on_opened and self._viewer_state.slide):
                last_name = project.settings.slide
                self.open_project_slide(
                    last_name if last_name and last_name in project.rows else next(iter(project.rows))
                )

        self.job_bar.start(partial(load_project_job, source, classes, aliases), on_done=on_done)

    def open_adjacent_slide(self, offset: int) -> None:
        """Open the slide `offset` rows from the loading or else the current slide, so that key presses add up."""
        pending_name = self._pending_slide_name if self.job_bar.is_busy else None
        start_name = pending_name or self._project_state.get_slide_name()
        if name := self._project_state.get_adjacent_slide_name(start_name, offset):
            self.open_project_slide(name)

    def open_project_slide(
        self, name: str, location: Location | None = None, on_opened: Callback | None = None
    ) -> None:
        """Open the project's slide `name`, unless it is already open, zoom to `location`, and call `on_opened`."""

        def zoom() -> None:
            if location:
                zoom_to_location(self._viewer_state.viewer, self._viewer_state.transform, location)
            if on_opened:
                on_opened()

        project = self._project_state.require_project()
        record = project.get_record(name)
        slide = self._viewer_state.slide
        if slide and name == self._project_state.get_slide_name() and slide.stated_mpp == record.mpp:
            self.job_bar.discard_job()
            zoom()
        else:
            self.open_slide(record.path, mpp=record.mpp, on_opened=zoom)
            self._pending_slide_name = name

    def open_slide(
        self,
        slide_path: Path | None,
        *,
        result_path: Path | None = None,
        mpp: float | None = None,
        on_opened: Callback | None = None,
    ) -> None:
        """Open a slide, a result with its slide, or both. `mpp` overrides the slide's pixel size, in µm."""

        def on_done(viewable: Viewable) -> None:
            self._viewer_state.open_slide(viewable)
            if on_opened:
                on_opened()

        self._pending_slide_name = None
        self.job_bar.start(partial(open_slide_job, slide_path, result_path, mpp), on_done=on_done)

    def set_pixel_size(self, mpp: float | None, on_opened: Callback | None = None) -> None:
        """Reopen the current slide at `mpp` µm per pixel, and save that value if the slide is in the project."""
        if name := self._project_state.get_slide_name():
            self._project_state.require_project().edit_rows({name: {"mpp": f"{mpp:g}" if mpp else ""}})
        self.open_slide(self._viewer_state.require_slide().path, mpp=mpp, on_opened=on_opened)

    def prompt_for_pixel_size(self, on_opened: Callback) -> None:
        """Show a dialog, and pass the value that the user enters to `set_pixel_size`."""
        dialog = QInputDialog(self)
        dialog.setWindowTitle("Pixel size")
        dialog.setLabelText(
            "This step needs the slide's pixel size, which the file does not record.\n"
            "Enter it in µm per pixel, as reported by the scanner or camera software."
        )
        dialog.setInputMode(QInputDialog.InputMode.DoubleInput)
        dialog.setDoubleDecimals(4)
        dialog.setDoubleRange(0, MAX_MPP)

        def on_accepted() -> None:
            if mpp := dialog.doubleValue():
                self.set_pixel_size(mpp, on_opened)

        dialog.accepted.connect(self._message_log.catch_errors(on_accepted))
        dialog.finished.connect(dialog.deleteLater)
        dialog.open()

    def _on_slide_changed(self) -> None:
        project = self._project_state.project
        slide = self._viewer_state.slide
        name = self._project_state.get_slide_name()
        self._annotation_job_bar.discard_job()
        self._cells_job_bar.discard_job()
        self._project_state.set_annotation_store(None)
        self._load_saved_result()
        if project and slide and name:
            # A read-only project can still be viewed.
            with suppress(FileError):
                project.update_settings(slide=name)
            # Deferred, because parsing thousands of annotations holds the GIL and would delay the slide's first frame.
            self._viewer_state.defer(partial(self._load_annotations, project, name, slide))
            create_job = partial(load_saved_cells_job, project, slide)
            self._cells_job_bar.start(create_job, on_done=partial(self._show_saved_cells, slide))

    def _show_saved_cells(self, slide: Slide, detection: CellResult | None) -> None:
        if detection and not self._viewer_state.detection:
            self._viewer_state.show_detection(slide, detection)

    def _load_annotations(self, project: Project, name: str, slide: Slide) -> None:
        def on_partials(stores: list[AnnotationStore]) -> None:
            self._project_state.set_annotation_store(stores[0])

        if project is self._project_state.project and slide is self._viewer_state.slide:
            create_job = partial(open_annotation_store_job, project, name, slide)
            self._annotation_job_bar.start(create_job, on_partials=on_partials)

    def _on_model_changed(self) -> None:
        state = self._project_state
        self._result_list_job_bar.discard_job()
        if state.project and state.model_path:
            create_job = partial(find_results_job, state.project, state.model_path)
            self._result_list_job_bar.start(create_job, on_done=state.add_predicted_paths)
        # Keep a finished result from outside the project: the user may be selecting its model for Grad-CAM.
        if state.get_slide_name() or not self._viewer_state.finished_result:
            self._viewer_state.clear_result()
        self._load_saved_result()

    def _load_saved_result(self) -> None:
        state = self._project_state
        slide = self._viewer_state.slide
        self._result_job_bar.discard_job()
        if state.project and state.model_path and slide and state.get_slide_name():
            create_job = partial(load_saved_result_job, state.project, state.model_path, slide)
            self._result_job_bar.start(create_job, on_done=partial(self._show_saved_result, slide))

    def _show_saved_result(self, slide: Slide, result: Result | None) -> None:
        if result and not self._viewer_state.result_overlay and not self._project_state.is_current_slide_blinded():
            self._viewer_state.show_result(slide, result)
