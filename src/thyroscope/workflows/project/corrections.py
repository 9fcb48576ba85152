"""A project's corrected nuclei, stored apart from its class annotations as a cohort that `train-detector` reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.cohorts.spreadsheet import write_table
from thyroscope.datasets.nucleus_fields import (
    FIELD_LABEL,
    NUCLEUS_LABEL,
    UNCONFIRMED_FIELD_LABEL,
    has_label,
    is_field,
    select_inside,
)
from thyroscope.errors import FileError, UsageError
from thyroscope.geometry import Point
from thyroscope.slides.annotations.annotation import Annotation, split_geometry
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.annotations.geojson import format_feature, format_feature_collection
from thyroscope.storage import compute_digest, wrap_os_errors, write_file
from thyroscope.workflows.project.project import TABLE_FILE, Project

POINT_RADIUS_UM = 3.5
"""The size at which a nucleus without an outline is displayed and clicked."""
_COORDINATE_DECIMALS = 2


@dataclass(frozen=True)
class CorrectedField:
    slide: str
    """The slide's name in the project's cohort table."""
    area: Annotation
    nuclei: tuple[Annotation, ...]

    @property
    def is_confirmed(self) -> bool:
        return has_label(self.area, FIELD_LABEL)


class _Edit(NamedTuple):
    slide: str
    removed: Sequence[Annotation]
    added: Sequence[Annotation]


class _SlideFile(NamedTuple):
    content: bytes | None
    """The file's bytes, or None if it does not exist."""
    features: dict[Annotation, bytes]
    """The GeoJSON of each annotation, so that a click does not format them all again."""


def get_corrections_table_path(project: Project) -> Path:
    return project.directory / "corrections" / TABLE_FILE


def update_corrections_table(project: Project) -> list[Path]:
    """List each slide of `project` that has corrections, with its current pixel size. Return the unlisted files."""
    table_path = get_corrections_table_path(project)
    with project.lock():
        project.reload_rows()
        paths = {slide: path for slide in project.rows if (path := _get_slide_file_path(project, slide)).exists()}
        rows = []
        for slide, path in paths.items():
            record = project.get_record(slide)
            stored_path = project.format_path(record.path)
            slide_path = stored_path if Path(stored_path).is_absolute() else f"../{stored_path}"
            rows.append((slide_path, str(record.mpp or ""), path.name))
        if table_path.parent.exists():
            write_table(table_path, pd.DataFrame(rows, columns=["slide", "mpp", "annotations"], dtype="str"))
    return sorted(set(table_path.parent.glob("*.geojson")) - set(paths.values()))


class CorrectionStore:
    """The fields of every slide of `project`, with undo.

    Each edit is applied to the file's current content and saved at once, so another window's edits are preserved.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self._files: dict[str, _SlideFile] = {}
        self._fields: dict[str, list[CorrectedField]] = {}
        self._undo_stack: list[_Edit] = []

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    def reload(self) -> None:
        """Read the files that have changed since they were last read."""
        for slide in self.project.rows:
            self._read_features(slide)

    def list_fields(self, slide: str | None = None) -> list[CorrectedField]:
        """Return the fields of `slide`, or of all slides, from top to bottom on each slide."""
        return [field for name in ([slide] if slide else self.project.rows) for field in self._fields.get(name, [])]

    def find_field(self, slide: str, point: Point, plane: int) -> CorrectedField | None:
        marker = Annotation(None, shapely.Point(point.x, point.y), region=point.region, plane=plane)
        return next((field for field in self.list_fields(slide) if select_inside([marker], field.area)), None)

    def add_field(self, slide: str, area: Annotation, outlines: Sequence[BaseGeometry]) -> None:
        """Add `area` as an unconfirmed field, with a nucleus for each of `outlines`."""
        nuclei = [_create_nucleus(outline, area) for outline in outlines]
        self._apply_edit(_Edit(slide, [], [replace(area, label=UNCONFIRMED_FIELD_LABEL), *select_inside(nuclei, area)]))

    def toggle_nucleus(self, field: CorrectedField, point: Point, mpp: float) -> None:
        """Remove the nucleus of `field` at `point`, or add one if there is none. `mpp` is the slide's pixel size."""
        position = shapely.Point(point.x, point.y)
        hits = [
            nucleus
            for nucleus in field.nuclei
            if nucleus.geometry.distance(position) <= (0 if nucleus.geometry.area else POINT_RADIUS_UM / mpp)
        ]
        if hits:
            nearest = min(hits, key=lambda nucleus: nucleus.geometry.centroid.distance(position))
            self._apply_edit(_Edit(field.slide, [nearest], []))
        elif field.area.geometry.intersects(position):
            self._apply_edit(_Edit(field.slide, [], [_create_nucleus(position, field.area)]))
        else:
            raise UsageError("That point is outside the field.")

    def set_confirmed(self, field: CorrectedField, is_confirmed: bool) -> None:
        label = FIELD_LABEL if is_confirmed else UNCONFIRMED_FIELD_LABEL
        self._apply_edit(_Edit(field.slide, [field.area], [replace(field.area, label=label)]))

    def delete_field(self, field: CorrectedField) -> None:
        self._apply_edit(_Edit(field.slide, [field.area, *field.nuclei], []))

    def undo(self) -> CorrectedField | None:
        """Revert the last edit. Return the field that changed, or None if it no longer exists."""
        if not self._undo_stack:
            return None
        edit = self._undo_stack[-1]
        self._save_edit(_Edit(edit.slide, removed=edit.added, added=edit.removed))
        self._undo_stack.pop()
        changed = [*edit.removed, *edit.added][:1]
        fields = self.list_fields(edit.slide)
        return next((field for field in fields if field.area in changed or select_inside(changed, field.area)), None)

    def _apply_edit(self, edit: _Edit) -> None:
        self._save_edit(edit)
        self._undo_stack.append(edit)

    def _save_edit(self, edit: _Edit) -> None:
        path = _get_slide_file_path(self.project, edit.slide)
        with self.project.lock():
            features = dict(self._read_features(edit.slide))
            if not all(features.pop(_remove_color(annotation), None) for annotation in edit.removed):
                raise FileError(f"{path} has been changed elsewhere, so this edit was not saved. Try it again.")
            features |= {_remove_color(annotation): format_feature(annotation, None) for annotation in edit.added}
            # An empty file would state that a camera image has no nuclei.
            content = format_feature_collection(features.values()) if features else None
            is_listed = path.exists()
            with wrap_os_errors(path):
                path.parent.mkdir(exist_ok=True)
                if content:
                    write_file(path, content)
                else:
                    path.unlink(missing_ok=True)
            self._set_file(edit.slide, _SlideFile(content, features))
            if is_listed != bool(content):
                update_corrections_table(self.project)

    def _read_features(self, slide: str) -> dict[Annotation, bytes]:
        path = _get_slide_file_path(self.project, slide)
        with wrap_os_errors(path):
            content = path.read_bytes() if path.exists() else None
        if slide not in self._files or content != self._files[slide].content:
            parts = [
                replace(annotation, geometry=geometry, region=annotation.region or 0)
                for annotation in (load_annotations(path, include_predictions=True) if content is not None else [])
                for geometry in ([annotation.geometry] if is_field(annotation) else split_geometry(annotation.geometry))
            ]
            self._set_file(
                slide, _SlideFile(content, {_remove_color(part): format_feature(part, None) for part in parts})
            )
        return self._files[slide].features

    def _set_file(self, slide: str, file: _SlideFile) -> None:
        self._files[slide] = file
        areas = [annotation for annotation in file.features if is_field(annotation)]
        areas.sort(key=lambda area: (area.region, area.geometry.bounds[1::-1], area.plane))
        nuclei = [annotation for annotation in file.features if annotation not in areas]
        self._fields[slide] = [CorrectedField(slide, area, tuple(select_inside(nuclei, area))) for area in areas]


def _get_slide_file_path(project: Project, slide: str) -> Path:
    """Return the GeoJSON file of `slide`. The digest distinguishes slides that have the same stem."""
    # ".region-" in a file name would mark it as the annotations of one scan region.
    stem = Path(slide).stem.replace(".", "-")
    return get_corrections_table_path(project).with_name(f"{stem}-{compute_digest(slide)[:6]}.geojson")


def _create_nucleus(geometry: BaseGeometry, area: Annotation) -> Annotation:
    rounded = shapely.transform(geometry, lambda xy: xy.round(_COORDINATE_DECIMALS))
    return Annotation(NUCLEUS_LABEL, rounded, region=area.region, plane=area.plane)


def _remove_color(annotation: Annotation) -> Annotation:
    """Return `annotation` in a form that saving and loading does not change. A loaded one has its class's color."""
    return replace(annotation, colour=None)
