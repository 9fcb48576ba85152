"""Select the patches to label next, for active learning."""

from pathlib import Path

import pandas as pd

from thyroscope.backends.device import select_device
from thyroscope.datasets.dataset import Dataset, resolve_dataset, shuffle_by_hash
from thyroscope.datasets.label_overrides import OVERRIDE_KEY, add_fingerprints
from thyroscope.datasets.override_matching import match_overrides
from thyroscope.datasets.splits import get_test_patients
from thyroscope.defaults import DEFAULT_REVIEW_COUNT
from thyroscope.errors import FileError, UsageError
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.inference.embedding import embed_patches
from thyroscope.models.model import Model, resolve_model
from thyroscope.progress import Job, run_job
from thyroscope.results.columns import (
    get_probability_columns,
)
from thyroscope.results.review_queue import rank_for_review, select_reviewable_patches
from thyroscope.storage import PathLike

# Predicting this many patches takes 1 to 3 minutes on two CPU cores.
_MAX_CANDIDATES = 2000


def review(
    model: Model | PathLike,
    dataset: Dataset | PathLike,
    *,
    count: int = DEFAULT_REVIEW_COUNT,
    answers: PathLike | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Select uncertain and diverse patches that have no manual label. Test patients are excluded.

    Patches of blood or crushed cells, and those with only the edge of a cell group, are skipped while others remain.

    Args:
        model: A model or its directory.
        dataset: A dataset or its directory.
        count: The maximum number of patches to return.
        answers: A table of reviewed labels, whose patches are skipped.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        The locations and predictions of the patches in review order, indexed by their rows in `dataset.patches`.
    """
    overrides_path = None if answers is None else Path(answers)
    return run_job(review_job(model, dataset, count=count, overrides_path=overrides_path, device=device))


def review_job(
    model: Model | PathLike, dataset: Dataset | PathLike, *, count: int, overrides_path: Path | None, device: str
) -> Job[pd.DataFrame]:
    """Run `review` as a job."""
    if count < 1:
        raise UsageError(f"--count must be at least 1, not {count}.")
    selected_device = yield from select_device(device)
    model = resolve_model(model)
    dataset = resolve_dataset(dataset)
    model.check_compatible(dataset)
    if missing := [name for name in model.classes if name not in dataset.classes]:
        raise FileError(f"The model has classes that {dataset.path} lacks: {', '.join(missing)}. Check --classes.")
    candidates = _select_candidates(model, dataset, overrides_path)
    embeddings, table = yield from embed_patches(model, dataset, candidates, selected_device.torch, "Ranking patches")
    probabilities = table[get_probability_columns(model.classes)].to_numpy()
    order = rank_for_review(probabilities, embeddings, candidates["stained"].to_numpy(), count)
    return add_fingerprints(candidates[["slide", "patient", *LOCATION_COLUMNS]].join(table).iloc[order], dataset.slides)


def _select_candidates(model: Model, dataset: Dataset, overrides_path: Path | None) -> pd.DataFrame:
    """Sample the patches to rank, round-robin over slides.

    The sample is ordered by hash, so it changes little between review rounds and cached features are reused.
    """
    patches = dataset.patches
    is_eligible = ~patches["label_source"].isin(["annotation", "review"]) & ~patches["ignored"]
    is_eligible &= ~patches["patient"].isin(get_test_patients(dataset, model.manifest.find_roles(dataset.slides)))
    if overrides_path:
        overrides = match_overrides(overrides_path, dataset.slides, dataset).overrides
        reviewed_keys = pd.MultiIndex.from_frame(overrides[OVERRIDE_KEY])
        is_eligible &= ~pd.MultiIndex.from_frame(patches[OVERRIDE_KEY]).isin(reviewed_keys)
    if not is_eligible.any():
        raise FileError(f"{dataset.path} has no patch left to review outside the test set. Add slides.")
    shuffled = shuffle_by_hash(select_reviewable_patches(patches[is_eligible]), OVERRIDE_KEY)
    ranks = shuffled.groupby("slide").cumcount().sort_values(kind="stable")
    return patches.loc[ranks.index[:_MAX_CANDIDATES].sort_values()]
