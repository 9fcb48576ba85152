"""Load or build a model's known examples, and search those of other patients."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.cohorts.identity import get_split_keys
from thyroscope.datasets.dataset import Dataset, resolve_dataset
from thyroscope.embeddings.examples import (
    SHARED_EXAMPLES_DIRECTORY,
    ExamplesManifest,
    KnownExamples,
    get_examples_directory,
    load_examples,
)
from thyroscope.errors import FileError
from thyroscope.progress import Job
from thyroscope.storage import PathLike
from thyroscope.workflows.pseudonyms import create_pseudonym

if TYPE_CHECKING:
    from thyroscope.models.model import Model


def find_saved_examples(model_path: Path, model_fingerprint: str) -> Path | None:
    """Return the directory of the examples that are cached beside the model, or that it was shared with."""
    for directory in (get_examples_directory(model_path), model_path / SHARED_EXAMPLES_DIRECTORY):
        if (manifest := ExamplesManifest.find(directory)) and manifest.model_fingerprint == model_fingerprint:
            return directory
    return None


def load_examples_job(model: "Model", dataset: Dataset | PathLike, device: str) -> Job[KnownExamples]:
    """Return the examples of `model` in `dataset`, which are built once and then cached beside the model."""
    from thyroscope.backends.device import select_device  # torch takes seconds to import
    from thyroscope.inference.examples import build_examples, compute_examples_digest

    dataset, directory = resolve_dataset(dataset), model.path and get_examples_directory(model.path)
    manifest = ExamplesManifest.find(directory) if directory else None
    if directory and manifest and manifest.inputs == compute_examples_digest(model, dataset):
        return load_examples(directory)
    examples = yield from build_examples(model, dataset, (yield from select_device(device)).torch)
    with suppress(FileError):  # A model in a read-only directory is still usable.
        if directory and not examples.manifest.is_current(directory, "", overwrite=True):
            examples.save(directory)
    return examples


def search_other_patients(
    examples: KnownExamples, query: Floats, count: int, *, fingerprint: str, patient: str | None
) -> pd.DataFrame:
    """Return the examples most like `query`, except those of `patient` or of the patient of the slide `fingerprint`."""
    patients = examples.table["patient"]
    names = {*patients[examples.table["fingerprint"] == fingerprint], *filter(None, [patient])}
    keys = {key for name in names for key in get_split_keys(name)}
    excluded = {name for name in patients.unique() if keys & get_split_keys(name)}
    # A shared model has codes in place of names.
    excluded |= {create_pseudonym("Patient", name) for name in names}
    return examples.search(query, count, patients.isin(excluded))
