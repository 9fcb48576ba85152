"""A view that steps through the detected cell groups, in which the user labels or skips each."""

from collections.abc import Callable
from functools import partial

from thyroscope.plugin.layers.camera import zoom_to_bounds
from thyroscope.plugin.widgets.class_buttons import ClassButtons
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.plugin.widgets.factory import add_shortcut, create_button, create_label, create_row
from thyroscope.plugin.widgets.navigation import DetailView
from thyroscope.results.cell_text import describe_group
from thyroscope.workflows.project.group_proposals import GroupProposals

_MARGIN_UM = 30.0


class GroupProposalsView(DetailView):
    def __init__(self, context: PanelContext) -> None:
        super().__init__("Cell groups")
        self._context = context
        self._viewer_state = context.viewer_state
        self.proposals: GroupProposals | None = None
        """None while the view is closed."""
        self.class_buttons = ClassButtons(context.project_state, context.message_log, is_compact=True)
        self.skip_button = create_button("[S] Skip", "Leave this group without a label.")
        self.undo_button = create_button("Undo", "Ctrl+Z")
        self.details_label = create_label()
        hint_label = create_label("Select a class for the magenta group. Nothing is saved for a group that you skip.")
        button_row = create_row(self.skip_button, self.undo_button)
        for widget in (hint_label, self.class_buttons, button_row, self.details_label):
            self.body_layout.addWidget(widget)
        self.body_layout.addStretch()
        add_shortcut(self, "S", self.skip_button.click)
        add_shortcut(self, "Ctrl+Z", self.undo_button.click)
        self.skip_button.clicked.connect(lambda: self._apply_action(GroupProposals.skip_proposal))
        self.undo_button.clicked.connect(lambda: self._apply_action(GroupProposals.undo))
        self.class_buttons.class_selected.connect(
            lambda name: self._apply_action(partial(GroupProposals.accept_proposal, label=name))
        )
        context.navigator.add_view(self)
        context.navigator.changed.connect(self._close_if_stale)
        context.project_state.annotations_changed.connect(self._close_if_stale)
        context.viewer_state.cells_changed.connect(self._close_if_stale)

    def open(self, proposals: GroupProposals) -> None:
        """Display the first of `proposals`, unless the slide or its cells have changed since they were made."""
        if self._is_current(proposals):
            self._context.navigator.open_view(self)
            self.proposals = proposals
            self._viewer_state.update_style(is_hidden=False, shows_groups=True)
            self._show_proposal(proposals)

    def _is_current(self, proposals: GroupProposals) -> bool:
        overlay = self._viewer_state.cell_overlay
        is_same_store = proposals.store is self._context.project_state.annotation_store
        return is_same_store and overlay is not None and overlay.cells is proposals.cells

    def _close_if_stale(self) -> None:
        navigator = self._context.navigator
        if self.proposals and not (self in navigator.open_views and self._is_current(self.proposals)):
            self.proposals = None
            self._highlight_group(None)
            navigator.close_view(self)

    def _apply_action(self, action: Callable[[GroupProposals], None]) -> None:
        if proposals := self.proposals:
            annotations = proposals.store.annotations
            self._context.message_log.catch_errors(partial(action, proposals))()
            if proposals.store.annotations is not annotations:
                self._context.project_state.set_annotation_store(proposals.store)
            self._show_proposal(proposals)

    def _show_proposal(self, proposals: GroupProposals) -> None:
        row = proposals.current_row
        self._highlight_group(row)
        self.skip_button.setEnabled(row is not None)
        if row is None:
            skipped_count = proposals.position - proposals.labeled_count
            self.title_label.setText("No more groups")
            self.details_label.setText(f"Labeled: {proposals.labeled_count}. Skipped: {skipped_count}.")
            return
        self.title_label.setText(f"Proposal {proposals.position + 1} of {len(proposals.rows)}")
        self.details_label.setText(describe_group(proposals.cells, row, includes_prediction=False))
        group = proposals.cells.groups.iloc[row]
        left, top, right, bottom = group["geometry"].bounds
        margin = _MARGIN_UM / proposals.cells.summary.mpp
        bounds = top - margin, left - margin, bottom + margin, right + margin
        state = self._viewer_state
        zoom_to_bounds(state.viewer, state.transform, int(group["region"]), int(group["plane"]), bounds)

    def _highlight_group(self, row: int | None) -> None:
        if overlay := self._viewer_state.cell_overlay:
            overlay.proposed_row = row
            overlay.refresh_groups()
