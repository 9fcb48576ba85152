"""GPU results compared with the CPU, and out-of-memory handling, which is simulated without a GPU."""

import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import thyroscope
from tests.synthetic import create_texture, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.datasets.dataset import Dataset
from thyroscope.inference.engine import InferenceEngine
from thyroscope.models.backbone import TcsCnn
from thyroscope.models.config import Architecture
from thyroscope.models.network import Network
from thyroscope.synthetic.smears import draw_smear

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
BAGS = [[create_texture(32, 32, 10 * bag + patch) for patch in range(1 + bag)] for bag in range(6)]


def limit_batch_size(max_batch_size, monkeypatch, error=torch.OutOfMemoryError):
    """Make batches over `max_batch_size` raise `error`, and return a list that records the sizes of the others."""
    batch_sizes = []
    original_forward = TcsCnn.forward

    def forward_with_limit(self, images):
        if len(images) > max_batch_size:
            raise error
        batch_sizes.append(len(images))
        return original_forward(self, images)

    monkeypatch.setattr(TcsCnn, "forward", forward_with_limit)
    monkeypatch.setattr("thyroscope.backends.factory.find_spec", lambda name: None)
    return batch_sizes


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError, RuntimeError("MPS backend out of memory (MPS allocated: 9 GB")]
)
def test_out_of_memory_halves_the_batch_without_changing_predictions(model, monkeypatch, error):
    expected = InferenceEngine(model.network, torch.device("cpu")).predict_bags(BAGS)
    batch_sizes = limit_batch_size(5, monkeypatch, error)
    actual = InferenceEngine(model.network, torch.device("cpu")).predict_bags(BAGS)
    assert actual.bag_logits == pytest.approx(expected.bag_logits, abs=1e-3)
    assert max(batch_sizes) == 4
    limit_batch_size(0, monkeypatch)
    with pytest.raises(ThyroscopeError, match="memory is too small"):
        InferenceEngine(model.network, torch.device("cpu")).predict_bags(BAGS)


def test_other_runtime_errors_are_not_retried(model, monkeypatch):
    limit_batch_size(5, monkeypatch, RuntimeError("illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal"):
        InferenceEngine(model.network, torch.device("cpu")).predict_bags(BAGS)


@needs_gpu
def test_fp32_on_cuda_matches_float64_more_closely_than_tf32_can():
    torch.manual_seed(0)
    network = Network(Architecture(), 4).eval()
    patches = [create_texture(256, 256, seed) for seed in range(32)]
    actual = InferenceEngine(network, torch.device("cuda")).encode(patches)[:, : network.backbone.num_features]
    expected = network.backbone.cuda().double()(
        torch.tensor(np.stack(patches)).cuda().permute(0, 3, 1, 2).double() / 255
    )
    # TF32 rounds each operand to 2⁻¹¹, or 4.9e-4.
    assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


def test_training_splits_the_batch_when_out_of_memory(dataset, tmp_path, monkeypatch):
    limit_batch_size(7, monkeypatch)
    model = thyroscope.train(dataset, tmp_path, arch="tcs-cnn", epochs=4, widths=[8, 16], device="cpu")
    assert thyroscope.evaluate(model, dataset)["patch"]["accuracy"] == 1


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_cuda_slide_predictions_match_the_cpu(cohort, model, precision, monkeypatch):
    monkeypatch.setattr("thyroscope.inference.pipeline._SAMPLE_BAG_COUNT", 2)
    slide = cohort.with_name("slide-0.tif")
    results = [thyroscope.predict(slide, model, device=device, precision=precision) for device in ("cuda", "cpu")]
    for name in ("patches", "bags"):
        tables = (getattr(result, name).filter(regex="^(y|x|label|p_.*|attention)$") for result in results)
        pd.testing.assert_frame_equal(*tables, atol=0.01)


@needs_gpu
def test_features_of_full_size_patches_on_multiple_streams_match_the_cpu():
    torch.manual_seed(0)
    network = Network(Architecture(), 4)
    batches = [[create_texture(256, 256, seed)] * 100 for seed in range(12)]
    gpu_engine = InferenceEngine(network, torch.device("cuda"), precision="auto")
    cpu_engine = InferenceEngine(network, torch.device("cpu"))
    for batch, actual in zip(
        batches, gpu_engine.map(lambda batch: gpu_engine.encode(batch).cpu(), batches), strict=True
    ):
        assert torch.allclose(actual, cpu_engine.encode(batch[:1]), rtol=0.02, atol=0.02)


@needs_gpu
@pytest.mark.parametrize("arch", [None, "ad-mil"])
def test_model_trained_on_cuda_is_accurate_on_the_cpu(dataset, tmp_path, arch):
    model = thyroscope.train(dataset, tmp_path, arch=arch, epochs=4, device="cuda")
    assert thyroscope.evaluate(model.path, dataset, all=True, device="cpu")["bag"]["accuracy"] > 0.95


@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU")
def test_cuda_or_mps_predictions_match_the_cpu(model, dataset):
    bags = [dataset.read_pixels(range(start, start + 10)) for start in range(0, 100, 10)]
    gpu = torch.device("cuda" if torch.cuda.is_available() else "mps")
    actual, expected = (
        InferenceEngine(model.network, device).predict_bags(bags) for device in (gpu, torch.device("cpu"))
    )
    assert softmax(actual.patch_logits, axis=1) == pytest.approx(softmax(expected.patch_logits, axis=1), abs=0.01)
    assert actual.attention == pytest.approx(expected.attention, abs=0.01)


@needs_gpu
@pytest.mark.parametrize("label", ["VI", ""])
def test_gpu_detects_the_same_cells_as_the_cpu(tmp_path, label):
    path = write_tiff(tmp_path / "smear.tif", draw_smear([[label, label]], seed=0).pixels)
    expected, actual = (thyroscope.detect_cells(path, device=device) for device in ("cpu", "cuda"))
    pd.testing.assert_frame_equal(actual.nuclei, expected.nuclei, rtol=1e-2, atol=1e-2)
    assert actual.summary.blood_area_mm2 == pytest.approx(expected.summary.blood_area_mm2, rel=1e-3)


def test_patches_on_the_device_train_the_same_model_without_further_reads(dataset, tmp_path, monkeypatch):
    options = {"arch": "tcs-cnn", "epochs": 3, "widths": [8], "device": "cpu"}
    monkeypatch.setattr("thyroscope.training.quantization.has_fast_int8", lambda: False)
    expected = thyroscope.train(dataset, tmp_path / "streamed", **options).network.state_dict()
    monkeypatch.setattr("thyroscope.inference.inputs.get_resident_byte_limit", lambda device: 2**30)
    read_pixels, read_counts = Dataset.read_pixels, Counter()
    monkeypatch.setattr(Dataset, "read_pixels", lambda self, rows: read_counts.update(rows) or read_pixels(self, rows))
    actual = thyroscope.train(dataset, tmp_path / "resident", **options).network.state_dict()
    # Once for the device, and at most once more for the color baseline.
    assert max(read_counts.values()) <= 2
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@needs_gpu
def test_compiled_prediction_on_cuda_matches_eager(cohort, model, monkeypatch, caplog):
    monkeypatch.setattr("thyroscope.inference.pipeline._SAMPLE_BAG_COUNT", 2)
    slide = cohort.with_name("slide-0.tif")
    expected = thyroscope.predict(slide, model, device="cuda")
    monkeypatch.setattr("thyroscope.backends.profile._MIN_COMPILED_PATCH_COUNT", 0)
    with caplog.at_level("INFO", "thyroscope"), warnings.catch_warnings(action="ignore"):
        actual = thyroscope.predict(slide, model, device="cuda")
    assert "Running without" not in caplog.text
    pd.testing.assert_frame_equal(actual.patches, expected.patches, atol=0.01, rtol=0.01)
