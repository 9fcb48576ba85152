import threading
import tracemalloc

import cv2
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tifffile
import torch

import thyroscope
from tests.synthetic import PATCH_SIZE, corrupt_tile, create_background, draw_spots, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.cohorts.slide_list import SlideInput
from thyroscope.geometry import Point
from thyroscope.models.backbone import TcsCnn
from thyroscope.progress import run_job
from thyroscope.results.columns import PartialResult
from thyroscope.workflows.predict import predict_job


def get_labels_by_cell(result):
    return {(row.y // row.size, row.x // row.size): row.label for row in result.patches.itertuples()}


def test_spots_are_localized_and_columns_match_their_formulas(slide, spots, model, tmp_path):
    thyroscope.predict(slide, model, out=tmp_path / "results")
    result = thyroscope.load_result(tmp_path / "results" / "unseen")
    patches, probabilities = result.patches, result.patches[["p_II", "p_VI"]].to_numpy()
    assert get_labels_by_cell(result) == spots
    assert " ".join(patches) == (
        "region plane y x size bag label p_II p_VI uncertainty entropy embedding_norm attention attention_score "
        "novelty blurred bloody ink stained nucleus_count"
    )
    assert list(patches["nucleus_count"]) == [1] * len(spots)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert patches["uncertainty"].to_numpy() == pytest.approx(1 - probabilities.max(axis=1))
    assert patches["entropy"].to_numpy() == pytest.approx(scipy.stats.entropy(probabilities, axis=1))
    for bag, bag_patches in patches.groupby("bag"):
        assert bag_patches["attention"].to_numpy() == pytest.approx(
            scipy.special.softmax(bag_patches["attention_score"]), abs=1e-6
        )
        assert (bag_patches[["y", "x"]] // (4 * PATCH_SIZE) * (4 * PATCH_SIZE) == result.bags.loc[bag, ["y", "x"]]).all(
            axis=None
        )
    assert result.category == "needs review"


def test_higher_resolution_scan_has_same_predictions(slide, spots, model, tmp_path):
    finer = cv2.resize(tifffile.imread(slide), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    result = thyroscope.predict(write_tiff(tmp_path / "finer.tif", finer, mpp=0.25), model)
    assert get_labels_by_cell(result) == spots
    assert set(result.patches["size"]) == {2 * PATCH_SIZE}


def test_background_never_reaches_the_network(slide, spots, model, monkeypatch):
    network_inputs = []
    normalize = TcsCnn.normalize_images
    monkeypatch.setattr(
        TcsCnn, "normalize_images", lambda self, images: network_inputs.extend(images) or normalize(self, images)
    )
    thyroscope.predict(slide, model)
    assert len(network_inputs) == len(spots)


def test_start_location_does_not_change_the_result(slide, model):
    events = []
    result = run_job(predict_job(SlideInput(slide), model, get_view_center=lambda: Point(0, 220, 310)), events.append)
    first = next(event.partial for event in events if isinstance(getattr(event, "partial", None), PartialResult))
    assert first.patches[0]["x"] == 9 * PATCH_SIZE
    expected = thyroscope.predict(slide, model)
    pd.testing.assert_frame_equal(result.patches, expected.patches, atol=1e-5)
    pd.testing.assert_frame_equal(result.bags, expected.bags, atol=1e-5)


def test_blank_slide_has_no_patches_and_needs_review(model, tmp_path):
    thyroscope.predict(write_tiff(tmp_path / "blank.tif", create_background(300, 300)), model, out=tmp_path)
    result = thyroscope.load_result(tmp_path / "blank")
    assert (len(result.patches), len(result.bags), result.category) == (0, 0, "needs review")
    assert "no stained material" in result.reasons[0]


def test_an_unreadable_area_is_recorded_and_the_rest_is_predicted(slide, spots, model):
    corrupt_tile(slide, 0)
    result = thyroscope.predict(slide, model)
    assert result.unread[["y", "x"]].to_numpy().tolist() == [[0, 0], [0, 32], [32, 0], [32, 32]]
    assert set(get_labels_by_cell(result)) == set(spots) - {(0, 0)}
    assert "could not be read" in result.reasons[0]


def test_changed_slide_does_not_reuse_previous_result(slide, model, tmp_path):
    thyroscope.predict(slide, model, out=tmp_path)
    write_tiff(slide, draw_spots(create_background(64, 64), {(1, 1): "VI"}))
    with pytest.raises(ThyroscopeError, match="--overwrite"):
        thyroscope.predict(slide, model, out=tmp_path)
    assert len(thyroscope.predict(slide, model, out=tmp_path, overwrite=True).patches) == 1


def test_slides_with_same_name_get_separate_results(slide, model, tmp_path):
    other = write_tiff(tmp_path / "elsewhere" / slide.name, create_background(64, 64))
    directories = [thyroscope.predict(path, model, out=tmp_path / "results").path for path in (slide, other) * 2]
    assert directories[:2] == directories[2:]
    assert [len(thyroscope.load_result(directory).patches) for directory in directories[:2]] == [5, 0]


def write_dense_slide(path, size):
    return write_tiff(
        path, np.tile(draw_spots(create_background(PATCH_SIZE, PATCH_SIZE), {(0, 0): "II"}), (size, size, 1))
    )


def test_canceling_stops_threads_and_marks_result_unfinished(model, tmp_path):
    thread_count = torch.get_num_threads()
    job = predict_job(SlideInput(write_dense_slide(tmp_path / "a.tif", 40)), model, tmp_path / "results")
    next(event for event in job if getattr(event, "done", 0))
    job.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("thyroscope")]
    with pytest.raises(ThyroscopeError, match="unfinished"):
        thyroscope.load_result(tmp_path / "results" / "a")
    assert torch.get_num_threads() == thread_count


def test_peak_memory_does_not_scale_with_slide_pixels(model, tmp_path, monkeypatch):
    monkeypatch.setattr("thyroscope.slides.levels._CACHE_BYTES", 0)
    peaks = []
    for size in (16, 48):
        path = write_dense_slide(tmp_path / f"{size}.tif", size)
        tracemalloc.start()
        thyroscope.predict(path, model)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    extra_pixel_bytes = (48**2 - 16**2) * PATCH_SIZE**2 * 3
    # The result holds 256 float16 values per patch, and two copies while they are concatenated.
    extra_embedding_bytes = (48**2 - 16**2) * 2 * 512
    assert peaks[1] - peaks[0] - extra_embedding_bytes < extra_pixel_bytes / 2
