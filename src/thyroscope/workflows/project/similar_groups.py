"""The panel's searches for what resembles a finding, and the labeling of their hits."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.datasets.dataset import DatasetManifest
from thyroscope.defaults import DEFAULT_SIMILAR_COUNT
from thyroscope.errors import UsageError, format_name_list
from thyroscope.nuclei.cells import locate_in_patches
from thyroscope.progress import Job, LogMessage, Progress
from thyroscope.reading.assessment import format_measurement_values
from thyroscope.reading.findings import get_frame
from thyroscope.reading.frames import Frame, FrameImage, read_frame
from thyroscope.results.result import Result, ResultManifest
from thyroscope.slides.slide import open_slide
from thyroscope.workflows.project.cases import Case, open_reading_job
from thyroscope.workflows.project.group_labels import is_test_slide, label_finding
from thyroscope.workflows.project.project import Project

if TYPE_CHECKING:
    from thyroscope.embeddings.groups import EmbeddedGroups

_IMAGE_SIZE = 256
_OPEN_SLIDE_COUNT = 4

_cached_groups: dict[tuple[tuple[Path, str], ...], "EmbeddedGroups"] = {}
"""The last search's groups with their index, by the directories and inputs of their results."""


class GroupLabel(NamedTuple):
    slide_name: str
    group: int
    frame: Frame
    label: str | None


@dataclass(frozen=True)
class Hits:
    table: pd.DataFrame
    """One row per hit, best first, with its `title` and measurements. A cell group has its `slide` path and `Frame`."""
    read_image: Callable[[int], FrameImage]
    """Takes a position in `table`."""

    def get_row(self, index: int) -> dict[str, Any]:
        return dict(zip(map(str, self.table.columns), self.table.iloc[index].tolist(), strict=True))

    def get_frame(self, index: int) -> Frame:
        return get_frame(self.get_row(index))

    def format_measurements(self, index: int) -> dict[str, str]:
        return format_measurement_values(self.get_row(index))


def _load_query(case: Case, row: int) -> tuple[Result, Floats, tuple[str, int] | None]:
    """Return the result, the embedding of the finding at `row`, and its identity if it is a group of that result."""
    reading = case.reading
    if not (result := reading.result):
        raise UsageError("Finding similar groups needs a model's result. Analyze this slide first.")
    if reading.is_group[row] and reading.cells is result.cells:
        if pd.notna(result.groups["label"].iat[row]):
            return result, result.get_embeddings("groups")[row], (result.manifest.slide_fingerprint, row)
    elif (position := locate_in_patches(pd.DataFrame([reading.get_frame(row).center]), result.patches)[0]) >= 0:
        return result, result.get_embeddings()[position], None
    raise UsageError("The model did not classify this finding, so nothing can be compared with it.")


def search_examples_job(case: Case, row: int, model_path: Path | None, device: str) -> Job[Hits]:
    """Return the known examples of other patients that are most like the finding at `row`."""
    from thyroscope.workflows.known_examples import find_saved_examples, search_other_patients  # slow to import
    from thyroscope.workflows.similar import load_result_examples_job

    result, query, _ = _load_query(case, row)
    manifest, project = result.manifest, case.project
    dataset_path = None
    if not (model_path and find_saved_examples(model_path, manifest.model_fingerprint)):
        if not (project and DatasetManifest.get_path(project.dataset_directory).exists()):
            raise UsageError(
                "This model has no known examples. Build this project's dataset under Tile, or ask for a copy of the "
                "model that was exported with --examples."
            )
        dataset_path = project.dataset_directory
    examples = yield from load_result_examples_job(manifest, model_path, dataset_path, device)
    patient = case.get_identifiers().get("Patient")
    table = search_other_patients(
        examples, query, DEFAULT_SIMILAR_COUNT, fingerprint=manifest.slide_fingerprint, patient=patient
    )
    titles = table["label"] + table["label_source"].map({"slide": " (slide's label)"}).fillna("").astype("str")
    return Hits(
        table.assign(title=titles),
        lambda index: FrameImage(examples.read_pixels(table.index[index]), examples.manifest.field_um),
    )


def search_groups_job(case: Case, row: int, model_path: Path | None, slide_names: Collection[str] | None) -> Job[Hits]:
    """Return the groups most like the finding at `row`, in the project's `slide_names`, or with None in its slide."""
    from thyroscope.embeddings.groups import EmbeddedGroups  # scikit-learn is slow to import

    yield Progress("Searching", 0, 1)
    result, query, origin = _load_query(case, row)
    if slide_names is None:
        if not result.cells:
            raise UsageError("This result has no cell groups to search. Analyze the slide again, with a pixel size.")
        manifest = result.manifest.model_copy(update={"slide": str(case.reading.slide.path.resolve())})
        groups = EmbeddedGroups.from_result(manifest, result.groups, result.get_embeddings("groups"))
    elif case.project and model_path:
        groups = yield from _load_project_groups(case.project, model_path, slide_names, result.manifest)
    else:
        raise UsageError("This slide is not in a project with a model, so there are no other slides to search.")
    table = groups.search(query, DEFAULT_SIMILAR_COUNT, origin)
    titles = [
        f"Group {group}" if slide_names is None else f"{Path(path).stem}, group {group}"
        for path, group in zip(table["slide"], table["group"], strict=True)
    ]
    open_cached = lru_cache(_OPEN_SLIDE_COUNT)(open_slide)

    def read_image(index: int) -> FrameImage:
        frame, manifest = hits.get_frame(index), groups.manifests[table["result"].iloc[index]]
        region = open_cached(manifest.slide, manifest.stated_mpp, frame.region)
        return read_frame(region, frame.add_surroundings(region.mpp), _IMAGE_SIZE)

    hits = Hits(table.assign(title=pd.array(titles, "str")), read_image)
    return hits


def _load_project_groups(
    project: Project, model_path: Path, slide_names: Collection[str], reference: ResultManifest
) -> Job["EmbeddedGroups"]:
    from thyroscope.embeddings.groups import load_embedded_groups  # scikit-learn is slow to import

    paths = {project.resolve_path(name) for name in slide_names}
    directories = sorted(project.get_results_directory(model_path).glob("*/"))
    manifests = {
        directory: manifest
        for directory in directories
        if (manifest := ResultManifest.find(directory))
        and Path(manifest.slide) in paths
        and manifest.model_fingerprint == reference.model_fingerprint
    }
    if names := [Path(item.slide).name for item in manifests.values() if not item.has_embeddings]:
        text = f"Not searched, because their results have no embeddings: {format_name_list(names)}. Predict them again."
        yield LogMessage(text, warning=True)
    manifests = {directory: item for directory, item in manifests.items() if item.has_embeddings}
    key = tuple((directory, item.inputs) for directory, item in manifests.items())
    if not (groups := _cached_groups.get(key)):
        _cached_groups.clear()
        groups = _cached_groups[key] = yield from load_embedded_groups(manifests)
    return groups


def label_groups_job(project: Project, model_path: Path | None, labels: Sequence[GroupLabel]) -> Job[list[GroupLabel]]:
    """Give each group its label as `label_finding` does, and return the previous labels. Test patients are skipped."""
    labels_by_slide = defaultdict(list)
    for item in labels:
        labels_by_slide[item.slide_name].append(item)
    previous: list[GroupLabel] = []
    for name, items in labels_by_slide.items():
        if is_test_slide(project, name, model_path):
            yield LogMessage(f"Not labeled: {name} is of a test patient, who must not be trained on.", warning=True)
            continue
        with ExitStack() as open_slides:
            case = Case((yield from open_reading_job(project, name, model_path, open_slides)), project, name)
            reading = case.reading
            if not all(
                item.group < len(reading.findings) and reading.get_frame(item.group) == item.frame for item in items
            ):
                raise UsageError(
                    f"The project's result for {name} has other cell groups. Analyze it, and search again."
                )
            for item in items:
                yield Progress("Labeling", len(previous), len(labels))
                previous.append(item._replace(label=reading.get_row(item.group)["reader_label"]))
                label_finding(case, item.group, item.label, model_path)
    return previous
