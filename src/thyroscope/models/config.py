"""Architecture and training settings. The field names are stored, and this module does not import torch."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from thyroscope.defaults import DEFAULT_SENSITIVITY
from thyroscope.errors import UsageError
from thyroscope.recipes import DEFAULT_RECIPE, Pooling, RecipeName, get_recipe
from thyroscope.settings import Settings

type Arch = Literal["tcs-cnn", "ad-mil"]

_DEFAULT_WIDTHS, _MAX_DEPTH, _MAX_WIDTH = (64, 64, 128, 256, 512), 8, 4096


class Pretrained(Settings):
    """The arguments that rebuild a timm model without a download."""

    architecture: str
    arguments: dict[str, JsonValue]
    side: int | None
    """The input size in pixels, if the model accepts only one."""
    mean: tuple[float, float, float]
    spread: tuple[float, float, float]
    """The per-channel standard deviation for input normalization."""


class Architecture(Settings):
    arch: Arch | None = None
    """One of the paper's two models, or None for both heads on one encoder."""
    widths: tuple[Annotated[int, Field(ge=1, le=_MAX_WIDTH)], ...] = Field(
        default=_DEFAULT_WIDTHS, min_length=1, max_length=_MAX_DEPTH
    )
    """The output channels of each TCS-CNN block."""
    has_norms: bool = True
    """Whether the network has batch normalization and standardized input, which the paper's does not."""
    pretrained: Pretrained | None = None
    """The timm model that replaces TCS-CNN's convolutions."""
    has_slide_head: bool = False
    pooling: Pooling = DEFAULT_RECIPE.pooling
    """How TCS-CNN pools its last feature maps. The maximum preserves the response to one abnormal nucleus."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, values: Any) -> Any:
        """Format 1 has every other field, and pools by the mean."""
        is_format_1 = isinstance(values, dict) and values.keys() == cls.model_fields.keys() - {"pooling"}
        return values | {"pooling": "mean"} if is_format_1 else values

    @property
    def has_patch_head(self) -> bool:
        return self.arch != "ad-mil"

    @property
    def has_bag_head(self) -> bool:
        return self.arch != "tcs-cnn"


class TrainConfig(Settings):
    architecture: Architecture = Architecture()
    recipe: RecipeName = "default"
    epochs: int | None = Field(default=DEFAULT_RECIPE.epochs, ge=1)
    """The maximum for every stage, or None for a budget of optimizer steps."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    folds: int | None = Field(default=None, ge=2)
    split: Literal["patient", "patch"] = "patient"
    encoder: str | None = None
    encoder_args: dict[str, JsonValue] = Field(default_factory=dict)
    unfreeze: int = Field(default=0, ge=0)
    """The number of stages in which a pretrained encoder is unfrozen, starting from its last layer."""
    fine_tune: bool = False
    """Whether a whole pretrained encoder trains from the start, with layer-wise learning rate decay."""
    sensitivity: float = Field(default=DEFAULT_SENSITIVITY, ge=0.5, lt=1)
    """The minimum fraction of specimens worse than benign that are not predicted negative."""

    @property
    def is_frozen(self) -> bool:
        return self.architecture.pretrained is not None and not (self.unfreeze or self.fine_tune)

    @property
    def uses_crops(self) -> bool:
        return get_recipe(self.recipe).augments and self.architecture.has_patch_head

    @classmethod
    def from_options(
        cls,
        *,
        arch: str | None = None,
        recipe: str = "default",
        epochs: int | None = None,
        depth: int | None = None,
        widths: str | Sequence[int] | None = None,
        encoder: str | None = None,
        encoder_args: Mapping[str, Any] | None = None,
        unfreeze: int | None = None,
        fine_tune: bool = False,
        **fields: Any,
    ) -> Self:
        """Build a config from the options of `train`. An option that is None takes the value of `recipe`."""
        defaults = get_recipe(recipe)
        if encoder and (depth or widths):
            raise UsageError("--depth and --widths configure TCS-CNN, which --encoder replaces. Give one or the other.")
        if fine_tune and (unfreeze or defaults is not DEFAULT_RECIPE):
            raise UsageError("--fine-tune trains every layer from the start. Leave out --unfreeze and --recipe.")
        architecture: dict[str, Any] = {"arch": arch and arch.lower(), "widths": _parse_widths(depth, widths)}
        return cls(
            architecture=Architecture(**architecture, has_norms=defaults.has_norms, pooling=defaults.pooling),
            recipe=defaults.name,
            epochs=defaults.epochs if epochs is None else epochs,
            encoder=encoder,
            encoder_args=dict(encoder_args) if isinstance(encoder_args, Mapping) else encoder_args or {},
            unfreeze=defaults.unfreeze_stages * bool(encoder) if unfreeze is None else unfreeze,
            fine_tune=fine_tune,
            **fields,
        )


def _parse_widths(depth: int | None, widths: str | Sequence[int] | None) -> Sequence[int | str]:
    if depth is not None and not 1 <= depth <= _MAX_DEPTH:
        raise UsageError(f"The depth cannot be {depth}: give 1 to {_MAX_DEPTH}.")
    if widths is None:
        return (*_DEFAULT_WIDTHS, *_DEFAULT_WIDTHS[-1:] * _MAX_DEPTH)[: depth or len(_DEFAULT_WIDTHS)]
    values: Sequence[int | str] = widths.replace("-", ",").split(",") if isinstance(widths, str) else widths
    if depth not in (None, len(values)):
        raise UsageError(f"A depth of {depth} needs {depth} widths, and {len(values)} are given.")
    return values
