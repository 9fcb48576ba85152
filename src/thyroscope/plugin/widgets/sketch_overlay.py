"""A transparent widget that draws the viewer's sketches over the canvas, with antialiasing at any zoom."""

import numpy as np
import shapely
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from thyroscope.plugin.layers.camera import to_canvas_pixels
from thyroscope.plugin.layers.sketches import Sketch
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.widgets.painting import draw_outline
from thyroscope.slides.annotations.annotation import split_geometry

_HANDLE_SIZE = 6
_MAX_HANDLE_COUNT = 500
_STROKE_ALPHA = 120


class SketchOverlay(QWidget):
    """Hidden while there is no sketch, so that it does not slow the canvas."""

    def __init__(self, viewer_state: ViewerState) -> None:
        super().__init__()
        self._viewer_state = viewer_state
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet("background: transparent;")
        for signal in (viewer_state.sketches_changed, viewer_state.camera.view_changed, viewer_state.style_changed):
            signal.connect(self._refresh)
        self.hide()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        for sketch in self._viewer_state.sketches.values():
            self._draw_sketch(painter, sketch)

    def _refresh(self) -> None:
        state = self._viewer_state
        is_visible = state.is_measuring or not state.are_overlays_hidden
        self.setVisible(bool(state.sketches and is_visible and self.parent()))
        self.update()

    def _draw_sketch(self, painter: QPainter, sketch: Sketch) -> None:
        state = self._viewer_state
        geometry = shapely.transform(
            sketch.geometry, lambda xy: to_canvas_pixels(state.viewer, state.transform, sketch.region, xy)
        )
        path = QPainterPath()
        for part in split_geometry(geometry):
            for line in shapely.get_rings(part) if part.geom_type == "Polygon" else [part]:
                path.addPolygon(QPolygonF([QPointF(x, y) for x, y in line.simplify(0.3).coords]))
        vertices = shapely.get_coordinates(geometry)
        color = QColor(sketch.color)
        if sketch.width:
            color.setAlpha(_STROKE_ALPHA)
            width = sketch.width / state.camera.get_screen_pixel_size(sketch.region)
            pen = QPen(color, width, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap, Qt.PenJoinStyle.RoundJoin)
            painter.strokePath(path, pen)
            return
        draw_outline(painter, path, sketch.color)
        visible = vertices[((vertices >= 0) & (vertices < np.array([self.width(), self.height()]))).all(axis=1)]
        painter.setPen(Qt.GlobalColor.black)
        painter.setBrush(color)
        if sketch.has_handles and len(visible) <= _MAX_HANDLE_COUNT:
            for x, y in (visible - _HANDLE_SIZE / 2).tolist():
                painter.drawRect(QRectF(x, y, _HANDLE_SIZE, _HANDLE_SIZE))
        if sketch.text and path.intersects(QRectF(self.rect())):
            box = QRectF(painter.fontMetrics().boundingRect(sketch.text)).adjusted(-5, -3, 5, 3)
            box.moveBottomLeft(QPointF(*vertices[-1]) + QPointF(8, -8))
            box.moveRight(min(box.right(), self.width()))
            box.moveTop(max(box.top(), 0))
            painter.drawRoundedRect(box, 3, 3)
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, sketch.text)
