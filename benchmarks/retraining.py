"""Time the panel's Retrain with the Quick preset, after 50 answers to the review queue.

The project is kept in OUT, so a second run skips the first training.
"""

import argparse
import shutil
import time
from collections import Counter
from pathlib import Path

from thyroscope.cli.console import run_with_progress
from thyroscope.models.config import TrainConfig
from thyroscope.progress import Event, Progress, run_job
from thyroscope.workflows.project.label_editor import LabelEditor
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.panel_jobs import build_review_queue_job, prepare_retraining_job, train_model_job
from thyroscope.workflows.project.presets import Preset
from thyroscope.workflows.project.project import Project

PRINTED_STAGE_COUNT = 12


def time_training(project: Project) -> Counter[str]:
    """Train the project's next model, and return the seconds after each stage's progress events."""
    seconds, stage, start_time = Counter[str](), "Starting", time.perf_counter()

    def record_event(event: Event) -> None:
        nonlocal stage, start_time
        seconds[stage] += time.perf_counter() - start_time
        stage, start_time = event.stage if isinstance(event, Progress) else stage, time.perf_counter()

    run_job(train_model_job(project, "cpu"), record_event)
    record_event(Progress("", 1, 1))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fields", type=Path, help="a directory of labeled images with a cohort.csv")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("--classes", default="normal,low-grade,high-grade")
    options = parser.parse_args()
    if not options.output_directory.exists():
        shutil.copytree(options.fields, options.output_directory, copy_function=shutil.copyfile)
    project = run_with_progress(open_project_job(options.output_directory, options.classes))
    project.update_settings(training=TrainConfig.from_options(encoder=Preset.QUICK.encoder))
    if not project.list_models():
        print(f"First training: {time_training(project).total():.0f} s")
    dataset, queue = run_with_progress(build_review_queue_job(project, project.list_models()[-1], "cpu"))
    # The panel runs this while the user answers.
    run_with_progress(prepare_retraining_job(project.list_models()[-1], dataset, queue, "cpu"))
    editor = LabelEditor(project, dataset)
    # The answers' values do not affect the time.
    for index, row in enumerate(queue.index):
        editor.override_label([row], dataset.classes[index % len(dataset.classes)])
    seconds = time_training(project)
    print(f"Retraining on {dataset.patches['label'].count()} labels and {len(queue)} answers: {seconds.total():.1f} s")
    for stage, stage_seconds in seconds.most_common(PRINTED_STAGE_COUNT):
        print(f"  {stage_seconds:.1f} s: {stage}")


if __name__ == "__main__":
    main()
