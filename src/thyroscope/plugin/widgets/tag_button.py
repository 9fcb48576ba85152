"""A button with a menu of the finding tags, including the project's own."""

from functools import partial

from qtpy.QtCore import Signal  # type: ignore[attr-defined]
from qtpy.QtWidgets import QInputDialog, QMenu, QToolButton

from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.slides.annotations.annotation import parse_tags
from thyroscope.workflows.project.annotation_store import FINDING_TAGS


class TagButton(IconButton):
    tag_selected = Signal(str)

    def __init__(self, context: PanelContext, tooltip: str, text: str = "") -> None:
        super().__init__("tag_outline", tooltip, text=text)
        self._context = context
        self.tag_menu = QMenu(self)
        self.tag_menu.aboutToShow.connect(self._fill_menu)
        self.setMenu(self.tag_menu)
        self.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)

    def _list_tags(self) -> tuple[str, ...]:
        project = self._context.project_state.project
        return (*FINDING_TAGS, *(project.settings.finding_tags if project else ()))

    def _fill_menu(self) -> None:
        self.tag_menu.clear()
        for tag in self._list_tags():
            self.tag_menu.addAction(tag.replace("&", "&&"), partial(self.tag_selected.emit, tag))
        self.tag_menu.addSeparator()
        self.tag_menu.addAction("New finding…", self._prompt_for_tag)

    def _prompt_for_tag(self) -> None:
        dialog = QInputDialog(self)
        dialog.setWindowTitle("New finding")
        dialog.setLabelText("Name:")
        dialog.accepted.connect(self._context.message_log.catch_errors(lambda: self._add_tags(dialog.textValue())))
        dialog.finished.connect(dialog.deleteLater)
        dialog.open()

    def _add_tags(self, text: str) -> None:
        project = self._context.project_state.require_project()
        for name in parse_tags(text):
            tag = next((tag for tag in self._list_tags() if tag.casefold() == name.casefold()), None)
            if not tag:
                project.update_settings(finding_tags=(*project.settings.finding_tags, name))
            self.tag_selected.emit(tag or name)
