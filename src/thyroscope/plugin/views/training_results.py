"""A model's test metrics as a table, above the figures of its evaluation report."""

from typing import TYPE_CHECKING

from qtpy.QtCore import QLoggingCategory, Qt, QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtSvgWidgets import QSvgWidget
from qtpy.QtWidgets import QComboBox, QHeaderView, QSizePolicy, QTreeWidget, QTreeWidgetItem

from thyroscope.plugin.widgets.confusion_matrix import ConfusionMatrix
from thyroscope.plugin.widgets.factory import create_button, create_caption
from thyroscope.plugin.widgets.navigation import DetailView, Navigator

if TYPE_CHECKING:
    from thyroscope.workflows.project.model_summary import ModelSummary

_MIN_TABLE_HEIGHT, _MIN_FIGURE_HEIGHT = 120, 170


class TrainingResultsView(DetailView):
    def __init__(self, navigator: Navigator) -> None:
        super().__init__("Results")
        self._report_url = QUrl()
        self.table = QTreeWidget()
        self.table.setHeaderLabels(["Metric", "Value (95% CI)"])
        self.table.setRootIsDecorated(False)
        self.table.setStyleSheet("QTreeView { font-size: 11px; } QHeaderView::section { padding: 2px; }")
        if header := self.table.header():
            header.setSectionResizeMode(0, QHeaderView.ResizeMode.ResizeToContents)
        self.table.setMinimumHeight(_MIN_TABLE_HEIGHT)
        self.table.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Ignored)
        self.comparison_label = create_caption()
        self.notes_label = create_caption()
        self.figure_combo_box = QComboBox()
        self.figure_combo_box.setPlaceholderText("Plots are being drawn…")
        self.confusion_matrix = ConfusionMatrix()
        self.confusion_matrix.setMinimumHeight(_MIN_FIGURE_HEIGHT)
        self.figure_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.svg_widget = QSvgWidget()
        self.svg_widget.setMinimumHeight(_MIN_FIGURE_HEIGHT)
        self.svg_widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        # Qt warns about each construct of matplotlib that it skips.
        QLoggingCategory.setFilterRules("qt.svg*.warning=false")
        self.report_button = create_button("Full report")
        self.header_layout.addWidget(self.report_button)
        self.body_layout.addWidget(self.comparison_label)
        self.body_layout.addWidget(self.table, stretch=1)
        self.body_layout.addWidget(self.notes_label)
        self.body_layout.addWidget(self.figure_combo_box)
        self.body_layout.addWidget(self.svg_widget, stretch=1)
        self.body_layout.addWidget(self.confusion_matrix, stretch=1)
        self.figure_combo_box.currentIndexChanged.connect(self._show_selected_figure)
        self.report_button.clicked.connect(lambda: QDesktopServices.openUrl(self._report_url))
        navigator.add_view(self)

    def show_summary(self, summary: "ModelSummary") -> None:
        self.title_label.setText(f"{summary.name}: test results")
        self.table.clear()
        self.table.addTopLevelItems([QTreeWidgetItem(row) for row in summary.rows])
        for label, text in (
            (self.comparison_label, summary.comparison_text),
            (self.notes_label, " ".join(summary.notes)),
        ):
            label.setText(text)
            label.setVisible(bool(text))
        self._report_url = QUrl.fromLocalFile(str(summary.report.resolve()))
        self.figure_combo_box.clear()
        if summary.confusion:
            self.confusion_matrix.show_counts(summary.classes, summary.confusion)
            self.figure_combo_box.addItem("Confusion matrix: click a cell for its errors")
        for path in summary.figures:
            title = path.stem.replace("-", " ").capitalize().replace("Roc", "ROC").replace(" cam", "-CAM")
            self.figure_combo_box.addItem(title, str(path))
        self.figure_combo_box.setCurrentIndex(0 if self.figure_combo_box.count() else -1)
        self._show_selected_figure()

    def _show_selected_figure(self) -> None:
        path = self.figure_combo_box.currentData()
        self.svg_widget.setVisible(bool(path))
        self.confusion_matrix.setVisible(not path and self.figure_combo_box.currentIndex() == 0)
        if path and (renderer := self.svg_widget.renderer()):
            self.svg_widget.load(path)
            renderer.setAspectRatioMode(Qt.AspectRatioMode.KeepAspectRatio)
