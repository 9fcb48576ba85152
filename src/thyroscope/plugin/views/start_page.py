"""The start page, which covers the canvas until a slide is open."""

from pathlib import Path

from qtpy.QtCore import Qt, Signal  # type: ignore[attr-defined]
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QFrame, QHBoxLayout, QLabel, QListWidget, QListWidgetItem, QVBoxLayout

from thyroscope.plugin.widgets.factory import create_caption, create_column
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.workflows.preferences import load_preferences

_WIDTH = 520
_PROJECT_DIRECTORY_PREFIX = "thyroscope-project"


def get_project_title(directory: Path) -> str:
    """Return the name of the project's slide folder, if the project is stored inside it."""
    return directory.parent.name if directory.name == _PROJECT_DIRECTORY_PREFIX else directory.name


class StartPage(QFrame):
    project_selected = Signal(Path)

    def __init__(self) -> None:
        super().__init__()
        self.open_project_button = IconButton(
            "folder_open_outline", "Open or create a project", text="Open folder of slides…"
        )
        self.open_slide_button = IconButton(
            "file_image_outline", "Open a slide without a project", text="Open one slide…"
        )
        self.demo_button = IconButton("play_circle_outline", "Train a small model on synthetic smears", text="Demo")
        self.project_list = QListWidget()
        self.project_list.setStyleSheet("QListWidget { background: transparent; } QListWidget::item { padding: 4px; }")
        self.project_list.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.project_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.project_list.setFixedHeight(280)
        self.project_list.setCursor(Qt.CursorShape.PointingHandCursor)
        self._recent_caption = create_caption()
        title = QLabel("Thyroscope")
        title.setStyleSheet("font-size: 30px; font-weight: bold;")
        title.setIndent(0)
        buttons = QHBoxLayout()
        for button in (self.open_project_button, self.open_slide_button, self.demo_button):
            button.setStyleSheet(button.styleSheet() + "QToolButton { border: 1px solid gray; padding: 9px; }")
            buttons.addWidget(button)
        buttons.addStretch()
        content = create_column(title, create_caption("Thyroid fine-needle cytology: read, measure and sign a case."))
        content.setFixedWidth(_WIDTH)
        if isinstance(column := content.layout(), QVBoxLayout):
            column.addSpacing(16)
            column.addLayout(buttons)
            column.addSpacing(16)
            column.addWidget(self._recent_caption)
            column.addWidget(self.project_list)
        QVBoxLayout(self).addWidget(content, alignment=Qt.AlignmentFlag.AlignCenter)
        self.setAttribute(Qt.WidgetAttribute.WA_NoMousePropagation)
        self.project_list.itemClicked.connect(
            lambda item: self.project_selected.emit(item.data(Qt.ItemDataRole.UserRole))
        )
        self.hide()

    def showEvent(self, event: QShowEvent | None) -> None:
        self.project_list.clear()
        for directory in map(Path, load_preferences().recent_projects):
            item = QListWidgetItem(f"{get_project_title(directory)}\n{directory}", self.project_list)
            item.setData(Qt.ItemDataRole.UserRole, directory)
        self._recent_caption.setText("Recent projects" if self.project_list.count() else "")
        super().showEvent(event)
