"""The Tile page's controls for the project's cell detector."""

from pathlib import Path

from qtpy.QtCore import Signal  # type: ignore[attr-defined]
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QLabel, QWidget

from thyroscope.nuclei.weights import DetectorManifest
from thyroscope.plugin.views.corrections import CorrectionView
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button
from thyroscope.workflows.project.detector import get_detector_path, list_detectors, select_detector


class DetectorSelector(QWidget):
    """A combo box of the shipped and the fine-tuned detectors, and a button that opens the `CorrectionView`."""

    changed = Signal()

    def __init__(self, context: PanelContext) -> None:
        super().__init__()
        self._project_state = context.project_state
        self._detector_paths: list[Path | None] = []
        self.combo_box = QComboBox()
        self.combo_box.setToolTip("The cell detector for Detect, the Group tool and the dataset.")
        self.combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.correct_button = create_button("Correct nuclei…", "Adapt the cell detector to your lab's slides.")
        self.correction_view = CorrectionView(context, self._list_detectors)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(QLabel("Detector"))
        layout.addWidget(self.combo_box, stretch=1)
        layout.addWidget(self.correct_button)
        catch_errors = context.message_log.catch_errors
        self.correct_button.clicked.connect(catch_errors(self.correction_view.open))
        self.combo_box.activated.connect(catch_errors(self._select_detector))
        context.project_state.project_changed.connect(self._list_detectors)
        self._list_detectors()

    def _list_detectors(self) -> None:
        project = self._project_state.project
        selected_path = get_detector_path(project) if project else None
        self._detector_paths = list(dict.fromkeys([None, *(list_detectors(project) if project else []), selected_path]))
        self.combo_box.clear()
        self.combo_box.addItems([_describe_detector(path) for path in self._detector_paths])
        self.combo_box.setCurrentIndex(self._detector_paths.index(selected_path))
        self.changed.emit()

    def _select_detector(self) -> None:
        if project := self._project_state.project:
            select_detector(project, self._detector_paths[self.combo_box.currentIndex()])
            self.changed.emit()


def _describe_detector(path: Path | None) -> str:
    if path is None:
        return "Shipped"
    if not (manifest := DetectorManifest.find(path)):
        return f"{path.name} (missing)"
    return f"{path.name} ({manifest.field_count} field{'s' * (manifest.field_count != 1)})"
