"""The output of `detect`: one slide's cells, found without a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd

from thyroscope.errors import FileError
from thyroscope.nuclei.adequacy import CellSummary
from thyroscope.nuclei.cells import Cells, load_cell_tables
from thyroscope.results.result import Result, ResultManifest, SlideManifest, describe_unreadable, load_result
from thyroscope.storage import PathLike, wrap_load_errors

_UNREADABLE_FILE = "unread.parquet"


class CellManifest(SlideManifest):
    """The contents of `detection.json`."""

    kind: ClassVar[str] = "detection"

    cells: CellSummary


@dataclass(frozen=True)
class CellResult(Cells):
    """The `Cells` that `detect_cells` returns, with their provenance.

    Attributes:
        manifest: The slide and detector that produced them.
        unread: One row per patch that could not be decoded.
        path: The directory that they are saved in, or None.
    """

    manifest: CellManifest
    unread: pd.DataFrame
    path: Path | None = None

    @property
    def review_reasons(self) -> list[str]:
        """The reasons to distrust the counts. It is empty if there are none."""
        return [*filter(None, [describe_unreadable(self.unread)]), *self.summary.list_review_reasons()]

    def format_summary(self) -> str:
        """Return a paragraph with any reasons for review, the adequacy, and the counts and areas."""
        review = f"Needs review: {'; '.join(self.review_reasons)}. " if self.review_reasons else ""
        return f"{review}{self.summary.describe_adequacy().capitalize()}. {self.summary.format_counts()}"

    def save(self, directory: Path) -> None:
        with self.manifest.copy_with_directory(directory).stage_files(directory) as staging_directory:
            self.save_tables(staging_directory)
            self.unread.to_parquet(staging_directory / _UNREADABLE_FILE)


def load_cell_result(directory: Path) -> CellResult:
    manifest = CellManifest.read(directory)
    cells = load_cell_tables(directory, manifest.cells)
    with wrap_load_errors(directory):
        unreadable = pd.read_parquet(directory / _UNREADABLE_FILE)
    return CellResult(**vars(cells), manifest=manifest, unread=unreadable, path=directory)


def load_any_result(path: PathLike) -> Result | CellResult:
    """Load the output of `predict` or of `detect` for one slide from the directory `path`."""
    directory = Path(path)
    markers = CellManifest.get_path(directory), CellManifest.get_unfinished_marker(directory)
    is_detection = any(marker.exists() for marker in markers) and not ResultManifest.get_path(directory).exists()
    return load_cell_result(directory) if is_detection else load_result(directory)


def load_cells(path: PathLike) -> Cells:
    """Load the nuclei and cell groups that `detect` or `predict` saved.

    Args:
        path: The directory of one slide's output, such as `cells/case`.

    Returns:
        The cells, with the `nuclei` and `groups` tables and `is_adequate`.

    Raises:
        ThyroscopeError: `path` is not such a directory, is damaged, or is a result without cells.
    """
    result = load_any_result(path)
    cells = result if isinstance(result, CellResult) else result.cells
    if cells is None:
        raise FileError(
            f"{path} has no cells. Predict the slide again with --overwrite, and with --mpp if it has none."
        )
    return cells
