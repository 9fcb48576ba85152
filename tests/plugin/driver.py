"""Drive the panel in a real window with mouse and keyboard events, for tests, a benchmark and the tutorial script."""

import threading
import time
from unittest.mock import patch

import numpy as np
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt, QTimer
from qtpy.QtGui import QKeySequence, QMouseEvent, QWheelEvent
from qtpy.QtTest import QSignalSpy, QTest
from qtpy.QtWidgets import QApplication, QDoubleSpinBox, QFileDialog, QInputDialog, QScrollArea

from thyroscope.plugin.launch import dock_panel
from thyroscope.plugin.panel import Panel
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.job_bar import JobBar

TIMEOUT_SECONDS = 120
"""Long enough for a heavily loaded machine. Only a failing test waits this long."""
WINDOW_SIZE = 1366, 768

_LEFT_BUTTON = Qt.MouseButton.LeftButton
_NO_BUTTON = Qt.MouseButton.NoButton
# The event type, the button that changes state, and the buttons that are held afterwards.
_MOUSE_EVENTS = {
    "press": (QEvent.Type.MouseButtonPress, _LEFT_BUTTON, _LEFT_BUTTON),
    "drag": (QEvent.Type.MouseMove, _NO_BUTTON, _LEFT_BUTTON),
    "release": (QEvent.Type.MouseButtonRelease, _LEFT_BUTTON, _NO_BUTTON),
    "hover": (QEvent.Type.MouseMove, _NO_BUTTON, _NO_BUTTON),
}
_MOUSE_MOVE_THROTTLE_SECONDS = 0.03
_SCALE_BAR_HEIGHT = 60


def list_job_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("thyroscope")]


class PanelDriver:
    """Docks the panel in `viewer`, and operates it. Methods accept both Qt and magicgui widgets."""

    def __init__(self, viewer):
        self.viewer = viewer
        self.panel = dock_panel(viewer)
        self.window = self.panel.window()
        self.canvas = viewer.window._qt_viewer.canvas.native
        self.window.showNormal()
        self.window.resize(*WINDOW_SIZE)
        self.activate_window()

    @property
    def log_text(self):
        return self.panel.message_log.toPlainText()

    def activate_window(self):
        self.window.activateWindow()
        self.wait_until(self.window.isActiveWindow)

    def process_events(self, seconds=0.02):
        """Run the event loop for `seconds`. `QTest.qWait` would hold the GIL and starve the jobs."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            QApplication.processEvents()
            QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
            time.sleep(0.002)

    def wait_until(self, condition, timeout=TIMEOUT_SECONDS):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, self.log_text
            self.process_events(0.005)

    def wait_until_idle(self, timeout=TIMEOUT_SECONDS):
        """Wait until the panel has no running job and no deferred callback."""

        def is_idle():
            timers = self.window.findChildren(QTimer)
            return not any(timer.isActive() and isinstance(timer.parent(), JobBar | Panel) for timer in timers)

        self.wait_until(is_idle, timeout)

    def click(self, widget, position=None):
        widget = getattr(widget, "native", widget)
        self.wait_until(widget.isVisible)
        assert widget.isEnabled()
        QTest.mouseClick(widget, _LEFT_BUTTON, pos=position or QPoint(8, widget.height() // 2))

    def click_and_wait(self, button, timeout=TIMEOUT_SECONDS, position=None):
        self.click(button, position)
        self.wait_until_idle(timeout)

    def show_page(self, title, show_advanced=False):
        """Close any open views, expand the page `title`, and expand or collapse its More section."""
        navigator = self.panel.navigator
        while navigator.open_views:
            self.click(navigator.open_views[-1].back_button)
        self.click(navigator.header_buttons[PageName(title)])
        page = getattr(self.panel, f"{title.lower()}_page")
        if page.more_button.isChecked() != show_advanced:
            self.click(page.more_button)
        self.process_events()

    def press_keys(self, *keys):
        for key in keys:
            QTest.keySequence(QApplication.focusWidget() or self.canvas, QKeySequence(key))

    def enter_text(self, field, text):
        """Replace the contents of a magicgui `field` with `text`, and press Return."""
        editor = getattr(field, "line_edit", field).native
        self.wait_until(editor.isVisible)
        editor.selectAll()
        QTest.keyClicks(editor, f"{text}\r")

    def type_text(self, editor, text):
        """Click a Qt text `editor`, and replace its contents with `text`."""
        self.click(editor.viewport() if hasattr(editor, "viewport") else editor)
        editor.setFocus()
        editor.selectAll()
        QTest.keyClicks(editor, text)

    def select_menu_action(self, menu, text):
        """Open `menu`, and click its action `text`. A click on its button would block until the menu closes."""
        menu.popup(self.window.geometry().center())
        self.wait_until(menu.isVisible)
        action = next(action for action in menu.actions() if action.text() == text)
        QTest.mouseClick(menu, _LEFT_BUTTON, pos=menu.actionGeometry(action).center())
        self.process_events()

    def click_link(self, label):
        """Click the link in a rich-text `label`."""
        for y, x in np.ndindex(label.height() // 6, label.width() // 6):
            hovered = QSignalSpy(label.linkHovered)
            position = QPointF(6 * x, 6 * y)
            no_modifier = Qt.KeyboardModifier.NoModifier
            event = QMouseEvent(QEvent.Type.MouseMove, position, position, _NO_BUTTON, _NO_BUTTON, no_modifier)
            QApplication.sendEvent(label, event)
            if len(hovered):
                return self.click_and_wait(label, position=position.toPoint())
        raise AssertionError(f"There is no link in {label.text()!r}")

    def click_finding(self, row):
        """Click the gallery's tile of the finding at `row`."""
        table = self.panel.read_page.gallery_pane.table
        self.click_item(table, table.find_index(row))

    def sign_case(self, reader, category, comment=""):
        view = self.panel.read_page.sign_off_view
        if not view.isVisible():
            self.click(self.panel.read_page.sign_button)
        self.click(view.category_buttons[category])
        self.type_text(view.comment_field, comment)
        self.type_text(view.reader_field, reader)
        self.click_and_wait(view.sign_button)

    def enter_pixel_size(self, mpp):
        """Answer the dialog that asks for the slide's pixel size."""
        dialog = self.panel.findChild(QInputDialog)
        self.wait_until(dialog.isVisible)
        dialog.findChild(QDoubleSpinBox).selectAll()
        QTest.keyClicks(dialog.findChild(QDoubleSpinBox), str(mpp))
        QTest.keyClick(dialog, Qt.Key.Key_Return)
        self.activate_window()

    def select_option(self, combo_box, text):
        combo_box = getattr(combo_box, "native", combo_box)
        combo_box.setFocus()
        QTest.keyClick(combo_box, Qt.Key.Key_Home)
        for _ in range(combo_box.findText(text)):
            QTest.keyClick(combo_box, Qt.Key.Key_Down)
        assert combo_box.currentText() == text
        combo_box.clearFocus()

    def click_item(self, view, index):
        view.scrollTo(index)
        self.click(view.viewport(), view.visualRect(index).center())

    def edit_table_cell(self, row, column_key, text):
        table = self.panel.slides_page.table
        self.click_item(table, table.get_cell_index(row, column_key))
        QTest.keyClick(table, Qt.Key.Key_F2)
        QTest.keyClicks(QApplication.focusWidget(), text)
        QTest.keyClick(QApplication.focusWidget(), Qt.Key.Key_Return)
        self.process_events()

    def select_path(self, button, path):
        """Click `button`, with its file dialog stubbed to return `path`, and wait for the loader."""
        with patch.multiple(
            QFileDialog,
            getExistingDirectory=lambda *_, **__: str(path),
            getOpenFileName=lambda *_, **__: (str(path), ""),
            getOpenFileNames=lambda *_, **__: ([str(path)], ""),
            getSaveFileName=lambda *_, **__: (str(path), ""),
        ):
            self.click(button)
        self.wait_until(lambda: not self.panel.loader.job_bar.is_busy)

    def open_slide(self, path):
        self.show_page("Slides")
        self.select_path(self.panel.slides_page.open_slide_button, path)

    def open_project(self, directory):
        self.show_page("Slides")
        self.select_path(self.panel.slides_page.open_project_button, directory)
        self.wait_until_idle()

    def start_blind_reading(self, project_directory, model_path):
        """Open a project, select a model, turn on blind reading, and return to the Predict page."""
        page = self.panel.predict_page
        self.open_project(project_directory)
        self.show_page("Predict")
        self.select_path(page.browse_model_button, model_path)
        self.click_and_wait(self.panel.toolbar.worklist_button)
        self.click_and_wait(self.panel.worklist_view.blind_checkbox)
        self.show_page("Predict")

    def open_next_slide(self):
        """Press Page Down, and wait for the next slide's annotations."""
        state = self.panel.project_state
        previous_name = state.get_slide_name()
        self.press_keys("PgDown")
        self.wait_until(lambda: state.annotation_store and state.annotation_store.name != previous_name)

    def send_mouse_event(self, action, y, x, region=0):
        """Send "press", "drag", "release" or "hover" to the canvas, at a level-0 pixel of the slide."""
        camera = self.viewer.scene.camera
        world_position = self.panel.viewer_state.transform.from_level_0(region, np.array([y, x], float))
        y_offset, x_offset = (world_position - camera.center[-2:]) * camera.zoom
        position = QPointF(self.canvas.width() / 2 + x_offset, self.canvas.height() / 2 + y_offset)
        assert self.canvas.rect().contains(position.toPoint())
        event_type, button, held_buttons = _MOUSE_EVENTS[action]
        global_position = self.canvas.mapToGlobal(position)
        event = QMouseEvent(event_type, position, global_position, button, held_buttons, Qt.KeyboardModifier.NoModifier)
        QApplication.sendEvent(self.canvas, event)
        self.process_events(_MOUSE_MOVE_THROTTLE_SECONDS if event_type == QEvent.Type.MouseMove else 0.002)

    def turn_wheel(self, step_count, modifiers):
        center = QPointF(self.canvas.rect().center())
        phase = Qt.ScrollPhase.NoScrollPhase
        event = QWheelEvent(center, center, QPoint(), QPoint(0, 120 * step_count), _NO_BUTTON, modifiers, phase, False)
        QApplication.sendEvent(self.canvas, event)
        self.process_events()

    def click_slide(self, y, x):
        self.send_mouse_event("press", y, x)
        self.send_mouse_event("release", y, x)

    def drag_on_slide(self, *points):
        """Drag through (y, x) `points`, in level-0 pixels."""
        self.send_mouse_event("press", *points[0])
        for point in points[1:]:
            self.send_mouse_event("drag", *point)
        self.send_mouse_event("release", *points[-1])

    def capture_canvas(self, *layer_names):
        """Show only `layer_names`, fully opaque, and return the canvas as (height, width, 3) RGB."""
        for layer in self.viewer.layers:
            layer.visible = layer.name in layer_names
            layer.opacity = 1
        for _ in range(2):  # The first draw selects the pyramid level.
            self.process_events(0.05)
            image = self.viewer.screenshot(canvas_only=True, flash=False)
        # The scale bar is cropped, not hidden: Mesa 22 can crash when it draws a single layer after a deletion.
        return image[: -round(_SCALE_BAR_HEIGHT * self.panel.devicePixelRatio()), :, :3].astype(int)

    def needs_scrolling(self):
        """Return the horizontal and vertical overflow of the visible page or view in pixels, if it has any."""
        areas = (area for area in self.panel.navigator.findChildren(QScrollArea) if area.isVisible())
        overflows = [(area.horizontalScrollBar().maximum(), area.verticalScrollBar().maximum()) for area in areas]
        return next(filter(any, overflows), False)
