"""The pathology encoders that load by name, with the settings that their repositories do not record."""

from dataclasses import dataclass, field

from pydantic import JsonValue

type ChannelValues = tuple[float, float, float]

_SWIGLU: dict[str, JsonValue] = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_LAYER_SCALE: dict[str, JsonValue] = {"init_values": 1e-5}
_UNI2_SHAPE: dict[str, JsonValue] = {"patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536}


@dataclass(frozen=True)
class RegisteredEncoder:
    """All are ViTs for 224 px. Their class token and mean patch token are both among `TimmBackbone`'s features."""

    repository: str
    """Its name on the Hugging Face Hub."""
    arguments: dict[str, JsonValue] = field(default_factory=dict)
    """For timm, in addition to those in the repository's config.json."""
    mean: ChannelValues = (0.485, 0.456, 0.406)
    std: ChannelValues = (0.229, 0.224, 0.225)
    input_size: int = 224

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2].lower()


ENCODERS = (
    RegisteredEncoder("MahmoodLab/UNI", _LAYER_SCALE),
    RegisteredEncoder(
        "MahmoodLab/UNI2-h",
        _UNI2_SHAPE | _LAYER_SCALE | _SWIGLU | {"mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8},
    ),
    RegisteredEncoder("paige-ai/Virchow", _SWIGLU),
    RegisteredEncoder("paige-ai/Virchow2", _SWIGLU),
    RegisteredEncoder("prov-gigapath/prov-gigapath"),
    *(
        RegisteredEncoder(name, _LAYER_SCALE, (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
        for name in ("bioptimus/H-optimus-0", "bioptimus/H-optimus-1")
    ),
    RegisteredEncoder("owkin/phikon"),
    RegisteredEncoder("owkin/phikon-v2"),
    *(
        RegisteredEncoder(name, {}, (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816))
        for name in ("histai/hibou-b", "histai/hibou-L")
    ),
    RegisteredEncoder("kaiko-ai/midnight", {}, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
)


def find_encoder(name: str) -> RegisteredEncoder | None:
    """Return the encoder whose repository, or the part of it after the owner, is `name` in any letter case."""
    return next((item for item in ENCODERS if name.lower() in (item.repository.lower(), item.name)), None)
