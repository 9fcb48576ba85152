"""The Annotate page's buttons that import annotation files and export GeoJSON."""

from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QHBoxLayout, QWidget

from thyroscope.errors import UsageError
from thyroscope.plugin.state.annotator import Annotator
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button, format_file_filter
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.annotations.files import ANNOTATION_SUFFIXES
from thyroscope.slides.slide import Slide
from thyroscope.workflows.project.panel_jobs import export_annotations_job
from thyroscope.workflows.view import load_annotations_job


class AnnotationFileButtons(QWidget):
    def __init__(self, context: PanelContext, annotator: Annotator) -> None:
        super().__init__()
        self._context = context
        self._viewer_state = context.viewer_state
        self._job_bar = context.loader.job_bar
        self._annotator = annotator
        self.import_button = create_button("Import…", "QuPath GeoJSON, or ImageScope, HALO or ASAP XML.")
        self.export_button = create_button("Export…", "As GeoJSON for QuPath.")
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.import_button)
        layout.addWidget(self.export_button)
        self._job_bar.connect_button(self.import_button, self._import_annotations)
        self._job_bar.connect_button(self.export_button, self._export_annotations)

    def _import_annotations(self) -> None:
        slide = self._viewer_state.require_slide()
        file_filter = format_file_filter("Annotations", ANNOTATION_SUFFIXES)
        filenames, _ = QFileDialog.getOpenFileNames(self, "Import annotations", str(slide.path.parent), file_filter)
        if paths := [Path(filename) for filename in filenames]:
            on_done = partial(self._add_annotations, slide, paths[0].stem)
            self._job_bar.start(partial(load_annotations_job, paths, slide), on_done=on_done)

    def _add_annotations(self, slide: Slide, layer_name: str, annotations: list[Annotation]) -> None:
        """Add `annotations` to the project or, if `slide` is outside it, to new Shapes and Points layers."""
        if (store := self._context.project_state.annotation_store) and store.slide is slide:
            self._annotator.apply_edit(lambda store: store.import_annotations(annotations))
        else:
            self._viewer_state.show_annotations(slide, layer_name, annotations)

    def _export_annotations(self) -> None:
        default_path = self._viewer_state.require_slide().path.with_suffix(".geojson")
        store = self._context.project_state.annotation_store
        annotations = [*(store.prepare_export() if store else []), *self._viewer_state.collect_annotations()]
        if not annotations:
            raise UsageError("There are no annotations to export. Import or draw some first.")
        # The job confirms any overwrite instead of the dialog, because it writes a file for each scan region.
        options = QFileDialog.Option.DontConfirmOverwrite
        filename, _ = QFileDialog.getSaveFileName(
            self, "Export annotations", str(default_path), "GeoJSON (*.geojson)", options=options
        )
        if filename:
            output_path = Path(filename if filename.lower().endswith((".geojson", ".json")) else f"{filename}.geojson")
            self._job_bar.start_with_overwrite_prompt(
                partial(export_annotations_job, annotations, output_path),
                on_done=self._context.message_log.show_message,
            )
