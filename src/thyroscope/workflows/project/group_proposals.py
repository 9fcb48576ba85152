"""Propose a slide's detected cell groups for labeling. A proposal is saved only when the user gives it a class."""

import numpy as np
import shapely

from thyroscope.arrays import Indices
from thyroscope.nuclei.cells import Cells
from thyroscope.progress import Job, Progress
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.workflows.project.annotation_store import AnnotationStore

_MIN_ANNOTATED_FRACTION = 0.5


class GroupProposals:
    """Steps through the `rows` of `cells.groups`, and saves those that get a label to `store`."""

    def __init__(self, store: AnnotationStore, cells: Cells, rows: Indices) -> None:
        self.store = store
        self.cells = cells
        self.rows = rows
        self._decisions: list[Annotation | None] = []
        """The annotation of each proposal before the current one, or None if it was skipped."""

    @property
    def position(self) -> int:
        return len(self._decisions)

    @property
    def labeled_count(self) -> int:
        return self.position - self._decisions.count(None)

    @property
    def current_row(self) -> int | None:
        """The row of the proposed group, or None after the last."""
        return int(self.rows[self.position]) if self.position < len(self.rows) else None

    def accept_proposal(self, label: str) -> None:
        """Save the current group as an annotation with `label`, and advance."""
        if (row := self.current_row) is not None:
            group = self.cells.groups.iloc[row]
            self.store.add_annotation(label, int(group["region"]), int(group["plane"]), group["geometry"])
            self._decisions.append(self.store.annotations[-1])

    def skip_proposal(self) -> None:
        if self.current_row is not None:
            self._decisions.append(None)

    def undo(self) -> None:
        """Return to the previous proposal, and delete its annotation if it was accepted."""
        if self._decisions and (added := self._decisions[-1]):
            if self.store.annotations and self.store.annotations[-1] is added:
                self.store.undo()
            # Another edit followed this one, or it is older than the store's undo history.
            if any(annotation is added for annotation in self.store.annotations):
                self.store.apply_edit([added], [])
        del self._decisions[-1:]


def propose_groups_job(store: AnnotationStore, cells: Cells) -> Job[GroupProposals]:
    """Return the groups that are not annotated yet, with the most nuclei first.

    A group is annotated if labeled annotations cover half of it, or if it contains a labeled point.
    """
    yield Progress("Proposing groups", 0, 1)
    annotations = [annotation for annotation in store.annotations if annotation.label]
    shapes = np.array([annotation.geometry for annotation in annotations], object)
    regions = np.array([annotation.region for annotation in annotations], int)
    outlines = cells.groups["geometry"].to_numpy()
    pairs = shapely.STRtree(shapes).query(outlines, "intersects")
    rows, indices = pairs[:, cells.groups["region"].to_numpy()[pairs[0]] == regions[pairs[1]]]
    fractions = shapely.area(shapely.intersection(outlines[rows], shapes[indices])) / shapely.area(outlines[rows])
    fractions[shapely.get_dimensions(shapes[indices]) == 0] = 1
    is_annotated = np.bincount(rows, fractions, len(outlines)) >= _MIN_ANNOTATED_FRACTION
    order = np.argsort(-cells.groups["nucleus_count"].to_numpy(), kind="stable")
    return GroupProposals(store, cells, order[~is_annotated[order]])
