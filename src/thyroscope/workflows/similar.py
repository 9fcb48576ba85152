"""Find what resembles one cell group: known examples, or the groups of this or other slides."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.datasets.dataset import Dataset
from thyroscope.defaults import DEFAULT_SIMILAR_COUNT
from thyroscope.embeddings.examples import KnownExamples, load_examples
from thyroscope.embeddings.groups import EmbeddedGroups, load_embedded_groups
from thyroscope.errors import FileError, UsageError
from thyroscope.progress import Job, run_job
from thyroscope.results.collection import load_result_manifests, require_one_model
from thyroscope.results.result import Result, ResultManifest, load_result
from thyroscope.storage import PathLike
from thyroscope.workflows.known_examples import find_saved_examples, load_examples_job, search_other_patients

if TYPE_CHECKING:
    from thyroscope.models.model import Model


def find_similar(
    result: Result | PathLike, group: int, *, among: PathLike | None = None, count: int = DEFAULT_SIMILAR_COUNT
) -> pd.DataFrame:
    """Find the cell groups that are most like one group of a result.

    Args:
        result: A result of `predict`, or its directory.
        group: The number of a cell group in it.
        among: A directory of results of the same model to search. Default: the group's own slide.
        count: The maximum number of hits.

    Returns:
        The hits, best first, with their `slide`, `group`, cosine `similarity`, predicted `label` and measurements.
    """
    return run_job(find_similar_job(result, group, None if among is None else Path(among), count))


def find_examples(
    result: Result | PathLike,
    group: int,
    *,
    model: "Model | PathLike | None" = None,
    dataset: Dataset | PathLike | None = None,
    count: int = DEFAULT_SIMILAR_COUNT,
    device: str = "auto",
) -> pd.DataFrame:
    """Find the labeled training fields of other patients that are most like one cell group.

    Args:
        result: A result of `predict`, or its directory.
        group: The number of a cell group in it.
        model: The result's model, if it has moved.
        dataset: The labeled dataset. It is needed once, unless the model was shared with its examples.
        count: The maximum number of hits.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        The hits, best first, with their `label`, cosine `similarity`, location and nuclear measurements.
    """
    return run_job(find_examples_job(result, group, model, dataset, count, device))


def find_similar_job(result: Result | PathLike, group: int, among: Path | None, count: int) -> Job[pd.DataFrame]:
    """Run `find_similar` as a job."""
    result, query = _load_query(result, group, count)
    if among:
        manifests = load_result_manifests(among)
        _, *others = require_one_model([result.manifest, *manifests.values()])
        groups = yield from load_embedded_groups(dict(zip(manifests, others, strict=True)))
    else:
        groups = EmbeddedGroups.from_result(result.manifest, result.groups, result.get_embeddings("groups"))
    hits = groups.search(query, count, (result.manifest.slide_fingerprint, group)).drop(columns="result")
    return hits[list(dict.fromkeys(["slide", "group", "similarity", "label", *map(str, hits)]))]


def find_examples_job(
    result: Result | PathLike,
    group: int,
    model: "Model | PathLike | None",
    dataset: Dataset | PathLike | None,
    count: int,
    device: str,
) -> Job[pd.DataFrame]:
    """Run `find_examples` as a job."""
    result, query = _load_query(result, group, count)
    manifest = result.manifest
    examples = yield from load_result_examples_job(manifest, model, dataset, device)
    hits = search_other_patients(
        examples, query, count, fingerprint=manifest.slide_fingerprint, patient=manifest.patient
    )
    return hits[list(dict.fromkeys(["label", "similarity", *map(str, hits)]))].drop(columns="fingerprint")


def load_result_examples_job(
    manifest: ResultManifest, model: "Model | PathLike | None", dataset: Dataset | PathLike | None, device: str
) -> Job[KnownExamples]:
    """Return the examples of a result's model: those in `dataset`, or without one, any that are saved."""
    if not (model := model or manifest.model):
        raise UsageError("This result does not record its model's directory. Give it with --model.")
    if dataset is None:
        model_path = Path(model) if isinstance(model, str | os.PathLike) else model.path
        if model_path and (directory := find_saved_examples(model_path, manifest.model_fingerprint)):
            return load_examples(directory)
        raise FileError("This model has no known examples. Give the dataset that it was trained on, with --dataset.")
    from thyroscope.models.model import resolve_model  # torch takes seconds to import

    model = resolve_model(model)
    if model.compute_fingerprint() != manifest.model_fingerprint:
        raise FileError(f"{model.path} is not the model that predicted this result. Give that one with --model.")
    return (yield from load_examples_job(model, dataset, device))


def _load_query(result: Result | PathLike, group: int, count: int) -> tuple[Result, Floats]:
    if count < 1:
        raise UsageError(f"--count must be at least 1, not {count}.")
    result = result if isinstance(result, Result) else load_result(result)
    embeddings = result.get_embeddings("groups")
    if not 0 <= group < len(embeddings):
        raise UsageError(f"There is no group {group}: this result has {len(embeddings)}, numbered from 0.")
    if pd.isna(result.groups["label"].iloc[group]):
        raise UsageError(f"Group {group} is in no classified patch, so it has no embedding. Choose another.")
    return result, embeddings[group]
