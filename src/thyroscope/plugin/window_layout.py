"""The panel's widgets outside its own dock: those over the canvas, and the gallery and comparison panes."""

from functools import partial

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtOpenGLWidgets import QOpenGLWidget
from qtpy.QtWidgets import QDockWidget, QMainWindow, QToolBar, QWidget

from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.toolbar import Toolbar
from thyroscope.plugin.views.comparison_pane import ComparisonPane
from thyroscope.plugin.views.gallery_pane import GalleryPane
from thyroscope.plugin.views.start_page import StartPage
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.hover import HoverText
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.notification import Notification
from thyroscope.plugin.widgets.overview_map import OverviewMap
from thyroscope.plugin.widgets.sketch_overlay import SketchOverlay

_NAPARI_LAYER_DOCKS = "layer controls", "layer list"
_GALLERY_HEIGHT = 255
_HOVER_MARGIN = 8
_SCALE_BAR_FONT_SIZE = 7


class WindowLayout(QObject):
    """It adds a dock only when the user asks for one, and moves none of napari's, until `use_workstation_layout`."""

    def __init__(self, context: PanelContext, toolbar: Toolbar, gallery_pane: GalleryPane, panel: QWidget) -> None:
        super().__init__(panel)
        self._context = context
        self._viewer_state = state = context.viewer_state
        self._toolbar = toolbar
        self._panel = panel
        self._window: QMainWindow | None = None
        self._is_workstation = False
        self._is_gallery_dismissed = False
        self.gallery_pane = gallery_pane
        self.comparison_pane: ComparisonPane | None = None
        self.sketch_overlay = SketchOverlay(state)
        self.hover_text = HoverText(state, lambda: context.navigator.current_page is PageName.PREDICT)
        self.overview_map = OverviewMap(state, context.reading_state)
        self.start_page = StartPage()
        self.notification = Notification(context.message_log)
        # From the bottom to the top.
        self._canvas_widgets = (
            self.sketch_overlay,
            self.hover_text,
            self.overview_map,
            self.start_page,
            self.notification,
        )
        self._docks: dict[QWidget, QDockWidget] = {}
        toolbar.map_button.clicked.connect(self.overview_map.set_enabled)
        toolbar.gallery_button.clicked.connect(self._on_gallery_button_clicked)
        toolbar.compare_button.clicked.connect(self._set_comparison_visible)
        toolbar.layers_button.clicked.connect(self._set_layer_docks_visible)
        context.reading_state.case_changed.connect(self._offer_gallery)
        context.navigator.changed.connect(self._offer_gallery)

    def attach(self, window: QMainWindow) -> None:
        """Place the canvas widgets on the canvas of napari's `window`."""
        central_widget = window.centralWidget()
        if self._window or not central_widget or not (canvas := central_widget.findChild(QOpenGLWidget)):
            return
        self._window = window
        for widget in self._canvas_widgets:
            widget.setParent(canvas)
            widget.hide()
        canvas.installEventFilter(self)
        self._update_geometries(canvas)
        self.overview_map.rebuild()
        for dock in self._find_layer_docks():
            dock.visibilityChanged.connect(self._update_layers_button)
        self._update_layers_button()

    def detach(self) -> None:
        """Remove every widget from the window, which outlives the panel."""
        self.hover_text.disconnect_viewer()
        self._toolbar.ruler.set_active(False)
        self._is_workstation = False
        self._update_start_page()
        if canvas := self.sketch_overlay.parentWidget():
            canvas.removeEventFilter(self)
        for widget in self._canvas_widgets:
            widget.setParent(None)
        for dock in [dock for pane, dock in self._docks.items() if pane.parent()]:
            self._viewer_state.viewer.window.remove_dock_widget(dock)
        if isinstance(holder := self._toolbar.parent(), QToolBar):
            self._toolbar.setParent(self._panel)
            holder.deleteLater()
        self._window = None

    def use_workstation_layout(self) -> None:
        """Give the slide the window: hide napari's layer docks, and move the toolbar above the canvas."""
        assert self._window is not None
        self._is_workstation = True
        # The scale bar is created now, with napari's unit registry, so that neither delays the first slide.
        self._viewer_state.viewer.canvas.overlays.scale_bar.update({"font_size": _SCALE_BAR_FONT_SIZE, "visible": True})
        self._set_layer_docks_visible(False)
        holder = QToolBar("Thyroscope")
        holder.setObjectName("thyroscope toolbar")
        holder.setMovable(False)
        holder.addWidget(self._toolbar)
        if action := holder.toggleViewAction():
            action.setVisible(False)
        self._window.addToolBar(holder)
        self._toolbar.use_single_row()
        self._window.setCorner(Qt.Corner.BottomRightCorner, Qt.DockWidgetArea.RightDockWidgetArea)
        if isinstance(dock := self._panel.parent(), QDockWidget):
            # Deferred until the window has given up the space of the hidden docks.
            widths = [self._panel.minimumWidth()]
            self._viewer_state.defer(partial(self._window.resizeDocks, [dock], widths, Qt.Orientation.Horizontal))
        self._viewer_state.layers_changed.connect(self._update_start_page)
        self._update_start_page()

    def show_gallery(self) -> None:
        self._is_gallery_dismissed = False
        if self._show_pane(self.gallery_pane, "Gallery", "bottom", self._toolbar.gallery_button) and self._window:
            self._window.resizeDocks([self._docks[self.gallery_pane]], [_GALLERY_HEIGHT], Qt.Orientation.Vertical)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if event and isinstance(watched, QWidget):
            if event.type() == QEvent.Type.Resize:
                self._update_geometries(watched)
                self._viewer_state.defer(self._viewer_state.camera.refit_view)
            elif event.type() == QEvent.Type.Leave:
                self.hover_text.hide()
        return False

    def _update_geometries(self, canvas: QWidget) -> None:
        self.sketch_overlay.setGeometry(canvas.rect())
        self.start_page.setGeometry(canvas.rect())
        self.hover_text.move(_HOVER_MARGIN, _HOVER_MARGIN)
        self.overview_map.update_geometry()
        self.notification.update_geometry()

    def _update_start_page(self) -> None:
        self.start_page.setVisible(self._is_workstation and not self._viewer_state.viewer.layers)

    def _show_pane(self, pane: QWidget, title: str, area: str, button: IconButton) -> bool:
        """Show `pane` in a dock, and return whether the dock is new."""
        if not self._window:
            return False
        is_new = pane.parent() is None
        if is_new:
            window = self._viewer_state.viewer.window
            self._docks[pane] = window.add_dock_widget(pane, name=title, area=area, add_vertical_stretch=False)
            self._docks[pane].visibilityChanged.connect(partial(self._on_pane_visibility_changed, pane, button))
        self._docks[pane].show()
        button.setChecked(True)
        return is_new

    def _hide_pane(self, pane: QWidget | None) -> None:
        if pane is not None and pane.parent():
            self._docks[pane].hide()

    def _on_pane_visibility_changed(self, pane: QWidget, button: IconButton, is_visible: bool) -> None:
        button.setChecked(is_visible)
        # napari's close button takes the pane out of its dock, and deletes the dock.
        if pane.parent() is None:
            self._docks.pop(pane, None)
            self._is_gallery_dismissed |= pane is self.gallery_pane

    def _on_gallery_button_clicked(self, is_checked: bool) -> None:
        self._is_gallery_dismissed = not is_checked
        if is_checked:
            self.show_gallery()
        else:
            self._hide_pane(self.gallery_pane)

    def _offer_gallery(self) -> None:
        """In Thyroscope's own window, show the gallery with the Read page, unless the user has closed it."""
        reading = self._context.reading_state.reading
        if not self._is_workstation or self._is_gallery_dismissed:
            return
        if self._context.navigator.current_page is not PageName.READ:
            self._hide_pane(self.gallery_pane)
        elif reading and len(reading.findings):
            self.show_gallery()

    def _set_comparison_visible(self, is_visible: bool) -> None:
        if not is_visible:
            self._hide_pane(self.comparison_pane)
        elif self._window and (canvas := self._window.centralWidget()):
            width = canvas.width() // 2
            self.comparison_pane = pane = self.comparison_pane or ComparisonPane(self._context)
            self._show_pane(pane, "Second slide", "left", self._toolbar.compare_button)
            self._window.resizeDocks([self._docks[pane]], [width], Qt.Orientation.Horizontal)

    def _find_layer_docks(self) -> list[QDockWidget]:
        docks = self._window.findChildren(QDockWidget) if self._window else []
        return [dock for dock in docks if dock.objectName() in _NAPARI_LAYER_DOCKS]

    def _set_layer_docks_visible(self, is_visible: bool) -> None:
        for dock in self._find_layer_docks():
            dock.setVisible(is_visible)
            if is_visible and self._window and self._is_workstation:
                self._window.resizeDocks([dock], [dock.minimumWidth()], Qt.Orientation.Horizontal)
        self._update_layers_button()

    def _update_layers_button(self) -> None:
        is_visible = any(not dock.isHidden() for dock in self._find_layer_docks())
        self._toolbar.layers_button.setChecked(is_visible)
        self._viewer_state.set_layer_list_visible(is_visible)
