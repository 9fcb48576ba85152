"""A button and a number key for each of the project's classes."""

from functools import partial
from html import escape

from qtpy.QtCore import Signal  # type: ignore[attr-defined]
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QButtonGroup, QGridLayout, QPushButton, QSizePolicy, QWidget

from thyroscope.classes import DEFAULT_CLASSES, IGNORE, format_patch_label, get_label_scale
from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.widgets.factory import add_shortcut, create_button
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.progress import LogMessage
from thyroscope.workflows.project.annotation_store import get_annotation_colors

_COMPACT_COLUMN_COUNT = 3
_SHORT_TITLES = {"I": "No cells", "II": "Benign", "III": "AUS", "IV": "Neoplasm", "V": "Suspicious", "VI": "Malignant"}


class ClassButtons(QWidget):
    """A Bethesda category's key is its number, and a custom class's is its position. 0 selects Ignore.

    Args:
        project_state: Provides the classes, their colors and their annotation counts.
        message_log: Receives a warning for a key that selects no class.
        is_compact: Use momentary buttons with short names, instead of checkable buttons with annotation counts.
    """

    class_selected = Signal(str)

    def __init__(self, project_state: ProjectState, message_log: MessageLog, *, is_compact: bool = False) -> None:
        super().__init__()
        self.buttons: dict[str, QPushButton] = {}
        self._project_state = project_state
        self._message_log = message_log
        self._is_compact = is_compact
        self._keys_by_class: dict[str, str] = {}
        self._colors: dict[str, str] = {}
        self._button_group = QButtonGroup(self)
        self._layout = QGridLayout(self)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self._layout.setSpacing(3)
        for key in "1234567890":
            add_shortcut(self, key, partial(self._on_key_pressed, key))
        project_state.project_changed.connect(self._rebuild_buttons)
        project_state.status_changed.connect(self._update_titles)
        self._rebuild_buttons()

    def _on_key_pressed(self, pressed_key: str) -> None:
        classes_by_key = {key: name for name, key in self._keys_by_class.items() if key}
        if pressed_key in classes_by_key:
            self.buttons[classes_by_key[pressed_key]].click()
        else:
            keys = ", ".join(f"{key} for {name}" for key, name in classes_by_key.items())
            self._message_log.show_message(LogMessage(f"No class has the key {pressed_key}. Use {keys}.", warning=True))

    def clear_selection(self) -> None:
        self._button_group.setExclusive(False)
        for button in self.buttons.values():
            button.setChecked(False)
        self._button_group.setExclusive(True)

    def _rebuild_buttons(self) -> None:
        project = self._project_state.project
        classes = project.settings.classes if project else DEFAULT_CLASSES
        numbered = enumerate(get_label_scale(classes), start=1)
        keys_by_class = {name: str(number) if number < 10 else "" for number, name in numbered if name in classes}
        keys_by_class[IGNORE] = "0"
        colors = get_annotation_colors(classes, self._project_state.viewer_state.custom_colors)
        if (keys_by_class, colors) == (self._keys_by_class, self._colors):
            return
        for button in self.buttons.values():
            button.hide()
            button.deleteLater()
        self._keys_by_class = keys_by_class
        self._colors = colors
        self.buttons = {name: self._create_button(name) for name in keys_by_class}
        column_count = _COMPACT_COLUMN_COUNT if self._is_compact else 2
        for index, button in enumerate(self.buttons.values()):
            self._button_group.addButton(button)
            self._layout.addWidget(button, *divmod(index, column_count))
        self._update_titles()
        if not self._is_compact:
            self.buttons[classes[0]].click()

    def _create_button(self, class_name: str) -> QPushButton:
        button = create_button("", is_checkable=not self._is_compact)
        swatch = QPixmap(12, 12)
        swatch.fill(QColor(self._colors[class_name]))
        button.setIcon(QIcon(swatch))
        button.setToolTip(f"<p>{escape(format_patch_label(class_name))}</p>")
        button.setStyleSheet("QPushButton { text-align: left; font-size: 11px; }")
        button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        button.clicked.connect(lambda: self.class_selected.emit(class_name))
        return button

    def _update_titles(self) -> None:
        counts = {} if self._is_compact else self._project_state.count_annotations()
        for name, key in self._keys_by_class.items():
            title = (
                _SHORT_TITLES.get(name, name)
                if self._is_compact
                else f"{_SHORT_TITLES.get(name, name)} ({counts.get(name, 0)})"
            )
            self.buttons[name].setText((f"[{key}] {title}" if key else title).replace("&", "&&"))
