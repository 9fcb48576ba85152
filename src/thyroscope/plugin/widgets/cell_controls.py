"""The legend of the nuclei and cell group layers, with a checkbox for each."""

from qtpy.QtWidgets import QCheckBox, QGridLayout, QLabel, QWidget

from thyroscope.plugin.layers.cell_renderers import NUCLEUS_COLOR, POORLY_SEEN_COLOR
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.plugin.widgets.factory import create_label
from thyroscope.results.colors import UNCLASSIFIED_COLOR


class CellControls(QWidget):
    """Hidden while no cells are displayed."""

    def __init__(self, viewer_state: ViewerState) -> None:
        super().__init__()
        self._viewer_state = viewer_state
        self.groups_checkbox = QCheckBox("Groups")
        self.groups_checkbox.setToolTip("With a model, a group has the color of its class.")
        self.nuclei_checkbox = QCheckBox("Nuclei")
        self.nuclei_checkbox.setToolTip("Zoom in to see them.")
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        rows = (
            (self.groups_checkbox, ("10+ well seen", UNCLASSIFIED_COLOR), ("Fewer", UNCLASSIFIED_COLOR)),
            (self.nuclei_checkbox, ("Well seen", NUCLEUS_COLOR), ("Poorly seen", POORLY_SEEN_COLOR)),
        )
        for row, (checkbox, *entries) in enumerate(rows):
            layout.addWidget(checkbox, row, 0)
            for column, line_style, (title, color) in zip((1, 3), ("solid", "dashed"), entries, strict=True):
                swatch = QLabel()
                swatch.setFixedSize(18, 14)
                swatch.setStyleSheet(f"background: #303050; border: 2px {line_style} {color};")
                layout.addWidget(swatch, row, column)
                layout.addWidget(create_label(title), row, column + 1)
                layout.setColumnStretch(column + 1, 1)
        self.groups_checkbox.clicked.connect(lambda is_checked: viewer_state.update_style(shows_groups=is_checked))
        self.nuclei_checkbox.clicked.connect(lambda is_checked: viewer_state.update_style(shows_nuclei=is_checked))
        viewer_state.cells_changed.connect(self._update_controls)
        viewer_state.style_changed.connect(self._update_controls)
        self.hide()

    def _update_controls(self) -> None:
        self.setVisible(self._viewer_state.cell_overlay is not None)
        self.groups_checkbox.setChecked(self._viewer_state.style.shows_groups)
        self.nuclei_checkbox.setChecked(self._viewer_state.style.shows_nuclei)
