"""The window of the project's embedding map. A lasso opens its patches in the panel's gallery, for relabeling."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QCheckBox, QComboBox, QFileDialog, QLabel, QVBoxLayout, QWidget

from thyroscope.datasets.dataset import Dataset
from thyroscope.embeddings.embedding_map import MISSING_COLOR, EmbeddingMap
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button, create_caption, create_label, create_row
from thyroscope.plugin.widgets.map_canvas import MapCanvas
from thyroscope.workflows.project.cohort_jobs import save_project_map_job

type RowOpener = Callable[[Dataset, Mapping[str, Sequence[int]]], None]

_WINDOW_SIZE = 720, 700
_MAX_LEGEND_ENTRIES = 20


class EmbeddingMapWindow(QWidget):
    """`open_rows` displays titled lists of a dataset's rows."""

    _dataset: Dataset
    embedding_map: EmbeddingMap

    def __init__(self, context: PanelContext, open_rows: RowOpener) -> None:
        super().__init__(context.navigator, Qt.WindowType.Window)
        self._context = context
        self._open_rows = open_rows
        self.setWindowTitle("Embedding map")
        self.resize(*_WINDOW_SIZE)
        self.color_combo_box = QComboBox()
        self.color_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.mosaic_check_box = QCheckBox("Thumbnails")
        self.errors_button = create_button("")
        self.save_button = create_button("Save…", "Save the points as CSV, and the figures as SVG.")
        self.canvas = MapCanvas()
        self.legend_label = create_label()
        self.legend_label.setTextFormat(Qt.TextFormat.RichText)
        self.summary_label = create_caption()
        controls = self.color_combo_box, self.mosaic_check_box, self.errors_button, self.save_button
        layout = QVBoxLayout(self)
        layout.addWidget(create_row(QLabel("Color by"), *controls, stretched=self.mosaic_check_box))
        layout.addWidget(self.canvas, stretch=1)
        layout.addWidget(self.legend_label)
        layout.addWidget(self.summary_label)
        catch_errors = context.message_log.catch_errors
        self.color_combo_box.activated.connect(self._draw_map)
        self.mosaic_check_box.clicked.connect(self._draw_map)
        self.errors_button.clicked.connect(catch_errors(self._open_label_errors))
        self.save_button.clicked.connect(catch_errors(self._save_map))
        self.canvas.rows_selected.connect(lambda rows: catch_errors(partial(self._open_selection, rows))())
        state = context.project_state
        for signal in (state.project_changed, state.model_changed, state.blinding_changed):
            signal.connect(self._close_window)

    def open(self, dataset: Dataset, embedding_map: EmbeddingMap) -> None:
        self._dataset, self.embedding_map = dataset, embedding_map
        self.color_combo_box.clear()
        for column in embedding_map.color_columns:
            self.color_combo_box.addItem("Class" if column == "label" else column.capitalize(), column)
        error_count = len(embedding_map.label_errors)
        self.errors_button.setText(f"Likely label errors ({error_count:,})" if error_count else "Likely label errors")
        self.errors_button.setEnabled(error_count > 0)
        self.errors_button.setToolTip(
            "Labels that cross-validation contradicts. Train with Folds above 1 to find them."
        )
        self.summary_label.setText(f"Drag around points to open them for relabeling. {embedding_map.format_summary()}")
        self._draw_map()
        self.show()
        self.raise_()

    def _close_window(self) -> None:
        self.hide()

    def _draw_map(self) -> None:
        column = self.color_combo_box.currentData()
        colors = self.embedding_map.get_colors(column, self._context.viewer_state.custom_colors)
        values = self.embedding_map.table[column]
        point_colors = values.map(colors).fillna(MISSING_COLOR).tolist()
        self.canvas.show_map(self.embedding_map, point_colors, self.mosaic_check_box.isChecked())
        entries = [*colors.items(), *([("none", MISSING_COLOR)] if values.isna().any() else [])]
        swatches = (f'<span style="color: {color}">●</span>&nbsp;{escape(name)}' for name, color in entries)
        self.legend_label.setText(" &nbsp; ".join(swatches) if len(colors) <= _MAX_LEGEND_ENTRIES else "")

    def _open_selection(self, rows: list[int]) -> None:
        if rows:
            self._open_rows(self._dataset, {"In the lasso": self.embedding_map.table.index[rows].tolist()})

    def _open_label_errors(self) -> None:
        errors = self.embedding_map.label_errors
        pairs = errors.groupby(errors["label"] + ", likely " + errors["prediction"], sort=False)
        rows_by_title = {str(title): rows.index.tolist() for title, rows in pairs}
        self._open_rows(self._dataset, {"All, likeliest first": errors.index.tolist()} | rows_by_title)

    def _save_map(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "Save the map in"):
            create_job = partial(save_project_map_job, self.embedding_map, Path(directory))
            self._context.job_bar.start_with_overwrite_prompt(
                create_job, on_done=self._context.message_log.show_message
            )
