"""The Slides page: open a project, a single slide or a saved result."""

from pathlib import Path

from magicgui.widgets import LineEdit
from qtpy.QtWidgets import QFileDialog

from thyroscope.classes import DEFAULT_CLASSES, parse_classes
from thyroscope.cohorts.aliases import Aliases, get_aliases_path, parse_alias_pairs
from thyroscope.cohorts.spreadsheet import TABLE_SUFFIXES
from thyroscope.errors import UsageError
from thyroscope.plugin.pages.slide_table import SlideTable
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import (
    create_button,
    create_form,
    create_label,
    create_mpp_field,
    create_row,
    format_file_filter,
)
from thyroscope.plugin.widgets.navigation import Page
from thyroscope.slides.formats.registry import SLIDE_SUFFIXES
from thyroscope.slides.slide import Slide


class SlidesPage(Page):
    def __init__(self, context: PanelContext) -> None:
        super().__init__(PageName.SLIDES)
        self._context = context
        self._project_state = context.project_state
        self._loader = context.loader
        self.open_project_button = create_button("Open folder of slides…", "Open the project there, or create one.")
        self.open_slide_button = create_button("Open one slide…")
        self.open_table_button = create_button("Open cohort table…", "Create a project from a copy of the table.")
        self.open_directory_button = create_button("Open DICOM or Zarr…", "Open a slide that is stored as a directory.")
        self.open_result_button = create_button("Open result…")
        self.remove_button = create_button(
            "Remove from project", "Remove the selected slides. Their files and annotations are not deleted."
        )
        self.table = SlideTable(context)
        self.slide_label = create_label()
        self.classes_field = LineEdit(label="Classes", value=",".join(DEFAULT_CLASSES), tooltip="Least severe first.")
        self.aliases_field = LineEdit(label="Aliases", tooltip="Map your class and column names to Thyroscope's.")
        self.aliases_field.native.setPlaceholderText("PTC=VI; File name=slide")
        self.mpp_field = create_mpp_field(
            label="Pixel size", unset_text="unknown", tooltip="Override the current slide's recorded pixel size."
        )
        self.mpp_field.native.setKeyboardTracking(False)  # Each change reopens the slide.
        self.set_widgets(
            [create_row(self.open_project_button, self.open_slide_button), self.table, self.slide_label],
            advanced=[
                create_form(self.classes_field, self.aliases_field, self.mpp_field),
                create_row(self.open_table_button, self.open_directory_button),
                create_row(self.open_result_button, self.remove_button),
            ],
            expanding=self.table,
        )
        for signal, callback in (
            (self.open_project_button.clicked, self._browse_for_project),
            (self.open_table_button.clicked, self._browse_for_table),
            (self.open_slide_button.clicked, self._browse_for_slide_file),
            (self.open_directory_button.clicked, self._browse_for_slide_directory),
            (self.open_result_button.clicked, self._browse_for_result),
            (self.remove_button.clicked, self._remove_selected_slides),
            (self.classes_field.native.editingFinished, self._save_classes_and_aliases),
            (self.aliases_field.native.editingFinished, self._save_classes_and_aliases),
            (self.mpp_field.changed, lambda: context.loader.set_pixel_size(self.mpp_field.value or None)),
            (context.project_state.project_changed, self._load_settings),
            (context.viewer_state.slide_changed, self._show_slide_info),
        ):
            signal.connect(context.message_log.catch_errors(callback))
        self._show_slide_info()

    def open_project(self, source: str) -> None:
        """Open the project for `source`, which is empty if the file dialog was canceled."""
        if self._context.job_bar.is_busy:
            raise UsageError("A job is running. Wait for it, or cancel it, before opening another project.")
        if source:
            aliases = parse_alias_pairs(self.aliases_field.value.split(";"))
            self._loader.open_project(Path(source), classes=self.classes_field.value, aliases=aliases)

    def _browse_for_project(self) -> None:
        self.open_project(QFileDialog.getExistingDirectory(self, "Open a folder of slides, or a project"))

    def _browse_for_table(self) -> None:
        file_filter = format_file_filter("Tables", TABLE_SUFFIXES)
        self.open_project(QFileDialog.getOpenFileName(self, "Open a cohort table", "", file_filter)[0])

    def _browse_for_slide_file(self) -> None:
        slide = self._context.viewer_state.slide
        start_directory = str(slide.path.parent) if slide else ""
        file_filter = format_file_filter("Slides", SLIDE_SUFFIXES)
        if filename := QFileDialog.getOpenFileName(self, "Open a slide", start_directory, file_filter)[0]:
            self._loader.open_slide(Path(filename))

    def _browse_for_slide_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Open a DICOM or OME-Zarr directory"):
            self._loader.open_slide(Path(directory))

    def _browse_for_result(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Open a result directory"):
            self._loader.open_slide(None, result_path=Path(directory))

    def _remove_selected_slides(self) -> None:
        state = self._project_state
        state.require_project().remove_slides(self.table.get_selected_slide_names())
        state.set_annotation_store(state.annotation_store if state.get_slide_name() else None)

    def _save_classes_and_aliases(self) -> None:
        """Validate both fields and, if they differ from the open project's, save them and reopen the project."""
        classes = parse_classes(self.classes_field.value)
        aliases = Aliases({}).apply_changes(parse_alias_pairs(self.aliases_field.value.split(";")), classes)
        project = self._project_state.project
        if project and (classes, aliases.targets) != (project.settings.classes, project.load_aliases().targets):
            aliases.save(get_aliases_path(project.table_path))
            project.update_settings(classes=classes)
            self._loader.open_project(project.directory)

    def _load_settings(self) -> None:
        project = self._project_state.require_project()
        self.classes_field.value = ",".join(project.settings.classes)
        self.aliases_field.value = "; ".join(map("=".join, project.load_aliases().targets.items()))

    def _show_slide_info(self) -> None:
        slide = self._context.viewer_state.slide
        self.slide_label.setText(_describe_slide(slide) if slide else "No slide is open.")
        self.mpp_field.enabled = slide is not None
        with self.mpp_field.changed.blocked():
            self.mpp_field.value = min((slide and slide.mpp) or 0, self.mpp_field.max)


def _describe_slide(slide: Slide) -> str:
    """Return a line such as "a.svs, 8000 × 6000 px, 0.25 µm"."""
    height, width = slide.shape
    phrases = [
        slide.path.name,
        f"{slide.region_count} scan regions" if slide.region_count > 1 else f"{height} × {width} px",
        f"{slide.mpp:.3g} µm" if slide.mpp else "no pixel size",
    ]
    if slide.planes > 1:
        phrases.append(f"{slide.planes} focal planes")
    return ", ".join(phrases)
