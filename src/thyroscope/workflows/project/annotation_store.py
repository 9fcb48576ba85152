"""The editable annotations of one slide, with undo and redo. Every edit is saved before it takes effect."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.classes import IGNORE
from thyroscope.cohorts.aliases import Aliases
from thyroscope.errors import FileError, UsageError
from thyroscope.geometry import Color, Point
from thyroscope.progress import LogMessage, Progress, StreamingJob
from thyroscope.results.colors import TAG_COLOR, convert_to_rgb, get_class_colors, load_custom_colors
from thyroscope.slides.annotations.annotation import (
    NAME_SEPARATOR,
    PREDICTION_PREFIX,
    Annotation,
    parse_tags,
    repair_geometry,
)
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.annotations.geojson import format_feature, format_feature_collection
from thyroscope.slides.annotations.placement import load_slide_annotations
from thyroscope.slides.annotations.predictions import exclude_predictions
from thyroscope.slides.slide import Slide
from thyroscope.storage import wrap_os_errors, write_file
from thyroscope.workflows.project.project import Project

NO_CLASS = "no class"
FINDING_TAGS = ("Colloid", "Macrophages", "Oncocytes", "Lymphocytes", "Grooves", "Pseudoinclusions")
_IGNORE_COLOR = "#202020"
_MAX_UNDO_STEPS = 200
_COORDINATE_DECIMALS = 2
_MIN_DUPLICATE_OVERLAP = 0.9

type _Snapshot = tuple[Annotation, ...]


class _FileVersion(NamedTuple):
    size: int
    modified_ns: int
    inode: int


@dataclass
class EditHistory:
    """The undo and redo snapshots of one slide. They apply only while its files have `source_versions`."""

    source_versions: dict[Path, _FileVersion]
    undo_stack: list[_Snapshot] = field(default_factory=list)
    redo_stack: list[_Snapshot] = field(default_factory=list)


def get_annotation_colors(classes: Sequence[str], custom_colors: Mapping[str, str]) -> dict[str, str]:
    """Return the hex color of each of `classes`, and of `IGNORE` and `NO_CLASS`."""
    colors = dict(zip(classes, get_class_colors(classes, custom_colors), strict=True))
    return colors | {IGNORE: _IGNORE_COLOR, NO_CLASS: TAG_COLOR}


def count_by_class(annotations: Iterable[Annotation], classes: Sequence[str], aliases: Aliases) -> Counter[str]:
    """Count `annotations` by class. Those whose label matches none of `classes` count as `NO_CLASS`."""
    counts: Counter[str] = Counter()
    for label, count in Counter(annotation.label for annotation in annotations).items():
        counts[_resolve_class(label, classes, aliases)] += count
    return counts


class AnnotationStore:
    """Loads the annotation files that the cohort table gives a slide, and saves edits to a file in the project.

    Args:
        project: The project that lists the slide.
        name: The slide's name in the cohort table.
        slide: The open slide.
    """

    def __init__(self, project: Project, name: str, slide: Slide) -> None:
        self.name = name
        self.slide = slide
        self._project = project
        self._aliases = project.load_aliases()
        self._custom_colors = load_custom_colors(project.directory)
        self.history = EditHistory(self._read_source_versions())
        self.annotations = tuple(
            annotation for path in self.history.source_versions for annotation in load_slide_annotations(slide, path)
        )
        # GeoJSON by id(annotation), so that saving 10,000 annotations does not block the UI thread.
        # Each entry references its annotation, which prevents reuse of the id.
        self._feature_cache: dict[int, tuple[Annotation, bytes]] = {}

    def resume_history(self, history: EditHistory) -> None:
        """Continue the `history` of an earlier store of this slide, unless its files have changed since."""
        if history.source_versions == self.history.source_versions:
            self.history = history

    def get_label_colors(self) -> dict[str | None, Color]:
        """Return the RGB color of each label in use."""
        classes = self._project.settings.classes
        colors = get_annotation_colors(classes, self._custom_colors)
        labels = {annotation.label for annotation in self.annotations}
        return {label: convert_to_rgb(colors[_resolve_class(label, classes, self._aliases)]) for label in labels}

    def count_annotations(self) -> Counter[str]:
        """Return the number of annotations of each class."""
        return count_by_class(self.annotations, self._project.settings.classes, self._aliases)

    def add_annotation(
        self,
        label: str | None,
        region: int,
        plane: int,
        geometry: BaseGeometry,
        merge: bool = False,
        tag: str | None = None,
    ) -> None:
        """Add an annotation. It inherits the tags and notes of those that it replaces.

        Args:
            label: Its class name, or None if it only has a `tag`.
            region: The index of its scan region.
            plane: The index of its focal plane.
            geometry: Its shape, in level-0 pixels of the scan region.
            merge: Whether to unite it with the intersecting polygons that have the same label, or only the same tag.
                Otherwise it replaces any annotation that covers nearly the same area.
            tag: A finding outside the severity order.
        """
        geometry = self._validate_geometry(region, geometry)
        intersecting = self._find_intersecting(region, geometry)
        tags = parse_tags(tag or "")
        if merge:
            polygons = (other for other in intersecting if other.geometry.area)
            replaced = [other for other in polygons if other.label == label and (label or other.tags == tags)]
            geometry = repair_geometry(shapely.union_all([geometry, *(other.geometry for other in replaced)]))
        else:
            replaced = [other for other in intersecting if _is_duplicate(other.geometry, geometry)]
        annotation = Annotation(
            label or next((other.label for other in replaced if other.label), None),
            geometry,
            name="; ".join(dict.fromkeys(other.note for other in replaced if other.note)) or None,
            region=region,
            plane=plane,
            tags=tuple(dict.fromkeys([*(name for other in replaced for name in other.tags), *tags])),
        )
        self.apply_edit(removed=replaced, added=[annotation])

    def update_annotation(self, annotation: Annotation, **changes: Any) -> Annotation:
        """Replace `annotation` with a copy that has `changes` to its fields, at the same position, and return it."""
        if "geometry" in changes:
            changes["geometry"] = self._validate_geometry(annotation.region or 0, changes["geometry"])
        updated = replace(annotation, **changes)
        if updated.is_prediction:
            updated = replace(updated, name=updated.note or None)
        self._commit(tuple(updated if other is annotation else other for other in self.annotations))
        return updated

    def set_note(self, annotation: Annotation, note: str) -> Annotation:
        if note.startswith(PREDICTION_PREFIX):
            raise UsageError(f"A note cannot start with '{PREDICTION_PREFIX}', which marks a model's output.")
        prefix = annotation.predicted_label and PREDICTION_PREFIX + annotation.predicted_label
        return self.update_annotation(annotation, name=NAME_SEPARATOR.join(filter(None, [prefix, note])) or None)

    def subtract_area(self, region: int, area: BaseGeometry) -> None:
        """Remove `area` from every polygon that it intersects, and delete those that it covers."""
        remainders = {
            id(other): replace(other, geometry=_round_geometry(other.geometry.difference(area)))
            for other in self._find_intersecting(region, area)
            if other.geometry.area
        }
        if remainders:
            updated = (remainders.get(id(other), other) for other in self.annotations)
            self._commit(tuple(other for other in updated if not other.geometry.is_empty))

    def import_annotations(self, annotations: Iterable[Annotation]) -> None:
        """Add those of `annotations` that differ from every existing one in label, region, geometry or tags."""

        def get_key(annotation: Annotation) -> tuple[object, ...]:
            return annotation.label, annotation.region, annotation.geometry, annotation.tags

        existing_keys = set(map(get_key, self.annotations))
        added = [annotation for annotation in annotations if get_key(annotation) not in existing_keys]
        self.apply_edit(removed=[], added=added)

    def prepare_export(self) -> list[Annotation]:
        """Return the annotations as they are stored, each with a color."""
        colors = self.get_label_colors()
        return [
            replace(self._drop_redundant_region(annotation), colour=annotation.colour or colors[annotation.label])
            for annotation in self.annotations
        ]

    def find_annotation(self, point: Point, radius: float) -> Annotation | None:
        """Return the smallest annotation within `radius` level-0 pixels of `point`, so nested ones can be selected."""
        candidates = self._find_intersecting(point.region, shapely.Point(point.x, point.y).buffer(radius))
        return min(reversed(candidates), key=lambda annotation: annotation.geometry.area, default=None)

    def apply_edit(self, removed: Iterable[Annotation], added: Iterable[Annotation]) -> None:
        """Delete `removed`, which are matched by identity, and append `added`, as one undo step."""
        removed_ids = set(map(id, removed))
        self._commit((*(annotation for annotation in self.annotations if id(annotation) not in removed_ids), *added))

    def undo(self) -> None:
        self._restore_snapshot(pop_from=self.history.undo_stack, push_to=self.history.redo_stack)

    def redo(self) -> None:
        self._restore_snapshot(pop_from=self.history.redo_stack, push_to=self.history.undo_stack)

    def format_geojson(self, annotations: Sequence[Annotation]) -> bytes:
        """Return `annotations` as a GeoJSON feature collection, and cache each feature."""
        colors = get_annotation_colors(self._project.settings.classes, self._custom_colors)
        for annotation in annotations:
            if id(annotation) not in self._feature_cache:
                color = convert_to_rgb(colors[annotation.label]) if annotation.label in colors else annotation.colour
                feature = format_feature(self._drop_redundant_region(annotation), color)
                self._feature_cache[id(annotation)] = annotation, feature
        return format_feature_collection(self._feature_cache[id(annotation)][1] for annotation in annotations)

    def _commit(self, annotations: _Snapshot) -> None:
        """Save `annotations` as one undo step."""
        previous = self.annotations
        self._save_snapshot(annotations)
        self.history.undo_stack = [*self.history.undo_stack[-_MAX_UNDO_STEPS:], previous]
        self.history.redo_stack = []

    def _validate_geometry(self, region: int, geometry: BaseGeometry) -> BaseGeometry:
        height, width = self.slide.get_region(region).shape
        if not (geometry := _round_geometry(geometry)).intersects(shapely.box(0, 0, width, height)):
            raise UsageError("The annotation lies outside the slide.")
        return geometry

    def _drop_redundant_region(self, annotation: Annotation) -> Annotation:
        """Return `annotation` without its region index if the slide has only one scan region."""
        return annotation if self.slide.region_count > 1 else replace(annotation, region=None)

    def _restore_snapshot(self, pop_from: list[_Snapshot], push_to: list[_Snapshot]) -> None:
        """Restore the top snapshot of `pop_from`, if any. Neither stack changes if saving fails."""
        if pop_from:
            previous = self.annotations
            self._save_snapshot(pop_from[-1])
            pop_from.pop()
            push_to.append(previous)

    def _find_intersecting(self, region: int, geometry: BaseGeometry) -> list[Annotation]:
        geometries = np.array([annotation.geometry for annotation in self.annotations], object)
        indices = np.flatnonzero(shapely.intersects(geometry, geometries))
        return [self.annotations[index] for index in indices if self.annotations[index].region == region]

    def _save_snapshot(self, annotations: _Snapshot) -> None:
        """Write `annotations` to the project and make them current, unless another writer has changed the source."""
        project = self._project
        with project.lock():
            if self.history.source_versions != self._read_source_versions():
                raise FileError(
                    f"The annotations of {self.slide.path.name} have been changed elsewhere, so this edit was not "
                    "saved. Reopen the slide."
                )
            path = project.get_annotations_path(self.name)
            with wrap_os_errors(path):
                path.parent.mkdir(exist_ok=True)
            write_file(path, self.format_geojson(annotations))
            if project.rows[self.name].get("annotations") != project.format_path(path):
                project.edit_rows({self.name: {"annotations": project.format_path(path)}})
            self.history.source_versions = self._read_source_versions()
            self.annotations = annotations

    def _read_source_versions(self) -> dict[Path, _FileVersion]:
        """Reload the cohort table, and return the version of each of the slide's annotation files."""
        self._project.reload_rows()
        if self.name not in self._project.rows:
            raise FileError(f"{self.slide.path.name} is no longer in {self._project.table_path}. Reopen the project.")
        return {path: _read_file_version(path) for path in self._project.get_record(self.name).annotations}


def _round_geometry(geometry: BaseGeometry) -> BaseGeometry:
    return repair_geometry(shapely.transform(geometry, lambda xy: xy.round(_COORDINATE_DECIMALS)))


def _resolve_class(label: str | None, classes: Sequence[str], aliases: Aliases) -> str:
    return (label and aliases.match_class(label, classes)) or NO_CLASS


def _read_file_version(path: Path) -> _FileVersion:
    with wrap_os_errors(path):
        stat = path.stat()
    return _FileVersion(stat.st_size, stat.st_mtime_ns, stat.st_ino)


def _is_duplicate(first: BaseGeometry, second: BaseGeometry) -> bool:
    return bool(first.intersection(second).area > _MIN_DUPLICATE_OVERLAP * max(first.area, second.area))


def open_annotation_store_job(project: Project, name: str, slide: Slide) -> StreamingJob[AnnotationStore, None]:
    """Yield the store of the slide `name` as a partial result, then fill its GeoJSON cache for a fast first save.

    Warns about any model predictions in the slide's annotation files, which the store excludes.
    """
    store = AnnotationStore(project, name, slide)
    yield Progress("Opening annotations", 1, 1, store)
    store.format_geojson(store.annotations)
    for path in project.get_record(name).annotations:
        _, warnings = exclude_predictions(load_annotations(path, include_predictions=True), path)
        yield from (LogMessage(text, warning=True) for text in warnings)
