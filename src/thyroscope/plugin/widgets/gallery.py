"""A grid of patch thumbnails. Only the visible patches are read, in the background."""

from collections.abc import Callable, Sequence

from qtpy.QtCore import QAbstractListModel, QMargins, QModelIndex, QRectF, QSize, Qt
from qtpy.QtGui import QColor, QIcon, QPainter, QPixmap
from qtpy.QtWidgets import QListView

from thyroscope.arrays import Pixels
from thyroscope.plugin.widgets.factory import create_icon
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.plugin.widgets.painting import draw_scale_bar
from thyroscope.plugin.widgets.thumbnails import ThumbnailCache
from thyroscope.reading.frames import FrameImage

_FETCH_ROW_COUNT = 300
_LINE_HEIGHT = 18


class _PatchListModel(QAbstractListModel):
    """A row for each of `keys`. Rows are exposed in chunks as the user scrolls."""

    def __init__(self, gallery: "Gallery", keys: Sequence[int], get_caption: Callable[[int], str]) -> None:
        super().__init__(gallery)
        self.keys = keys
        self._gallery = gallery
        self._get_caption = get_caption
        self._row_count = min(len(keys), _FETCH_ROW_COUNT)

    def rowCount(self, parent: object = None) -> int:
        return self._row_count

    def canFetchMore(self, parent: QModelIndex) -> bool:
        return self._row_count < len(self.keys)

    def fetchMore(self, parent: QModelIndex) -> None:
        row_count = min(len(self.keys), self._row_count + _FETCH_ROW_COUNT)
        self.beginInsertRows(QModelIndex(), self._row_count, row_count - 1)
        self._row_count = row_count
        self.endInsertRows()

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> str | QIcon | QSize | None:
        if role == Qt.ItemDataRole.DecorationRole:
            return self._gallery.request_icon(self.keys[index.row()])
        if role == Qt.ItemDataRole.SizeHintRole:
            return self._gallery.gridSize().shrunkBy(QMargins(1, 1, 1, 1))
        if role == Qt.ItemDataRole.DisplayRole:
            return self._get_caption(self.keys[index.row()]) or " "
        return None


class Gallery(QListView):
    """Displays patches that the caller identifies by integer keys, such as dataset rows."""

    def __init__(self, message_log: MessageLog, thumbnail_size: int = 104, caption_line_count: int = 1) -> None:
        super().__init__()
        self.setViewMode(QListView.ViewMode.IconMode)
        self.setMovement(QListView.Movement.Static)
        self.setResizeMode(QListView.ResizeMode.Adjust)
        self.setSelectionMode(QListView.SelectionMode.ExtendedSelection)
        self.setUniformItemSizes(True)
        self.setIconSize(QSize(thumbnail_size, thumbnail_size))
        self.setGridSize(QSize(thumbnail_size + 8, thumbnail_size + 8 + _LINE_HEIGHT * caption_line_count))
        self.setStyleSheet("QListView { font-size: 11px; } QListView::item { margin: 0; padding: 0; border: 0; }")
        self._thumbnail_size = thumbnail_size
        self._placeholder = QPixmap(thumbnail_size, thumbnail_size)
        self._placeholder.fill(QColor("gray"))
        self._widths_um: dict[int, float | None] = {}
        self._thumbnails = ThumbnailCache(self, message_log)
        self._list_model = _PatchListModel(self, [], str)

    def show_images(
        self, keys: Sequence[int], *, read_image: Callable[[int], FrameImage], get_caption: Callable[[int], str]
    ) -> None:
        """Replace the gallery's contents. Both callbacks take a key, and `read_image` runs on a background thread."""
        widths_um = self._widths_um = {}

        def read_patch(key: int) -> Pixels:
            pixels, widths_um[key] = read_image(key)
            return pixels

        self._set_keys(keys, read_patch, get_caption)

    def clear_images(self) -> None:
        self._set_keys([], None, str)

    def _set_keys(
        self, keys: Sequence[int], read_patch: Callable[[int], Pixels] | None, get_caption: Callable[[int], str]
    ) -> None:
        previous_model = self._list_model
        self._list_model = _PatchListModel(self, keys, get_caption)
        self._thumbnails.reset(read_patch, self._thumbnail_size)
        self.setModel(self._list_model)
        previous_model.deleteLater()

    def selectAll(self) -> None:
        while self._list_model.canFetchMore(QModelIndex()):
            self._list_model.fetchMore(QModelIndex())
        super().selectAll()

    def get_key(self, index: QModelIndex) -> int:
        return self._list_model.keys[index.row()]

    def get_selected_keys(self) -> list[int]:
        return [self.get_key(index) for index in self.selectedIndexes()]

    def select_row(self, row: int) -> None:
        """Select `row`, if it exists, and redraw the captions."""
        if row < self._list_model.rowCount():
            self.setCurrentIndex(self._list_model.index(row))
        self.redraw()

    def redraw(self) -> None:
        self._thumbnails.repaint_view()

    def request_icon(self, key: int) -> QIcon:
        """Return the thumbnail of `key`, or else a placeholder while the patch is read."""
        thumbnail = self._thumbnails.request(key)
        if thumbnail and (width_um := self._widths_um.get(key)):
            thumbnail = thumbnail.copy()
            with QPainter(thumbnail) as painter:
                draw_scale_bar(painter, QRectF(thumbnail.rect()), width_um)
        return create_icon(thumbnail or self._placeholder)
