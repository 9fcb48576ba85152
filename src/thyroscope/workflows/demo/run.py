"""The demo: draws a synthetic cohort, then runs the regular tile, train, evaluate and predict jobs on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
from platformdirs import user_cache_path

from thyroscope.classes import DEFAULT_CLASSES, NONDIAGNOSTIC
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.models.config import Architecture, TrainConfig
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.progress import Job, LogMessage, Progress
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.results.result import Result
from thyroscope.slides.slide import open_slide
from thyroscope.storage import wrap_os_errors, write_file
from thyroscope.synthetic.smears import Layout
from thyroscope.workflows.demo.smears import save_smear
from thyroscope.workflows.tile import tile_job

_PATIENTS_PER_CLASS = 6
_UNSEEN_SEED = 1000
_PRACTICE_SEED = 2000
# A quarter of the default widths, so that training takes one or two minutes on two cores.
_TRAIN_CONFIG = TrainConfig(architecture=Architecture(widths=(16, 16, 32, 64, 128)), epochs=8)
_UNSEEN_LAYOUT = [
    ["II", "II", "", "I", "", "", "I"],
    ["", "II", "", "", "VI", "VI", ""],
    ["I", "", "IV", "", "VI", "VI", "II"],
    ["", "IV", "IV", "", "", "VI", ""],
    ["II", "", "", "I", "II", "", "II"],
]


@dataclass(frozen=True, kw_only=True)
class Demo:
    """The outputs of `demo_job`."""

    slide: Path
    """The slide that was predicted, which is not in the cohort."""
    cohort: Path
    dataset: Path
    model: Path
    result: Result
    overview: Path
    """A PNG overview of the slide and its heatmaps."""


class SmearSpec(NamedTuple):
    """The arguments of `draw_smear`."""

    layout: Layout
    seed: int


def get_default_directory() -> Path:
    return user_cache_path("thyroscope") / "demo"


def write_unseen_slide(directory: Path) -> Path:
    """Write the slide that the demo predicts to `directory`, and return its path."""
    path = directory / "unseen.ome.tif"
    with wrap_os_errors(directory):
        save_smear(path, _UNSEEN_LAYOUT, seed=_UNSEEN_SEED)
    return path


def demo_job(directory: Path | None = None, overwrite: bool = False) -> Job[Demo]:
    """Run the demo in `directory` (default: the user's cache), reusing the outputs of any previous run."""
    # The sample menu imports this module on the UI thread, which must not block on importing torch.
    from thyroscope.reports.overview import render_overview
    from thyroscope.workflows.evaluate import evaluate_job
    from thyroscope.workflows.predict import predict_job
    from thyroscope.workflows.train import train_job

    directory = directory or get_default_directory()
    dataset_path = directory / "dataset"
    model_path = directory / "model"
    overview_path = directory / "unseen-layers.png"
    yield LogMessage(f"Demo directory: {directory}. The slides are synthetic, so the metrics have no clinical meaning.")
    table_path = yield from _write_cohort(directory / "drawn")
    slide_path = write_unseen_slide(directory)
    dataset = yield from tile_job(table_path, dataset_path, TilingConfig(), overwrite=overwrite)
    yield LogMessage(dataset.format_summary())
    model = yield from train_job(dataset, model_path, _TRAIN_CONFIG, overwrite=overwrite)
    metrics = (yield from evaluate_job(model, dataset))["patch"]
    yield LogMessage(f"Test patches: {metrics['n']}. Accuracy: {metrics['accuracy']:.2f}.")
    result = yield from predict_job(SlideInput(slide_path), model, directory / "results", overwrite=overwrite)
    with open_slide(slide_path) as slide:
        overview = render_overview(slide, Heatmaps.from_result(result))
    write_file(overview_path, bytes(imagecodecs.png_encode(overview)))
    return Demo(
        slide=slide_path,
        cohort=table_path,
        dataset=dataset_path,
        model=model_path,
        result=result,
        overview=overview_path,
    )


def list_practice_smears() -> dict[str, SmearSpec]:
    """Return the tutorial's smears, by file name."""
    smears = {}
    for number, (diagnosis, label) in enumerate([("benign", "II"), ("malignant", "VI")] * 4, start=1):
        group_labels = [label] * 4 + [NONDIAGNOSTIC, ""]
        layout = np.random.default_rng(number).permutation(group_labels).reshape(2, 3).tolist()
        smears[f"{number}-{diagnosis}.tif"] = SmearSpec(layout, _PRACTICE_SEED + number)
    return smears


def practice_job(directory: Path | None = None) -> Job[Path]:
    """Write the tutorial's slides, without annotations, and return their `directory` (default: in the user's cache)."""
    directory = directory or get_default_directory() / "practice"
    smears = list_practice_smears()
    with wrap_os_errors(directory):
        for done_count, (name, smear) in enumerate(smears.items(), start=1):
            save_smear(directory / name, smear.layout, smear.seed, is_annotated=False)
            yield Progress("Drawing the slides", done_count, len(smears))
    return directory


def _write_cohort(directory: Path) -> Job[Path]:
    """Write annotated smears of every default class to `directory`, and return the path of their cohort table."""
    labels = DEFAULT_CLASSES * _PATIENTS_PER_CLASS
    lines = ["slide,patient,label"]
    table_path = directory / "cohort.csv"
    with wrap_os_errors(directory):
        for number, label in enumerate(labels, start=1):
            # Every smear has some blood, and a neoplasm is accompanied by benign cells.
            group_labels = [label] * 5 + [NONDIAGNOSTIC, NONDIAGNOSTIC if label == NONDIAGNOSTIC else "II", "", ""]
            layout = np.random.default_rng(number).permutation(group_labels).reshape(3, 3).tolist()
            name = f"smear-{number:02}.ome.tif"
            save_smear(directory / name, layout, seed=number)
            lines.append(f"{name},drawn-{number:02},{label}")
            yield Progress("Drawing the cohort", number, len(labels))
    if not table_path.exists():
        write_file(table_path, "\n".join([*lines, ""]).encode())
    return table_path
