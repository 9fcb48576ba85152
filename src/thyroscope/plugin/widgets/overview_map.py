"""A small map of the slide, with the field of view, the findings and the area already viewed."""

import cv2
import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPainterPath, QPaintEvent, QPixmap
from qtpy.QtWidgets import QWidget

from thyroscope.geometry import Point
from thyroscope.plugin.layers.camera import center_on_point, get_visible_frame
from thyroscope.plugin.layers.factory import get_overview_pixels
from thyroscope.plugin.state.reading import ReadingState
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.widgets.factory import create_pixmap
from thyroscope.plugin.widgets.painting import draw_outline
from thyroscope.reading.selection import build_sections
from thyroscope.results.colors import convert_to_rgb
from thyroscope.slides.levels import resize_image

VIEWED_COLOR = QColor(0, 200, 90, 110)
_SIZE = 170
_MARGIN = 8
_MIN_VIEWPORT_SIZE = 5
_MAX_LARGE_DOT_COUNT = 300
"""A section with more findings has dots of one pixel."""


class OverviewMap(QWidget):
    """Shows the scan region at the center of the view. A click or a drag moves the view."""

    def __init__(self, viewer_state: ViewerState, reading_state: ReadingState) -> None:
        super().__init__()
        self._viewer_state = viewer_state
        self._reading_state = reading_state
        self._is_enabled = True
        self._region = 0
        self._region_shape = 1, 1
        self._pixmap: QPixmap | None = None
        self.setToolTip("Dots are findings. The green area has been viewed at 10× or more. Click to move there.")
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        viewer_state.slide_changed.connect(self._clear)
        reading_state.case_changed.connect(self.rebuild)
        reading_state.coverage_changed.connect(self._repaint_later)
        viewer_state.camera.view_changed.connect(self._follow_view)
        self.hide()

    def set_enabled(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.rebuild()

    def update_geometry(self) -> None:
        if (canvas := self.parentWidget()) and self._pixmap:
            size = self._pixmap.size()
            self.setGeometry(canvas.width() - size.width() - _MARGIN, _MARGIN, size.width(), size.height())

    def rebuild(self) -> None:
        """Draw the slide and its findings again."""
        state, reading = self._viewer_state, self._reading_state.reading
        if not (reading and reading.slide is state.slide and self._is_enabled and self.parent()):
            self._clear()
            return
        self._region = get_visible_frame(state.viewer, state.transform).region
        self._region_shape = reading.regions[self._region].shape
        scale = _SIZE / max(self._region_shape)
        height, width = (max(1, round(length * scale)) for length in self._region_shape)
        if (overview := get_overview_pixels(state.viewer.layers, reading.slide, self._region)) is None:
            return
        pixels = resize_image(overview, height, width).copy()
        findings = reading.findings
        y, x = (
            ((findings[start] + findings[stop]).to_numpy() / 2 * scale).astype(int).clip(0, length - 1)
            for start, stop, length in (("top", "bottom", height), ("left", "right", width))
        )
        # The most severe section is drawn last.
        for section in reversed(build_sections(reading, custom_colors=state.custom_colors)):
            rows = section.rows[findings["region"].to_numpy()[section.rows] == self._region]
            color = convert_to_rgb(section.color)
            pixels[y[rows], x[rows]] = color
            for row in rows if len(rows) <= _MAX_LARGE_DOT_COUNT else ():
                cv2.circle(pixels, (x[row], y[row]), 3, (0, 0, 0), -1, cv2.LINE_AA)
                cv2.circle(pixels, (x[row], y[row]), 2, color, -1, cv2.LINE_AA)
        self._pixmap = create_pixmap(pixels, _SIZE)
        self.update_geometry()
        self.show()
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        state, reading = self._viewer_state, self._reading_state.reading
        if not (self._pixmap and reading):
            return
        painter = QPainter(self)
        painter.drawPixmap(0, 0, self._pixmap)
        mask = reading.coverage.masks[self._region]
        content = mask.tobytes()
        viewed = QImage(content, mask.shape[1], mask.shape[0], mask.shape[1], QImage.Format.Format_Indexed8)
        viewed.setColorTable([0, VIEWED_COLOR.rgba()])
        painter.drawImage(0, 0, viewed.scaled(self.size(), transformMode=Qt.TransformationMode.SmoothTransformation))
        painter.setPen(Qt.GlobalColor.darkGray)
        painter.drawRect(self.rect().adjusted(0, 0, -1, -1))
        scale = _SIZE / max(self._region_shape)
        frame = get_visible_frame(state.viewer, state.transform)
        frame = frame.resize(*np.maximum((frame.height, frame.width), _MIN_VIEWPORT_SIZE / scale))
        viewport = QRectF(frame.left * scale, frame.top * scale, frame.width * scale, frame.height * scale)
        path = QPainterPath()
        path.addRect(viewport.intersected(QRectF(self.rect().adjusted(1, 1, -1, -1))))
        draw_outline(painter, path, "white", 1.5)

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        if event:
            self._move_view(event.position())

    def mouseMoveEvent(self, event: QMouseEvent | None) -> None:
        if event and event.buttons():
            self._move_view(event.position())

    def _move_view(self, position: QPointF) -> None:
        y, x = (np.array([position.y(), position.x()]) * max(self._region_shape) / _SIZE).clip(0, self._region_shape)
        center_on_point(self._viewer_state.viewer, self._viewer_state.transform, Point(self._region, y, x))

    def _follow_view(self) -> None:
        state = self._viewer_state
        if self._pixmap and get_visible_frame(state.viewer, state.transform).region != self._region:
            self.rebuild()
        self.update()

    def _repaint_later(self) -> None:
        self.update()

    def _clear(self) -> None:
        self._pixmap = None
        self.hide()
