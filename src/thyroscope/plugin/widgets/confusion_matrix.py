"""A confusion matrix whose cells of errors can be clicked."""

from collections.abc import Sequence

from qtpy.QtCore import Qt, Signal  # type: ignore[attr-defined]
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QHeaderView, QSizePolicy, QTableWidget, QTableWidgetItem

_CORRECT_COLOR, _ERROR_COLOR = "#0072b2", "#d55e00"
_MIN_ALPHA, _MAX_ALPHA = 0.15, 0.8


class ConfusionMatrix(QTableWidget):
    errors_selected = Signal(str, str)
    """The label and the prediction of a clicked cell."""

    def __init__(self) -> None:
        super().__init__()
        self._classes: Sequence[str] = ()
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.setSelectionMode(QTableWidget.SelectionMode.NoSelection)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.setStyleSheet("QTableView { font-size: 11px; } QHeaderView::section { padding: 2px; font-size: 11px; }")
        for header in (self.horizontalHeader(), self.verticalHeader()):
            assert header is not None
            header.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
            header.setMinimumSectionSize(16)
        self.cellClicked.connect(self._on_cell_clicked)

    def show_counts(self, classes: Sequence[str], counts: Sequence[Sequence[int]]) -> None:
        """Display `counts`, which has a row for each label and a column for each prediction."""
        self._classes = classes
        self.setRowCount(len(classes))
        self.setColumnCount(len(classes))
        self.setVerticalHeaderLabels([f"Label {name}" for name in classes])
        self.setHorizontalHeaderLabels([f"as {name}" for name in classes])
        for row, values in enumerate(counts):
            for column, count in enumerate(values):
                item = QTableWidgetItem(f"{count:,}")
                item.setTextAlignment(Qt.AlignmentFlag.AlignCenter)
                color = QColor(_CORRECT_COLOR if row == column else _ERROR_COLOR)
                color.setAlphaF(count and _MIN_ALPHA + (_MAX_ALPHA - _MIN_ALPHA) * count / sum(values))
                item.setBackground(color)
                item.setToolTip("Click to see these errors." if count and row != column else "")
                self.setItem(row, column, item)

    def _on_cell_clicked(self, row: int, column: int) -> None:
        if row != column and (item := self.item(row, column)) and item.text() != "0":
            self.errors_selected.emit(self._classes[row], self._classes[column])
