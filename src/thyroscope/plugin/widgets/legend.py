"""Color legends, and the controls that select the visible result overlay."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QComboBox, QGridLayout, QLabel, QSlider, QWidget

from thyroscope.classes import NONDIAGNOSTIC, format_patch_label
from thyroscope.plugin.layers.factory import Legend
from thyroscope.plugin.layers.result_overlay import BAG_CLASS_LAYER, CLASS_LAYER, GRAD_CAM_LAYER, OverlayShape
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.widgets.factory import create_label
from thyroscope.results.colors import ATTENTION_COLORMAP
from thyroscope.results.result import ResultSpec


def create_swatch_legend(legend: Legend) -> QWidget:
    """Return a two-column grid of color swatches with their titles."""
    widget = QWidget()
    layout = QGridLayout(widget)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(3)
    for index, (title, color) in enumerate(legend):
        swatch = QLabel()
        swatch.setFixedSize(14, 14)
        swatch.setStyleSheet(f"background: {color}; border: 1px solid gray;")
        row, column = divmod(index, 2)
        layout.addWidget(swatch, row, 2 * column)
        layout.addWidget(create_label(title), row, 2 * column + 1)
        layout.setColumnStretch(2 * column + 1, 1)
    return widget


def _create_color_bar(colormap: str, min_label: str, max_label: str) -> QWidget:
    stops = ", ".join(f"stop:{value:.2f} {to_hex(colormaps[colormap](value))}" for value in np.linspace(0, 1, 9))
    gradient = QLabel()
    gradient.setFixedHeight(12)
    gradient.setStyleSheet(f"background: qlineargradient(x1:0, y1:0, x2:1, y2:0, {stops});")
    widget = QWidget()
    layout = QGridLayout(widget)
    layout.setContentsMargins(0, 0, 0, 0)
    for column, child in enumerate((QLabel(min_label), gradient, QLabel(max_label))):
        layout.addWidget(child, 0, column)
    layout.setColumnStretch(1, 1)
    return widget


class OverlayControls(QWidget):
    """Edits the viewer's `OverlayStyle`, and displays the selected layer's legend. Hidden while there is no result."""

    def __init__(self, viewer_state: ViewerState) -> None:
        super().__init__()
        self._viewer_state = viewer_state
        self._legend = QWidget()
        self._legend_cache_key: tuple[ResultSpec, str] | None = None
        self.layer_combo_box = QComboBox()
        self.shape_combo_box = QComboBox()
        self.shape_combo_box.addItems(list(OverlayShape))
        self.confidence_slider = QSlider(Qt.Orientation.Horizontal)
        self.confidence_slider.setRange(0, 99)
        self._confidence_label = QLabel()
        self._layout = layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        for column, widget in enumerate((self.layer_combo_box, self.shape_combo_box)):
            layout.addWidget(widget, 0, column)
        layout.addWidget(self._confidence_label, 2, 0)
        layout.addWidget(self.confidence_slider, 2, 1)
        layout.setColumnStretch(0, 1)
        update_style = viewer_state.update_style
        self.layer_combo_box.textActivated.connect(lambda name: update_style(layer_name=name))
        self.shape_combo_box.textActivated.connect(lambda title: update_style(shape=OverlayShape(title)))
        self.confidence_slider.valueChanged.connect(lambda percent: update_style(min_confidence=percent / 100))
        viewer_state.result_changed.connect(self._update_controls)
        viewer_state.style_changed.connect(self._update_controls)
        self.hide()

    def _update_controls(self) -> None:
        overlay = self._viewer_state.result_overlay
        style = self._viewer_state.style
        self.setVisible(overlay is not None)
        self.shape_combo_box.setCurrentText(style.shape)
        self._confidence_label.setText(f"Hide below {style.min_confidence:.0%} confidence")
        if not overlay:
            return
        cache_key = overlay.heatmaps.spec, style.layer_name
        if cache_key == self._legend_cache_key:
            return
        self._legend_cache_key = cache_key
        self.layer_combo_box.clear()
        self.layer_combo_box.addItems(overlay.layer_names)
        self.layer_combo_box.setCurrentText(style.layer_name)
        for widget in (self.confidence_slider, self._confidence_label):
            widget.setVisible(style.layer_name in (CLASS_LAYER, BAG_CLASS_LAYER))
        self._legend.hide()
        self._legend.deleteLater()
        if spec := overlay.heatmap_specs.get(style.layer_name):
            self._legend = _create_color_bar(spec.colormap, spec.min_label, spec.max_label)
        elif style.layer_name == GRAD_CAM_LAYER:
            self._legend = _create_color_bar(ATTENTION_COLORMAP, "weak", "strong evidence")
        else:
            self._legend = create_swatch_legend(
                [entry for entry in overlay.heatmaps.legend if entry[0] != format_patch_label(NONDIAGNOSTIC)]
            )
        self._layout.addWidget(self._legend, 1, 0, 1, 2)
