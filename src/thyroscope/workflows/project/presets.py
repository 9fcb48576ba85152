"""The training presets of the panel, and the rule that recommends one."""

from collections.abc import Mapping
from enum import Enum

from thyroscope.defaults import DEFAULT_PRETRAINED_ENCODER
from thyroscope.models.config import TrainConfig

# With fewer labeled patches, a whole network overfits.
_MIN_PATCH_COUNT = 300
_MAX_SECONDS = 30 * 60


class Preset(Enum):
    """In order of accuracy. The values are titles."""

    QUICK = "Quick: frozen DINOv2"
    STANDARD = "Standard: TCS-CNN"
    BEST = "Best: fine-tuned DINOv2"

    @property
    def encoder(self) -> str | None:
        return None if self is Preset.STANDARD else DEFAULT_PRETRAINED_ENCODER

    @property
    def fine_tunes(self) -> bool:
        return self is Preset.BEST


def find_preset(config: TrainConfig) -> Preset | None:
    """Return the preset that has the encoder of `config`, or None."""
    return next(
        (item for item in Preset if (item.encoder, item.fine_tunes) == (config.encoder, config.fine_tune)), None
    )


def recommend_preset(seconds: Mapping[Preset, float], labeled_count: float) -> Preset:
    """Return the most accurate preset that `labeled_count` patches can train, and whose `seconds` are acceptable."""
    candidates = [preset for preset in Preset if seconds[preset] <= _MAX_SECONDS and labeled_count >= _MIN_PATCH_COUNT]
    return candidates[-1] if candidates else Preset.QUICK
