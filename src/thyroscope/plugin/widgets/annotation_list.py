"""A table of the current slide's annotations, with their classes, areas, nucleus counts and notes."""

from collections.abc import Sequence
from typing import Any

import shapely
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QAbstractItemView, QTableView

from thyroscope.plugin.layers.camera import show_frame
from thyroscope.plugin.state.annotator import Annotator
from thyroscope.plugin.state.project import ProjectState
from thyroscope.reading.frames import Frame
from thyroscope.slides.annotations.annotation import Annotation

_COLUMN_WIDTHS = {"Class": 112, "Area": 82, "Nuclei": 52, "Note": 80}
CLASS_COLUMN, AREA_COLUMN, NUCLEI_COLUMN, NOTE_COLUMN = range(len(_COLUMN_WIDTHS))
_ROW_HEIGHT = 22
_Role = Qt.ItemDataRole


class _AnnotationModel(QAbstractTableModel):
    """Measures only the rows that are displayed."""

    def __init__(self, project_state: ProjectState, annotator: Annotator, view: QTableView) -> None:
        super().__init__(view)
        self.annotations: Sequence[Annotation] = ()
        self._project_state = project_state
        self._annotator = annotator
        self._colors: dict[str | None, QColor] = {}
        self._nucleus_counts: dict[int, int] = {}

    def reload_rows(self) -> None:
        store = self._project_state.annotation_store
        self.beginResetModel()
        self.annotations = store.annotations if store else ()
        self._colors = {label: QColor(*color) for label, color in store.get_label_colors().items()} if store else {}
        self._nucleus_counts = {}
        self.endResetModel()

    def rowCount(self, parent: object = None) -> int:
        return len(self.annotations)

    def columnCount(self, parent: object = None) -> int:
        return len(_COLUMN_WIDTHS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> str | None:
        is_title = orientation == Qt.Orientation.Horizontal and role == _Role.DisplayRole
        return list(_COLUMN_WIDTHS)[section] if is_title else None

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        flags = super().flags(index)
        return flags | Qt.ItemFlag.ItemIsEditable if index.column() == NOTE_COLUMN else flags

    def data(self, index: QModelIndex, role: int = _Role.DisplayRole) -> Any:
        annotation, column = self.annotations[index.row()], index.column()
        if role == _Role.DecorationRole and column == CLASS_COLUMN:
            return self._colors.get(annotation.label)
        if role == _Role.TextAlignmentRole and column in (AREA_COLUMN, NUCLEI_COLUMN):
            return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        if role not in (_Role.DisplayRole, _Role.EditRole):
            return None
        if column == CLASS_COLUMN:
            return ", ".join(filter(None, [annotation.label, *annotation.tags])) or "No class"
        if column == NOTE_COLUMN:
            return annotation.note
        if not annotation.geometry.area:
            return ""
        return self._format_area(annotation) if column == AREA_COLUMN else self._format_nucleus_count(index.row())

    def setData(self, index: QModelIndex, value: Any, role: int = _Role.EditRole) -> bool:
        annotation, note = self.annotations[index.row()], str(value).strip()
        if note != annotation.note:
            self._annotator.apply_edit(lambda store: self._annotator.selection.select(store.set_note(annotation, note)))
        return True

    def get_mpp(self, annotation: Annotation) -> float | None:
        return self._project_state.require_annotation_store().slide.get_region(annotation.region or 0).mpp

    def _format_area(self, annotation: Annotation) -> str:
        if not (mpp := self.get_mpp(annotation)):
            return f"{annotation.geometry.area:,.0f} px²"
        area_um2 = annotation.geometry.area * mpp**2
        return f"{area_um2:,.0f} µm²" if area_um2 < 100_000 else f"{area_um2 / 1e6:,.2f} mm²"

    def _format_nucleus_count(self, row: int) -> str:
        if not (overlay := self._project_state.viewer_state.cell_overlay):
            return ""
        if row not in self._nucleus_counts:
            annotation = self.annotations[row]
            self._nucleus_counts[row] = overlay.index.count_nuclei(annotation.region or 0, annotation.geometry)
        return f"{self._nucleus_counts[row]:,}"


class AnnotationList(QTableView):
    """A click selects an annotation and moves the view to it. A double click edits its note."""

    def __init__(self, project_state: ProjectState, annotator: Annotator) -> None:
        super().__init__()
        self._viewer_state = project_state.viewer_state
        self._selection = annotator.selection
        self._model = _AnnotationModel(project_state, annotator, self)
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setEditTriggers(QAbstractItemView.EditTrigger.EditKeyPressed)
        self.setStyleSheet("QHeaderView::section { padding: 2px; }")
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setMinimumHeight(4 * _ROW_HEIGHT)
        self.setToolTip("Double-click a row to write a note. Nuclei are counted once cells are detected.")
        if (row_header := self.verticalHeader()) and (column_header := self.horizontalHeader()):
            row_header.setDefaultSectionSize(_ROW_HEIGHT)
            row_header.hide()
            column_header.setStretchLastSection(True)
        for column, width in enumerate(_COLUMN_WIDTHS.values()):
            self.setColumnWidth(column, width)
        self.clicked.connect(self._show_annotation)
        self.doubleClicked.connect(lambda index: self.edit(index.siblingAtColumn(NOTE_COLUMN)))
        project_state.annotations_changed.connect(self._reload_rows)
        self._viewer_state.cells_changed.connect(self._reload_rows)
        self._selection.changed.connect(self._show_selection)

    def _reload_rows(self) -> None:
        self._model.reload_rows()
        self._show_selection()

    def _show_selection(self) -> None:
        selected = self._selection.annotation
        rows = (row for row, annotation in enumerate(self._model.annotations) if annotation is selected)
        row = next(rows, None) if selected else None
        if row is None:
            self.clearSelection()
        elif not self.selectedIndexes() or self.currentIndex().row() != row:
            self.selectRow(row)

    def _show_annotation(self, index: QModelIndex) -> None:
        annotation = self._model.annotations[index.row()]
        self._selection.select(annotation)
        left, top, right, bottom = shapely.bounds(annotation.geometry)
        frame = Frame(annotation.region or 0, annotation.plane, top, left, bottom, right)
        show_frame(self._viewer_state.viewer, self._viewer_state.transform, frame, self._model.get_mpp(annotation))
