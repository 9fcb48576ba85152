"""One slide's findings, joined with the marks that readers have saved for them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from thyroscope.arrays import Indices, Mask
from thyroscope.geometry import Point
from thyroscope.nuclei.adequacy import MIN_ADEQUATE_NUCLEUS_COUNT
from thyroscope.nuclei.cells import Cells
from thyroscope.reading.coverage import Coverage
from thyroscope.reading.findings import FindingKind, build_findings, concatenate_findings, get_frame
from thyroscope.reading.frames import Frame
from thyroscope.reading.marks import Mark, SlideMarks, get_marks_directory, load_marks, lock_new_directory
from thyroscope.results.result import Result
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.slide import Slide

_MARK_DEFAULTS = {"is_flagged": False, "is_pinned": False, "reader_label": None}


class SlideReading:
    """Every edit is saved before it takes effect. A `row` is a position in `findings`.

    Args:
        slide: The open slide.
        fingerprint: Its content hash.
        root: The directory under which marks and sign-offs are stored.
        result: The model's predictions, if there are any to show.
        cells: The slide's cells, if they were detected.

    Attributes:
        findings: The table of `build_findings`, with an area for each mark whose finding no longer exists, and the
            columns `is_seen`, `is_flagged`, `is_pinned`, `reader_label`, `is_counted`, `is_counted_by_detector` and
            `is_deleted`.
    """

    findings: pd.DataFrame

    def __init__(self, slide: Slide, fingerprint: str, root: Path, result: Result | None, cells: Cells | None) -> None:
        self.slide = slide
        self.regions = list(slide.each_region())
        self.fingerprint = fingerprint
        self.root = root
        self.result = result
        self.cells = cells
        self._directory = get_marks_directory(root, fingerprint)
        self.saved = load_marks(self._directory)
        self.coverage = Coverage(self._directory, [region.shape for region in self.regions])
        self._set_findings(build_findings(result, cells))
        marks = list(self.saved.marks.values())
        rows = self._locate([(mark.point, mark.is_group) for mark in marks])
        is_orphan = (rows < 0) | pd.Series(rows).duplicated().to_numpy() | np.array([mark.tag for mark in marks], bool)
        rows[is_orphan] = len(self.findings) + np.arange(is_orphan.sum())
        orphans = _tabulate_marks([mark for mark, flag in zip(marks, is_orphan, strict=True) if flag])
        self._set_findings(concatenate_findings([self.findings, orphans]))
        is_counted = self.is_group & (self.findings["well_seen_count"] >= MIN_ADEQUATE_NUCLEUS_COUNT)
        self.findings = self.findings.assign(
            is_seen=np.isin(np.arange(len(self.findings)), self._locate(list(self.coverage.seen_points))),
            is_counted=is_counted,
            is_counted_by_detector=is_counted,
            is_deleted=False,
            **_MARK_DEFAULTS,
        )
        self._tagged_annotations: list[Annotation] = []
        self._keys_by_row = dict(zip(rows.tolist(), self.saved.marks, strict=True))
        for row, mark in zip(rows.tolist(), marks, strict=True):
            self._apply_mark(row, mark)

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes of the model's predictions, if there are any."""
        return self.result.manifest.layout.classes if self.result else ()

    def get_frame(self, row: int) -> Frame:
        return get_frame(self.get_row(row))

    def get_row(self, row: int) -> dict[str, Any]:
        return dict(zip(self.findings.columns.tolist(), self.findings.iloc[row].tolist(), strict=True))

    def find_row(self, point: Point, tolerance: float = 0) -> int | None:
        """Return the group, or else the area, within `tolerance` level-0 pixels of `point`."""
        target = shapely.Point(point.x, point.y)
        rows = self._tree.query(target, "dwithin", tolerance)
        rows = rows[(self._regions[rows] == point.region) & ~self.findings["is_deleted"].to_numpy()[rows]]
        keys = zip(~self.is_group[rows], shapely.distance(self._geometries[rows], target), rows.tolist(), strict=True)
        return min(keys)[2] if len(rows) else None

    def update_tagged_findings(self, annotations: Sequence[Annotation]) -> bool:
        """Add a finding for each tag of `annotations`, and return whether anything changed.

        Rows keep their positions. The row of a removed tag becomes `is_deleted`, unless it is flagged or pinned.
        """
        tagged = [annotation for annotation in annotations if annotation.tags]
        if tagged == self._tagged_annotations:
            return False
        self._tagged_annotations = tagged
        rows = [(item.region or 0, item.plane, item.geometry, tag) for item in tagged for tag in item.tags]
        table = pd.DataFrame(rows, columns=["region", "plane", "geometry", "tag"]).assign(kind=FindingKind.AREA)
        table, findings = concatenate_findings([table]), self.findings
        keys, existing_keys = (pd.MultiIndex.from_frame(each[["tag", *Frame._fields]]) for each in (table, findings))
        is_marked = findings["is_flagged"] | findings["is_pinned"]
        findings = findings.assign(is_deleted=(findings["tag"] != "") & ~existing_keys.isin(keys) & ~is_marked)
        flags = dict.fromkeys(["is_seen", "is_counted", "is_counted_by_detector", "is_deleted"], False)
        added = table[~keys.isin(existing_keys)].assign(**flags, **_MARK_DEFAULTS)
        self._set_findings(pd.concat([findings, added], ignore_index=True) if len(added) else findings)
        return True

    def mark_seen(self, row: int) -> None:
        """Record that the finding was displayed. `coverage.save` stores it."""
        if not self.findings["is_seen"].iat[row]:
            self.coverage.seen_points.add((self._get_point(row), bool(self.is_group[row])))
            self.findings.loc[row, "is_seen"] = True

    def update_mark(self, row: int, **changes: Any) -> None:
        """Set and save fields of the finding's `Mark`."""
        point, is_group = self._get_point(row), bool(self.is_group[row])
        kind = "group" if is_group else self.findings["tag"].iat[row] or "area"
        key = self._keys_by_row.get(row, f"{kind} {point.region} {point.y:.0f} {point.x:.0f}")
        blank = Mark(frame=self.get_frame(row), point=point, is_group=is_group, tag=self.findings["tag"].iat[row])

        def get_changes(saved: SlideMarks) -> dict[str, Any]:
            marks = {**saved.marks, key: saved.marks.get(key, blank).model_copy(update=changes)}
            return {"marks": {name: mark for name, mark in marks.items() if not mark.is_empty}}

        self._save(get_changes)
        self._keys_by_row[row] = key
        self._apply_mark(row, self.saved.marks.get(key, blank))

    def pin_view(self, frame: Frame) -> None:
        self._save(lambda saved: {"pinned_views": tuple(dict.fromkeys([*saved.pinned_views, frame]))})

    def unpin_view(self, frame: Frame) -> None:
        self._save(lambda saved: {"pinned_views": tuple(view for view in saved.pinned_views if view != frame)})

    def save_draft_comment(self, comment: str) -> None:
        if comment != self.saved.draft_comment:
            self._save(lambda _: {"draft_comment": comment})

    def _save(self, get_changes: Callable[[SlideMarks], dict[str, Any]]) -> None:
        """Apply changes to the file's current contents, so that those of another window are preserved."""
        with lock_new_directory(self._directory):
            saved = load_marks(self._directory)
            updated = saved.model_copy(update=get_changes(saved))
            updated.write(self._directory)
        self.saved = updated

    def _set_findings(self, findings: pd.DataFrame) -> None:
        self.findings = findings
        self.is_group: Mask = (findings["kind"] == FindingKind.GROUP).to_numpy()
        self._regions = findings["region"].to_numpy(int)
        self._geometries = findings["geometry"].to_numpy(object)
        self._tree = shapely.STRtree(self._geometries)

    def _apply_mark(self, row: int, mark: Mark) -> None:
        is_counted = self.findings["is_counted_by_detector"].iat[row] if mark.is_counted is None else mark.is_counted
        values = mark.is_flagged, mark.is_pinned, mark.label, bool(is_counted and self.is_group[row])
        for name, value in zip([*_MARK_DEFAULTS, "is_counted"], values, strict=True):
            self.findings.at[row, name] = value

    def _get_point(self, row: int) -> Point:
        inside = shapely.point_on_surface(self._geometries[row])
        return Point(int(self._regions[row]), round(inside.y, 1), round(inside.x, 1))

    def _locate(self, points: Sequence[tuple[Point, bool]]) -> Indices:
        """Return the row of the group or the area, as each flag selects, that contains each point, or -1."""
        regions, y, x, is_group = np.array([(*point, flag) for point, flag in points], float).reshape(-1, 4).T
        indices, rows = self._tree.query(shapely.points(x, y), "intersects")
        is_match = (self._regions[rows] == regions[indices]) & (self.is_group[rows] == is_group[indices])
        located = np.full(len(points), -1)
        located[indices[is_match]] = rows[is_match]
        return located


def _tabulate_marks(marks: Sequence[Mark]) -> pd.DataFrame:
    frames = pd.DataFrame([mark.frame for mark in marks], columns=Frame._fields)
    left, top, right, bottom = frames[["left", "top", "right", "bottom"]].to_numpy(float).T
    boxes = np.asarray(shapely.box(left, top, right, bottom))
    return frames.assign(kind=FindingKind.AREA, geometry=boxes, tag=[mark.tag for mark in marks])
