"""One slide's result, in memory and on disk."""

import ntpath
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.classes import NEEDS_REVIEW, format_patch_label, format_slide_label
from thyroscope.cohorts.slide_list import get_slide_stem
from thyroscope.errors import FileError
from thyroscope.geometry import LOCATION_COLUMNS, Grid
from thyroscope.nuclei.adequacy import CellSummary
from thyroscope.nuclei.cells import Cells, load_cell_tables
from thyroscope.nuclei.records import CellRecords
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.qc.reliability import flag_reliable
from thyroscope.results.embeddings import EmbeddedTable, Embeddings, load_embeddings
from thyroscope.results.reasons import Reason
from thyroscope.settings import Settings
from thyroscope.slides.slide import Slide
from thyroscope.storage import Fingerprint, Manifest, PathLike, wrap_load_errors

_TABLE_NAMES = ("patches", "bags", "unread")


class ResultSpec(Settings):
    """The structure of a result. It is known before prediction starts, so that layers can be created early."""

    grids: tuple[Grid, ...]
    """The patch grid of each scan region."""
    classes: tuple[str, ...]
    has_patch_head: bool
    has_bag_head: bool
    is_ensemble: bool = False
    """Whether the tables hold averages over several networks, and a `disagreement` column."""


class ModelCard(Settings):
    """The description of a model in reports. The counts cover its training and validation sets."""

    patients: int = 0
    slides: int = 0
    patches: int = 0
    untaught: tuple[str, ...] = ()
    """The classes that had no training example."""
    scores: tuple[str, ...] = ()
    """Sentences that state the test set metrics."""


class SlideManifest(Manifest):
    """The provenance of an output for one slide."""

    slide: str
    """The slide's absolute path."""
    slide_fingerprint: str
    slide_mpps: list[float | None]
    """The pixel size of each scan region, in µm."""
    stated_mpp: float | None
    """The pixel size that the user specified to override the file's, in µm."""
    patient: str | None = None
    specimen: str | None = None
    device: str
    folder: str | None = None
    """The output's directory at the time of saving."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the manifest in `directory`, updating the paths of a slide or model that was moved along with it."""
        manifest = super().read(directory)
        paths = {name: path for name in ("slide", "model") if (path := getattr(manifest, name, None))}
        relocated_paths = {name: relocate_path(path, manifest.folder, directory) for name, path in paths.items()}
        return manifest.model_copy(update=relocated_paths)

    def copy_with_directory(self, directory: Path) -> Self:
        """Return a copy that records `directory` as the output's location."""
        return self.model_copy(update={"folder": str(directory.resolve())})


def build_slide_fields(slide: Slide, fingerprint: Fingerprint) -> dict[str, Any]:
    """Return the fields of a `SlideManifest` that describe `slide`."""
    return {
        "slide": str(slide.path.resolve()),
        "slide_fingerprint": fingerprint.content,
        "slide_mpps": [region.mpp for region in slide.each_region()],
        "stated_mpp": slide.stated_mpp,
    }


class PatchCellularity(Settings):
    """The estimate of cellularity in a format-1 result, where a group is a set of touching patches."""

    groups: int
    area: float
    """The total stained area of the groups, in units of patch area."""


class ResultManifest(SlideManifest):
    """The contents of `result.json`."""

    kind: ClassVar[str] = "result"

    model: str | None = None
    """The model's directory."""
    model_fingerprint: str
    model_card: ModelCard
    tiling: TilingConfig
    layout: ResultSpec
    precision: str
    category: str
    reasons: list[str]
    reason_details: tuple[Reason, ...] = ()
    """`reasons` with their evidence. It is empty in format 1."""
    probabilities: list[float] | None
    """The slide head's probability for each class."""
    cells: CellSummary | None = None
    """None in format 1, and if the slide's pixel size is unknown or too coarse for the detector."""
    blood_patch_count: int = 0
    """The number of patches of blood alone that were not classified."""
    cellularity: PatchCellularity | None = None
    """Format 1 only."""
    has_embeddings: bool = False
    """False in format 1."""

    def check_has_embeddings(self) -> None:
        if not self.has_embeddings:
            raise FileError(
                f"The result for {Path(self.slide).name} has no embeddings. Predict the slide again, with --overwrite."
            )


def relocate_path(path: str, previous_directory: str | None, directory: Path) -> str:
    """Return the location of `path` if it moved along with `previous_directory`, now `directory`; otherwise `path`."""
    directory = directory.resolve()
    if previous_directory in (None, str(directory)):
        return path
    # The paths may come from any operating system, and `ntpath` accepts both separators.
    try:
        relative_parts = ntpath.relpath(path, previous_directory).split(ntpath.sep)
    except ValueError:
        return path
    candidate = Path(os.path.normpath(directory.joinpath(*relative_parts)))
    return str(candidate) if candidate.exists() else path


@dataclass(frozen=True)
class Result:
    """The predictions for one slide, as returned by `predict` and `load_result`.

    Each table locates its rows by `region`, `plane`, `y`, `x` and `size`. The last three are in level-0 pixels.

    Attributes:
        manifest: The slide, model and settings that produced the result, and the slide-level prediction.
        patches: One row per classified patch, with its `label`, `p_<class>` probabilities and `uncertainty`.
        bags: One row per bag of neighboring patches, with the same prediction columns.
        unread: One row per patch that could not be decoded.
        cells: The nuclei and cell groups, or None in a result of format 1 or of a slide without a pixel size.
        path: The result's directory, or None if it was not saved.
        embeddings: Held only by a new result. Use `get_embeddings`.
    """

    manifest: ResultManifest
    patches: pd.DataFrame
    bags: pd.DataFrame
    unread: pd.DataFrame
    cells: Cells | None = None
    path: Path | None = None
    embeddings: Embeddings | None = None

    @property
    def nuclei(self) -> pd.DataFrame:
        """One row per nucleus, as in `Cells`. It is empty if `cells` is None."""
        return (self.cells or _create_empty_cells()).nuclei

    @property
    def groups(self) -> pd.DataFrame:
        """One row per cell group, as in `Cells`, with its `label`, `p_<class>` probabilities and `uncertainty`."""
        return (self.cells or _create_empty_cells()).groups

    @property
    def category(self) -> str:
        """The suggested class for the slide, or "needs review"."""
        return self.manifest.category

    @property
    def reasons(self) -> list[str]:
        """The reasons for `category`, followed by the model's limitations."""
        return self.manifest.reasons

    def format_summary(self) -> str:
        """Return a paragraph with the category, its reasons, and the number of patches or bags in each class."""
        spec = self.manifest.layout
        if spec.has_patch_head:
            unit = "Patches"
            total_count = len(self.patches)
            label_counts = self.patches.loc[flag_reliable(self.patches), "label"].value_counts()
        else:
            unit = "Bags"
            total_count = len(self.bags)
            label_counts = self.bags["label"].value_counts()
        counts_by_title = {format_patch_label(name): label_counts.get(name, 0) for name in spec.classes}
        counts_by_title["unreliable"] = total_count - label_counts.sum()
        breakdown = ", ".join(f"{title}: {count}" for title, count in counts_by_title.items() if count)
        counts_text = f"{unit}: {total_count}" + (f" ({breakdown})" if breakdown else "")
        heading = "Needs review" if self.category == NEEDS_REVIEW else f"Suggested {format_slide_label(self.category)}"
        if self.manifest.blood_patch_count:
            counts_text += f". Patches of blood alone: {self.manifest.blood_patch_count}"
        cells_text = f" {self.cells.summary.format_counts()}" if self.cells else ""
        return f"{heading}: {'; '.join(self.reasons)}. {counts_text}.{cells_text}"

    def get_patch_predictions(self) -> pd.DataFrame:
        """Return `patches`. If the model has no patch head, each row has the prediction of its bag."""
        return fill_patch_predictions(self.manifest.layout, self.patches, self.bags)

    def get_embeddings(self, table: EmbeddedTable = "patches") -> Floats:
        """Return the (N, 256) float16 embeddings of the rows of "patches" or "groups", reading them if necessary.

        Raises:
            ThyroscopeError: The result is of format 1, which has none.
        """
        self.manifest.check_has_embeddings()
        if self.embeddings:
            return self.embeddings.patches if table == "patches" else self.embeddings.groups
        assert self.path
        return load_embeddings(self.path, table)

    def save(self, directory: Path) -> None:
        """Write the tables and the manifest to `directory`."""
        with self.manifest.copy_with_directory(directory).stage_files(directory) as staging_directory:
            for name in _TABLE_NAMES:
                getattr(self, name).to_parquet(staging_directory / f"{name}.parquet")
            if self.cells:
                self.cells.save_tables(staging_directory)
            if self.manifest.has_embeddings:
                Embeddings(self.get_embeddings("patches"), self.get_embeddings("groups")).save(staging_directory)


def _create_empty_cells() -> Cells:
    from thyroscope.nuclei.assembly import assemble_cells  # scipy.spatial is slow to import

    return assemble_cells(CellRecords(), [1.0], "")


def fill_patch_predictions(spec: ResultSpec, patches: pd.DataFrame, bags: pd.DataFrame) -> pd.DataFrame:
    """Return `patches`, with each row's prediction copied from its row of `bags` if `spec` has no patch head."""
    if spec.has_patch_head:
        return patches
    predictions = bags.drop(columns=LOCATION_COLUMNS).iloc[patches["bag"]].set_axis(patches.index)
    return patches.assign(**{column: predictions[column] for column in predictions.columns})


def load_result(path: PathLike) -> Result:
    """Load a result that `predict` saved.

    Args:
        path: The directory of one slide's result, such as `results/case`.

    Returns:
        The result, with the suggested `category`, its `reasons`, and the `patches` and `bags` tables.

    Raises:
        ThyroscopeError: `path` is not a result, is damaged, or was written by a newer version.
    """
    directory = Path(path)
    manifest = ResultManifest.read(directory)
    with wrap_load_errors(directory):
        tables = {name: pd.read_parquet(directory / f"{name}.parquet") for name in _TABLE_NAMES}
    cells = load_cell_tables(directory, manifest.cells) if manifest.cells else None
    return Result(manifest, **tables, cells=cells, path=directory, embeddings=None)


def get_result_directory(
    output_directory: Path,
    slide_path: Path,
    slide_fingerprint: str,
    has_name_collision: bool = False,
    manifest_type: type[SlideManifest] = ResultManifest,
) -> Path:
    """Return `output_directory/<stem>`, with a fingerprint suffix if that name belongs to another slide.

    Args:
        output_directory: The directory of all results.
        slide_path: The slide's path.
        slide_fingerprint: The slide's content hash.
        has_name_collision: Whether a preceding slide in the same run has the same stem.
        manifest_type: The kind of output.
    """
    default_directory = output_directory / get_slide_stem(slide_path)
    existing = manifest_type.find(default_directory)
    if existing and (existing.slide_fingerprint == slide_fingerprint or Path(existing.slide) == slide_path.resolve()):
        return default_directory
    suffixed_directory = output_directory / f"{default_directory.name}-{slide_fingerprint[:8]}"
    return suffixed_directory if existing or has_name_collision or suffixed_directory.exists() else default_directory


def describe_unreadable(unreadable: pd.DataFrame) -> str:
    """Return the count and first location of the `unreadable` patches as a reason, or "" if there are none."""
    if unreadable.empty:
        return ""
    first_row = unreadable.iloc[0]
    location = f"region {first_row['region']}, y {first_row['y']}, x {first_row['x']}"
    return f"{len(unreadable)} of the slide's patches could not be read, starting at {location}"
