"""Prediction with the networks of a cross-validation."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import entropy

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.models.config import TrainConfig
from thyroscope.progress import Progress, run_job
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.training.fit import FitResult
from thyroscope.workflows.train import train_job

COLUMNS = ["p_II", "p_VI"]


@pytest.mark.parametrize(("encoder", "arch"), [(None, None), ("cnn", "ad-mil")])
def test_ensemble_is_the_mean_of_each_networks_prediction(dataset, encoders, spots, tmp_path, encoder, arch):
    # The networks agree on either class, so each spot is a blend of both.
    images = [
        draw_spots(create_background(7 * PATCH_SIZE, 10 * PATCH_SIZE), dict.fromkeys(spots, name))
        for name in ("II", "VI")
    ]
    slide = write_tiff(tmp_path / "blended.tif", np.mean(images, axis=0).astype(np.uint8))
    options = {"encoder": str(encoders[encoder])} if encoder else {"widths": "8,8"}
    events = []
    config = TrainConfig.from_options(arch=arch, folds=2, epochs=1, **options)
    model = run_job(train_job(dataset, tmp_path / "model", config), events.append)
    fits = [event.partial for event in events if isinstance(event, Progress) and isinstance(event.partial, FitResult)]
    members = [
        replace(
            model, network=fit.network, manifest=model.manifest.model_copy(update={"temperatures": fit.temperatures})
        )
        for fit in fits
    ]
    singles = [thyroscope.predict(slide, member, precision="fp32") for member in (model, *members)]
    thyroscope.export(tmp_path / "model", "model", tmp_path / "shared")
    thyroscope.predict(slide, tmp_path / "shared", out=tmp_path / "results", ensemble=True, precision="fp32")
    result = thyroscope.load_result(tmp_path / "results" / slide.stem)
    for get_table in (lambda result: result.get_patch_predictions(), lambda result: result.bags):
        probabilities = np.array([get_table(single)[COLUMNS] for single in singles])
        disagreement = entropy(probabilities.mean(axis=0), axis=1) - entropy(probabilities, axis=2).mean(axis=0)
        assert get_table(result)[COLUMNS].to_numpy() == pytest.approx(probabilities.mean(axis=0), abs=1e-5)
        assert get_table(result)["disagreement"].to_numpy() == pytest.approx(disagreement, abs=1e-5)
        assert disagreement.max() > 1e-3
    assert np.isfinite(Heatmaps.from_result(result).values["disagreement"][0]).sum() == len(result.patches)
    assert result.manifest.probabilities == pytest.approx(singles[0].manifest.probabilities)
    with pytest.raises(ThyroscopeError, match="--overwrite"):
        thyroscope.predict(slide, tmp_path / "shared", out=tmp_path / "results", precision="fp32")
    shutil.copy(tmp_path / "model" / "fold-1.safetensors", tmp_path / "model" / "fold-2.safetensors")
    with pytest.raises(ThyroscopeError, match=r"fold-2\.safetensors is damaged"):
        thyroscope.predict(slide, tmp_path / "model", ensemble=True)


def test_ensemble_needs_folds(model, slide):
    with pytest.raises(ThyroscopeError, match="Train the model with --folds"):
        thyroscope.predict(slide, model, ensemble=True)
