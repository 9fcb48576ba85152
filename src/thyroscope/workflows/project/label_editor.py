"""Label overrides for the patches of a project's dataset, entered during curation or review."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from thyroscope.classes import IGNORE, KEEP
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.label_overrides import OVERRIDE_KEY, add_fingerprints
from thyroscope.datasets.splits import get_test_patients
from thyroscope.geometry import LOCATION_COLUMNS, Location
from thyroscope.progress import Job, Progress
from thyroscope.reading.frames import Frame, FrameImage, read_frame
from thyroscope.slides.slide import open_slide
from thyroscope.workflows.project.project import Project

SURROUNDINGS_SCALE = 1.8
_UNLABELED_GROUP = "No label"
_IGNORED_GROUP = "Dropped"
_INK_GROUP = "Pen ink"
_CAPTIONS = {IGNORE: "dropped", KEEP: "restored"}


@dataclass(frozen=True)
class _UndoStep:
    stored_overrides: pd.DataFrame
    """The rows that revert the overrides file."""
    override_by_row: dict[int, str]


class LabelEditor:
    """Saves each label override immediately. The dataset reflects it after the next tiling.

    A `row` is an index of `dataset.patches`.
    """

    def __init__(self, project: Project, dataset: Dataset) -> None:
        self.dataset = dataset
        self._project = project
        self._override_by_row: dict[int, str] = {}
        self._undo_stack: list[_UndoStep] = []

    @cached_property
    def _is_test(self) -> "pd.Series[bool]":
        return self.dataset.patches["patient"].isin(get_test_patients(self.dataset, {}))

    def exclude_test_rows(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if not self._is_test.iat[row]]

    def group_rows(self) -> dict[str, list[int]]:
        """Return the rows of each class, and of the ink, ignored and unlabeled patches. Omits test patients."""
        patches = self.dataset.patches[~self._is_test]
        groups = patches["label"].fillna(_UNLABELED_GROUP)
        groups = groups.mask(patches["ignored"], _IGNORED_GROUP).mask(patches["ink"], _INK_GROUP)
        group_names = (*self.dataset.classes, _INK_GROUP, _IGNORED_GROUP, _UNLABELED_GROUP)
        return {name: patches.index[groups == name].tolist() for name in group_names}

    def expand_to_bags(self, rows: Sequence[int]) -> list[int]:
        """Return all rows of every bag that contains one of `rows`."""
        bags = self.dataset.patches["bag"]
        return bags.index[bags.isin(bags.loc[list(rows)])].tolist()

    def override_label(self, rows: Sequence[int], label: str) -> None:
        """Override the label of `rows` with `label`: a class name, `IGNORE` or `KEEP`."""
        patches = add_fingerprints(self.dataset.patches.loc[list(rows), OVERRIDE_KEY], self.dataset.slides)
        previous_overrides = self._project.record_overrides(patches.assign(answer=label))
        self._undo_stack.append(_UndoStep(previous_overrides, self._override_by_row))
        self._override_by_row = self._override_by_row | dict.fromkeys(rows, label)

    def undo(self) -> bool:
        """Revert the last override. Return False if there is none."""
        if not self._undo_stack:
            return False
        self._project.record_overrides(self._undo_stack[-1].stored_overrides)
        self._override_by_row = self._undo_stack.pop().override_by_row
        return True

    def get_caption(self, row: int) -> str:
        """Return the display text of the override that this editor gave `row`, or "" if there is none."""
        label = self._override_by_row.get(row)
        return "" if label is None else _CAPTIONS.get(label, f"→ {label}")

    def get_location(self, row: int) -> tuple[str, Location]:
        """Return the slide name and the location of the patch at `row`."""
        slide, *coordinates = self.dataset.patches.loc[[row], ["slide", *LOCATION_COLUMNS]].to_numpy()[0]
        return slide, Location(*coordinates)

    def read_surroundings_job(self, row: int, size: int) -> Job[FrameImage]:
        """Read the patch at `row` from its slide, at the center of a square `SURROUNDINGS_SCALE` times as wide."""
        yield Progress("Reading the surroundings", 0, 1)
        name, (region, plane, y, x, patch_size) = self.get_location(row)
        frame = Frame(region, plane, y, x, y + patch_size, x + patch_size)
        record = self._project.get_record(name)
        with open_slide(record.path, record.mpp, region) as slide:
            return read_frame(slide, frame.resize(*[SURROUNDINGS_SCALE * patch_size] * 2), size)
