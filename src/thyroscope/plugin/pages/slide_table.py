"""The Slides page's editable view of the project's cohort table."""

from functools import partial
from html import escape
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from qtpy.QtCore import QAbstractTableModel, QEvent, QModelIndex, QSize, Qt
from qtpy.QtGui import QFont, QKeyEvent, QPixmap
from qtpy.QtWidgets import QComboBox, QStyledItemDelegate, QStyleOptionViewItem, QTableView, QWidget

from thyroscope.classes import IGNORE, get_label_scale
from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_pixmap


class _Column(NamedTuple):
    title: str
    width: int
    tooltip: str


_SLIDE_KEY = "slide"
_STATUS_KEY = "status"
_READ_ONLY_KEYS = _SLIDE_KEY, _STATUS_KEY
_COLUMNS = {
    _SLIDE_KEY: _Column("Slide", 135, "Click to open."),
    "patient": _Column("Patient", 70, "A patient's slides are always in the same split."),
    "label": _Column("Label", 55, "The specimen's most severe finding."),
    _STATUS_KEY: _Column("Status", 100, ""),
    "specimen": _Column("Specimen", 80, "One aspiration of one nodule. If blank, the slide is a separate specimen."),
    "mpp": _Column("µm", 55, "The pixel size, if the file's is missing or wrong."),
    "fold": _Column("Fold", 50, "'test' excludes the patient from training, curation and review."),
}
"""The key of an editable column is its name in the cohort table."""
_COLUMN_KEYS = list(_COLUMNS)
_THUMBNAIL_SIZE = 36
_Role = Qt.ItemDataRole


class _SlideTableModel(QAbstractTableModel):
    def __init__(self, context: PanelContext, view: "SlideTable") -> None:
        super().__init__(view)
        self.slide_names: list[str] = []
        self._context = context
        self._project_state = context.project_state
        self._view = view
        self._current_slide_name: str | None = None

    def reload_rows(self) -> None:
        """Update the current slide, and reset the model if the project's list of slides has changed."""
        project = self._project_state.project
        self._current_slide_name = self._project_state.get_slide_name()
        slide_names = list(project.rows) if project else []
        if slide_names != self.slide_names:
            self.beginResetModel()
            self.slide_names = slide_names
            self.endResetModel()

    def rowCount(self, parent: object = None) -> int:
        return len(self.slide_names)

    def columnCount(self, parent: object = None) -> int:
        return len(_COLUMN_KEYS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> str | None:
        if orientation != Qt.Orientation.Horizontal:
            return None
        column = _COLUMNS[_COLUMN_KEYS[section]]
        if role == _Role.DisplayRole:
            return column.title
        return column.tooltip if role == _Role.ToolTipRole else None

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        flags = super().flags(index)
        return flags if _COLUMN_KEYS[index.column()] in _READ_ONLY_KEYS else flags | Qt.ItemFlag.ItemIsEditable

    def data(self, index: QModelIndex, role: int = _Role.DisplayRole) -> str | QPixmap | QFont | None:
        name = self.slide_names[index.row()]
        key = _COLUMN_KEYS[index.column()]
        status = self._project_state.slide_statuses.get(name)
        if role in (_Role.DisplayRole, _Role.EditRole):
            if key == _SLIDE_KEY:
                return PurePosixPath(name).name
            if key == _STATUS_KEY:
                return self._project_state.describe_slide_status(name)
            return self._project_state.require_project().rows.get(name, {}).get(key, "")
        if role == _Role.DecorationRole and key == _SLIDE_KEY and status and status.thumbnail is not None:
            return create_pixmap(status.thumbnail, _THUMBNAIL_SIZE)
        if role == _Role.ToolTipRole and key in _READ_ONLY_KEYS:
            return f"<p>{escape((status and status.error_message) or name)}</p>"
        if role == _Role.FontRole and name == self._current_slide_name:
            font = self._view.font()
            font.setBold(True)
            return font
        return None

    def setData(self, index: QModelIndex, value: Any, role: int = _Role.EditRole) -> bool:
        """Save `value` in the cell at `index`, and in every selected cell of the same column."""
        selected_rows = {cell.row() for cell in self._view.selectedIndexes() if cell.column() == index.column()}
        key = _COLUMN_KEYS[index.column()]
        changes = {self.slide_names[row]: {key: str(value).strip()} for row in {index.row(), *selected_rows}}
        self._context.message_log.catch_errors(partial(self._project_state.require_project().edit_rows, changes))()
        self._project_state.status_changed.emit()
        if key == "mpp" and self._current_slide_name in changes:
            self._context.loader.open_project_slide(self._current_slide_name)
        return True


class _LabelDelegate(QStyledItemDelegate):
    """Edits a label with a combo box of the project's categories."""

    def __init__(self, project_state: ProjectState, view: QWidget) -> None:
        super().__init__(view)
        self._project_state = project_state

    def createEditor(self, parent: QWidget | None, option: QStyleOptionViewItem, index: QModelIndex) -> QWidget:
        classes = self._project_state.require_project().settings.classes
        editor = QComboBox(parent)
        editor.setEditable(True)
        editor.setCompleter(None)
        editor.setMinimumWidth(90)
        editor.addItems(["", *get_label_scale(classes), IGNORE])
        return editor


class SlideTable(QTableView):
    def __init__(self, context: PanelContext) -> None:
        super().__init__()
        self._context = context
        self._table_model = _SlideTableModel(context, self)
        self.setModel(self._table_model)
        self.setItemDelegateForColumn(_COLUMN_KEYS.index("label"), _LabelDelegate(context.project_state, self))
        self.setIconSize(QSize(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setHorizontalScrollMode(QTableView.ScrollMode.ScrollPerPixel)
        self.setMinimumHeight(4 * _THUMBNAIL_SIZE)
        self.setStyleSheet("QHeaderView::section { padding: 2px; }")
        if row_header := self.verticalHeader():
            row_header.setDefaultSectionSize(_THUMBNAIL_SIZE + 4)
            row_header.hide()
        for index, column in enumerate(_COLUMNS.values()):
            self.setColumnWidth(index, column.width)
        self.clicked.connect(self._open_slide)
        self.activated.connect(self._open_slide)
        context.project_state.status_changed.connect(self._reload_rows)
        context.viewer_state.slide_changed.connect(self._scroll_to_current_slide)

    def event(self, event: QEvent | None) -> bool:
        # A character starts editing a cell, instead of triggering a shortcut.
        if isinstance(event, QKeyEvent) and event.type() == QEvent.Type.ShortcutOverride:
            is_editable = bool(self.currentIndex().flags() & Qt.ItemFlag.ItemIsEditable)
            has_control = bool(event.modifiers() & Qt.KeyboardModifier.ControlModifier)
            if is_editable and event.text().isalnum() and not has_control:
                event.accept()
                return True
        return super().event(event)

    def get_cell_index(self, row: int, column_key: str) -> QModelIndex:
        return self._table_model.index(row, _COLUMN_KEYS.index(column_key))

    def get_selected_slide_names(self) -> list[str]:
        rows = sorted({index.row() for index in self.selectedIndexes()})
        return [self._table_model.slide_names[row] for row in rows]

    def _reload_rows(self) -> None:
        self._table_model.reload_rows()
        if viewport := self.viewport():
            viewport.update()

    def _scroll_to_current_slide(self) -> None:
        slide_names = self._table_model.slide_names
        if (name := self._context.project_state.get_slide_name()) in slide_names:
            self.scrollTo(self.get_cell_index(slide_names.index(name), _SLIDE_KEY))

    def _open_slide(self, index: QModelIndex) -> None:
        if _COLUMN_KEYS[index.column()] in _READ_ONLY_KEYS:
            self._context.loader.open_project_slide(self._table_model.slide_names[index.row()])
