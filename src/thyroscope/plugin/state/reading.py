"""The case that is being read, and its selected finding."""

from typing import Any

from psygnal import Signal

from thyroscope.errors import UsageError
from thyroscope.geometry import Point
from thyroscope.plugin.layers.camera import HIT_TOLERANCE_PX, get_visible_frame, show_frame
from thyroscope.plugin.layers.sketches import Sketch
from thyroscope.plugin.state.project import ProjectState
from thyroscope.reading.coverage import MIN_VIEWED_MAGNIFICATION
from thyroscope.reading.sign_offs import CaseHistory
from thyroscope.reading.slide_reading import SlideReading
from thyroscope.workflows.project.cases import Case
from thyroscope.workflows.project.group_labels import label_finding

_SKETCH_KEY = "finding"
_OUTLINE_MARGIN_UM = 4.0


class ReadingState:
    """A `row` is a position in the findings of the current slide."""

    case_changed = Signal()
    history_changed = Signal()
    selection_changed = Signal()
    marks_changed = Signal()
    coverage_changed = Signal()
    reload_requested = Signal()
    """Emit this after a job has changed the saved marks."""

    def __init__(self, project_state: ProjectState) -> None:
        self.case: Case | None = None
        """None while it loads."""
        self.history = CaseHistory()
        self.selected_row: int | None = None
        self._project_state = project_state
        self._viewer_state = project_state.viewer_state
        self._label_undo_stack: list[tuple[Case, int, str | None]] = []

    @property
    def reading(self) -> SlideReading | None:
        return self.case.reading if self.case else None

    def require_case(self) -> Case:
        self._viewer_state.require_slide()
        if self.case is None:
            raise UsageError("This case is still loading, or its marks are unreadable.")
        return self.case

    def require_selection(self) -> int:
        self.require_case()
        if self.selected_row is None:
            raise UsageError("Select a cell group first: click it on the slide or in the gallery.")
        return self.selected_row

    def set_case(self, case: Case | None, history: CaseHistory | None = None) -> None:
        self.case, self.history = case, history or CaseHistory()
        self._label_undo_stack = []
        self.selected_row = None
        self._viewer_state.set_sketch(_SKETCH_KEY, None)
        for signal in (self.case_changed, self.history_changed, self.selection_changed):
            signal.emit()

    def set_history(self, history: CaseHistory) -> None:
        self.history = history
        self.history_changed.emit()

    def select_finding(self, row: int | None, moves_view: bool = False) -> None:
        """Outline the finding at `row` and mark it as seen. With `moves_view`, center it on the canvas."""
        state, reading, sketch = self._viewer_state, self.reading, None
        self.selected_row = row if reading else None
        if reading and row is not None:
            frame = reading.get_frame(row)
            mpp = reading.regions[frame.region].mpp
            # The outline lies outside the group, so that it covers no cell.
            geometry = reading.findings["geometry"].iat[row]
            margin = _OUTLINE_MARGIN_UM / mpp if mpp and reading.is_group[row] else 0
            sketch = Sketch(frame.region, geometry.buffer(margin, quad_segs=2))
            reading.mark_seen(row)
            if moves_view:
                show_frame(state.viewer, state.transform, frame, mpp)
            self.coverage_changed.emit()
        state.set_sketch(_SKETCH_KEY, sketch)
        self.selection_changed.emit()

    def select_at(self, point: Point) -> None:
        """Select the finding that a click at `point` hits, or none."""
        tolerance = HIT_TOLERANCE_PX * self._viewer_state.camera.get_screen_pixel_size(point.region)
        self.select_finding(self.reading.find_row(point, tolerance) if self.reading else None)

    def toggle_mark(self, name: str) -> None:
        """Toggle "is_flagged", "is_pinned" or "is_counted" of the selected finding."""
        reading, row = self.require_case().reading, self.require_selection()
        finding = reading.get_row(row)
        value: Any = not finding[name]
        if name == "is_counted":
            if not reading.is_group[row]:
                raise UsageError("Only a cell group can count toward adequacy.")
            value = None if value == finding["is_counted_by_detector"] else value
        reading.update_mark(row, **{name: value})
        self.marks_changed.emit()

    def label_selection(self, label: str) -> None:
        """Give the selected finding the class `label`, or remove that label if it has it."""
        case, row = self.require_case(), self.require_selection()
        previous_label = case.reading.get_row(row)["reader_label"]
        label_finding(case, row, None if label == previous_label else label, self._project_state.model_path)
        self._label_undo_stack.append((case, row, previous_label))
        self.marks_changed.emit()

    def undo_label(self) -> None:
        if self._label_undo_stack:
            case, row, label = self._label_undo_stack[-1]
            label_finding(case, row, label, self._project_state.model_path)
            self._label_undo_stack.pop()
            self.select_finding(row, moves_view=True)
            self.marks_changed.emit()

    def pin_view(self) -> None:
        """Pin the canvas's field of view for the report."""
        state = self._viewer_state
        self.require_case().reading.pin_view(get_visible_frame(state.viewer, state.transform))
        self.marks_changed.emit()

    def record_view(self) -> None:
        """Add the canvas's field of view to the coverage, if the magnification is high enough to assess cells."""
        state = self._viewer_state
        reading = self.reading if (state.camera.get_magnification() or 0) >= MIN_VIEWED_MAGNIFICATION else None
        if reading and reading.coverage.add_view(get_visible_frame(state.viewer, state.transform)):
            self.coverage_changed.emit()
