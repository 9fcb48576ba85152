"""Buttons with Material Design icons, in the text color of napari's current theme."""

from fonticon_mdi7 import MDI7
from qtpy.QtCore import QEvent, QSize, Qt
from qtpy.QtGui import QPalette
from qtpy.QtWidgets import QToolButton
from superqt.fonticon import icon

ACCENT_COLOR = "#2f8fdd"
WARNING_COLOR = "#d98200"
ERROR_COLOR = "#d9453a"
SUCCESS_COLOR = "#2e9e5b"

# Translucent colors suit both themes.
_STYLE = """
QToolButton { background: transparent; border-radius: 4px; padding: 3px; }
QToolButton:hover { background: rgba(128, 128, 128, 70); }
QToolButton:checked, QToolButton:pressed { background: rgba(47, 143, 221, 110); }
QToolButton::menu-indicator { image: none; }
"""


def get_glyph(name: str) -> str:
    """Return superqt's key of the icon `name`, such as "flag_outline"."""
    glyph: str = getattr(MDI7, name)
    return glyph


class IconButton(QToolButton):
    """A flat button that does not take keyboard focus when clicked.

    Args:
        icon_name: The icon's name, or "" for text alone.
        tooltip: What the button does. It is also its accessible name.
        key: The shortcut to show in the tooltip.
        text: The text beside the icon.
        is_checkable: Whether the button toggles.
    """

    def __init__(
        self, icon_name: str, tooltip: str, key: str = "", *, text: str = "", is_checkable: bool = False
    ) -> None:
        super().__init__()
        self._icon_name = icon_name
        self._color = ""
        self.key = key
        self.setText(text)
        self.setToolTip(f"{tooltip} ({key})" if key else tooltip)
        self.setAccessibleName(tooltip)
        self.setCheckable(is_checkable)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setIconSize(QSize(20, 20))
        self.setStyleSheet(_STYLE)
        if text and icon_name:
            self.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self._update_icon()

    def changeEvent(self, event: QEvent | None) -> None:
        if event and event.type() == QEvent.Type.PaletteChange:
            self._update_icon()
        super().changeEvent(event)

    def _update_icon(self) -> None:
        color = self.palette().color(QPalette.ColorGroup.Active, QPalette.ColorRole.ButtonText).name()
        if self._icon_name and color != self._color:
            self._color = color
            self.setIcon(icon(get_glyph(self._icon_name), color=color, states={"disabled": {"color": "gray"}}))
