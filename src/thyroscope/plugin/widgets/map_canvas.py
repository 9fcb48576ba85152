"""An embedding map as points or thumbnails, on which the user draws a lasso."""

from collections.abc import Sequence

import numpy as np
import shapely
from qtpy.QtCore import QPointF, QRectF, Qt, Signal  # type: ignore[attr-defined]
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPainterPath, QPaintEvent, QPen, QPixmap, QPolygonF
from qtpy.QtWidgets import QWidget

from thyroscope.arrays import Floats
from thyroscope.embeddings.embedding_map import MOSAIC_SIDE, THUMBNAIL_SIZE, EmbeddingMap
from thyroscope.plugin.widgets.factory import create_pixmap
from thyroscope.plugin.widgets.painting import draw_outline, draw_scale_bar

_MARGIN = 8
_POINT_SIZE = 6
_MIN_SIZE = 320


class MapCanvas(QWidget):
    rows_selected = Signal(list)
    """The positions in the map's table of the points inside a finished lasso."""

    def __init__(self) -> None:
        super().__init__()
        self._map: EmbeddingMap | None = None
        self._colors: Sequence[str] = ()
        self._thumbnails: list[QPixmap] = []
        self._is_mosaic = False
        self._lasso: list[QPointF] = []
        self._background: QPixmap | None = None
        self.setMinimumSize(_MIN_SIZE, _MIN_SIZE)
        self.setCursor(Qt.CursorShape.CrossCursor)

    def show_map(self, embedding_map: EmbeddingMap, colors: Sequence[str], is_mosaic: bool) -> None:
        """Draw `embedding_map`, with one of `colors` for each point."""
        if embedding_map is not self._map:
            self._thumbnails = [create_pixmap(image, THUMBNAIL_SIZE) for image in embedding_map.mosaic.images]
            self._lasso = []
        self._map, self._colors, self._is_mosaic, self._background = embedding_map, colors, is_mosaic, None
        self.update()

    def get_positions(self) -> Floats:
        """Return the (N, 2) x, y of the points in the widget."""
        assert self._map
        area = self._get_area()
        return np.asarray(self._map.table[["map_x", "map_y"]].to_numpy() * area.width() + (area.x(), area.y()))

    def paintEvent(self, event: QPaintEvent | None) -> None:
        ratio = self.devicePixelRatioF()
        if self._background is None or self._background.size() != self.size() * ratio:
            self._background = QPixmap(self.size() * ratio)
            self._background.setDevicePixelRatio(ratio)
            self._background.fill(Qt.GlobalColor.white)
            if self._map:
                with QPainter(self._background) as painter:
                    painter.setRenderHints(QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform)
                    (self._draw_mosaic if self._is_mosaic else self._draw_points)(painter)
        with QPainter(self) as painter:
            painter.drawPixmap(0, 0, self._background)
            path = QPainterPath()
            path.addPolygon(QPolygonF(self._lasso))
            path.closeSubpath()
            draw_outline(painter, path, "white", width=1)

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        self._lasso = []
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent | None) -> None:
        if event:
            self._lasso.append(event.position())
            self.update()

    def mouseReleaseEvent(self, event: QMouseEvent | None) -> None:
        if self._map and len(self._lasso) > 2:
            polygon = shapely.make_valid(shapely.Polygon([(point.x(), point.y()) for point in self._lasso]))
            self.rows_selected.emit(np.flatnonzero(shapely.intersects_xy(polygon, *self.get_positions().T)).tolist())

    def _get_area(self) -> QRectF:
        size = min(self.width(), self.height()) - 2 * _MARGIN
        return QRectF((self.width() - size) / 2, (self.height() - size) / 2, size, size)

    def _draw_points(self, painter: QPainter) -> None:
        positions, colors = self.get_positions(), np.array(self._colors)
        names, counts = np.unique(colors, return_counts=True)
        # The rarest color is drawn last, so that it is not covered.
        for name in names[np.argsort(-counts)].tolist():
            painter.setPen(QPen(QColor(name), _POINT_SIZE, cap=Qt.PenCapStyle.RoundCap))
            painter.drawPoints(QPolygonF([QPointF(x, y) for x, y in positions[colors == name].tolist()]))

    def _draw_mosaic(self, painter: QPainter) -> None:
        assert self._map
        mosaic, area = self._map.mosaic, self._get_area()
        step = area.width() / MOSAIC_SIDE
        for row, (x, y), thumbnail in zip(mosaic.rows.tolist(), mosaic.cells.tolist(), self._thumbnails, strict=True):
            cell = QRectF(area.x() + x * step, area.y() + y * step, step, step)
            painter.fillRect(cell, QColor(self._colors[row]))
            painter.drawPixmap(cell.adjusted(2, 2, -2, -2), thumbnail, QRectF(thumbnail.rect()))
        if mosaic.field_um:
            corner = QRectF(0, 0, 4 * (step - 4), self.height())
            draw_scale_bar(painter, corner, 4 * mosaic.field_um)
