"""Drawing that the canvas, the gallery and the review image share."""

from qtpy.QtCore import QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPen

from thyroscope.reading.frames import select_scale_bar

_HALO_COLOR = QColor(0, 0, 0, 190)
_BACKING_COLOR = QColor(255, 255, 255, 215)


def draw_outline(painter: QPainter, path: QPainterPath, color: str, width: float = 2) -> None:
    """Stroke `path` with a dark halo, so that it is visible on any stain. `width` is in screen pixels."""
    for pen in (QPen(_HALO_COLOR, width + 2), QPen(QColor(color), width)):
        pen.setCosmetic(True)
        pen.setJoinStyle(Qt.PenJoinStyle.RoundJoin)
        painter.strokePath(path, pen)


def draw_scale_bar(painter: QPainter, image: QRectF, width_um: float) -> None:
    """Draw a scale bar in the lower left corner of `image`, which shows `width_um`."""
    scale_bar = select_scale_bar(width_um)
    painter.save()
    font = painter.font()
    font.setPixelSize(10)
    painter.setFont(font)
    length = scale_bar.fraction * image.width()
    width = max(length, painter.fontMetrics().horizontalAdvance(scale_bar.text)) + 6
    backing = QRectF(image.left(), image.bottom() - 18, width, 18)
    painter.fillRect(backing, _BACKING_COLOR)
    painter.fillRect(QRectF(backing.left() + 3, backing.bottom() - 5, length, 2), Qt.GlobalColor.black)
    painter.setPen(Qt.GlobalColor.black)
    painter.drawText(backing.adjusted(3, 0, 0, -5), Qt.AlignmentFlag.AlignLeft, scale_bar.text)
    painter.restore()
