"""The Annotate page's actions that take their outlines from the cell detector."""

from collections.abc import Callable
from functools import partial

from qtpy.QtWidgets import QWidget
from shapely.geometry.base import BaseGeometry

from thyroscope.errors import UsageError
from thyroscope.geometry import Point
from thyroscope.plugin.pages.detection import detect_current_slide
from thyroscope.plugin.state.annotator import Annotator
from thyroscope.plugin.views.group_proposals import GroupProposalsView
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.workflows.project.cell_jobs import outline_cell_group_job
from thyroscope.workflows.project.group_proposals import GroupProposals, propose_groups_job


class GroupActions:
    """Outlines the group that the Group tool clicks, and proposes all groups. `parent` owns the hidden job bars."""

    def __init__(self, context: PanelContext, annotator: Annotator, parent: QWidget) -> None:
        self.proposals_view = GroupProposalsView(context)
        self._context = context
        self._annotator = annotator
        self._parent = parent
        self._job_bars: list[JobBar] = []
        self._pending_action: Callable[[], None] | None = None
        """Runs once the annotations of the reopened slide have loaded."""
        annotator.cell_group_requested.connect(self._annotate_group)
        context.viewer_state.slide_changed.connect(self._discard_pending_action)
        context.project_state.annotations_changed.connect(context.message_log.catch_errors(self._run_pending_action))

    def propose_groups(self) -> None:
        """Open the proposals, after detecting the slide's cells if none are displayed."""
        store = self._context.project_state.require_annotation_store()
        if overlay := self._context.viewer_state.cell_overlay:
            self._get_idle_job_bar().start(partial(propose_groups_job, store, overlay.cells), on_done=self._open_view)
        else:
            detect_current_slide(self._context, on_shown=partial(self._run_when_loaded, self.propose_groups))

    def _open_view(self, proposals: GroupProposals) -> None:
        if not len(proposals.cells.groups):
            raise UsageError("No cell groups were detected on this slide.")
        if not len(proposals.rows):
            raise UsageError("Every detected cell group on this slide is already annotated.")
        self.proposals_view.open(proposals)

    def _annotate_group(self, point: Point, tolerance: float) -> None:
        """Outline the cell group at `point` in a separate job, and save it even if the slide has changed since."""
        state = self._context.project_state
        clicked_store = self._context.project_state.require_annotation_store()
        if not clicked_store.slide.mpp:
            repeat_click = partial(self._annotate_group, point, tolerance)
            self._context.loader.prompt_for_pixel_size(on_opened=partial(self._run_when_loaded, repeat_click))
            return
        label, tag = self._annotator.label, self._annotator.tag
        plane = state.viewer_state.camera.get_visible_plane()
        overlay = state.viewer_state.cell_overlay

        def save_outline(outline: BaseGeometry) -> None:
            # If the slide has been reopened, its current store supersedes the store that was clicked.
            current_store = state.annotation_store
            store = current_store if current_store and current_store.name == clicked_store.name else clicked_store
            store.add_annotation(label, point.region, plane, outline, tag=tag)
            state.set_annotation_store(current_store)

        create_job = partial(
            outline_cell_group_job,
            state.require_project(),
            clicked_store.slide,
            point,
            plane,
            tolerance=tolerance,
            index=overlay.index if overlay else None,
            device=self._context.device_selector.requested_device,
        )
        self._get_idle_job_bar().start(create_job, on_done=save_outline)

    def _get_idle_job_bar(self) -> JobBar:
        if all(job_bar.is_busy for job_bar in self._job_bars):
            self._job_bars.append(JobBar(self._context.message_log, hidden_parent=self._parent))
        return next(job_bar for job_bar in self._job_bars if not job_bar.is_busy)

    def _run_when_loaded(self, action: Callable[[], None]) -> None:
        self._pending_action = action
        self._run_pending_action()

    def _run_pending_action(self) -> None:
        if (action := self._pending_action) and self._context.project_state.annotation_store:
            self._pending_action = None
            action()

    def _discard_pending_action(self) -> None:
        self._pending_action = None
