"""The base classes of pages and views, and the widget that switches between them."""

from collections.abc import Sequence

from qtpy.QtCore import Qt, Signal  # type: ignore[attr-defined]
from qtpy.QtWidgets import (
    QFrame,
    QHBoxLayout,
    QScrollArea,
    QSizePolicy,
    QStackedWidget,
    QVBoxLayout,
    QWidget,
)

from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.factory import (
    AnyWidget,
    add_shortcut,
    create_button,
    create_column,
    create_label,
    create_separator,
    get_qt_widget,
)
from thyroscope.plugin.widgets.icons import IconButton

_ICONS = {
    PageName.SLIDES: "image_multiple_outline",
    PageName.ANNOTATE: "draw",
    PageName.TILE: "checkerboard",
    PageName.TRAIN: "school_outline",
    PageName.PREDICT: "chart_box_outline",
    PageName.READ: "microscope",
    PageName.REVIEW: "playlist_check",
}


class Page(QWidget):
    """A tab of the panel. A subclass creates its widgets, and then calls `set_widgets`."""

    def __init__(self, name: PageName) -> None:
        super().__init__()
        self.name = name
        self.more_button = create_button("▸ More", is_checkable=True)

    def set_widgets(
        self, widgets: Sequence[AnyWidget], *, advanced: Sequence[AnyWidget] = (), expanding: QWidget | None = None
    ) -> None:
        """Lay out the page.

        Args:
            widgets: The widgets that are always visible, from top to bottom.
            advanced: The widgets that the More button reveals.
            expanding: The member of `widgets` that takes any spare height.
        """
        self._widgets = widgets  # Keeps magicgui wrappers from being garbage collected.
        layout = QVBoxLayout(self)
        layout.setContentsMargins(2, 2, 2, 2)
        layout.setSpacing(4)
        for widget in widgets:
            layout.addWidget(get_qt_widget(widget), stretch=int(widget is expanding))
        if advanced:
            advanced_section = create_column(*advanced)
            advanced_section.hide()
            self.more_button.toggled.connect(advanced_section.setVisible)
            self.more_button.toggled.connect(
                lambda is_open: self.more_button.setText("▾ More" if is_open else "▸ More")
            )
            layout.addWidget(self.more_button, alignment=Qt.AlignmentFlag.AlignLeft)
            layout.addWidget(advanced_section)
        if not expanding:
            layout.addStretch()


class DetailView(QWidget):
    """A view that replaces the page until Back is pressed. A subclass adds its widgets to `body_layout`."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self.back_button = create_button("◂ Back", "Esc")
        self.title_label = create_label(title)
        self.body_layout = QVBoxLayout(self)
        self.body_layout.setContentsMargins(0, 0, 0, 0)
        self.body_layout.setSpacing(4)
        self.header_layout = QHBoxLayout()
        self.header_layout.addWidget(self.back_button)
        self.header_layout.addWidget(self.title_label, stretch=1)
        self.body_layout.addLayout(self.header_layout)
        add_shortcut(self, "Esc", self.back_button.click)


class Navigator(QWidget):
    """A row of page tabs, above the topmost open view or, if none is open, `current_page`."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.header_buttons: dict[PageName, IconButton] = {}
        self.current_page = PageName.SLIDES
        self.open_views: list[DetailView] = []
        """A stack: the last view is the visible one."""
        self._areas: dict[PageName | DetailView, QScrollArea] = {}
        self._stack = QStackedWidget()
        self._tab_layout = QHBoxLayout()
        self._tab_layout.setSpacing(0)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        layout.addLayout(self._tab_layout)
        layout.addWidget(create_separator())
        layout.addWidget(self._stack, stretch=1)

    def add_page(self, page: Page) -> None:
        button = IconButton(_ICONS[page.name], f"{page.name} page", text=page.name, is_checkable=True)
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
        button.setStyleSheet(button.styleSheet() + "QToolButton { font-size: 10px; padding: 2px 0; }")
        button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        button.clicked.connect(lambda: self.show_page(page.name))
        self.header_buttons[page.name] = button
        self._tab_layout.addWidget(button, stretch=1)
        self._areas[page.name] = create_scroll_area(page)
        self._stack.addWidget(self._areas[page.name])

    def add_view(self, view: DetailView) -> None:
        """Register `view`, so that `open_view` can display it."""
        self._areas[view] = create_scroll_area(view)
        self._stack.addWidget(self._areas[view])
        view.back_button.clicked.connect(lambda: self.close_view(view))

    def show_page(self, name: PageName) -> None:
        """Close every view, and display the page `name`."""
        self.current_page = name
        for page_name, button in self.header_buttons.items():
            button.setChecked(page_name is name)
        self._set_open_views([])

    def open_view(self, view: DetailView) -> None:
        self._set_open_views([*(other for other in self.open_views if other is not view), view])

    def close_view(self, view: DetailView) -> None:
        if view in self.open_views:
            self._set_open_views([other for other in self.open_views if other is not view])

    def is_page_visible(self, name: PageName) -> bool:
        return self.current_page is name and not self.open_views

    def _set_open_views(self, views: list[DetailView]) -> None:
        self.open_views = views
        self._stack.setCurrentWidget(self._areas[views[-1] if views else self.current_page])
        self.changed.emit()


def create_scroll_area(content: QWidget) -> QScrollArea:
    area = QScrollArea()
    area.setWidget(content)
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Ignored)
    return area
