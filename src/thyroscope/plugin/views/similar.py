"""What resembles a finding: known examples of other patients, or cell groups to label in bulk."""

from functools import partial
from pathlib import Path

from qtpy.QtCore import QModelIndex
from qtpy.QtWidgets import QComboBox

from thyroscope.classes import format_patch_label
from thyroscope.errors import UsageError
from thyroscope.plugin.layers.camera import show_frame
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_caption, create_column, create_row
from thyroscope.plugin.widgets.gallery import Gallery
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.progress import LogMessage
from thyroscope.reading.assessment import format_measurements, get_finding_title
from thyroscope.workflows.project.cases import Case
from thyroscope.workflows.project.similar_groups import (
    GroupLabel,
    Hits,
    label_groups_job,
    search_examples_job,
    search_groups_job,
)

_KNOWN, _SLIDE, _PROJECT = _SCOPES = "Known examples", "More on this slide", "More in the project"
_THUMBNAIL_SIZE = 160


class SimilarView(DetailView):
    def __init__(self, context: PanelContext) -> None:
        super().__init__("Similar")
        self._context = context
        self._query: tuple[Case, int] | None = None
        self.hits: Hits | None = None
        self._labels: dict[tuple[str, int], str | None] = {}
        self._undo_stack: list[list[GroupLabel]] = []
        self.scope_combo_box = QComboBox()
        self.scope_combo_box.addItems(_SCOPES)
        self.query_label = create_caption()
        self.gallery = Gallery(context.message_log, _THUMBNAIL_SIZE, caption_line_count=2)
        self.hit_label = create_caption()
        self.class_buttons = ClassButtons(context.project_state, context.message_log, is_compact=True)
        self.select_all_button = create_button("Select all")
        self.undo_button = create_button("Undo", "Ctrl+Z")
        self._label_controls = create_column(self.class_buttons, create_row(self.select_all_button, self.undo_button))
        self._search_job_bar = JobBar(context.message_log, poll_interval_ms=20)
        self.header_layout.addWidget(self.scope_combo_box)
        for widget in (self.query_label, self._search_job_bar, self.gallery, self.hit_label, self._label_controls):
            self.body_layout.addWidget(widget, stretch=int(widget is self.gallery))
        catch_errors = context.message_log.catch_errors
        self.scope_combo_box.activated.connect(catch_errors(self._search))
        self.gallery.clicked.connect(self._describe_hit)
        self.gallery.doubleClicked.connect(self._show_on_slide)
        self.select_all_button.clicked.connect(self.gallery.selectAll)
        self.class_buttons.class_selected.connect(lambda name: catch_errors(partial(self._label_selection, name))())
        self.undo_button.clicked.connect(catch_errors(self._undo))
        add_shortcut(self._label_controls, "Ctrl+Z", self.undo_button.click)
        for signal in (context.project_state.model_changed, context.project_state.blinding_changed):
            signal.connect(partial(context.navigator.close_view, self))
        context.navigator.add_view(self)

    def open(self) -> None:
        """Search for what resembles the selected finding."""
        state = self._context.reading_state
        case, row = self._query = state.require_case(), state.require_selection()
        self._labels, self._undo_stack = {}, []
        self.title_label.setText(f"Like {get_finding_title(case.reading.get_row(row)).lower()}")
        self.query_label.setText(_join_measurements(format_measurements(case.reading, row)))
        self._context.navigator.open_view(self)
        self._search()

    def _search(self) -> None:
        assert self._query
        state, scope = self._context.project_state, self.scope_combo_box.currentText()
        self._show_hits(None)
        self._label_controls.setVisible(scope != _KNOWN)
        if scope == _KNOWN:
            device = self._context.device_selector.requested_device
            create_job = partial(search_examples_job, *self._query, state.model_path, device)
        else:
            rows = state.project.rows if state.project else {}
            # A hit's resemblance would reveal the prediction for a blinded slide.
            names = [name for name in rows if not state.is_blinded(name)] if scope == _PROJECT else None
            create_job = partial(search_groups_job, *self._query, state.model_path, names)
        self._search_job_bar.start(create_job, on_done=self._show_hits)

    def _show_hits(self, hits: Hits | None) -> None:
        self.hits = hits
        count = len(hits.table) if hits else 0
        self.hit_label.setText("" if not hits else "Click an image for its measurements." if count else "No matches.")
        if hits:
            self.gallery.show_images(range(count), read_image=hits.read_image, get_caption=self._get_caption)
            self.gallery.setFocus()
        else:
            self.gallery.clear_images()

    def _get_caption(self, index: int) -> str:
        assert self.hits
        row, measurements = self.hits.get_row(index), self.hits.format_measurements(index)
        title = row["title"]
        if "group" not in row:
            title = title.replace(row["label"], format_patch_label(row["label"]), 1)
        elif label := self._labels.get((self._find_slide_name(index) or "", row["group"])):
            title = f"→ {label}: {title}"
        details = [f"{measurements['Nuclei']} nuclei"] if "Nuclei" in measurements else []
        return f"{title}\n{', '.join(filter(None, [*details, measurements.get('Nuclear area')]))}"

    def _describe_hit(self, index: QModelIndex) -> None:
        if self.hits:
            similarity = {"Similarity": f"{self.hits.get_row(index.row())['similarity']:.2f}"}
            self.hit_label.setText(_join_measurements(similarity | self.hits.format_measurements(index.row())))

    def _find_slide_name(self, index: int) -> str | None:
        project = self._context.project_state.project
        return project.find_slide_name(Path(self.hits.get_row(index)["slide"])) if project and self.hits else None

    def _show_on_slide(self, index: QModelIndex) -> None:
        if not self.hits or "group" not in self.hits.table:
            return
        state, frame = self._context.viewer_state, self.hits.get_frame(index.row())

        def move_view() -> None:
            show_frame(state.viewer, state.transform, frame, state.transform.get_mpp(frame.region))

        if name := self._find_slide_name(index.row()):
            self._context.loader.open_project_slide(name, on_opened=move_view)
        else:
            move_view()

    def _label_selection(self, label: str) -> None:
        if not (self.hits and (indices := self.gallery.get_selected_keys())):
            raise UsageError("Select the groups to label first: click them with Ctrl held, or press Select all.")
        labels = []
        for index in indices:
            if not (name := self._find_slide_name(index)):
                raise UsageError("Labels are stored in a project. Open the slide's folder as a project to label it.")
            labels.append(GroupLabel(name, self.hits.get_row(index)["group"], self.hits.get_frame(index), label))
        self._apply_labels(labels, is_undo=False)

    def _undo(self) -> None:
        if self._undo_stack:
            self._apply_labels(self._undo_stack[-1], is_undo=True)

    def _apply_labels(self, labels: list[GroupLabel], *, is_undo: bool) -> None:
        context, state = self._context, self._context.project_state
        if context.job_bar.is_busy:
            raise UsageError("A job is running. Wait for it, or cancel it.")

        def on_done(previous: list[GroupLabel]) -> None:
            self._undo_stack = self._undo_stack[:-1] if is_undo else [*self._undo_stack, previous]
            changed = {item[:2] for item in previous}
            self._labels |= {item[:2]: item.label for item in labels if item[:2] in changed}
            self.gallery.redraw()
            context.reading_state.reload_requested.emit()
            if previous:
                context.message_log.show_message(LogMessage(f"Labels changed: {len(previous)}."))

        create_job = partial(label_groups_job, state.require_project(), state.model_path, labels)
        context.job_bar.start(create_job, on_done=on_done)


def _join_measurements(measurements: dict[str, str]) -> str:
    return " · ".join(f"{title} {value}".replace(" ", "\N{NO-BREAK SPACE}") for title, value in measurements.items())
