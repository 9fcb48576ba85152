"""The batched code that a GPU runs, on the CPU device."""

import logging
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from torch.overrides import TorchFunctionMode

import thyroscope
from tests.batches import list_batches
from tests.nuclei.scenes import add_blood, capture_canvas, create_canvas, match_centers
from tests.synthetic import PATCH_SIZE, corrupt_tile, create_background, create_texture, draw_spots, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.backends.profile import GPU_PROFILE
from thyroscope.inference.detector import CellDetector
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.pipeline import PatchPipeline
from thyroscope.inference.slides import predict_batch
from thyroscope.nuclei.weights import load_shipped_weights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.results.result import ResultSpec
from thyroscope.synthetic.smears import draw_smear

CPU = torch.device("cpu")


@pytest.fixture
def use_gpu_profile(monkeypatch):
    """Return a function that makes the CPU batch, pad and filter as a GPU does."""
    return lambda **changes: monkeypatch.setattr(
        "thyroscope.backends.profile.CPU_PROFILE", replace(GPU_PROFILE, **changes)
    )


def write_spots(path, row_count, column_count):
    spots = {
        (row, column): ["II", "VI"][row % 2] for row in range(row_count) for column in range(column_count - row % 3)
    }
    pixels = create_background((row_count + 1) * PATCH_SIZE, column_count * PATCH_SIZE)
    return write_tiff(path, draw_spots(pixels, spots), tile=(32, 32), compression="jpeg")


def create_pipeline():
    return PatchPipeline(CPU, CellDetector(load_shipped_weights(), CPU))


def test_predictions_do_not_depend_on_the_batch_profile(model, tmp_path, use_gpu_profile):
    path = write_spots(tmp_path / "a.tif", 14, 26)
    corrupt_tile(path, 30)
    expected = thyroscope.predict(path, model, device="cpu")
    use_gpu_profile()
    actual = thyroscope.predict(path, model, device="cpu")
    assert len(expected.patches) > GPU_PROFILE.batch_size
    assert expected.unread[["y", "x"]].to_numpy().tolist() == [[32, 128]]
    for name in ("patches", "bags", "unread"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), atol=1e-4, rtol=1e-3)


def test_cells_do_not_depend_on_the_batch_profile(tmp_path, use_gpu_profile):
    path = write_tiff(tmp_path / "a.tif", draw_smear([["II", "", "VI", "IV"]], seed=1).pixels[:, 100:])
    expected = thyroscope.detect_cells(path, device="cpu")
    use_gpu_profile()
    actual = thyroscope.detect_cells(path, device="cpu")
    assert len(actual.nuclei) == pytest.approx(len(expected.nuclei), rel=0.01)
    rows = match_centers(expected.nuclei[["y", "x"]].to_numpy(), actual.nuclei, max_distance=0.2)
    assert (rows >= 0).mean() > 0.99
    assert len(expected.groups) >= 3
    assert list(actual.groups["area_um2"]) == pytest.approx(list(expected.groups["area_um2"]), rel=0.01)
    assert actual.summary.blood_area_mm2 == pytest.approx(expected.summary.blood_area_mm2, rel=0.01)


@pytest.mark.parametrize("is_gpu_profile", [False, True])
def test_each_patch_gets_its_sharpest_plane(tmp_path, use_gpu_profile, is_gpu_profile):
    sharp, expected_planes = create_texture(64, 256), [2, 0, 3, 1]
    planes = np.stack([cv2.GaussianBlur(sharp, (0, 0), 4)] * 4)
    for column, plane in enumerate(expected_planes):
        planes[plane, :, 64 * column : 64 * column + 64] = sharp[:, 64 * column : 64 * column + 64]
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, tile=(64, 64), photometric="rgb", metadata={"axes": "ZYXS"})
    if is_gpu_profile:
        use_gpu_profile()
    with thyroscope.open_slide(tmp_path / "a.ome.tif") as slide:
        (batch,) = list_batches(slide, TilingConfig(patch_size=64), PatchPipeline(CPU))
    assert batch.locations[:, 1].tolist() == expected_planes
    np.testing.assert_array_equal(np.hstack(batch.pixels), sharp)
    np.testing.assert_array_equal(np.hstack(batch.get_tensor().numpy()), sharp)


class OperationCounter(TorchFunctionMode):
    """Counts torch calls, and those among them that make the host wait for a GPU."""

    BLOCKING_NAMES = frozenset(
        [
            "cpu",
            "item",
            "tolist",
            "nonzero",
            "masked_select",
            "tensor",
            "new_tensor",
            "__bool__",
            "__int__",
            "__float__",
        ]
    )

    def __init__(self):
        super().__init__()
        self.call_count, self.blocking_calls = 0, []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        self.call_count += name != "__get__"
        indices = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else [indices]
        if name in self.BLOCKING_NAMES or any(getattr(index, "dtype", None) == torch.bool for index in indices):
            self.blocking_calls.append(name)
        return function(*arguments, **keywords or {})


def count_operations(path, model, pipeline):
    """Return an `OperationCounter` for the slide at `path`, which must be one batch."""
    engine = InferenceEngine(model.network, CPU, precision="fp16")
    engine.encode([create_texture(PATCH_SIZE, PATCH_SIZE)])
    with thyroscope.open_slide(path) as slide:
        tiler = SlideTiler(slide, model.manifest.tiling)
        spec = ResultSpec(grids=tiler.grids, classes=model.classes, has_patch_head=True, has_bag_head=True)
        (plan,) = tiler.plan_batches(tiler.iterate_origins(), GPU_PROFILE.batch_size)
        with OperationCounter() as counter:
            assert len(predict_batch(engine, None, spec, pipeline._analyze_batch(tiler, plan)).patches)
    return counter


@pytest.mark.parametrize(
    ("detects_cells", "expected_calls"),
    # The threshold; the detector's peaks and outputs; the patches to recompute in fp32; the predictions.
    [(False, ["cpu", "nonzero", "cpu"]), (True, ["cpu", "nonzero", "cpu", "nonzero", "cpu"])],
)
def test_synchronizations_and_calls_do_not_grow_with_the_batch(
    model, tmp_path, use_gpu_profile, detects_cells, expected_calls
):
    use_gpu_profile()
    pipeline = create_pipeline() if detects_cells else PatchPipeline(CPU)
    small, large = (
        count_operations(write_spots(tmp_path / f"{size}.tif", size - 1, size), model, pipeline) for size in (4, 16)
    )
    assert small.blocking_calls == large.blocking_calls == expected_calls
    assert large.call_count <= small.call_count + 20


def test_kernels_run_on_a_device_that_has_no_data(model, use_gpu_profile):
    """The meta device rejects host tensors and data-dependent control flow, as CUDA would reject or wait for them."""
    meta = torch.device("meta")
    pixels = torch.empty(5, 64, 64, 3, dtype=torch.uint8, device=meta)
    pipeline, detector = PatchPipeline(meta), CellDetector(load_shipped_weights(), meta)
    engine = InferenceEngine(model.network, meta)
    features = engine.encode(pixels)
    network = model.network.fold_batch_norms().move_to(meta)
    outputs = [
        *pipeline._stain_kernel(pixels, torch.empty(5, device=meta)),
        *pipeline._sharpness_kernel(pixels),
        *detector._map_kernel(pixels),
        *detector._screening_kernel(*detector._resize_kernel(pixels, 48)),
        network.novelty(features),
        network.bag_head(torch.empty(5, 256, device=meta), [2, 3]).attention,
    ]
    assert {(len(output), output.device) for output in outputs} == {(5, meta)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_large_job_is_compiled_once_into_whole_graphs(model, tmp_path, use_gpu_profile, monkeypatch, caplog):
    paths = [write_spots(tmp_path / f"{row_count}.tif", row_count, 20) for row_count in (15, 19, 16)]
    expected = thyroscope.predict(paths[-1], model, cells=False, device="cpu", precision="fp16")
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    use_gpu_profile(min_compiled_patch_count=500)
    with caplog.at_level(logging.INFO, "thyroscope"):
        assert not thyroscope.predict_all(paths, model, tmp_path / "out", cells=False, device="cpu", precision="fp16")
    assert "Running without" not in caplog.text
    assert len(graphs) == 2
    pd.testing.assert_frame_equal(thyroscope.load_result(tmp_path / "out" / "16").patches, expected.patches, atol=0.01)


def test_screener_spares_the_detector_on_blood_and_measures_its_area(tmp_path, monkeypatch):
    add_blood(canvas := create_canvas(512, 1024))
    group = draw_smear([["II"]], seed=0, square_size=256, has_blood=False)
    pixels = capture_canvas(canvas)
    pixels[:256, :256] = group.pixels
    detect, analyzed_shapes = CellDetector.detect, []
    monkeypatch.setattr(
        CellDetector, "detect", lambda self, images: analyzed_shapes.append(images.shape) or detect(self, images)
    )
    cells = thyroscope.detect_cells(write_tiff(tmp_path / "a.tif", pixels), device="cpu")
    assert analyzed_shapes == [(1, 320, 320, 3)]
    assert len(cells.nuclei) == pytest.approx(len(group.centers), rel=0.1)
    blood_pixel_count = canvas.blood_mask.sum() - canvas.blood_mask[:256, :256].sum()
    assert cells.summary.blood_area_mm2 == pytest.approx(blood_pixel_count * 0.5**2 / 1e6, rel=0.15)


def test_prediction_without_cells_needs_review_and_is_not_mistaken_for_a_full_one(slide, model, tmp_path):
    result = thyroscope.predict(slide, model, out=tmp_path / "out", cells=False)
    assert result.cells is None
    assert result.category == "needs review"
    assert "cell detection was skipped" in result.reasons[0]
    assert list(result.patches["label"]) == list(thyroscope.predict(slide, model).patches["label"])
    with pytest.raises(ThyroscopeError, match="overwrite"):
        thyroscope.predict(slide, model, out=tmp_path / "out")
