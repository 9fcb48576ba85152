"""Compare the nuclear measurements of a cohort's slides between categories."""

from pathlib import Path

import pandas as pd

from thyroscope.classes import BETHESDA
from thyroscope.cohorts.identity import normalize_patient_id
from thyroscope.cohorts.spreadsheet import format_csv
from thyroscope.errors import FileError, format_name_list
from thyroscope.evaluation.measurements import compare_categories, summarize_patients
from thyroscope.nuclei.cells import load_group_table
from thyroscope.nuclei.measurement_formats import MORPHOLOGY_FORMATS
from thyroscope.progress import Job, LogMessage, Progress, run_job
from thyroscope.reports.figures import render_svg
from thyroscope.reports.measurement_figure import plot_measurements
from thyroscope.results.collection import load_result_manifests, tabulate_slides
from thyroscope.results.file_content import FileContent, write_files
from thyroscope.results.result import ResultManifest
from thyroscope.storage import PathLike

# The means of a smaller group are mostly noise.
_MIN_WELL_SEEN_COUNT = 5


def compare_measurements(
    results: PathLike,
    *,
    cohort: PathLike | None = None,
    encoding: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Compare nuclear measurements between categories. Each patient contributes the median of their cell groups.

    Args:
        results: The output directory of `predict_all`, or of the `predict` or `detect` command.
        cohort: A cohort table, whose labels are the categories. Default: the model's suggested categories.
        encoding: The text encoding of `cohort`. Default: UTF-8.
        out: A directory for comparison.csv, patients.csv and measurements.svg.
        overwrite: Replace files in `out` whose content differs.

    Returns:
        The quartiles of each measurement and category, with the Kruskal-Wallis `p_value` and corrected `q_value`.
    """
    cohort_path, output_directory = (None if path is None else Path(path) for path in (cohort, out))
    return run_job(
        compare_measurements_job(Path(results), cohort_path, output_directory, encoding=encoding, overwrite=overwrite)
    )


def compare_measurements_job(
    results_directory: Path,
    cohort_path: Path | None,
    output_directory: Path | None,
    *,
    encoding: str | None = None,
    overwrite: bool,
) -> Job[pd.DataFrame]:
    """Run `compare_measurements` as a job."""
    manifests = load_result_manifests(results_directory)
    slides = tabulate_slides(manifests, cohort_path, encoding)
    if not cohort_path:
        slides["label"] = pd.array([getattr(manifest, "category", None) for manifest in manifests.values()], "str")
    names = slides["patient"].fillna(slides["slide"])
    slides["patient"] = names.groupby(names.map(normalize_patient_id)).transform("first")
    tables, skipped = [], []
    for index, (directory, manifest) in enumerate(manifests.items()):
        yield Progress("Loading the cell groups", index, len(manifests))
        patient, category = slides["patient"].iloc[index], slides["label"].iloc[index]
        if manifest.cells and pd.notna(category):
            groups = load_group_table(directory).query(f"well_seen_count >= {_MIN_WELL_SEEN_COUNT}")
            if len(groups):
                tables.append(groups[list(MORPHOLOGY_FORMATS)].assign(patient=patient, category=category))
                continue
        skipped.append(directory.name)
    if not tables:
        raise FileError(
            f"No slide in {results_directory} has both measured cell groups and a category. Check --cohort."
        )
    if skipped:
        text = f"Slides without a category or a measured cell group ({len(skipped)}): {format_name_list(skipped)}."
        yield LogMessage(text, warning=True)
    patients = summarize_patients(pd.concat(tables))
    if (repeated_count := patients["patient"].duplicated().sum()) > 0:
        text = f"Patients in more than one category ({repeated_count}) make the tests approximate."
        yield LogMessage(text, warning=True)
    first = next(iter(manifests.values()))
    order = [*BETHESDA, *(first.layout.classes if isinstance(first, ResultManifest) else ()), *patients["category"]]
    categories = [name for name in dict.fromkeys(order) if name in set(patients["category"])]
    comparison = compare_categories(patients, categories)
    if output_directory:
        title = f"Median of each patient's cell groups, by {'cohort label' if cohort_path else 'suggested category'}"
        contents = {
            "comparison.csv": format_csv(comparison),
            "patients.csv": format_csv(patients),
            "measurements.svg": render_svg(plot_measurements(patients, comparison, categories, title)),
        }
        files = {output_directory / name: FileContent.from_bytes(content) for name, content in contents.items()}
        yield from write_files(files, overwrite=overwrite)
    return comparison
