"""The Annotate page: select a class and a tool, and annotate cells on the current slide."""

from typing import NamedTuple

from magicgui.widgets import Slider
from qtpy.QtWidgets import QAbstractItemView, QButtonGroup

from thyroscope.plugin.pages.annotation_files import AnnotationFileButtons
from thyroscope.plugin.pages.group_tool import GroupActions
from thyroscope.plugin.state.annotator import Annotator, Tool
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.annotation_list import AnnotationList
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_caption, create_form, create_row
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.navigation import Page
from thyroscope.plugin.widgets.tag_button import TagButton
from thyroscope.workflows.project.annotation_store import AnnotationStore


class _ToolSpec(NamedTuple):
    icon_name: str
    key: str
    hint: str


_TOOL_SPECS = {
    Tool.MOVE: _ToolSpec("hand_back_right_outline", "M", "Select a class and a tool. Edits are saved automatically."),
    Tool.SELECT: _ToolSpec(
        "cursor_default_outline",
        "S",
        "Click an annotation, then drag it, a vertex or an edge. A right click deletes a vertex.",
    ),
    Tool.GROUP: _ToolSpec("auto_fix", "G", "Click a cell group or a cell to outline and label it."),
    Tool.POLYGON: _ToolSpec("vector_polygon", "P", "Click each vertex. Enter or a double click closes it."),
    Tool.BRUSH: _ToolSpec("brush", "B", "Drag over the cells. To pan, press M."),
    Tool.SUBTRACT: _ToolSpec("eraser", "X", "Drag to subtract from the selected annotation, or else from all."),
    Tool.POINT: _ToolSpec("circle_medium", "O", "Click a cell to label its patch."),
    Tool.BAG: _ToolSpec("square_outline", "A", "Click to label a square of neighboring patches."),
    Tool.RELABEL: _ToolSpec("format_color_fill", "R", "Click an annotation to assign the selected class or tag."),
    Tool.ERASE: _ToolSpec("trash_can_outline", "E", "Click an annotation to delete it."),
}
_TAG_BUTTON_TEXT = "Finding"


class AnnotatePage(Page):
    def __init__(self, context: PanelContext) -> None:
        super().__init__(PageName.ANNOTATE)
        self._context = context
        self.annotator = annotator = Annotator(context.project_state)
        self.class_buttons = ClassButtons(context.project_state, context.message_log)
        self.tag_button = TagButton(context, "Tag a finding that is not a category, such as colloid", _TAG_BUTTON_TEXT)
        self.tool_buttons = {
            tool: IconButton(spec.icon_name, tool, spec.key, is_checkable=True) for tool, spec in _TOOL_SPECS.items()
        }
        self.hint_label = create_caption()
        self.undo_button = IconButton("undo", "Undo", "Ctrl+Z")
        self.redo_button = IconButton("redo", "Redo", "Ctrl+Shift+Z")
        self.annotation_list = AnnotationList(context.project_state, annotator)
        self.brush_slider = Slider(label="Brush, px", value=round(annotator.brush_width), min=4, max=150)
        self.file_buttons = AnnotationFileButtons(context, annotator)
        self.group_actions = GroupActions(context, annotator, self)
        self.propose_button = create_button("Label all groups…", "Step through the detected cell groups.")
        self.set_widgets(
            [
                self.class_buttons,
                create_row(
                    self.tag_button,
                    self.propose_button,
                    self.undo_button,
                    self.redo_button,
                    stretched=self.propose_button,
                ),
                create_row(*self.tool_buttons.values()),
                self.hint_label,
                self.annotation_list,
            ],
            advanced=[create_form(self.brush_slider), self.file_buttons],
            expanding=self.annotation_list,
        )
        button_group = QButtonGroup(self)
        for tool, button in self.tool_buttons.items():
            button_group.addButton(button)
            button.clicked.connect(lambda _=False, tool=tool: self._select_tool(tool))
            add_shortcut(self, button.key, button.click)
        add_shortcut(self, "Return Enter", self._confirm)
        add_shortcut(self, "Esc", self._cancel)
        add_shortcut(self, "Delete Backspace", annotator.selection.delete)
        add_shortcut(self, "Ctrl+Z", self.undo_button.click)
        add_shortcut(self, "Ctrl+Shift+Z Ctrl+Y", self.redo_button.click)
        self.undo_button.clicked.connect(annotator.undo)
        self.redo_button.clicked.connect(lambda: annotator.apply_edit(AnnotationStore.redo))
        self.brush_slider.changed.connect(lambda width: setattr(annotator, "brush_width", width))
        self.class_buttons.class_selected.connect(lambda name: self._select_label(name, None))
        self.tag_button.tag_selected.connect(lambda tag: self._select_label(None, tag))
        self.annotation_list.pressed.connect(lambda _: self.tool_buttons[Tool.SELECT].click())
        next(iter(self.class_buttons.buttons.values())).click()
        annotator.failed.connect(context.message_log.show_error)
        context.job_bar.connect_button(self.propose_button, self.group_actions.propose_groups)
        context.navigator.changed.connect(self._reset_tool_if_hidden)
        self.tool_buttons[Tool.MOVE].click()

    def _select_label(self, label: str | None, tag: str | None) -> None:
        """Use a class or a tag for new annotations, and apply it to the selected one."""
        annotator = self.annotator
        annotator.label, annotator.tag = label, tag
        self.tag_button.setText((tag or _TAG_BUTTON_TEXT)[:20].replace("&", "&&"))
        if tag:
            self.class_buttons.clear_selection()
        if selected := annotator.selection.annotation:
            annotator.selection.update(**annotator.get_label_changes(selected))

    def _confirm(self) -> None:
        # The shortcut takes the key from a note's editor, which saves when it loses the focus.
        if self.annotation_list.state() == QAbstractItemView.State.EditingState:
            self.annotation_list.setFocus()
        self.annotator.finish_stroke()

    def _cancel(self) -> None:
        self.annotator.cancel_stroke()
        self.annotator.selection.select(None)

    def _reset_tool_if_hidden(self) -> None:
        if not self._context.navigator.is_page_visible(PageName.ANNOTATE):
            self.tool_buttons[Tool.MOVE].click()

    def _select_tool(self, tool: Tool) -> None:
        self.annotator.select_tool(tool)
        self.hint_label.setText(f"{tool}: {_TOOL_SPECS[tool].hint}")
