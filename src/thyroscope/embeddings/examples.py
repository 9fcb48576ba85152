"""A model's known examples: labeled training fields, with their pixels, embeddings and nuclear measurements."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import imagecodecs
import numpy as np
import pandas as pd

from thyroscope.arrays import Floats, Pixels
from thyroscope.embeddings.index import SimilarityIndex
from thyroscope.storage import Manifest, wrap_load_errors

SHARED_EXAMPLES_DIRECTORY = "examples"
"""The subdirectory of a model that was exported with its examples."""
_TABLE_FILE = "examples.parquet"


class ExamplesManifest(Manifest):
    kind: ClassVar[str] = "examples"

    model_fingerprint: str
    field_um: float | None
    """The width of each image."""


@dataclass(frozen=True)
class KnownExamples:
    manifest: ExamplesManifest
    table: pd.DataFrame
    """`slide`, `patient`, `fingerprint`, `label`, `label_source`, the measurements, and the JPEG `image`."""
    embeddings: Floats

    @cached_property
    def index(self) -> SimilarityIndex:
        return SimilarityIndex(self.embeddings)

    def read_pixels(self, row: int) -> Pixels:
        return np.asarray(imagecodecs.jpeg8_decode(self.table["image"].iloc[row]))

    def search(self, query: Floats, count: int, is_excluded: "pd.Series[bool]") -> pd.DataFrame:
        """Return the `count` rows of `table` most like `query`, with their `similarity` and without their image."""
        rows, similarities = self.index.search(query, count, is_excluded.to_numpy(bool))
        return self.table.iloc[rows].drop(columns="image").assign(similarity=similarities)

    def save(self, directory: Path) -> None:
        with self.manifest.claim_directory(directory), self.manifest.stage_files(directory) as staging_directory:
            table = self.table.assign(embedding=list(self.embeddings.astype(np.float32)))
            table.to_parquet(staging_directory / _TABLE_FILE)


def get_examples_directory(model_path: Path) -> Path:
    """Return where examples are cached. It is outside the model, so that copying a model copies no pixels."""
    return model_path.resolve().with_name(f"{model_path.resolve().name}-examples")


def load_examples(directory: Path) -> KnownExamples:
    manifest = ExamplesManifest.read(directory)
    with wrap_load_errors(directory):
        table = pd.read_parquet(directory / _TABLE_FILE)
        return KnownExamples(manifest, table.drop(columns="embedding"), np.stack(table["embedding"].tolist()))
