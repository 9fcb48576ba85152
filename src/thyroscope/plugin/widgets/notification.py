"""A banner on the canvas that shows the latest message or error."""

import time

from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QFrame, QHBoxLayout, QLabel

from thyroscope.plugin.widgets.icons import ACCENT_COLOR, ERROR_COLOR, WARNING_COLOR, IconButton
from thyroscope.plugin.widgets.message_log import MessageLog, Severity

_COLORS = {Severity.INFO: ACCENT_COLOR, Severity.WARNING: WARNING_COLOR, Severity.ERROR: ERROR_COLOR}
_TIMEOUTS_MS = {Severity.INFO: 4000, Severity.WARNING: 15_000}
_MIN_DISPLAY_SECONDS = 6
"""A message is not replaced by a less severe one for this long."""
_MAX_LENGTH = 500
_MAX_WIDTH, _MARGIN = 520, 10


class Notification(QFrame):
    """An error stays until it is closed or replaced. Other messages disappear, and remain in the log."""

    def __init__(self, message_log: MessageLog) -> None:
        super().__init__()
        self.label = QLabel()
        self.label.setTextFormat(Qt.TextFormat.PlainText)
        self.label.setWordWrap(True)
        self.close_button = IconButton("close", "Close")
        self._severity, self._show_time = Severity.INFO, 0.0
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self.hide)
        self.close_button.clicked.connect(self.hide)
        self.setObjectName("notification")
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(8, 4, 2, 4)
        layout.addWidget(self.label, stretch=1)
        layout.addWidget(self.close_button, alignment=Qt.AlignmentFlag.AlignTop)
        message_log.notified.connect(self._show_message)
        message_log.error_resolved.connect(self.hide)
        self.hide()

    def update_geometry(self) -> None:
        if canvas := self.parentWidget():
            width = min(_MAX_WIDTH, canvas.width() - 2 * _MARGIN)
            height = self.heightForWidth(width)
            self.setGeometry(_MARGIN, max(0, canvas.height() - height - _MARGIN), width, height)

    def _show_message(self, text: str, severity: Severity) -> None:
        is_recent = self.isVisible() and time.monotonic() < self._show_time + _MIN_DISPLAY_SECONDS
        if not self.parent() or (is_recent and severity < self._severity):
            return
        self._severity, self._show_time = severity, time.monotonic()
        self.label.setText(text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}… The log has the rest.")
        self.setStyleSheet(f"#notification {{ border-left: 5px solid {_COLORS[severity]}; border-radius: 3px; }}")
        self._timer.stop()
        if severity in _TIMEOUTS_MS:
            self._timer.start(_TIMEOUTS_MS[severity])
        self.show()
        self.update_geometry()
        self.raise_()
