"""Convert a network's outputs into the columns of a result's tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import entr, softmax

from thyroscope.arrays import Floats, Indices, Mask
from thyroscope.geometry import LOCATION_COLUMNS

type Columns = dict[str, NDArray[Any]]
type Records = NDArray[np.void]
"""A NumPy structured array with one field per column."""
type Table = pd.DataFrame | Records


@dataclass(frozen=True)
class PartialResult:
    """A subset of the rows of each table of a `Result`."""

    patches: Table
    bags: Table
    unread: Table


@dataclass(frozen=True)
class Predictions:
    """A network's outputs for B bags with N patches in total, over C classes. A missing head's outputs are NaN."""

    patch_logits: Floats
    """(N, C)."""
    embeddings: Floats
    """(N, D)."""
    attention: Floats
    """(N,): attention weights, which sum to 1 within each bag."""
    attention_scores: Floats
    """(N,): attention before the softmax."""
    novelty: Floats
    """(N,): the distance from the training data. See `NOVELTY_THRESHOLD`."""
    blurred: Mask
    """(N,)."""
    bag_logits: Floats
    """(B, C)."""
    bag_embeddings: Floats
    """(B, D)."""


def get_probability_column(class_name: str) -> str:
    """Return the name of the column that holds the probability of `class_name`."""
    return f"p_{class_name}"


def get_probability_columns(classes: Sequence[str]) -> list[str]:
    return list(map(get_probability_column, classes))


def build_probability_columns(logits: Floats, classes: Sequence[str]) -> Columns:
    """Return the columns `p_<class>`, `uncertainty` (1 − max p) and `entropy` (in nats) for (N, C) `logits`."""
    probabilities = softmax(logits.astype(np.float64), axis=1)
    return {column: probabilities[:, index] for index, column in enumerate(get_probability_columns(classes))} | {
        "uncertainty": 1 - probabilities.max(axis=1),
        "entropy": entr(probabilities).sum(axis=1),
    }


def build_patch_columns(predictions: Predictions, classes: Sequence[str]) -> Columns:
    """Return the columns of the patch table that derive from `predictions`."""
    embeddings = predictions.embeddings
    return build_probability_columns(predictions.patch_logits, classes) | {
        "embedding_norm": np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings), dtype=np.float64),
        "attention": predictions.attention.astype(np.float64),
        "attention_score": predictions.attention_scores.astype(np.float64),
        "novelty": predictions.novelty.astype(np.float64),
        "blurred": predictions.blurred,
    }


def build_location_columns(locations: Sequence[Sequence[int]] | Indices) -> Columns:
    """Return the `LOCATION_COLUMNS` of the (N, 5) `locations`."""
    values = np.array(locations, np.int64).reshape(-1, len(LOCATION_COLUMNS))
    return dict(zip(LOCATION_COLUMNS, values.T, strict=True))


def convert_to_records(columns: Columns) -> Records:
    """Return `columns` as a structured array, which is cheaper than a DataFrame for each of thousands of batches."""
    dtype = np.dtype([(name, values.dtype) for name, values in columns.items()])
    return np.asarray(np.rec.fromarrays(columns.values(), dtype))


def build_labeled_table(records: Records, classes: Sequence[str]) -> pd.DataFrame:
    """Return `records` as a table with a `label` column: the most probable class, or NaN without probabilities."""
    table = pd.DataFrame(records)
    probability_columns = get_probability_columns(classes)
    labels = pd.Series(np.array(classes)[table[probability_columns].to_numpy().argmax(axis=1)], dtype="str")
    first_column = probability_columns[0]
    table.insert(list(table).index(first_column), "label", labels.where(table[first_column].notna()))
    return table
