"""A live plot of training and validation recall."""

from collections.abc import Iterable

from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from thyroscope.evaluation.history import EpochMetrics


class TrainingCurves(QWidget):
    """Plots the epochs of the current training stage."""

    def __init__(self) -> None:
        super().__init__()
        self.epochs: list[EpochMetrics] = []
        self.setFixedHeight(110)
        self.hide()

    def add_epochs(self, partials: Iterable[object]) -> None:
        """Plot the `EpochMetrics` among a training job's `partials`. A stage's first epoch clears the plot."""
        for epoch in partials:
            if isinstance(epoch, EpochMetrics):
                self.epochs = [*self.epochs, epoch] if epoch.number > 1 else [epoch]
        self.setVisible(bool(self.epochs))
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        if self.epochs:
            with QPainter(self) as painter:
                self._draw_plot(painter)

    def _draw_plot(self, painter: QPainter) -> None:
        line_height = self.fontMetrics().height()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        axes = QRectF(self.rect()).adjusted(3 * line_height, line_height + 4, -6, -line_height - 2)
        painter.drawText(0, line_height - 2, f"Recall: {self.epochs[-1].stage}, epoch {self.epochs[-1].number}")
        for tick_label, y in (("100%", axes.top() + line_height / 2), ("0", axes.bottom())):
            painter.drawText(QPointF(0, y), tick_label)
        painter.setPen(QColor("gray"))
        painter.drawRect(axes)
        x_step = axes.width() / max(len(self.epochs) - 1, 1)
        curves = [
            ("Training", "#3d9be0", [epoch.train_recall for epoch in self.epochs]),
            ("Validation", "#e08214", [epoch.tune_recall for epoch in self.epochs if epoch.tune_recall is not None]),
        ]
        for curve_index, (title, color, recalls) in enumerate(curves):
            points = [
                QPointF(axes.left() + index * x_step, axes.bottom() - recall * axes.height())
                for index, recall in enumerate(recalls)
            ]
            painter.setPen(QPen(QColor(color), 2))
            painter.drawPolyline(QPolygonF(points))
            painter.drawText(QPointF(axes.left() + curve_index * axes.width() / 2, self.height() - 3), title)
            painter.setPen(QPen(QColor(color), 5, Qt.PenStyle.SolidLine, Qt.PenCapStyle.RoundCap))
            painter.drawPoints(QPolygonF(points))
