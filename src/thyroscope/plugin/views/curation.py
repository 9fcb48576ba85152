"""A gallery of the dataset's patches by class, in which the user drops, relabels or restores them."""

from collections.abc import Mapping, Sequence
from functools import partial

from qtpy.QtCore import QModelIndex
from qtpy.QtWidgets import QComboBox

from thyroscope.classes import IGNORE, KEEP
from thyroscope.datasets.dataset import Dataset
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_row
from thyroscope.plugin.widgets.gallery import Gallery
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.progress import LogMessage
from thyroscope.reading.frames import FrameImage
from thyroscope.workflows.project.label_editor import LabelEditor


class CurationView(DetailView):
    _label_editor: LabelEditor

    def __init__(self, context: PanelContext) -> None:
        super().__init__("Curate")
        self._context = context
        self._row_groups: list[Sequence[int]] = []
        """The dataset rows for each item of `group_combo_box`."""
        self._shows_labels = False
        self.group_combo_box = QComboBox()
        self.group_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.gallery = Gallery(context.message_log)
        self.class_buttons = ClassButtons(context.project_state, context.message_log, is_compact=True)
        self.restore_button = create_button("[K] Restore", "Keep the patch, with its original label.")
        self.whole_bag_button = create_button(
            "[W] Whole bag", "Apply each label to every patch in the selected patch's bag.", is_checkable=True
        )
        self.undo_button = create_button("Undo", "Ctrl+Z")
        self.header_layout.addWidget(self.group_combo_box, stretch=3)
        self.body_layout.addWidget(self.gallery, stretch=1)
        self.body_layout.addWidget(self.class_buttons)
        self.body_layout.addWidget(create_row(self.restore_button, self.whole_bag_button, self.undo_button))
        catch_errors = context.message_log.catch_errors
        for keys, button in (("K", self.restore_button), ("W", self.whole_bag_button), ("Ctrl+Z", self.undo_button)):
            add_shortcut(self, keys, button.click)
        add_shortcut(self, "Delete Backspace", catch_errors(partial(self._label_selection, IGNORE)))
        self.class_buttons.class_selected.connect(lambda name: catch_errors(partial(self._label_selection, name))())
        self.restore_button.clicked.connect(catch_errors(partial(self._label_selection, KEEP)))
        self.undo_button.clicked.connect(catch_errors(self._undo))
        self.group_combo_box.activated.connect(self._show_selected_group)
        self.gallery.doubleClicked.connect(self._show_on_slide)
        context.navigator.add_view(self)

    def open(self, dataset: Dataset, rows_by_title: Mapping[str, Sequence[int]] | None = None) -> None:
        """Display the first non-empty list of rows of `dataset`. By default, there is one list for each label."""
        self._label_editor = LabelEditor(self._context.project_state.require_project(), dataset)
        self._shows_labels = rows_by_title is not None
        rows_by_title = self._label_editor.group_rows() if rows_by_title is None else rows_by_title
        self._row_groups = list(rows_by_title.values())
        self.group_combo_box.clear()
        self.group_combo_box.addItems([f"{title} ({len(rows)})" for title, rows in rows_by_title.items()])
        self.group_combo_box.setCurrentIndex(next((index for index, rows in enumerate(self._row_groups) if rows), 0))
        self._context.navigator.open_view(self)
        self._show_selected_group()

    def _show_selected_group(self) -> None:
        dataset = self._label_editor.dataset
        tiling, labels = dataset.manifest.tiling, dataset.patches["label"].fillna("")
        self.gallery.show_images(
            self._row_groups[self.group_combo_box.currentIndex()],
            read_image=lambda row: FrameImage(dataset.read_pixels([row])[0], tiling.patch_um),
            get_caption=lambda row: self._label_editor.get_caption(row) or labels.iat[row] * self._shows_labels,
        )
        self.gallery.select_row(0)
        self.gallery.setFocus()

    def _label_selection(self, label: str) -> None:
        """Override the selected patches' labels with `label`, and select the next patch."""
        if rows := self.gallery.get_selected_keys():
            if self.whole_bag_button.isChecked():
                rows = self._label_editor.expand_to_bags(rows)
            trainable_rows = self._label_editor.exclude_test_rows(rows)
            if skipped_count := len(rows) - len(trainable_rows):
                text = (
                    f"Not labeled, because their patients are in the test set: {skipped_count} of {len(rows)} patches."
                )
                self._context.message_log.show_message(LogMessage(text, warning=True))
            if trainable_rows:
                self._label_editor.override_label(trainable_rows, label)
            self.gallery.select_row(max(index.row() for index in self.gallery.selectedIndexes()) + 1)

    def _undo(self) -> None:
        self._label_editor.undo()
        self.gallery.redraw()

    def _show_on_slide(self, index: QModelIndex) -> None:
        self._context.loader.open_project_slide(*self._label_editor.get_location(self.gallery.get_key(index)))
