"""A virtual grid of a slide's findings, with a band of rows for each section."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, QRect, QRectF, QSize, Qt
from qtpy.QtGui import QColor, QPainter, QPalette, QPen, QResizeEvent
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QStyledItemDelegate, QStyleOptionViewItem, QTableView
from superqt.fonticon import icon

from thyroscope.arrays import Pixels
from thyroscope.classes import format_patch_label
from thyroscope.errors import UnreadablePixelsError
from thyroscope.plugin.state.reading import ReadingState
from thyroscope.plugin.widgets.icons import ACCENT_COLOR, ERROR_COLOR, SUCCESS_COLOR, WARNING_COLOR, get_glyph
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.plugin.widgets.painting import draw_scale_bar
from thyroscope.plugin.widgets.thumbnails import ThumbnailCache
from thyroscope.reading.assessment import describe_prediction, format_count, get_finding_title
from thyroscope.reading.findings import FindingKind, get_frame
from thyroscope.reading.frames import Frame, read_frame
from thyroscope.reading.selection import Section
from thyroscope.reading.slide_reading import SlideReading

DEFAULT_TILE_SIZE = 154
_PADDING = 5
_LINE_HEIGHT = 14
_HEADER_WIDTH = 104
_BADGE_SIZE = 18
# The icon and color of each mark, by column.
_BADGES = {
    "is_seen": ("eye_check", SUCCESS_COLOR),
    "is_flagged": ("flag", ERROR_COLOR),
    "is_pinned": ("pin", ACCENT_COLOR),
    "is_added_to_count": ("plus_circle_outline", WARNING_COLOR),
    "is_removed_from_count": ("minus_circle_outline", WARNING_COLOR),
}
_NO_FINDING = -1


class _FindingModel(QAbstractTableModel):
    """`grid` holds the row in `SlideReading.findings` of each cell, or `_NO_FINDING` after the end of a section."""

    def __init__(self, view: "FindingTable") -> None:
        super().__init__(view)
        self._view = view
        self.grid = np.zeros((0, 1), int)
        self.line_sections: list[Section] = []

    def arrange(self, sections: Sequence[Section], column_count: int) -> None:
        self.beginResetModel()
        blocks = [
            np.pad(section.rows, (0, -len(section.rows) % column_count), constant_values=_NO_FINDING)
            for section in sections
        ]
        self.grid = np.concatenate([np.zeros(0, int), *blocks]).reshape(-1, column_count)
        self.line_sections = [
            section for section, block in zip(sections, blocks, strict=True) for _ in range(len(block) // column_count)
        ]
        self.endResetModel()

    def get_finding_row(self, index: QModelIndex) -> int | None:
        row = int(self.grid[index.row(), index.column()]) if index.isValid() else _NO_FINDING
        return None if row == _NO_FINDING else row

    def rowCount(self, parent: object = None) -> int:
        return len(self.grid)

    def columnCount(self, parent: object = None) -> int:
        return int(self.grid.shape[1])

    def flags(self, index: QModelIndex) -> Qt.ItemFlag:
        return Qt.ItemFlag.NoItemFlags if self.get_finding_row(index) is None else super().flags(index)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        row, reading = self.get_finding_row(index), self._view.reading
        is_text = role in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.ToolTipRole)
        return "\n".join(_format_caption(reading.get_row(row))) if is_text and reading and row is not None else None


class _SectionHeader(QHeaderView):
    """Shows each line's section, with a stripe of its color."""

    def __init__(self, model: _FindingModel) -> None:
        super().__init__(Qt.Orientation.Vertical)
        self._model = model
        self.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)

    def sizeHint(self) -> QSize:
        return QSize(_HEADER_WIDTH, 0)

    def paintSection(self, painter: QPainter | None, rect: QRect, index: int) -> None:
        if painter and index < len(self._model.line_sections):
            section = self._model.line_sections[index]
            painter.fillRect(QRect(rect.right() - 5, rect.top(), 5, rect.height()), QColor(section.color))
            font = self.font()
            font.setPixelSize(12)
            font.setBold(True)
            painter.setFont(font)
            painter.setPen(self.palette().color(QPalette.ColorRole.WindowText))
            # The title stays in view while its line is partly scrolled out.
            area = rect.intersected(self.rect()).adjusted(4, _PADDING, -9, 0)
            painter.drawText(area, Qt.TextFlag.TextWordWrap, f"{section.title}\n({len(section.rows):,})")


class _TileDelegate(QStyledItemDelegate):
    def __init__(self, view: "FindingTable") -> None:
        super().__init__(view)
        self._view = view
        self._badge_icons = {name: icon(get_glyph(glyph), color="white") for name, (glyph, _) in _BADGES.items()}

    def paint(self, painter: QPainter | None, option: QStyleOptionViewItem, index: QModelIndex) -> None:
        view = self._view
        row, reading = view.get_finding_row(index), view.reading
        if painter is None or reading is None or row is None:
            return
        finding = reading.get_row(row)
        finding["is_added_to_count"] = finding["is_counted"] > finding["is_counted_by_detector"]
        finding["is_removed_from_count"] = finding["is_counted"] < finding["is_counted_by_detector"]
        size = view.tile_size
        image = QRect(option.rect.left() + _PADDING, option.rect.top() + _PADDING, size, size)
        painter.save()
        if thumbnail := view.thumbnails.request(row):
            painter.drawPixmap(image, thumbnail)
            frame = _get_tile_frame(reading, get_frame(finding))
            if mpp := reading.regions[frame.region].mpp:
                draw_scale_bar(painter, QRectF(image), frame.width * mpp)
        else:
            painter.fillRect(image, QColor(128, 128, 128, 60))
        badge = QRect(image.right() - _BADGE_SIZE + 1, image.top(), _BADGE_SIZE, _BADGE_SIZE)
        for name, (_, color) in _BADGES.items():
            if finding[name]:
                painter.fillRect(badge, QColor(color))
                self._badge_icons[name].paint(painter, badge.adjusted(1, 1, -1, -1))
                badge.translate(-_BADGE_SIZE, 0)
        font = view.font()
        font.setPixelSize(11)
        painter.setPen(view.palette().color(QPalette.ColorRole.Text))
        for line, text in enumerate(_format_caption(finding)):
            font.setBold(line == 0)
            painter.setFont(font)
            elided = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, size)
            painter.drawText(image.left(), image.bottom() + (line + 1) * _LINE_HEIGHT, elided)
        if row == view.reading_state.selected_row:
            # A frame around the tile leaves the colors of the image unchanged.
            painter.setPen(QPen(QColor(ACCENT_COLOR), 3))
            painter.drawRect(image.adjusted(-3, -3, 2, 2 * _LINE_HEIGHT + 4))
        painter.restore()


class FindingTable(QTableView):
    """Only the visible tiles are read and painted. A click or an arrow key selects a finding and moves the slide."""

    def __init__(self, reading_state: ReadingState, message_log: MessageLog) -> None:
        super().__init__()
        self.reading_state = reading_state
        self.reading: SlideReading | None = None
        self.tile_size = DEFAULT_TILE_SIZE
        self.sections: Sequence[Section] = []
        self.thumbnails = ThumbnailCache(self, message_log)
        self._model = _FindingModel(self)
        self._header = _SectionHeader(self._model)
        self.setModel(self._model)
        self.setVerticalHeader(self._header)
        self.setItemDelegate(_TileDelegate(self))
        self.setShowGrid(False)
        self.setSelectionMode(QAbstractItemView.SelectionMode.NoSelection)
        self.setTabKeyNavigation(False)
        self.setAutoScroll(False)
        self.setVerticalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        if header := self.horizontalHeader():
            header.hide()
        reading_state.selection_changed.connect(self._show_selection)
        reading_state.marks_changed.connect(self.thumbnails.repaint_view)

    def get_finding_row(self, index: QModelIndex) -> int | None:
        return self._model.get_finding_row(index)

    def find_index(self, row: int | None) -> QModelIndex:
        """Return the cell of the finding at `row`, which is invalid if the table does not list it."""
        cells = [] if row is None else np.argwhere(self._model.grid == row).tolist()
        return self._model.index(cells[0][0], cells[0][1]) if cells else QModelIndex()

    def show_sections(self, reading: SlideReading | None, sections: Sequence[Section]) -> None:
        self.sections = sections
        if reading is not self.reading:
            self.reading = reading
            self._reset_thumbnails()
        self.scrollToTop()
        self._arrange()

    def set_tile_size(self, size: int) -> None:
        self.tile_size = size
        self._reset_thumbnails()
        self._arrange()

    def step_selection(self, offset: int) -> None:
        """Select the finding `offset` positions after the selected one, or the first if that is not listed."""
        rows = self._model.grid[self._model.grid != _NO_FINDING]
        if len(rows):
            positions = np.flatnonzero(rows == self.reading_state.selected_row)
            position = np.clip(positions[0] + offset, 0, len(rows) - 1) if len(positions) else 0
            self.reading_state.select_finding(int(rows[position]), moves_view=True)

    def step_line(self, offset: int) -> None:
        """Select the nearest finding `offset` lines below the selected one."""
        index = self.find_index(self.reading_state.selected_row)
        if not index.isValid():
            self.step_selection(0)
        elif 0 <= index.row() + offset < len(self._model.grid):
            line = self._model.grid[index.row() + offset, : index.column() + 1]
            self.reading_state.select_finding(int(line[line != _NO_FINDING][-1]), moves_view=True)

    def currentChanged(self, current: QModelIndex, previous: QModelIndex) -> None:
        """Do nothing. Qt sets a current cell when the table gets the focus, which must not move the slide."""

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        super().resizeEvent(event)
        if self._count_columns() != self._model.columnCount():
            self._arrange()

    def _count_columns(self) -> int:
        viewport = self.viewport()
        return max(1, (viewport.width() if viewport else 0) // (self.tile_size + 2 * _PADDING))

    def _arrange(self) -> None:
        self._header.setDefaultSectionSize(self.tile_size + 2 * (_PADDING + _LINE_HEIGHT) + 3)
        if header := self.horizontalHeader():
            header.setDefaultSectionSize(self.tile_size + 2 * _PADDING)
        self._model.arrange(self.sections, self._count_columns())
        self.updateGeometries()
        self._show_selection()

    def _reset_thumbnails(self) -> None:
        size = round(self.tile_size * self.devicePixelRatio())
        self.thumbnails.reset(partial(_read_tile, self.reading, size) if self.reading else None, size)

    def _show_selection(self) -> None:
        if (index := self.find_index(self.reading_state.selected_row)).isValid():
            self.scrollTo(index)
        self.thumbnails.repaint_view()


def _get_tile_frame(reading: SlideReading, frame: Frame) -> Frame:
    return frame.add_surroundings(reading.regions[frame.region].mpp)


def _read_tile(reading: SlideReading, size: int, row: int) -> Pixels:
    frame = _get_tile_frame(reading, reading.get_frame(row))
    try:
        return read_frame(reading.regions[frame.region], frame, size).pixels
    except UnreadablePixelsError:
        return np.zeros((size, size, 3), np.uint8)


def _format_caption(finding: dict[str, Any]) -> tuple[str, str]:
    """Return two lines, such as "VI Malignant, 97%" and "84 nuclei · Group 12"."""
    title = get_finding_title(finding)
    label = finding["reader_label"] and f"✎ {format_patch_label(finding['reader_label'])}"
    is_unreliable = finding["kind"] == FindingKind.GROUP and not finding["is_reliable"]
    prediction = (
        f"Nearest: {format_patch_label(finding['label'])}"
        if is_unreliable
        else describe_prediction(finding | {"focus": ""})
    )
    heading = label or prediction
    parts = [format_count(finding["nucleus_count"], "nucleus", "nuclei")] if finding["nucleus_count"] else []
    if heading:
        parts.append(f"{finding['focus']} focus" if finding["focus"] else title)
    return heading or title, " · ".join(parts)
