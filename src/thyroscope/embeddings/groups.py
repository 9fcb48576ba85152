"""The cell groups of several results, searchable by similarity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from thyroscope.arrays import Floats
from thyroscope.embeddings.index import SimilarityIndex
from thyroscope.errors import FileError
from thyroscope.nuclei.cells import load_group_table
from thyroscope.progress import Job, Progress
from thyroscope.results.embeddings import load_embeddings
from thyroscope.results.result import ResultManifest


@dataclass(frozen=True)
class EmbeddedGroups:
    manifests: Sequence[ResultManifest]
    table: pd.DataFrame
    """The classified groups: their result's index in `manifests` as `result`, their columns, and their bounds."""
    embeddings: Floats

    @classmethod
    def from_result(cls, manifest: ResultManifest, groups: pd.DataFrame, embeddings: Floats) -> "EmbeddedGroups":
        left, top, right, bottom = shapely.bounds(groups["geometry"].to_numpy(object)).reshape(-1, 4).T
        table = groups.drop(columns="geometry").assign(result=0, top=top, left=left, bottom=bottom, right=right)
        is_classified = groups["label"].notna().to_numpy()
        return cls([manifest], table[is_classified].reset_index(drop=True), embeddings[is_classified])

    @cached_property
    def index(self) -> SimilarityIndex:
        return SimilarityIndex(self.embeddings)

    def search(self, query: Floats, count: int, origin: tuple[str, int] | None = None) -> pd.DataFrame:
        """Return the `count` rows of `table` most like `query`, with their `similarity` and `slide` path.

        `origin` is the slide fingerprint and the number of the query's own group, which is omitted.
        """
        rows, similarities = self.index.search(query, count + 1)
        hits = self.table.iloc[rows]
        manifests = [self.manifests[index] for index in hits["result"]]
        hits = hits.assign(similarity=similarities, slide=pd.array([item.slide for item in manifests], "str"))
        is_other = [
            (item.slide_fingerprint, group) != origin for item, group in zip(manifests, hits["group"], strict=True)
        ]
        return hits[np.array(is_other, bool)].iloc[:count].reset_index(drop=True)


def load_embedded_groups(manifests: dict[Path, ResultManifest]) -> Job[EmbeddedGroups]:
    """Load the groups of the results of one model, given by directory.

    Raises:
        FileError: A result has no embeddings, or none has cells.
    """
    parts = []
    for index, (directory, manifest) in enumerate(manifests.items()):
        yield Progress("Loading the embeddings", index, len(manifests))
        manifest.check_has_embeddings()
        if manifest.cells:
            part = EmbeddedGroups.from_result(
                manifest, load_group_table(directory), load_embeddings(directory, "groups")
            )
            parts.append((part.table.assign(result=index), part.embeddings))
    if not parts:
        raise FileError("These results have no cell groups. Predict the slides with cell detection and a pixel size.")
    tables, embeddings = zip(*parts, strict=True)
    return EmbeddedGroups(list(manifests.values()), pd.concat(tables, ignore_index=True), np.concatenate(embeddings))
