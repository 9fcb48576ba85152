from dataclasses import replace

import numpy as np
import pytest

import thyroscope
from tests.synthetic import create_texture, write_tiff
from thyroscope.backends.int8 import has_fast_int8
from thyroscope.progress import run_job
from thyroscope.training.quantization import quantize_and_validate


@pytest.mark.skipif(not has_fast_int8(), reason="this CPU has no VNNI")
def test_int8_weights_are_used_only_if_they_agree_with_fp32(tmp_path, monkeypatch):
    for name in ("_CALIBRATION_COUNT", "_MIN_VALIDATION_COUNT", "_MIN_PATCH_SIZE"):
        monkeypatch.setattr(f"thyroscope.training.quantization.{name}", 32)
    for index in range(8):
        label, tint = [("II", (0, 60, 90)), ("VI", (90, 0, 60))][index % 2]
        slide = write_tiff(
            tmp_path / "slides" / label / f"{index}.tif",
            create_texture(1024 if index == 7 else 256, 1024, index) // 2 + np.uint8(tint),
        )
    dataset = thyroscope.tile(tmp_path / "slides", tmp_path / "dataset", classes="II,VI", patch_size=64, min_stained=0)
    model = thyroscope.load_model(
        thyroscope.train(dataset, tmp_path / "model", epochs=2, widths=[16, 16], arch="tcs-cnn").path
    )
    int8_result, fp32_result = (thyroscope.predict(slide, model, precision=precision) for precision in ("auto", "fp32"))
    assert (int8_result.manifest.precision, fp32_result.manifest.precision) == ("int8", "fp32")
    assert int8_result.patches["label"].equals(fp32_result.patches["label"])
    assert 0 < (int8_result.patches["p_VI"] - fp32_result.patches["p_VI"]).abs().max() < 0.01
    small_slide = write_tiff(tmp_path / "small.tif", create_texture(128, 128))
    assert thyroscope.predict(small_slide, model).manifest.precision == "fp32"
    corrupted_tensors = model.int8 | {"last_steps": 30 * model.int8["last_steps"]}
    assert thyroscope.predict(slide, replace(model, int8=corrupted_tensors)).manifest.precision == "fp32"
    monkeypatch.setattr("thyroscope.training.quantization.quantize_weights", lambda stats: corrupted_tensors)
    assert run_job(quantize_and_validate(model.network, None, dataset, dataset.patches)) is None
