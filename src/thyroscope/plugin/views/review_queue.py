"""A view that steps through the review queue, in which the user confirms or corrects each predicted label."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from qtpy.QtCore import QRectF, Qt
from qtpy.QtGui import QPainter, QPainterPath
from qtpy.QtWidgets import QLabel

from thyroscope.classes import format_patch_label
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.label_overrides import SKIPPED
from thyroscope.plugin.layers.sketches import SELECTION_COLOR
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_label, create_pixmap, create_row
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.plugin.widgets.painting import draw_outline, draw_scale_bar
from thyroscope.progress import LogMessage
from thyroscope.reading.frames import FrameImage
from thyroscope.workflows.project.label_editor import SURROUNDINGS_SCALE, LabelEditor

_IMAGE_SIZE = 356


class ReviewQueueView(DetailView):
    _label_editor: LabelEditor
    queue: pd.DataFrame
    """The patches to review, indexed by dataset row."""

    def __init__(self, context: PanelContext) -> None:
        super().__init__("Review")
        self._context = context
        self.queue_position = 0
        self.patch_image = QLabel()
        self.patch_image.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.patch_image.setFixedHeight(_IMAGE_SIZE)
        self._image_job_bar = JobBar(context.message_log, hidden_parent=self, poll_interval_ms=20)
        self.prediction_label = create_label()
        self.class_buttons = ClassButtons(context.project_state, context.message_log, is_compact=True)
        self.confirm_button = create_button("[↵] Confirm")
        self.skip_button = create_button("[S] Skip")
        self.locate_button = create_button("[F] Slide", "Show this patch on its slide.")
        self.undo_button = create_button("Undo", "Ctrl+Z")
        button_row = create_row(self.confirm_button, self.skip_button, self.locate_button, self.undo_button)
        for widget in (self.patch_image, self.prediction_label, self.class_buttons, button_row):
            self.body_layout.addWidget(widget)
        self.body_layout.addStretch()
        catch_errors = context.message_log.catch_errors
        for keys, button, callback in (
            ("Return Enter", self.confirm_button, self._confirm_prediction),
            ("S", self.skip_button, partial(self._label_patch, SKIPPED)),
            ("F", self.locate_button, self._show_on_slide),
            ("Ctrl+Z", self.undo_button, self._undo),
        ):
            add_shortcut(self, keys, button.click)
            button.clicked.connect(catch_errors(callback))
        self.class_buttons.class_selected.connect(lambda name: catch_errors(partial(self._label_patch, name))())
        context.navigator.add_view(self)

    def open(self, dataset: Dataset, queue: pd.DataFrame) -> None:
        """Display the first patch of `queue`, whose index holds rows of `dataset`."""
        self._label_editor = LabelEditor(self._context.project_state.require_project(), dataset)
        self.queue = queue
        self._show_patch(0)
        self._context.navigator.open_view(self)

    @property
    def _dataset_row(self) -> int:
        return int(self.queue.index[self.queue_position])

    def _confirm_prediction(self) -> None:
        self._label_patch(self.queue["label"].iloc[self.queue_position])

    def _label_patch(self, label: str) -> None:
        """Override the current patch's label with `label`, and advance the queue."""
        self._label_editor.override_label([self._dataset_row], label)
        if self.queue_position + 1 < len(self.queue):
            self._show_patch(self.queue_position + 1)
        else:
            self._context.navigator.show_page(PageName.REVIEW)
            self._context.message_log.show_message(LogMessage("Review complete. Press Retrain."))

    def _undo(self) -> None:
        if self._label_editor.undo():
            self._show_patch(self.queue_position - 1)

    def _show_on_slide(self) -> None:
        self._context.loader.open_project_slide(*self._label_editor.get_location(self._dataset_row))

    def _show_patch(self, position: int) -> None:
        self.queue_position = position
        patch = self.queue.iloc[position]
        self._context.project_state.mark_predictions_shown([patch["slide"]])
        self.title_label.setText(f"{position + 1} of {len(self.queue)}: {Path(patch['slide']).name}")
        self.prediction_label.setText(
            f"Suggested for the square: {format_patch_label(patch['label'])}, {1 - patch['uncertainty']:.0%}"
        )
        # The stored patch is shown until its surroundings have been read from the slide.
        pixels = self._label_editor.dataset.read_pixels([self._dataset_row])[0]
        margin = round(len(pixels) * (SURROUNDINGS_SCALE - 1) / 2)
        padded = np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)), constant_values=128)
        self._show_image(FrameImage(padded, None))
        create_job = partial(self._label_editor.read_surroundings_job, self._dataset_row, _IMAGE_SIZE)
        self._image_job_bar.start(create_job, on_done=self._show_image)

    def _show_image(self, image: FrameImage) -> None:
        pixmap = create_pixmap(image.pixels, _IMAGE_SIZE)
        margin = _IMAGE_SIZE * (1 - 1 / SURROUNDINGS_SCALE) / 2
        square = QPainterPath()
        square.addRect(QRectF(pixmap.rect()).adjusted(margin, margin, -margin, -margin))
        painter = QPainter(pixmap)
        draw_outline(painter, square, SELECTION_COLOR, 1)
        if image.width_um:
            draw_scale_bar(painter, QRectF(pixmap.rect()), image.width_um)
        painter.end()
        self.patch_image.setPixmap(pixmap)
