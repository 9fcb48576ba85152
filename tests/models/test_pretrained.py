"""Loading encoders by name. The weights are random, and converted models are compared with transformers."""

import json
import sys
from types import SimpleNamespace

import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file

from thyroscope import ThyroscopeError
from thyroscope.models.encoder_registry import ENCODERS, find_encoder
from thyroscope.models.pretrained import load_pretrained
from thyroscope.models.timm_backbone import TimmBackbone, resolve_arguments

# transformers needs `kernels` only to download GPU kernels, and its extension fails to load on Python 3.15.
sys.modules.setdefault("kernels", None)
import transformers  # noqa: E402

TINY = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
VIRCHOW = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True}
# The timm architecture and arguments of each repository, its published parameter count in millions, and its width.
TIMM_REPOSITORIES = {
    "UNI": ("vit_large_patch16_224", {}, 303, 1024),
    "UNI2-h": ("vit_giant_patch14_224", {}, 681, 1536),
    "Virchow": ("vit_huge_patch14_224", VIRCHOW, 632, 1280),
    "Virchow2": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, 632, 1280),
    "prov-gigapath": ("vit_giant_patch14_dinov2", {"patch_size": 16}, 1135, 1536),
    "H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}, 1135, 1536),
    "H-optimus-1": ("vit_giant_patch14_reg4_dinov2", {}, 1135, 1536),
}
# The transformers class and settings of each of the others, at a tiny width.
TRANSFORMERS_REPOSITORIES = {
    "phikon": ("ViTModel", {"intermediate_size": 70}),
    "phikon-v2": ("Dinov2Model", {"patch_size": 16}),
    "hibou-b": ("Dinov2WithRegistersModel", {"patch_size": 14, "use_swiglu_ffn": True}),
    "hibou-L": ("Dinov2WithRegistersModel", {"patch_size": 14, "use_swiglu_ffn": True, "image_size": 518}),
    "midnight": ("Dinov2Model", {"patch_size": 14, "use_swiglu_ffn": True, "image_size": 518}),
}


def save_timm_model(directory, architecture, saved_arguments, arguments):
    """Save a random model whose config, like those of several pathology models, does not fix its input size."""
    model = timm.create_model(architecture, num_classes=0, **resolve_arguments(saved_arguments | arguments))
    input_config = {"input_size": [3, 224, 224], "mean": [0.1] * 3, "std": [0.9] * 3, "num_classes": 0}
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": saved_arguments,
        "pretrained_cfg": input_config,
    }
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), directory / "model.safetensors")
    return model.eval()


def save_transformers_model(directory, class_name, options):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**TINY, **options)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


def pool_tokens(tokens, prefix_count):
    return torch.cat([tokens[:, prefix_count:].mean(dim=1), tokens[:, prefix_count:].amax(dim=1), tokens[:, 0]], dim=1)


def normalize(images, mean, std):
    return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def test_every_registered_encoder_is_tested():
    assert {encoder.name for encoder in ENCODERS} == set(map(str.lower, TIMM_REPOSITORIES | TRANSFORMERS_REPOSITORIES))


@pytest.mark.parametrize("name", TIMM_REPOSITORIES)
def test_timm_encoder_has_its_published_size_and_takes_256_px_patches(tmp_path, name):
    architecture, saved_arguments, parameter_count, width = TIMM_REPOSITORIES[name]
    encoder = find_encoder(name)
    arguments = encoder.arguments | {"img_size": 224}
    with torch.device("meta"):
        full_model = timm.create_model(architecture, num_classes=0, **resolve_arguments(saved_arguments | arguments))
    assert sum(map(torch.numel, full_model.parameters())) / 1e6 == pytest.approx(parameter_count, rel=0.002)
    assert full_model.num_features == width
    narrow = {"depth": 1, "embed_dim": 48, "num_heads": 2}
    model = save_timm_model(tmp_path / name, architecture, saved_arguments, arguments | narrow)
    backbone, images = load_pretrained(str(tmp_path / name), narrow), torch.rand(2, 3, 224, 224)
    tokens = model.forward_features(normalize(images, encoder.mean, encoder.std))
    torch.testing.assert_close(backbone(images), pool_tokens(tokens, model.num_prefix_tokens))
    assert backbone(torch.rand(1, 3, 256, 256)).shape == (1, 3 * 48)


@pytest.mark.parametrize("name", TRANSFORMERS_REPOSITORIES)
def test_converted_encoder_matches_transformers_and_rebuilds_from_its_config(tmp_path, name):
    model, encoder = save_transformers_model(tmp_path / name, *TRANSFORMERS_REPOSITORIES[name]), find_encoder(name)
    backbone, images = load_pretrained(str(tmp_path / name), {}), torch.rand(2, 3, 224, 224)
    rebuilt = TimmBackbone(type(backbone.config).model_validate_json(backbone.config.model_dump_json()))
    rebuilt.load_state_dict(backbone.state_dict())
    tokens = model(normalize(images, encoder.mean, encoder.std)).last_hidden_state
    expected = pool_tokens(tokens, 1 + getattr(model.config, "num_register_tokens", 0))
    torch.testing.assert_close(rebuilt(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["lab/vit", "hf-hub:lab/vit", "hf_hub:lab/vit"])
def test_hub_classifier_uses_its_own_normalization(tmp_path, monkeypatch, name):
    model = save_transformers_model(tmp_path, "ViTForImageClassification", {"image_size": 64})
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.3] * 3, "image_std": [0.4] * 3}))
    files = {("lab/vit", path.name): path for path in tmp_path.iterdir()}
    monkeypatch.setattr("thyroscope.models.pretrained.hf_hub_download", lambda *key, revision: files[key])
    images = torch.rand(1, 3, 64, 64)
    expected = pool_tokens(model.vit((images - 0.3) / 0.4).last_hidden_state, 1)
    torch.testing.assert_close(load_pretrained(name, {})(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [[224, 224], 224, [518, 518]])
def test_saved_vit_with_14_px_tokens_takes_256_px_patches(tmp_path, size):
    arguments = {"img_size": size, "depth": 1, "embed_dim": 12, "num_heads": 2}
    save_timm_model(tmp_path / "vit", "vit_small_patch14_dinov2", arguments, {})
    feature_maps, _ = load_pretrained(str(tmp_path / "vit"), {}).forward_feature_maps(torch.rand(1, 3, 256, 256))
    assert feature_maps.shape == (1, 12, 16, 16)


def test_gated_encoder_says_how_to_get_access(monkeypatch):
    def refuse_download(repository, name, revision):
        raise GatedRepoError("401", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr("thyroscope.models.pretrained.hf_hub_download", refuse_download)
    with pytest.raises(ThyroscopeError, match=r"huggingface\.co/paige-ai/Virchow2, .* `hf auth login`"):
        load_pretrained("virchow2", {})


def test_other_transformers_models_are_refused_by_type(tmp_path):
    save_transformers_model(tmp_path / "phikon", "ViTModel", {})
    config_path = tmp_path / "phikon" / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"model_type": "swin"}))
    with pytest.raises(ThyroscopeError, match="of type 'swin'"):
        load_pretrained(str(tmp_path / "phikon"), {})
