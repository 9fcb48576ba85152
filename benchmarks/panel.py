"""Time the panel in a real window, on a slide of 100,000 × 80,000 px. Run it on a quiet machine."""

import argparse
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import shapely

from benchmarks.inputs import write_repeating_slide
from tests.synthetic import write_annotations
from thyroscope.workflows.demo.smears import save_smear
from thyroscope.workflows.project.presets import Preset

HEIGHT, WIDTH = 80_000, 100_000
ANNOTATION_COUNT = 10_000


def write_project(directory):
    write_repeating_slide(directory / "huge.svs", HEIGHT, WIDTH)
    rng = np.random.default_rng(0)
    centers = shapely.points(rng.uniform(500, (WIDTH - 500, HEIGHT - 500), (ANNOTATION_COUNT, 2)))
    outlines = shapely.buffer(centers, rng.uniform(30, 300, ANNOTATION_COUNT), quad_segs=8)
    write_annotations(
        directory / "huge.geojson", *zip(rng.choice(["II", "VI"], ANNOTATION_COUNT), outlines, strict=True)
    )
    rows = ["slide,patient"]
    for number in range(6):
        save_smear(directory / f"{number}.tif", [["II", "VI"]], number)
        rows.append(f"{number}.tif,P{number}")
    (directory / "cohort.csv").write_text("\n".join([*rows, "huge.svs,P"]))


@contextmanager
def report_stalls(title):
    """Print the longest stall of the event loop, and the longest time spent in a job's UI callbacks."""
    from qtpy.QtCore import QTimer

    from thyroscope.plugin.widgets.job_bar import JobBar

    tick_times = [time.perf_counter()]
    callback_durations = [(0, 0)]
    dispatch_events = JobBar.dispatch_events

    def dispatch_and_time(self, *arguments):
        wall_start = time.perf_counter()
        cpu_start = time.thread_time()
        dispatch_events(self, *arguments)
        callback_durations.append((time.perf_counter() - wall_start, time.thread_time() - cpu_start))

    JobBar.dispatch_events = dispatch_and_time
    timer = QTimer()
    timer.timeout.connect(lambda: tick_times.append(time.perf_counter()))
    timer.start(5)
    yield
    timer.stop()
    JobBar.dispatch_events = dispatch_events
    wall_ms, cpu_ms = 1000 * np.array(callback_durations).T
    longest_stall_ms = 1000 * np.diff(tick_times).max()
    print(
        f"{title}: longest UI callback {wall_ms.max():.0f} ms ({cpu_ms.max():.0f} ms of CPU time; "
        f"{(wall_ms > 100).sum()} of {len(wall_ms)} over 100 ms). Longest stall: {longest_stall_ms:.0f} ms."
    )


@contextmanager
def report_duration(title):
    start_time = time.perf_counter()
    yield
    print(f"{title}: {time.perf_counter() - start_time:.2f} s")


def run_benchmark(directory, seconds):
    from tests.plugin.driver import PanelDriver
    from thyroscope.plugin.launch import open_window

    driver = PanelDriver(open_window()[0])
    panel = driver.panel
    viewer, state = driver.viewer, panel.viewer_state
    driver.open_project(directory)
    with report_duration("First frame"):
        driver.click_item(panel.slides_page.table, panel.slides_page.table.get_cell_index(6, "slide"))
        driver.wait_until(lambda: "huge.svs" in viewer.layers and viewer.layers["huge.svs"].loaded)
        driver.canvas.repaint()
    with report_duration(f"Then {ANNOTATION_COUNT} annotations"):
        driver.wait_until(lambda: panel.project_state.annotation_store and viewer.layers["Annotations"].loaded)
        driver.canvas.repaint()
    assert len(panel.project_state.annotation_store.annotations) == ANNOTATION_COUNT
    driver.wait_until_idle()
    driver.show_page("Annotate")
    driver.press_keys("O")
    with report_duration("Add and save an annotation"):
        driver.click_slide(HEIGHT / 2, WIDTH / 2)
    # Tiling the huge slide would take an hour, so it stays open but is removed from the project.
    panel.project_state.project.remove_slides([panel.project_state.get_slide_name()])
    driver.show_page("Train", show_advanced=True)
    driver.click(panel.train_page.preset_selector.buttons[Preset.STANDARD])
    driver.enter_text(panel.train_page.epochs_field, 5)
    with report_stalls("Training"):
        driver.click_and_wait(panel.train_page.train_button, timeout=600)
    driver.show_page("Predict")
    with report_stalls("Predicting"):
        with report_duration("First overlay"):
            driver.click(panel.predict_page.predict_button)
            driver.wait_until(lambda: (overlay := state.result_overlay) and overlay.heatmaps.class_codes[0].any())
            driver.canvas.repaint()
        driver.process_events(seconds)
    classes = state.result_overlay.heatmaps.class_codes[0]
    with report_duration("From a pan to the overlay there"):
        viewer.scene.camera.center = 2000, 2000
        driver.wait_until(lambda: classes[:32, :32].any())
    driver.click_and_wait(panel.job_bar.cancel_button)
    assert "Error" not in driver.log_text, driver.log_text
    viewer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="how long to measure stalls during prediction")
    os.environ.update(NAPARI_ASYNC="1", NAPARI_CONFIG="")
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_project(Path(temporary_directory))
        run_benchmark(Path(temporary_directory), parser.parse_args().seconds)


if __name__ == "__main__":
    main()
