"""Time reading a case in a real window, on a slide of 100,000 × 80,000 px with 500,000 nuclei. Use a quiet machine."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

HEIGHT, WIDTH = 80_000, 100_000
GROUP_COUNT = 10_000
GROUP_SHAPE = 5, 10
STEP_COUNT = 20
STALL_LIMIT_MS = 100


def write_inputs(directory):
    """Write the slide, and a result with groups at random points. A quarter are blurred, and so are drawn dashed."""
    from benchmarks.inputs import write_repeating_slide
    from tests.cell_grid import build_cell_grid, build_grid_result
    from thyroscope import open_slide

    (directory / "slides").mkdir()
    write_repeating_slide(directory / "slides" / "huge.svs", HEIGHT, WIDTH)
    rng = np.random.default_rng(0)
    origins = rng.uniform(500, (HEIGHT - 1000, WIDTH - 1000), (GROUP_COUNT, 2))
    with open_slide(directory / "slides" / "huge.svs") as slide:
        cells = build_cell_grid(origins, GROUP_SHAPE, slide.mpp, blurred_groups=np.arange(0, GROUP_COUNT, 4))
        labels = rng.choice(["II", "IV", "VI"], GROUP_COUNT, p=[0.8, 0.1, 0.1])
        build_grid_result(slide, cells, labels).save(directory / "result")


def report_stalls(driver, title, *actions):
    """Run each of `actions` until the window is idle, and print the longest time that the event loop was held."""
    from qtpy.QtCore import QTimer

    ticks, longest_stalls = [], []
    timer = QTimer()
    timer.timeout.connect(lambda: ticks.append(time.perf_counter()))
    timer.start(2)
    for action in actions:
        ticks[:] = [time.perf_counter()]
        action()
        driver.process_events(0.05)
        driver.wait_until_idle()
        driver.wait_until(lambda: all(layer.loaded for layer in driver.viewer.layers))
        driver.process_events(0.05)
        longest_stalls.append(1000 * np.diff(ticks).max())
    timer.stop()
    over_count = sum(stall > STALL_LIMIT_MS for stall in longest_stalls)
    print(
        f"{title}: median {np.median(longest_stalls):.0f} ms, longest {max(longest_stalls):.0f} ms "
        f"({over_count} of {len(actions)} over {STALL_LIMIT_MS} ms)",
        flush=True,
    )


def time_navigation(driver, prefix):
    camera, report = driver.viewer.scene.camera, partial(report_stalls, driver)
    points = (
        np.random.default_rng(1).uniform(0.3, 0.7, (STEP_COUNT, 2))
        * (HEIGHT, WIDTH)
        * driver.panel.viewer_state.slide.mpp
    )

    def move_camera(point, magnification):
        return lambda: camera.update({"center": tuple(point), "zoom": magnification / 10})

    report(f"{prefix}zoom", *(move_camera(points[0], value) for value in np.geomspace(0.2, 40, STEP_COUNT)))
    for magnification in (0.5, 2, 10, 40):
        report(f"{prefix}pan at {magnification}×", *(move_camera(point, magnification) for point in points))


def time_reading(driver, directory):
    panel, report = driver.panel, partial(report_stalls, driver)
    page, toolbar = panel.read_page, panel.toolbar
    scroll_bar = page.gallery_pane.table.verticalScrollBar()

    def press(*keys):
        return [partial(driver.press_keys, key) for key in keys]

    report("Open the project", partial(driver.open_project, directory / "slides"))
    time_navigation(driver, "The slide alone: ")
    driver.show_page("Read")
    report("Open the result", partial(panel.loader.open_slide, None, result_path=directory / "result"))
    assert len(panel.reading_state.reading.cells.nuclei) == GROUP_COUNT * np.prod(GROUP_SHAPE)
    time_navigation(driver, "With overlays: ")
    report("Next group", *press(*["Right"] * STEP_COUNT))
    center = panel.viewer_state.camera.get_view_center(panel.viewer_state.slide)
    report(
        "Hover", *(partial(driver.send_mouse_event, "hover", center.y, center.x + step) for step in range(STEP_COUNT))
    )
    positions = np.linspace(0, scroll_bar.maximum(), STEP_COUNT).astype(int).tolist()
    report("Scroll the gallery", *(partial(scroll_bar.setValue, position) for position in positions))
    report("Filter the gallery", partial(driver.click_link, page.card.adequacy_label))
    report("Flag, pin, override", *press(*"FPA" * 3))
    report("Label a group", *press(*"246" * 3))
    report("Toggle overlays", *press("H", "H", "Shift+N", "Shift+N", "Shift+D", "Shift+D"))
    report("Open the sign-off form", partial(driver.click, page.sign_button))
    report("Sign", partial(driver.sign_case, "Reader", "VI"))
    report("Export the PDF", partial(driver.select_path, page.sign_off_view.export_button, directory / "case.pdf"))
    report("Open the worklist", partial(driver.click, toolbar.worklist_button))
    report("Open the second pane", partial(driver.click, toolbar.compare_button))
    report(
        "Show a second slide",
        partial(driver.select_option, panel.window_layout.comparison_pane.slide_combo_box, "huge.svs"),
    )
    assert (directory / "case.pdf").exists()


def run_window(directory, part):
    from tests.plugin.driver import PanelDriver
    from thyroscope.plugin.launch import open_window

    driver = PanelDriver(open_window()[0])
    if part == "reading":
        time_reading(driver, directory)
    else:
        start_time = time.perf_counter()
        driver.open_slide(directory / "slides" / "huge.svs")
        driver.wait_until(lambda: driver.viewer.layers and driver.viewer.layers[0].loaded)
        driver.canvas.repaint()
        print(f"First picture in a new window: {time.perf_counter() - start_time:.2f} s")
    assert "Error" not in driver.log_text, driver.log_text
    driver.viewer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", nargs=2, help=argparse.SUPPRESS)
    if window_arguments := parser.parse_args().window:
        return run_window(Path(window_arguments[0]), window_arguments[1])
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        environment = {"NAPARI_ASYNC": "1", "NAPARI_CONFIG": "", "XDG_CONFIG_HOME": name, "XDG_DATA_HOME": name}
        # Each part has a new process, which has imported nothing.
        for part in ("first", "first", "first", "reading"):
            command = [sys.executable, "-m", "benchmarks.workstation", "--window", name, part]
            subprocess.run(command, env=os.environ | environment, check=True)
    return None


if __name__ == "__main__":
    main()
