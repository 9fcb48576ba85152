import shutil
import threading

import pytest

import thyroscope
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.progress import Progress
from thyroscope.results.cell_result import CellManifest
from thyroscope.slides.slide import Slide
from thyroscope.workflows.detect import detect_all_job


def test_next_slide_opens_during_the_current_one_and_closes_on_cancel(slide, tmp_path, monkeypatch):
    paths = [shutil.copy(slide, tmp_path / f"{name}.tif") for name in "abc"]
    opened_names, closed_names, is_second_open = [], [], threading.Event()
    compute_fingerprint, close = Slide.compute_fingerprint, Slide.close

    def record_opening(self):
        opened_names.append(self.path.stem)
        if self.path.stem == "b":
            is_second_open.set()
        return compute_fingerprint(self)

    monkeypatch.setattr(Slide, "compute_fingerprint", record_opening)
    monkeypatch.setattr(Slide, "close", lambda self: closed_names.append(self.path.stem) or close(self))
    job = detect_all_job([SlideInput(path, None) for path in paths], tmp_path / "cells")
    assert next(event for event in job if isinstance(event, Progress)).stage.startswith("Slide 1 of 3")
    assert is_second_open.wait(30)
    job.close()
    assert opened_names == closed_names == ["a", "b"]


def test_current_cells_record_the_new_path_of_their_slide(slide, tmp_path):
    directory = thyroscope.detect_cells(slide, out=tmp_path / "cells").path
    (tmp_path / "moved").mkdir()
    moved_path = slide.rename(tmp_path / "moved" / slide.name)
    thyroscope.detect_cells(moved_path, out=tmp_path / "cells")
    assert CellManifest.read(directory).slide == str(moved_path)


def test_tile_rejects_an_unknown_device_before_writing(cohort, tmp_path):
    with pytest.raises(thyroscope.ThyroscopeError, match="There is no device 'tpu'"):
        thyroscope.tile(cohort, tmp_path / "dataset", classes="II,VI", device="tpu")
    assert not (tmp_path / "dataset").exists()
