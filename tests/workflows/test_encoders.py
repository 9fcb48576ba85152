"""Training on pretrained encoders, and fine-tuning existing models."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch

import thyroscope
from tests.synthetic import PATCH_SIZE, write_cohort
from thyroscope import ThyroscopeError
from thyroscope.models.config import Pretrained
from thyroscope.models.timm_backbone import TimmBackbone


def tile_cohort(cohort, output_directory, **options):
    return thyroscope.tile(cohort, output_directory, **{"classes": "II,VI", "patch_size": PATCH_SIZE} | options)


@pytest.mark.parametrize(("kind", "arch"), [("cnn", None), ("vit", "ad-mil")])
def test_frozen_encoder_trains_and_saved_model_is_self_contained(dataset, encoders, slide, spots, tmp_path, kind, arch):
    directory = shutil.copytree(encoders[kind], tmp_path / "encoder")
    thyroscope.train(dataset, tmp_path / "model", arch=arch, encoder=directory, epochs=8)
    pretrained_weights = timm.create_model(f"local-dir:{directory}", pretrained=True).state_dict()
    shutil.rmtree(directory)
    model = thyroscope.load_model(tmp_path / "model")
    assert all(
        torch.equal(tensor, pretrained_weights[name])
        for name, tensor in model.network.backbone.model.state_dict().items()
    )
    assert thyroscope.evaluate(model, dataset)["bag"]["accuracy"] > 0.9
    result = thyroscope.predict(slide, model)
    assert result.patches.groupby("bag")["attention"].sum().tolist() == pytest.approx([1, 1, 1])
    assert result.bags["label"].tolist()[1:] == [spots[6, 1], spots[5, 9]]
    heatmaps = [thyroscope.grad_cam(model, dataset.read_pixels([0])[0], name) for name in model.classes]
    assert (np.shape(heatmaps), np.max(heatmaps)) == ((2, PATCH_SIZE, PATCH_SIZE), 1)


def test_feature_cache_is_reused_after_relabeling(encoders, tmp_path, monkeypatch):
    cohort = write_cohort(tmp_path, 3)
    options = {"encoder": encoders["cnn"], "epochs": 1, "folds": 2}
    first = thyroscope.train(tile_cohort(cohort, tmp_path / "dataset"), tmp_path / "first", **options)
    images = []
    forward = TimmBackbone.forward
    monkeypatch.setattr(TimmBackbone, "forward", lambda self, batch: images.append(batch.any()) or forward(self, batch))
    assert (
        thyroscope.train(tmp_path / "dataset", tmp_path / "again", **options).compute_fingerprint()
        == first.compute_fingerprint()
    )
    cohort.write_text(cohort.read_text().replace(",II", ",x").replace(",VI", ",II").replace(",x", ",VI"))
    thyroscope.train(tile_cohort(cohort, tmp_path / "dataset", overwrite=True), tmp_path / "swapped", **options)
    # Loading an encoder runs one all-zero image to measure num_features, which does not count here.
    assert sum(images) == 0


def test_unfreezing_starts_at_last_layer_and_keeps_best_stage(dataset, encoders, tmp_path):
    model = thyroscope.train(
        dataset, tmp_path, arch="tcs-cnn", recipe="paper", encoder=encoders["cnn"], epochs=1, unfreeze=3
    )
    history = model.manifest.history
    initial_weights = timm.create_model(f"local-dir:{encoders['cnn']}", pretrained=True).state_dict()
    weights = model.network.backbone.model.state_dict()
    changed = [not torch.equal(weights[name], initial_weights[name]) for name in weights if weights[name].ndim > 1]
    unfrozen_counts = [int(epoch.stage.split()[2]) for epoch in history]
    assert unfrozen_counts == np.ceil(np.arange(4) * len(changed) / 3).tolist()
    best_stage = max(range(4), key=lambda stage: (history[stage].tune_recall, -history[stage].tune_loss))
    assert [epoch.is_kept for epoch in history] == [stage == best_stage for stage in range(4)]
    assert changed == [False] * (len(changed) - unfrozen_counts[best_stage]) + [True] * unfrozen_counts[best_stage]


@pytest.mark.parametrize(
    ("name", "num_features"),
    [("vgg16", 1024), ("inception_v3", 4096), ("mobilenetv2_100", 2560), ("swin_tiny_patch4_window7_224", 1536)],
)
def test_baseline_and_channels_last_encoders_return_final_feature_maps(name, num_features):
    with torch.device("meta"):
        size = 224 if name.startswith("swin") else None
        backbone = TimmBackbone(
            Pretrained(architecture=name, arguments={}, side=size, mean=(0, 0, 0), spread=(1, 1, 1))
        )
        feature_maps, _ = backbone.forward_feature_maps(torch.zeros(1, 3, 256, 256))
    assert (backbone.num_features, feature_maps.shape[1], feature_maps.shape[2]) == (
        num_features,
        num_features // 2,
        feature_maps.shape[3],
    )
    assert sum(weight.numel() for weight in backbone.parameters()) < 30e6


@pytest.mark.parametrize(
    "change", [{"architecture": "hf-hub:someone/model"}, {"arguments": {"checkpoint_path": "x.pth"}}]
)
def test_edited_manifest_cannot_make_timm_load_files(dataset, encoders, tmp_path, change, monkeypatch):
    thyroscope.train(dataset, tmp_path, arch="tcs-cnn", encoder=encoders["cnn"], epochs=1)
    manifest = json.loads((tmp_path / "model.json").read_text())
    manifest["training"]["architecture"]["pretrained"] |= change
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(timm, "create_model", lambda *arguments, **options: pytest.fail("timm was called"))
    with pytest.raises(ThyroscopeError, match="damaged"):
        thyroscope.load_model(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "resnet19"}, "no encoder 'resnet19'"),
        ({"unfreeze": 2}, "is for a pretrained encoder"),
        ({"depth": 6}, "needs patches of 64"),
        ({"depth": 2, "widths": "8,8,8"}, "needs 2 widths"),
        ({"widths": "8,x"}, "widths 1 cannot be"),
        ({"recipe": "mine"}, "no recipe 'mine'"),
    ],
)
def test_invalid_options_are_rejected_before_training(dataset, tmp_path, options, message):
    with pytest.raises(ThyroscopeError, match=message):
        thyroscope.train(dataset, tmp_path / "model", **options)
    assert not (tmp_path / "model").exists()


def test_fine_tuned_model_starts_from_parent_and_excludes_its_training_patients(model, cohort, dataset, tmp_path):
    external_dataset = tile_cohort(write_cohort(tmp_path, 3, seed=5), tmp_path / "dataset")
    adapted = thyroscope.train(external_dataset, tmp_path / "adapted", start_from=model, epochs=1)
    before, after = (
        candidate.network.backbone.blocks[2].conv.weight.detach().flatten() for candidate in (model, adapted)
    )
    assert 0.99 < torch.cosine_similarity(before, after, dim=0) < 1
    assert thyroscope.evaluate(adapted, dataset)["patients"] == list(model.manifest.roles.values()).count("test") == 2
    cross_validated = thyroscope.train(
        dataset, tmp_path / "folded", arch="tcs-cnn", start_from=model, epochs=1, folds=2
    )
    assert {model.manifest.roles[name] for name in cross_validated.predictions["patient"]} == {"test"}


def test_fine_tuning_moves_later_layers_more_than_earlier_ones(dataset, encoders, tmp_path):
    model = thyroscope.train(dataset, tmp_path, arch="tcs-cnn", encoder=encoders["vit"], fine_tune=True, epochs=2)
    initial = timm.create_model(f"local-dir:{encoders['vit']}", pretrained=True).state_dict()
    trained = thyroscope.load_model(model.path).network.backbone.model.state_dict()
    names = ["patch_embed.proj.weight", "blocks.0.mlp.fc1.weight", "blocks.5.mlp.fc1.weight"]
    first, middle, last = ((trained[name] - initial[name]).abs().max() for name in names)
    # Adam's largest steps are proportional to the learning rate, and these blocks are five layers apart.
    assert 0 < first < last
    assert middle / last == pytest.approx(0.75**5, rel=0.4)
    with pytest.raises(ThyroscopeError, match="--fine-tune is for a pretrained encoder"):
        thyroscope.train(dataset, tmp_path / "other", fine_tune=True)
