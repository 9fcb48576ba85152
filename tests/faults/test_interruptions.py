"""Inject faults into each command at seeded points, and check that a rerun matches an uninterrupted run."""

import random
import shutil
from contextlib import suppress

import pandas as pd
import pytest

import thyroscope
from tests.faults.injection import run_with_fault
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_cohort, write_tiff
from thyroscope.errors import FileError
from thyroscope.progress import run_job
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.project.project import Project

KILL_COUNT = 6


def load_if_complete(load, directory):
    """Return `load(directory)`, or None if `directory` is empty or marked unfinished."""
    try:
        return load(directory)
    except FileError as error:
        if "is unfinished" in str(error) or not any(directory.glob("[!.]*")):
            return None
        raise


class AnnotateScenario:
    def __init__(self, output_directory, request):
        self.output_directory = output_directory
        self.command = ["annotate", output_directory]

    def write_slides(self):
        for name in ("a.tif", "b.tif"):
            write_tiff(self.output_directory / name, create_background(64, 64))

    def read_state(self):
        points = []
        if project := load_if_complete(Project, self.output_directory / "thyroscope-project"):
            files = (file for name in project.rows for file in project.get_record(name).annotations)
            points = [item.geometry.x for file in files for item in thyroscope.load_annotations(file)]
        return dict(enumerate(points))


class TileScenario:
    def __init__(self, output_directory, request):
        cohort = write_cohort(request.getfixturevalue("tmp_path_factory").mktemp("two"), 1)
        self.output_directory = output_directory
        self.command = ["tile", cohort, "--patch-size", PATCH_SIZE, "--out", output_directory]

    def read_state(self):
        if not (dataset := load_if_complete(thyroscope.load_dataset, self.output_directory)):
            return {}
        pixels = [patch.tobytes() for patch in dataset.read_pixels(dataset.patches.index)]
        tables = {"patches": dataset.patches.to_csv(), "slides": dataset.slides.to_csv()}
        return tables | {"pixels": pixels, "cells": dataset.manifest.cells}


class TrainScenario:
    def __init__(self, output_directory, request):
        dataset = request.getfixturevalue("dataset").path
        self.output_directory = output_directory
        self.command = ["train", dataset, "--epochs", 2, "--widths", "4,8", "--out", output_directory]

    def read_state(self):
        model = load_if_complete(thyroscope.load_model, self.output_directory)
        return {"weights": model.compute_fingerprint(), "predictions": model.predictions.to_csv()} if model else {}


class PredictScenario:
    def __init__(self, output_directory, request):
        slides = output_directory.with_name("slides")
        spots = {divmod(cell, 12): "II" for cell in range(0, 144, 2)}
        write_tiff(slides / "a.tif", draw_spots(create_background(12 * PATCH_SIZE, 12 * PATCH_SIZE), spots))
        write_tiff(slides / "b.tif", draw_spots(create_background(4 * PATCH_SIZE, 4 * PATCH_SIZE), {(1, 1): "VI"}))
        self.output_directory = output_directory
        self.command = ["predict", slides, "--model", request.getfixturevalue("model").path, "--out", output_directory]

    def read_state(self):
        state = {name: load_if_complete(thyroscope.load_result, self.output_directory / name) for name in "ab"}
        state = {
            name: (item.patches.to_csv(), item.bags.to_csv(), item.nuclei.to_csv(), item.reasons)
            for name, item in state.items()
            if item
        }
        with suppress(FileNotFoundError):
            state["worklist"] = pd.read_csv(self.output_directory / "worklist.csv").to_csv()
        return state


class ExportScenario:
    def __init__(self, output_directory, request):
        slide = write_tiff(output_directory.with_name("a.tif"), draw_spots(create_background(64, 64), {(1, 1): "VI"}))
        result = thyroscope.predict(slide, request.getfixturevalue("model"), out=output_directory.with_name("results"))
        self.output_directory = output_directory
        self.command = ["export", result.path, "--to", "csv", "--out", output_directory / "a.csv"]

    def read_state(self):
        return {file.name: file.read_bytes() for file in self.output_directory.glob("[!.]*")}


def reset_output(scenario):
    shutil.rmtree(scenario.output_directory, ignore_errors=True)
    if isinstance(scenario, AnnotateScenario):
        scenario.write_slides()


@pytest.fixture(scope="module", params=[AnnotateScenario, TileScenario, TrainScenario, PredictScenario, ExportScenario])
def reference_run(request, tmp_path_factory):
    """Return a scenario, its stored state after a run without faults, and its count of file system changes."""
    scenario = request.param(tmp_path_factory.mktemp("faults") / "갑상선 out", request)
    reset_output(scenario)
    outcome = run_with_fault(scenario.command, scenario.output_directory)
    assert (outcome.exit_code, bool(scenario.read_state())) == (0, True), outcome.output
    return scenario, scenario.read_state(), outcome.change_count


def check_recovery(scenario, expected, outcome):
    partial_state = scenario.read_state()
    assert partial_state == {name: expected[name] for name in partial_state}
    assert len(partial_state) >= outcome.output.count("Annotation saved")
    rerun = run_with_fault(scenario.command, scenario.output_directory)
    assert rerun.exit_code == 0, rerun.output
    assert scenario.read_state() == expected


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_kill_leaves_valid_files_and_rerun_completes(reference_run, seed):
    scenario, expected, change_count = reference_run
    rng = random.Random(seed)
    change_number = 1 + int((seed + rng.random()) / KILL_COUNT * (change_count - 1))
    reset_output(scenario)
    # A delayed kill arrives in the middle of a change.
    delay_seconds = rng.uniform(0, 0.001) if seed in (1, 3, 5) else 0
    outcome = run_with_fault(scenario.command, scenario.output_directory, "kill", change_number, delay_seconds)
    assert outcome.exit_code != 0 or delay_seconds
    check_recovery(scenario, expected, outcome)


@pytest.mark.parametrize(
    ("fault", "exit_code", "message"),
    [("full disk", 1, "No space left"), ("read-only", 1, "Read-only"), ("Ctrl-C", 130, "Stopped. Run the same")],
)
def test_write_error_or_interrupt_is_reported_and_rerun_completes(reference_run, fault, exit_code, message):
    scenario, expected, change_count = reference_run
    reset_output(scenario)
    if isinstance(scenario, AnnotateScenario):
        run_job(open_project_job(scenario.output_directory))  # Avoids the fallback to the documents directory.
    outcome = run_with_fault(scenario.command, scenario.output_directory, fault, change_count // 2)
    assert (outcome.exit_code, message in outcome.output, "Traceback" in outcome.output) == (exit_code, True, False), (
        outcome
    )
    check_recovery(scenario, expected, outcome)
