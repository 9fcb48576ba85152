"""The label on the canvas that describes the nucleus, cell group and patch under the pointer."""

from collections.abc import Callable
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel

from thyroscope.plugin.state.viewer import ViewerState

_STYLE = "background: rgba(20, 22, 26, 205); color: white; border-radius: 4px; padding: 5px 7px; font-size: 11px;"


class HoverText(QLabel):
    """`is_detailed` returns whether to include every measurement and the patch's scores."""

    def __init__(self, viewer_state: ViewerState, is_detailed: Callable[[], bool]) -> None:
        super().__init__()
        self._viewer_state = viewer_state
        self._is_detailed = is_detailed
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet(_STYLE)
        for signal in (
            viewer_state.camera.view_changed,
            viewer_state.style_changed,
            viewer_state.result_changed,
            viewer_state.cells_changed,
        ):
            signal.connect(self._hide_text)
        viewer_state.viewer.mouse_move_callbacks.append(self._on_mouse_move)
        self.hide()

    def disconnect_viewer(self) -> None:
        """Remove this widget's callback from the viewer, which outlives the panel."""
        if self._on_mouse_move in (callbacks := self._viewer_state.viewer.mouse_move_callbacks):
            callbacks.remove(self._on_mouse_move)

    def _on_mouse_move(self, viewer: object, event: Any) -> None:
        state = self._viewer_state
        is_detailed = self._is_detailed()
        paragraphs = state.describe_point(state.transform.to_slide_point(event.position), is_detailed)
        text = ("\n\n" if is_detailed else "\n").join(paragraphs)
        self.setText(text)
        self.adjustSize()
        self.setVisible(bool(text and self.parent()))

    def _hide_text(self) -> None:
        self.hide()
