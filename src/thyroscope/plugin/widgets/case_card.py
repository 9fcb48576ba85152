"""The case card: the suggested category, its probabilities, adequacy, quality, and the reasons for review."""

from html import escape

from qtpy.QtCore import QRectF, Qt, Signal  # type: ignore[attr-defined]
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPalette
from qtpy.QtWidgets import QLabel, QVBoxLayout, QWidget

from thyroscope.classes import NEEDS_REVIEW, format_slide_label
from thyroscope.nuclei.adequacy import ADEQUACY_CAVEAT
from thyroscope.plugin.widgets.factory import create_caption, create_label, create_separator
from thyroscope.plugin.widgets.icons import ACCENT_COLOR, SUCCESS_COLOR, WARNING_COLOR
from thyroscope.reading.assessment import ADEQUACY_CRITERION, Assessment, format_count, format_sentence
from thyroscope.results.colors import NOVEL_COLOR, get_class_colors
from thyroscope.results.reasons import Evidence, Reason

_BAR_PITCH = 17
_TITLE_FRACTION = 0.52
_VALUE_WIDTH = 42
_ADEQUACY = Reason(text="", evidence=Evidence.ADEQUACY)


class _ProbabilityBars(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.bars: list[tuple[str, float, str]] = []
        """(title, probability, color)."""

    def show_bars(self, bars: list[tuple[str, float, str]]) -> None:
        self.bars = bars
        self.setFixedHeight(_BAR_PITCH * len(bars))
        self.setAccessibleName(", ".join(f"{title} {probability:.0%}" for title, probability, _ in bars))
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        painter = QPainter(self)
        painter.setPen(self.palette().color(QPalette.ColorRole.WindowText))
        title_width = round(_TITLE_FRACTION * self.width())
        for index, (title, probability, color) in enumerate(self.bars):
            line = QRectF(4, index * _BAR_PITCH, self.width() - 4, _BAR_PITCH)
            elided = self.fontMetrics().elidedText(title, Qt.TextElideMode.ElideRight, title_width - 4)
            painter.drawText(line, Qt.AlignmentFlag.AlignVCenter, elided)
            painter.drawText(line, Qt.AlignmentFlag.AlignVCenter | Qt.AlignmentFlag.AlignRight, f"{probability:.0%}")
            track = line.adjusted(title_width, 4, -_VALUE_WIDTH, -4)
            painter.fillRect(track, QColor(128, 128, 128, 60))
            track.setWidth(probability * track.width())
            painter.fillRect(track, QColor(color))


class CaseCard(QWidget):
    evidence_requested = Signal(object)
    """Emitted with a `Reason`."""

    def __init__(self) -> None:
        super().__init__()
        self.caption_label = create_caption()
        self.category_label = create_label()
        self.probability_bars = _ProbabilityBars()
        self.adequacy_label = self._create_link_label(_ADEQUACY)
        self.adequacy_label.setToolTip(f"<p>{ADEQUACY_CRITERION} {ADEQUACY_CAVEAT}</p>")
        self.quality_label = create_label()
        self.quality_label.setToolTip("Blood is a fraction of the stained area, and blur a fraction of the nuclei.")
        self.reason_labels: list[QLabel] = []
        self._reason_column = QWidget()
        self._reason_layout = QVBoxLayout(self._reason_column)
        self._reason_layout.setContentsMargins(0, 0, 0, 4)
        self._reason_layout.setSpacing(3)
        self._bars_caption = create_caption("Probabilities, not reliable on this slide")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        for widget in (
            self.caption_label,
            self.category_label,
            self._reason_column,
            self._bars_caption,
            self.probability_bars,
            create_separator(),
            self.adequacy_label,
            self.quality_label,
        ):
            layout.addWidget(widget)

    def show_assessment(self, assessment: Assessment, custom_colors: dict[str, str], placeholder: str) -> None:
        """Display `assessment`. Without a category, `placeholder` takes its place."""
        classes = list(assessment.probabilities)
        colors = dict(zip(classes, get_class_colors(classes, custom_colors), strict=True))
        category = assessment.category
        color = NOVEL_COLOR if category == NEEDS_REVIEW else colors.get(category or "", "gray")
        self.caption_label.setText("Suggested by the model" if category else "")
        self.caption_label.setVisible(bool(category))
        self.category_label.setText(assessment.describe_category() if category else placeholder)
        self.category_label.setStyleSheet(
            f"font-size: {22 if category else 15}px; font-weight: bold; border-left: 6px solid {color}; padding: 2px;"
        )
        # Gray bars do not compete with "Needs review".
        colors = dict.fromkeys(classes, "gray") if category == NEEDS_REVIEW else colors
        self._bars_caption.setVisible(bool(classes) and category == NEEDS_REVIEW)
        bars = [(format_slide_label(name), assessment.probabilities[name], colors[name]) for name in reversed(classes)]
        self.probability_bars.show_bars(bars)
        cells = assessment.cellularity
        self.adequacy_label.setVisible(cells is not None)
        self.quality_label.setVisible(bool(cells or category))
        self.quality_label.setText("Cells were not counted, so adequacy is unknown.")
        if cells:
            symbol, color = ("✔", SUCCESS_COLOR) if cells.is_adequate else ("▲", WARNING_COLOR)
            link = _format_link("List") if cells.group_count else ""
            self.adequacy_label.setText(f"{_format_symbol(symbol, color)} <b>{cells.describe_adequacy()}</b> {link}")
            nuclei = format_count(cells.nucleus_count, "nucleus", "nuclei")
            self.quality_label.setText(
                f"Blood {cells.blood_fraction:.0%} · Blur {cells.blurred_fraction:.0%} · {nuclei}"
            )
        self._show_reasons(assessment.review_reasons)

    def _show_reasons(self, reasons: list[Reason]) -> None:
        for label in self.reason_labels:
            label.hide()
            label.deleteLater()
        self._reason_column.setVisible(bool(reasons))
        self.reason_labels = list(map(self._create_link_label, reasons))
        for label, reason in zip(self.reason_labels, reasons, strict=True):
            link = _format_link("Show") if reason.evidence else ""
            label.setText(f"{_format_symbol('▲', WARNING_COLOR)} {escape(format_sentence(reason.text))} {link}")
            self._reason_layout.addWidget(label)

    def _create_link_label(self, reason: Reason) -> QLabel:
        label = create_label()
        label.setTextFormat(Qt.TextFormat.RichText)
        label.setTextInteractionFlags(
            Qt.TextInteractionFlag.LinksAccessibleByMouse | Qt.TextInteractionFlag.LinksAccessibleByKeyboard
        )
        label.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        label.linkActivated.connect(lambda _: self.evidence_requested.emit(reason))
        return label


def _format_symbol(symbol: str, color: str) -> str:
    return f'<span style="color: {color}">{symbol}</span>'


def _format_link(text: str) -> str:
    return f'<a href="#" style="color: {ACCENT_COLOR}">{text}</a>'
