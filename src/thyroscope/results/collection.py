"""The results of many slides in one directory, as `predict` or `detect` writes them."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from thyroscope.classes import BETHESDA, get_label_scale
from thyroscope.cohorts.aliases import get_aliases_path, load_aliases
from thyroscope.cohorts.cohort import load_cohort
from thyroscope.errors import FileError
from thyroscope.results.cell_result import CellManifest
from thyroscope.results.columns import get_probability_columns
from thyroscope.results.result import ResultManifest

type AnyManifest = ResultManifest | CellManifest


def find_result_manifests(directory: Path) -> dict[Path, AnyManifest]:
    """Return the manifest of each finished output directly in `directory`, by its own directory."""
    manifests: dict[Path, AnyManifest] = {}
    for manifest_type in (CellManifest, ResultManifest):
        manifests |= {
            path.parent: manifest_type.read(path.parent) for path in directory.glob(f"[!.]*/{manifest_type.kind}.json")
        }
    return dict(sorted(manifests.items()))


def load_result_manifests(directory: Path) -> dict[Path, AnyManifest]:
    """Return `find_result_manifests`, or raise `FileError` if there are none."""
    if not (manifests := find_result_manifests(directory)):
        raise FileError(f"{directory} holds no results. Give the --out directory of predict or detect.")
    return manifests


def require_one_model(manifests: Iterable[AnyManifest]) -> list[ResultManifest]:
    """Return `manifests`, or raise `FileError` unless all are of one model, whose embeddings are comparable."""
    results = []
    for manifest in manifests:
        if not isinstance(manifest, ResultManifest):
            raise FileError(f"The output for {manifest.slide} is from detect, which has no embeddings. Predict it.")
        results.append(manifest)
    if len({manifest.model_fingerprint for manifest in results}) > 1:
        raise FileError("The results are from different models. Predict every slide with one model.")
    return results


def tabulate_slides(manifests: dict[Path, AnyManifest], cohort_path: Path | None, encoding: str | None) -> pd.DataFrame:
    """Return each result's `slide`, `patient`, `specimen` and `label`, by directory, and the cohort's other columns.

    `slide` is the name of the result's directory. `label` is the cohort's, and is missing without one.
    """
    records = {}
    if cohort_path:
        first = next(iter(manifests.values()))
        classes = get_label_scale(first.layout.classes) if isinstance(first, ResultManifest) else tuple(BETHESDA)
        cohort = load_cohort(cohort_path, classes, load_aliases(get_aliases_path(cohort_path)), encoding=encoding)
        records = {record.path.resolve(): record for record in cohort.records}
        if records.keys().isdisjoint(Path(manifest.slide) for manifest in manifests.values()):
            raise FileError(f"{cohort_path} lists none of the slides of these results. Check both paths.")
    rows = []
    for directory, manifest in manifests.items():
        row = {"patient": manifest.patient, "specimen": manifest.specimen, "label": None}
        if record := records.get(Path(manifest.slide)):
            row |= record.extras | {"patient": record.patient, "label": record.label}
        rows.append(row | {"slide": directory.name})
    return pd.DataFrame(rows, pd.Index(list(manifests), dtype="object"), dtype="str")


def summarize_slide(manifest: AnyManifest) -> dict[str, object]:
    """Return a slide's suggested category, probabilities, adequacy, counts and areas."""
    summary: dict[str, object] = {}
    if isinstance(manifest, ResultManifest):
        summary["category"] = manifest.category
        columns = get_probability_columns(manifest.layout.classes)
        summary |= dict(zip(columns, manifest.probabilities or (), strict=False))
    if cells := manifest.cells:
        summary |= {"is_adequate": cells.is_adequate} | cells.model_dump(exclude={"detector"})
    return summary
