"""The panel's open project, its selected model, and the status of its slides."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from psygnal import Signal

from thyroscope.classes import get_label_scale
from thyroscope.errors import UsageError
from thyroscope.plugin.state.blind_reading import BlindReading
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.results.result import Result
from thyroscope.workflows.project.annotation_store import AnnotationStore, EditHistory
from thyroscope.workflows.project.class_colors import update_custom_colors
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.readings import Reading
from thyroscope.workflows.project.slide_status import SlideStatus


class PageName(StrEnum):
    """The panel's pages, in workflow order. The values are their titles."""

    SLIDES = "Slides"
    ANNOTATE = "Annotate"
    TILE = "Tile"
    TRAIN = "Train"
    PREDICT = "Predict"
    READ = "Read"
    REVIEW = "Review"

    @property
    def runs_networks(self) -> bool:
        """Whether torch is imported when the page opens. That slows the window, and reading does not need it."""
        return self not in (PageName.SLIDES, PageName.READ)


class NextAction(NamedTuple):
    page: PageName
    instruction: str


class ProjectState:
    """The state that the panel's pages have in common. A slide's `name` is its key in the project's cohort table."""

    project_changed = Signal()
    model_changed = Signal()
    annotations_changed = Signal()
    results_changed = Signal()
    blinding_changed = Signal()
    status_changed = Signal()
    """Emitted when the slide table, the annotation counts or the next action may have changed."""

    def __init__(self, viewer_state: ViewerState) -> None:
        self.viewer_state = viewer_state
        self.project: Project | None = None
        self.model_path: Path | None = None
        self.annotation_store: AnnotationStore | None = None
        """The current slide's annotations. None while they load, and for a slide outside the project."""
        self.slide_statuses: dict[str, SlideStatus] = {}
        self.predicted_paths: set[Path] = set()
        """The slides for which the project has a result from the selected model."""
        self.blind_reading = BlindReading()
        self._edit_histories: dict[str, EditHistory] = {}
        viewer_state.result_changed.connect(self._mark_result_shown)

    def require_project(self) -> Project:
        """Return the open project, or raise `UsageError` if there is none."""
        if self.project is None:
            raise UsageError("Open a folder of slides first, under Slides.")
        return self.project

    def require_model_path(self) -> Path:
        """Return the selected model's directory, or raise `UsageError` if there is none."""
        if self.model_path is None:
            raise UsageError("Train a model first, or select one under Predict.")
        return self.model_path

    def require_annotation_store(self) -> AnnotationStore:
        """Return the current slide's annotations, or raise `UsageError` if there are none."""
        if self.annotation_store:
            return self.annotation_store
        if self.get_slide_name():
            raise UsageError("This slide's annotations are still loading, or are unreadable.")
        raise UsageError("Annotations are stored in a project. Open a folder of slides, and select one of them.")

    def set_project(self, project: Project) -> None:
        """Switch to `project`, and select the model that it last used."""
        self.viewer_state.custom_colors = update_custom_colors(project)
        self.blind_reading.set_project(project)
        self.project = project
        self.slide_statuses = {}
        self._edit_histories = {}
        self.set_annotation_store(None)
        self.project_changed.emit()
        self.set_model_path(project.resolve_path(project.settings.model) if project.settings.model else None)

    def set_model_path(self, model_path: Path | None) -> None:
        """Select a model, and save the selection in the project."""
        self.model_path = model_path
        self.predicted_paths = set()
        if self.project and model_path and self.project.settings.model != self.project.format_path(model_path):
            self.project.update_settings(model=self.project.format_path(model_path))
        self.model_changed.emit()
        self.status_changed.emit()

    def set_annotation_store(self, store: AnnotationStore | None) -> None:
        """Set the current slide's annotations. Call this again after an edit, to update the layers and the counts."""
        self.annotation_store = store
        if store:
            store.resume_history(self._edit_histories.get(store.name, store.history))
            self._edit_histories[store.name] = store.history
            self.slide_statuses.setdefault(
                store.name, SlideStatus(store.name)
            ).annotation_counts = store.count_annotations()
        self.annotations_changed.emit()
        self.status_changed.emit()

    def add_slide_statuses(self, statuses: list[SlideStatus]) -> None:
        """Record `statuses`. The current slide's counts come from its store, which may have newer edits."""
        store = self.annotation_store
        for status in statuses:
            if store and store.name == status.slide:
                status.annotation_counts = store.count_annotations()
            self.slide_statuses[status.slide] = status
        self.status_changed.emit()

    def add_result(self, result: Result) -> None:
        """Mark the slide of `result` as predicted, and display `result` if that slide is current and not blinded."""
        slide = self.viewer_state.slide
        slide_path = Path(result.manifest.slide)
        is_current = slide and (slide.path.resolve(), slide.stated_mpp) == (slide_path, result.manifest.stated_mpp)
        if slide and is_current and not self.is_current_slide_blinded():
            self.viewer_state.show_result(slide, result)
        self.add_predicted_paths({slide_path})

    def add_predicted_paths(self, slide_paths: Iterable[Path]) -> None:
        self.predicted_paths.update(slide_paths)
        self.results_changed.emit()
        self.status_changed.emit()

    def is_blinded(self, name: str | None) -> bool:
        """Return whether blind reading hides the predictions for the slide `name`."""
        return bool(
            self.project and self.project.settings.is_blind and name and not self.blind_reading.get_reading(name)
        )

    def check_unblinded(self, names: Iterable[str]) -> None:
        """Raise `UsageError` if blind reading hides the predictions for any slide in `names`."""
        if any(map(self.is_blinded, names)):
            raise UsageError("This would reveal predictions. Finish blind reading, or turn it off in the worklist.")

    def is_current_slide_blinded(self) -> bool:
        return self.is_blinded(self.get_slide_name())

    def set_blind(self, is_blind: bool) -> None:
        """Turn blind reading on or off."""
        self.require_project().update_settings(is_blind=is_blind)
        self._apply_blinding()

    def record_reading(self, category: str) -> Reading:
        """Store the reader's `category` for the current slide's specimen, which unblinds it."""
        if not (name := self.get_slide_name()):
            raise UsageError("Open one of the project's slides first.")
        try:
            return self.blind_reading.record_reading(self.require_project(), name, category)
        finally:
            # Recording fails if another window has recorded this specimen, which unblinds it too.
            self._apply_blinding()

    def record_signed_category(self, name: str, category: str) -> None:
        """Store a signed `category` as the reading of the specimen of the slide `name`, unless it has one."""
        project = self.require_project()
        if category in get_label_scale(project.settings.classes) and not self.blind_reading.get_reading(name):
            self.blind_reading.record_reading(project, name, category)
        self._apply_blinding()

    def mark_predictions_shown(self, names: Iterable[str]) -> None:
        """Record that predictions for the slides in `names` are on screen."""
        self.blind_reading.mark_shown(map(self.require_project().resolve_path, names))

    def get_slide_name(self) -> str | None:
        """Return the current slide's name, or None if there is no slide or it is outside the project."""
        slide = self.viewer_state.slide
        return self.project.find_slide_name(slide.path) if self.project and slide else None

    def get_adjacent_slide_name(self, name: str | None, offset: int) -> str | None:
        """Return the name `offset` rows from `name`, wrapping around, or the first if `name` is not in the table."""
        names = list(self.require_project().rows)
        if not names:
            return None
        return names[(names.index(name) + offset) % len(names) if name in names else 0]

    def count_annotations(self) -> Counter[str]:
        """Return the number of annotations of each class, over the project's slides."""
        rows = self.project.rows if self.project else {}
        return sum(
            (status.annotation_counts for name, status in self.slide_statuses.items() if name in rows), Counter()
        )

    def describe_slide_status(self, name: str) -> str:
        """Return a status for the slide table, such as "2 annotations, predicted"."""
        status = self.slide_statuses.get(name, SlideStatus(name))
        if status.error_message:
            return "unreadable"
        phrases = []
        if count := status.annotation_counts.total():
            phrases.append("1 annotation" if count == 1 else f"{count} annotations")
        if self.require_project().resolve_path(name) in self.predicted_paths:
            phrases.append("predicted")
        return ", ".join(phrases) or "new"

    def suggest_next_action(self) -> NextAction:
        project = self.project
        if self.model_path and self.is_current_slide_blinded():
            return NextAction(PageName.READ, "Read this case blind, and sign it.")
        if self.model_path and self.viewer_state.slide and not self.viewer_state.result_overlay:
            return NextAction(PageName.PREDICT, "Predict this slide.")
        if self.viewer_state.finished_result:
            return NextAction(PageName.READ, "Read and sign this case.")
        if not project:
            return NextAction(PageName.SLIDES, "Open a folder of slides.")
        if self.model_path:
            return NextAction(PageName.REVIEW, "Review uncertain patches, then retrain.")
        aliases = project.load_aliases()
        classes = project.settings.classes
        table_labels = {row.get("label") for row in project.rows.values()}
        slide_classes = {aliases.match_class(label, classes) for label in table_labels if label}
        if len((slide_classes | set(self.count_annotations())) & set(classes)) < 2:
            return NextAction(PageName.ANNOTATE, "Annotate cells of at least two classes.")
        if not (project.dataset_directory / "dataset.json").exists():
            return NextAction(PageName.TILE, "Annotate more, or build the dataset.")
        return NextAction(PageName.TRAIN, "Train a model.")

    def _mark_result_shown(self) -> None:
        """Record the current result as shown. The summary, gallery, inspector and export all read its overlay."""
        if self.viewer_state.result_overlay and self.viewer_state.slide:
            self.blind_reading.mark_shown([self.viewer_state.slide.path])

    def _apply_blinding(self) -> None:
        if self.is_current_slide_blinded():
            self.viewer_state.clear_result()
        self.blinding_changed.emit()
        self.status_changed.emit()
