"""The panel's log of messages, commands and errors."""

import logging
import re
from collections.abc import Callable
from enum import IntEnum

from qtpy.QtCore import Qt, Signal  # type: ignore[attr-defined]
from qtpy.QtGui import QFont, QFontDatabase, QTextCharFormat
from qtpy.QtWidgets import QPlainTextEdit

from thyroscope.errors import ThyroscopeError
from thyroscope.progress import CommandMessage, DeviceMessage, LogMessage

_CONTROLS_BY_OPTION = {
    "--allow-coarse": "the 'Allow coarse slides' box",
    "--classes": "Classes, under Slides > More",
    "--cohort": "the labels in the slide table",
    "--encoder-args": "its arguments, which only the command line accepts",
    "--folds": "Folds",
    "--keep-blood": "the 'Drop blood' box, under Tile",
    "--map": "Aliases, under Slides > More:",
    "--model-mpp": "Model pixel size",
    "--mpp": "µm, in the slide table, or Pixel size, under Slides > More",
    "--overwrite": "the Replace button",
}
"""The panel's equivalent of each command-line option that a message may recommend."""


class Severity(IntEnum):
    INFO = 0
    WARNING = 1
    ERROR = 2


class MessageLog(QPlainTextEdit):
    command_shown = Signal(str)
    error_resolved = Signal()
    """Emit this when an action that may have failed before succeeds."""
    notified = Signal(str, object)
    """Emitted with the text and `Severity` of every message but a command."""

    def __init__(self) -> None:
        super().__init__()
        self.setReadOnly(True)
        self.setMaximumBlockCount(2000)
        self.setMinimumHeight(48)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setPlaceholderText("Messages appear here, with the command that repeats each action.")

    def show_message(self, message: LogMessage) -> None:
        """Append `message`, unless it only names the device, which `DeviceSelector` already displays."""
        if isinstance(message, CommandMessage):
            self._append_line(f"$ {message.text}", is_monospace=True)
            self.command_shown.emit(message.text)
        elif not isinstance(message, DeviceMessage):
            self._append_line(text := _replace_cli_options(message.text), is_bold=message.warning)
            self.notified.emit(text, Severity.WARNING if message.warning else Severity.INFO)

    def catch_errors(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Return a slot that calls `callback`, and logs a `ThyroscopeError` instead of raising it."""

        def call() -> None:
            try:
                callback()
            except ThyroscopeError as error:
                self.show_error(error)

        return call

    def show_error(self, error: Exception) -> None:
        """Append `error`. An unexpected error's traceback also goes to the `thyroscope` logger."""
        text = str(error)
        if not isinstance(error, ThyroscopeError):
            logging.getLogger("thyroscope").error("A job failed", exc_info=error)
            text = f"{type(error).__name__}: {error}"
        self._append_line(f"Error: {_replace_cli_options(text)}", is_bold=True)
        self.notified.emit(_replace_cli_options(text), Severity.ERROR)

    def _append_line(self, text: str, *, is_bold: bool = False, is_monospace: bool = False) -> None:
        text_format = QTextCharFormat()
        text_format.setFontWeight(QFont.Weight.Bold if is_bold else QFont.Weight.Normal)
        if is_monospace:
            text_format.setFontFamilies([QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont).family()])
        self.moveCursor(self.textCursor().MoveOperation.End)
        self.setCurrentCharFormat(text_format)
        self.appendPlainText(text)
        self.ensureCursorVisible()


def _replace_cli_options(text: str) -> str:
    return re.sub(r"--[a-z]+(?:-[a-z]+)*", lambda match: _CONTROLS_BY_OPTION.get(match[0], match[0]), text)
