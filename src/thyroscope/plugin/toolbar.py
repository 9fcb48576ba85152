"""The toolbar: opening, magnification, measuring, overlays and panes."""

from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFrame, QLabel, QMenu, QSizePolicy, QToolButton, QWidget
from superqt import QFlowLayout

from thyroscope.plugin.layers.result_overlay import OverlayShape
from thyroscope.plugin.state.extended_focus import find_extended_focus_layers, show_extended_focus
from thyroscope.plugin.state.ruler import Ruler
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut
from thyroscope.plugin.widgets.icons import IconButton
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.progress import LogMessage
from thyroscope.workflows.project.panel_jobs import fuse_planes_job

_MAGNIFICATIONS = 2, 10, 20, 40
_BUTTON_HEIGHT = 28


class Toolbar(QWidget):
    """Connects the buttons that act on the viewer. `Panel` and `WindowLayout` connect the others."""

    def __init__(self, context: PanelContext) -> None:
        super().__init__()
        self._context = context
        self._viewer_state = state = context.viewer_state
        self.ruler = Ruler(state)
        toggle = partial(IconButton, is_checkable=True)
        self.open_button = IconButton("folder_open_outline", "Open slides or a recent project")
        self.open_menu = QMenu(self)
        self.open_button.setMenu(self.open_menu)
        self.open_button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.worklist_button = IconButton("format_list_checks", "Worklist", "Shift+W")
        self.previous_button = IconButton("chevron_left", "Previous slide", "PgUp")
        self.next_button = IconButton("chevron_right", "Next slide", "PgDown")
        self.fit_button = IconButton("fit_to_screen_outline", "Whole slide (Ctrl+0)")  # The shortcut is napari's.
        self.magnification_buttons = {
            value: toggle("", f"Magnification {value}×", f"Ctrl+{number}", text=f"{value}×")
            for number, value in enumerate(_MAGNIFICATIONS, start=1)
        }
        self.magnification_label = QLabel()
        self.magnification_label.setToolTip("At 40×, a screen pixel spans 0.25 µm.")
        self.magnification_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.magnification_label.setFixedSize(58, _BUTTON_HEIGHT)
        self.magnification_label.setStyleSheet("font-weight: bold;")
        self.plane_label = QLabel()
        self.plane_label.setToolTip("Hold Ctrl and turn the wheel to change the focal plane.")
        self.plane_label.setFixedHeight(_BUTTON_HEIGHT)
        self.extended_focus_button = toggle("image_filter_center_focus", "Extended focus: fuse the planes", "Shift+E")
        self._fusion_job_bar = JobBar(context.message_log, hidden_parent=self)
        self.ruler_button = toggle("ruler", "Ruler: drag on the slide", "Shift+R")
        self.pin_button = IconButton("camera_plus_outline", "Pin this field of view for the report", "Shift+P")
        self.overlays_button = toggle("eye_outline", "Show overlays", "H")
        self.nuclei_button = toggle("scatter_plot_outline", "Outline nuclei at high power", "Shift+N")
        self.grid_button = toggle("grid", "Patch grid", "Shift+D")
        self.gallery_button = toggle("view_grid_outline", "Gallery", "Shift+G")
        self.map_button = toggle("map_outline", "Overview map", "Shift+M")
        self.map_button.setChecked(True)
        self.compare_button = toggle("compare", "Two slides side by side", "Shift+C")
        self.layers_button = toggle("layers_outline", "napari's layer controls", "Shift+L")
        self._build_layout()
        self._connect_signals()
        self._show_view()
        self._show_style()

    def use_single_row(self) -> None:
        """Take the width that fits every button, instead of wrapping."""
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setFixedHeight(_BUTTON_HEIGHT + 2)

    def request_extended_focus(self) -> None:
        """Fuse the focal planes of the current slide in the background, if it has several, and display the result."""
        state = self._viewer_state
        if (slide := state.slide) and slide.planes > 1:
            on_done = partial(show_extended_focus, state, slide)
            self._fusion_job_bar.start(partial(fuse_planes_job, slide), on_done=on_done)

    def _build_layout(self) -> None:
        layout = QFlowLayout(self)
        layout.setContentsMargins(2, 0, 2, 0)
        layout.setHorizontalSpacing(1)
        layout.setVerticalSpacing(1)
        groups: list[list[QWidget]] = [
            [self.open_button, self.worklist_button, self.previous_button, self.next_button],
            [self.fit_button, *self.magnification_buttons.values(), self.magnification_label],
            [self.ruler_button, self.pin_button],
            [self.overlays_button, self.nuclei_button, self.grid_button],
            [self.gallery_button, self.map_button, self.compare_button, self.layers_button],
        ]
        for group in groups:
            if group is not groups[0]:
                separator = QFrame()
                separator.setFixedSize(9, _BUTTON_HEIGHT)
                separator.setStyleSheet("margin: 5px 4px; padding: 0; background: rgba(128, 128, 128, 110);")
                layout.addWidget(separator)
            for widget in group:
                layout.addWidget(widget)
                if isinstance(widget, IconButton):
                    widget.setFixedHeight(_BUTTON_HEIGHT)
                    if widget.key:
                        add_shortcut(self, widget.key, widget.click)
        layout.addWidget(self.extended_focus_button)
        layout.addWidget(self.plane_label)
        add_shortcut(self.extended_focus_button, self.extended_focus_button.key, self.extended_focus_button.click)

    def _connect_signals(self) -> None:
        state, context = self._viewer_state, self._context
        catch_errors = context.message_log.catch_errors
        self.previous_button.clicked.connect(catch_errors(partial(context.loader.open_adjacent_slide, -1)))
        self.next_button.clicked.connect(catch_errors(partial(context.loader.open_adjacent_slide, 1)))
        self.fit_button.clicked.connect(state.camera.fit_view)
        for value, button in self.magnification_buttons.items():
            button.clicked.connect(catch_errors(partial(self._set_magnification, value)))
        self.ruler_button.toggled.connect(self.ruler.set_active)
        self.pin_button.clicked.connect(catch_errors(self._pin_view))
        self.overlays_button.clicked.connect(lambda is_checked: state.update_style(is_hidden=not is_checked))
        self.nuclei_button.clicked.connect(lambda is_checked: state.update_style(shows_nuclei=is_checked))
        self.grid_button.clicked.connect(
            lambda is_checked: state.update_style(shape=OverlayShape.GRID if is_checked else OverlayShape.SMOOTH)
        )
        self.extended_focus_button.clicked.connect(catch_errors(self._toggle_extended_focus))
        state.layers_changed.connect(self._show_view)
        state.camera.view_changed.connect(self._show_view)
        state.slide_changed.connect(self._show_view)
        state.style_changed.connect(self._show_style)

    def _set_magnification(self, magnification: float) -> None:
        state = self._viewer_state
        self._show_view()
        if state.require_slide().mpp:
            state.camera.set_magnification(magnification)
        else:
            self._context.loader.prompt_for_pixel_size(on_opened=partial(state.camera.set_magnification, magnification))

    def _toggle_extended_focus(self) -> None:
        state = self._viewer_state
        if layers := find_extended_focus_layers(state):
            state.remove_layers(layers)
        else:
            self.request_extended_focus()

    def _pin_view(self) -> None:
        self._context.reading_state.pin_view()
        self._context.message_log.show_message(LogMessage("This field of view is pinned for the report."))

    def _show_view(self) -> None:
        state = self._viewer_state
        magnification = state.camera.get_magnification() or 0
        text = f"{magnification:.2g}×" if magnification < 10 else f"{magnification:.0f}×"
        self.magnification_label.setText(text if magnification else "–")
        for value, button in self.magnification_buttons.items():
            button.setChecked(abs(magnification / value - 1) < 0.01)
        plane_count = state.slide.planes if state.slide else 1
        is_fused = bool(find_extended_focus_layers(state))
        text = "Extended focus" if is_fused else f"Focal plane {state.camera.get_visible_plane() + 1} of {plane_count}"
        self.plane_label.setText(text * (plane_count > 1))
        for widget in (self.plane_label, self.extended_focus_button):
            widget.setVisible(plane_count > 1)
        self.extended_focus_button.setChecked(is_fused)

    def _show_style(self) -> None:
        state = self._viewer_state
        self.overlays_button.setChecked(not state.are_overlays_hidden)
        self.nuclei_button.setChecked(state.style.shows_nuclei)
        self.grid_button.setChecked(state.style.shape is not OverlayShape.SMOOTH)
