"""The gallery pane: the current slide's findings, with a filter and a size control."""

from qtpy.QtCore import QModelIndex, Qt
from qtpy.QtWidgets import QComboBox, QHBoxLayout, QLabel, QSlider, QVBoxLayout, QWidget

from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_label
from thyroscope.plugin.widgets.finding_table import DEFAULT_TILE_SIZE, FindingTable
from thyroscope.reading.selection import ALL_FINDINGS, FINDING_FILTERS, FindingFilter, build_sections

_MIN_TILE_SIZE, _MAX_TILE_SIZE = 100, 400
_MIN_HEIGHT = 120


class GalleryPane(QWidget):
    def __init__(self, context: PanelContext) -> None:
        super().__init__()
        self._context = context
        self._state = state = context.reading_state
        self.table = FindingTable(state, context.message_log)
        self.filter_combo_box = QComboBox()
        self.filter_combo_box.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.filter_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.count_label = create_label()
        self.count_label.setWordWrap(False)
        self.size_slider = QSlider(Qt.Orientation.Horizontal)
        self.size_slider.setRange(_MIN_TILE_SIZE, _MAX_TILE_SIZE)
        self.size_slider.setValue(DEFAULT_TILE_SIZE)
        self.size_slider.setPageStep(40)
        self.size_slider.setFixedWidth(130)
        self.size_slider.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self._filters = list(FINDING_FILTERS)
        header = QHBoxLayout()
        header.addWidget(self.filter_combo_box)
        header.addWidget(self.count_label, stretch=1)
        header.addWidget(QLabel("Size"))
        header.addWidget(self.size_slider)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 0, 4, 0)
        layout.setSpacing(2)
        layout.addLayout(header)
        layout.addWidget(self.table)
        self.setMinimumHeight(_MIN_HEIGHT)
        self.filter_combo_box.activated.connect(lambda index: self.apply_filter(self._filters[index]))
        self.size_slider.valueChanged.connect(self.table.set_tile_size)
        self.table.clicked.connect(self._select_tile)
        state.case_changed.connect(self._reset_filter)
        state.coverage_changed.connect(self._update_count)
        context.project_state.annotations_changed.connect(self._update_tags)
        self._reset_filter()

    def apply_filter(self, finding_filter: FindingFilter) -> None:
        """List the findings that pass `finding_filter` now. The list does not change as they are marked."""
        self._filters = list(dict.fromkeys([*FINDING_FILTERS, finding_filter]))
        self.filter_combo_box.clear()
        self.filter_combo_box.addItems([entry.title for entry in self._filters])
        self.filter_combo_box.setCurrentIndex(self._filters.index(finding_filter))
        reading, colors = self._state.reading, self._context.viewer_state.custom_colors
        sections = build_sections(reading, finding_filter, colors) if reading else []
        self.table.show_sections(reading, sections)
        self._update_count()

    def _reset_filter(self) -> None:
        self.apply_filter(ALL_FINDINGS)
        self._update_tags()

    def _update_tags(self) -> None:
        store, reading = self._context.project_state.annotation_store, self._state.reading
        if store and reading and reading.update_tagged_findings(store.annotations):
            self.apply_filter(self._filters[self.filter_combo_box.currentIndex()])

    def _select_tile(self, index: QModelIndex) -> None:
        if (row := self.table.get_finding_row(index)) is not None:
            navigator = self._context.navigator
            if navigator.current_page is not PageName.READ:
                navigator.show_page(PageName.READ)
            self._state.select_finding(row, moves_view=True)

    def _update_count(self) -> None:
        reading = self._state.reading
        if not reading or not (reading.cells or reading.result or len(reading.findings)):
            self.count_label.setText("Analyze the slide, under Read, to list its cell groups." if reading else "")
            return
        is_seen = reading.findings["is_seen"].to_numpy()
        listed_count = sum(len(section.rows) for section in self.table.sections)
        seen_count = sum(is_seen[section.rows].sum() for section in self.table.sections)
        self.count_label.setText(f"{seen_count:,} of {listed_count:,} seen" if listed_count else "No findings")
