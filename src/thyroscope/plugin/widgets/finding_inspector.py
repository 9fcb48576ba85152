"""The selected finding's class and measurements, with the controls that mark and correct it."""

from functools import partial

from qtpy.QtWidgets import QGridLayout, QHBoxLayout, QVBoxLayout, QWidget

from thyroscope.classes import format_patch_label
from thyroscope.nuclei.measurement_formats import GROUP_FORMATS
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_caption, create_label
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.tag_button import TagButton
from thyroscope.reading.assessment import describe_prediction, format_measurements, get_finding_title

_HINT = "Click a cell group on the slide or in the gallery, or step through them with the arrow keys."


class FindingInspector(QWidget):
    def __init__(self, context: PanelContext) -> None:
        super().__init__()
        self._context = context
        self._state = state = context.reading_state
        self.title_label = create_label()
        self.title_label.setStyleSheet("font-weight: bold;")
        self.prediction_label = create_label()
        self.mark_buttons = {
            "is_counted": IconButton("check_circle_outline", "Counts toward adequacy", "A", is_checkable=True),
            "is_flagged": IconButton("flag_outline", "Flag", "F", is_checkable=True),
            "is_pinned": IconButton("pin_outline", "Pin for the report", "P", is_checkable=True),
        }
        self.similar_button = IconButton("image_search_outline", "Known examples, and more like this", "S")
        self.tag_button = TagButton(context, "Tag a finding, such as grooves")
        self.class_buttons = ClassButtons(context.project_state, context.message_log, is_compact=True)
        self.class_buttons.setToolTip("Label this group for retraining. The same key again removes the label.")
        self.measurement_labels = [create_caption() for _ in GROUP_FORMATS]
        self._build_layout()
        catch_errors = context.message_log.catch_errors
        for name, button in self.mark_buttons.items():
            button.clicked.connect(catch_errors(partial(state.toggle_mark, name)))
            button.clicked.connect(self._show_finding)
            add_shortcut(self, button.key, catch_errors(partial(state.toggle_mark, name)))
        add_shortcut(self, self.similar_button.key, self.similar_button.click)
        add_shortcut(self, "Ctrl+Z", catch_errors(state.undo_label))
        self.class_buttons.class_selected.connect(lambda name: catch_errors(partial(state.label_selection, name))())
        self.tag_button.tag_selected.connect(lambda tag: catch_errors(partial(self._add_tag, tag))())
        state.selection_changed.connect(self._show_finding)
        state.marks_changed.connect(self._show_finding)
        self._show_finding()

    def _add_tag(self, tag: str) -> None:
        """Save the finding's outline as an annotation with `tag`."""
        reading, row = self._state.require_case().reading, self._state.require_selection()
        store, frame = self._context.project_state.require_annotation_store(), reading.get_frame(row)
        store.add_annotation(None, frame.region, frame.plane, reading.get_row(row)["geometry"], tag=tag)
        self._context.project_state.set_annotation_store(store)

    def _show_finding(self) -> None:
        reading, row = self._state.reading, self._state.selected_row
        finding = reading.get_row(row) if reading and row is not None else None
        self.title_label.setText(get_finding_title(finding) if finding else "No group selected")
        lines = [describe_prediction(finding)] if finding else [_HINT]
        if finding and finding["reader_label"]:
            lines.append(f"Your label: {format_patch_label(finding['reader_label'])}")
        self.prediction_label.setText("\n".join(filter(None, lines)))
        self.prediction_label.setVisible(bool(self.prediction_label.text()))
        for name, button in self.mark_buttons.items():
            button.setEnabled(finding is not None)
            button.setChecked(bool(finding and finding[name]))
        self.tag_button.setEnabled(finding is not None)
        self.similar_button.setEnabled(bool(finding and reading and reading.result))
        measurements = format_measurements(reading, row) if reading and row is not None else {}
        texts = (f"{title}: {value}" for title, value in measurements.items())
        for measurement_label in self.measurement_labels:
            measurement_label.setText(next(texts, ""))
            measurement_label.setVisible(bool(measurement_label.text()))

    def _build_layout(self) -> None:
        header = QHBoxLayout()
        header.setSpacing(2)
        header.addWidget(self.title_label, stretch=1)
        for button in (*self.mark_buttons.values(), self.tag_button, self.similar_button):
            header.addWidget(button)
        grid = QGridLayout()
        grid.setSpacing(0)
        for index, label in enumerate(self.measurement_labels):
            grid.addWidget(label, *divmod(index, 2))
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        layout.addLayout(header)
        layout.addWidget(self.prediction_label)
        layout.addLayout(grid)
        layout.addWidget(self.class_buttons)
