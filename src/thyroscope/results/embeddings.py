"""The embeddings of a result's patches and cell groups: the network's last layer before its heads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from thyroscope.arrays import Floats
from thyroscope.storage import wrap_load_errors

type EmbeddedTable = Literal["patches", "groups"]

_FILE_NAMES = {"patches": "patch-embeddings.npy", "groups": "group-embeddings.npy"}


@dataclass(frozen=True)
class Embeddings:
    """Half-precision arrays, with one row for each row of the result's table of the same name."""

    patches: Floats
    groups: Floats
    """The mean over a group's nuclei of their patches' embeddings. It is zero if no classified patch holds any."""

    @classmethod
    def from_patches(cls, patches: Floats, nucleus_counts: csr_array) -> "Embeddings":
        """`nucleus_counts` is the (groups, patches) output of `count_group_nuclei`."""
        columns = np.unique(nucleus_counts.indices)
        sums = nucleus_counts[:, columns].astype(np.float32) @ patches[columns].astype(np.float32)
        return cls(patches, (sums / nucleus_counts.sum(axis=1).clip(1)[:, None]).astype(np.float16))

    def save(self, directory: Path) -> None:
        for name, array in vars(self).items():
            np.save(directory / _FILE_NAMES[name], array)


def convert_to_half(embeddings: Floats) -> Floats:
    limit = np.finfo(np.float16).max
    return np.asarray(embeddings.clip(-limit, limit), np.float16)


def load_embeddings(directory: Path, table: EmbeddedTable) -> Floats:
    with wrap_load_errors(path := directory / _FILE_NAMES[table]):
        embeddings: Floats = np.load(path, allow_pickle=False)
    return embeddings
