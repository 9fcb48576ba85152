"""The project's specimens in order of predicted risk, with their sign-off status and blind reading."""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from qtpy.QtCore import QSize, Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QCheckBox, QComboBox, QFileDialog, QLineEdit, QTreeWidget, QTreeWidgetItem

from thyroscope.classes import NEEDS_REVIEW, format_slide_label, get_label_scale
from thyroscope.errors import UsageError
from thyroscope.plugin.state.project import PageName
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import create_button, create_caption, create_icon, create_pixmap, create_row
from thyroscope.plugin.widgets.icons import ERROR_COLOR, SUCCESS_COLOR, WARNING_COLOR
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.progress import LogMessage
from thyroscope.reading.sign_offs import CaseStatus
from thyroscope.results.colors import NOVEL_COLOR, get_class_colors
from thyroscope.workflows.project.panel_jobs import export_agreement_job, load_worklist_job
from thyroscope.workflows.project.unblinding import Blinding

_COLUMN_WIDTHS = {"#": 28, "Specimen": 128, "Suggested": 98, "Status": 98}
RANK_COLUMN, SPECIMEN_COLUMN, SUGGESTED_COLUMN, STATUS_COLUMN = range(len(_COLUMN_WIDTHS))
_ROW_ROLE = Qt.ItemDataRole.UserRole
_THUMBNAIL_SIZE = 36
_STATUS_COLORS = {
    CaseStatus.NOT_SIGNED: "gray",
    CaseStatus.DISCORDANT: ERROR_COLOR,
    CaseStatus.SLIDES_CHANGED: WARNING_COLOR,
}
_ANY_STATUS, _ANY_SUGGESTION = "Any status", "Any suggestion"


class _Entry(NamedTuple):
    """What the filters and the reasons need of a row."""

    slide_name: str
    status: str
    suggestion: str
    reasons: str


class WorklistView(DetailView):
    def __init__(self, context: PanelContext) -> None:
        super().__init__("Worklist")
        self._context = context
        self._project_state = context.project_state
        self.blind_checkbox = QCheckBox("Blind")
        self.blind_checkbox.setToolTip("Hide each specimen's prediction until you have signed or recorded a category.")
        self.search_field = QLineEdit()
        self.search_field.setPlaceholderText("Search")
        self.status_combo_box = QComboBox()
        self.status_combo_box.addItems([_ANY_STATUS, *CaseStatus])
        self.suggestion_combo_box = QComboBox()
        for combo_box in (self.status_combo_box, self.suggestion_combo_box):
            combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
            combo_box.activated.connect(self._apply_filters)
        self.specimen_list = QTreeWidget()
        self.specimen_list.setHeaderLabels(list(_COLUMN_WIDTHS))
        self.specimen_list.setRootIsDecorated(False)
        self.specimen_list.setUniformRowHeights(True)
        self.specimen_list.setIconSize(QSize(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        self.specimen_list.setSortingEnabled(True)
        self.specimen_list.sortByColumn(RANK_COLUMN, Qt.SortOrder.AscendingOrder)
        self.specimen_list.setStyleSheet(
            "QTreeView { font-size: 11px; } QTreeView::item { height: 40px; } QHeaderView::section { padding: 2px; }"
        )
        for column, width in enumerate(_COLUMN_WIDTHS.values()):
            self.specimen_list.setColumnWidth(column, width)
        self.read_button = create_button("Read this case", "Or double-click a row.")
        self.reasons_label = create_caption()
        self.category_combo_box = QComboBox()
        self.record_button = create_button("Record", "Record the current specimen's category. It cannot be changed.")
        self.agreement_button = create_button("Agreement…")
        self._reading_controls = create_row(self.category_combo_box, self.record_button, self.agreement_button)
        self._job_bar = JobBar(context.message_log, hidden_parent=self)
        self._entries: list[_Entry] = []
        self.header_layout.addWidget(self.blind_checkbox)
        self.header_layout.insertWidget(2, self.search_field, stretch=2)
        self.body_layout.addWidget(create_row(self.status_combo_box, self.suggestion_combo_box))
        self.body_layout.addWidget(self.specimen_list, stretch=1)
        self.body_layout.addWidget(self.reasons_label)
        self.body_layout.addWidget(self._reading_controls)
        self.body_layout.addWidget(self.read_button)
        catch_errors = context.message_log.catch_errors
        self.specimen_list.itemClicked.connect(self._open_specimen)
        self.specimen_list.itemActivated.connect(self._open_specimen)
        self.specimen_list.itemDoubleClicked.connect(lambda *_: self.read_button.click())
        self.read_button.clicked.connect(lambda: context.navigator.show_page(PageName.READ))
        self.search_field.textChanged.connect(self._apply_filters)
        self._project_state.status_changed.connect(self._show_thumbnails)
        self.blind_checkbox.clicked.connect(
            catch_errors(lambda: self._project_state.set_blind(self.blind_checkbox.isChecked()))
        )
        self.record_button.clicked.connect(catch_errors(self._record_reading))
        self.agreement_button.clicked.connect(catch_errors(self._export_agreement))
        for signal in (self._project_state.blinding_changed, self._project_state.results_changed):
            signal.connect(catch_errors(self._reload_if_open))
        context.viewer_state.slide_changed.connect(self._show_current_specimen)
        context.navigator.add_view(self)

    def open(self) -> None:
        """Display the worklist, or raise `UsageError` if there is no project."""
        self._load_specimens()
        self.specimen_list.clear()
        self.category_combo_box.clear()
        for category in get_label_scale(self._project_state.require_project().settings.classes):
            self.category_combo_box.addItem(format_slide_label(category), category)
        self.category_combo_box.setPlaceholderText("Your category")
        self.category_combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self._show_current_specimen()
        self._context.navigator.open_view(self)

    def _reload_if_open(self) -> None:
        if self in self._context.navigator.open_views:
            self._load_specimens()

    def _load_specimens(self) -> None:
        project = self._project_state.require_project()
        self.blind_checkbox.setChecked(project.settings.is_blind)
        self._reading_controls.setVisible(project.settings.is_blind)
        create_job = partial(load_worklist_job, project, self._project_state.model_path)
        self._job_bar.start(create_job, on_done=self._show_specimens)

    def _show_specimens(self, specimens: pd.DataFrame) -> None:
        """List `specimens`. Blinded specimens come first, by name, because their rank would reveal the prediction."""
        is_blinded = specimens["name"].map(self._project_state.is_blinded).astype(bool)
        self._project_state.mark_predictions_shown(specimens["name"][~is_blinded & specimens["has_prediction"]])
        ordered = pd.concat([specimens[is_blinded].sort_values("name"), specimens[~is_blinded]])
        classes = get_label_scale(self._project_state.require_project().settings.classes)
        colors = dict(zip(classes, get_class_colors(classes, self._context.viewer_state.custom_colors), strict=True))
        self.specimen_list.clear()
        self._entries = []
        rows = ordered.to_dict("records")
        self.specimen_list.addTopLevelItems(
            [self._create_item(row, colors | {NEEDS_REVIEW: NOVEL_COLOR}) for row in rows]
        )
        selected_suggestion = self.suggestion_combo_box.currentText()
        self.suggestion_combo_box.clear()
        self.suggestion_combo_box.addItems(
            [_ANY_SUGGESTION, *dict.fromkeys(entry.suggestion for entry in self._entries)]
        )
        self.suggestion_combo_box.setCurrentText(selected_suggestion)
        self._apply_filters()
        self._show_thumbnails()
        self._show_current_specimen()

    def _create_item(self, row: Mapping[Hashable, Any], colors: Mapping[str, str]) -> QTreeWidgetItem:
        item, history = QTreeWidgetItem(), row["history"]
        suggestion, risk, reasons = "Not analyzed", "", row["reasons"]
        if self._project_state.is_blinded(row["name"]):
            suggestion, reasons = "Hidden", "hidden until you have signed or recorded a category"
        elif row["is_predicted"]:
            category = row["specimen_category"]
            suggestion = "Needs review" if category == NEEDS_REVIEW else format_slide_label(category)
            risk = "" if pd.isna(row["concern"]) or category == NEEDS_REVIEW else f"Risk {row['concern']:.0%}"
            item.setIcon(SUGGESTED_COLUMN, _create_stripe(colors.get(category, "gray")))
        if row["is_predicted"] and not self._project_state.is_blinded(row["name"]):
            reasons += ". The counts are from before any reader's overrides" * pd.notna(row["cell_groups"])
        if history.diagnosis:
            reading = f"Bethesda {history.diagnosis.category}"
        else:
            reading = "" if pd.isna(row["reader"]) else f"Recorded {row['reader']}"
        item.setIcon(STATUS_COLUMN, _create_stripe(_STATUS_COLORS.get(history.status, SUCCESS_COLOR)))
        item.setData(RANK_COLUMN, Qt.ItemDataRole.DisplayRole, len(self._entries) + 1)
        item.setData(RANK_COLUMN, _ROW_ROLE, len(self._entries))
        for column, lines in enumerate(
            [(row["specimen"], row["patient"]), (suggestion, risk), (history.status, reading)], start=SPECIMEN_COLUMN
        ):
            item.setText(column, text := "\n".join(filter(None, lines)))
            item.setToolTip(column, f"<p>{escape(reasons if column == SUGGESTED_COLUMN else text)}</p>")
        self._entries.append(_Entry(row["name"], history.status, suggestion, f"{row['specimen']}: {reasons}."))
        return item

    def _iterate_items(self) -> Iterator[tuple[QTreeWidgetItem, _Entry]]:
        for index in range(self.specimen_list.topLevelItemCount()):
            if item := self.specimen_list.topLevelItem(index):
                yield item, self._entries[item.data(RANK_COLUMN, _ROW_ROLE)]

    def _apply_filters(self) -> None:
        search = self.search_field.text().strip().casefold()
        for item, entry in self._iterate_items():
            item.setHidden(
                search not in f"{item.text(SPECIMEN_COLUMN)} {entry.slide_name}".casefold()
                or self.status_combo_box.currentText() not in (_ANY_STATUS, entry.status)
                or self.suggestion_combo_box.currentText() not in (_ANY_SUGGESTION, entry.suggestion)
            )

    def _show_thumbnails(self) -> None:
        for item, entry in self._iterate_items() if self.isVisible() else ():
            status = self._project_state.slide_statuses.get(entry.slide_name)
            if status and status.thumbnail is not None and item.icon(SPECIMEN_COLUMN).isNull():
                item.setIcon(SPECIMEN_COLUMN, create_icon(create_pixmap(status.thumbnail, _THUMBNAIL_SIZE)))

    def _show_current_specimen(self) -> None:
        """Display the reasons for the current specimen's suggestion, and clear the reader's category."""
        name = self._project_state.get_slide_name()
        self.reasons_label.setText(next((entry.reasons for entry in self._entries if entry.slide_name == name), ""))
        for item, entry in self._iterate_items():
            item.setSelected(entry.slide_name == name)
        self.category_combo_box.setCurrentIndex(-1)

    def _open_specimen(self, item: QTreeWidgetItem) -> None:
        self._context.loader.open_project_slide(self._entries[item.data(RANK_COLUMN, _ROW_ROLE)].slide_name)

    def _record_reading(self) -> None:
        if not (category := self.category_combo_box.currentData()):
            raise UsageError("Select your category first.")
        reading = self._project_state.record_reading(category)
        if reading.blinding is not Blinding.BLIND:
            verb = "was" if reading.blinding is Blinding.UNBLINDED else "may have been"
            text = f"Recorded, but not as a blind reading: this specimen's prediction {verb} shown earlier."
            self._context.message_log.show_message(LogMessage(text, warning=True))

    def _export_agreement(self) -> None:
        project = self._project_state.require_project()
        model_path = self._project_state.require_model_path()
        default_path = str(project.directory / "agreement.csv")
        if filename := QFileDialog.getSaveFileName(self, "Save the agreement table", default_path, "CSV (*.csv)")[0]:
            create_job = partial(export_agreement_job, project, model_path, Path(filename))
            self._context.loader.job_bar.start(create_job, on_done=self._context.message_log.show_message)


def _create_stripe(color: str) -> QIcon:
    pixmap = QPixmap(5, _THUMBNAIL_SIZE - 6)
    pixmap.fill(QColor(color))
    return create_icon(pixmap)
