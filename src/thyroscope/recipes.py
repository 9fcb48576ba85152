"""Named sets of tiling and training hyperparameters. A dataset and a model each select theirs separately."""

from dataclasses import dataclass
from typing import Literal

from thyroscope.errors import UsageError

type RecipeName = Literal["default", "paper"]
type Pooling = Literal["mean", "mean-max"]
type ThresholdRule = Literal["glass", "paper"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every choice in which the default method differs from that of Oh et al. (2025)."""

    name: RecipeName

    # Tiling
    threshold_rule: ThresholdRule
    """The name under which a dataset stores this recipe."""
    cutoff: float
    """A pixel is stained if its gray level is below this fraction of the reference level."""
    min_stained: float
    """The fraction of stained pixels that keeps a patch."""
    is_background_relative: bool
    """Whether the reference level is the slide's background with shading removed, instead of white."""
    filters_bags: bool
    """Whether a whole bag must also reach `min_stained`."""
    jpeg_quality: int | None
    """The quality of the JPEG round trip applied to each patch, or None for none."""
    excludes_ink: bool
    drops_blood: bool
    """Whether patches of blood alone may be dropped."""

    # Training
    epochs: int | None
    """The default number of epochs, or None for a budget of optimizer steps."""
    has_norms: bool
    """Whether the network has batch normalization and standardized input."""
    pooling: Pooling
    augments: bool
    """Whether patches get random crops, orientation and stain, and bags get patches mixed in from other bags."""
    uses_mixed_precision: bool
    selects_key_instances: bool
    """Whether a slide's label is kept only on the patches that are specific to that label."""
    warm_starts_heads: bool
    """Whether the bag and slide heads start from the weights of the head one level below."""
    optimizer: Literal["muon", "adam"]
    lr_schedule: Literal["warmup_cosine", "plateau"]
    keeps_best_epoch: bool
    """Whether every epoch competes for the final weights, instead of only each stage's last."""
    batch_size: int | None
    """The batch size of every stage, or None to derive it from the dataset and the device."""
    unfreeze_stages: int
    """The default number of stages in which a pretrained encoder is unfrozen."""


DEFAULT_RECIPE = Recipe(
    name="default",
    threshold_rule="glass",
    cutoff=0.8,
    min_stained=0.0025,  # One follicular nucleus in a 256 px patch at 0.5 µm/px.
    is_background_relative=True,
    filters_bags=False,
    jpeg_quality=None,
    excludes_ink=True,
    drops_blood=True,
    epochs=None,
    has_norms=True,
    pooling="mean-max",
    augments=True,
    uses_mixed_precision=True,
    selects_key_instances=True,
    warm_starts_heads=True,
    optimizer="muon",
    lr_schedule="warmup_cosine",
    keeps_best_epoch=False,
    batch_size=None,
    unfreeze_stages=0,
)
PAPER_RECIPE = Recipe(
    name="paper",
    threshold_rule="paper",
    cutoff=127 / 255,
    min_stained=0.05,
    is_background_relative=False,
    filters_bags=True,
    jpeg_quality=95,
    excludes_ink=False,
    drops_blood=False,
    epochs=50,
    has_norms=False,
    pooling="mean",
    augments=False,
    uses_mixed_precision=False,
    selects_key_instances=False,
    warm_starts_heads=False,
    optimizer="adam",
    lr_schedule="plateau",
    keeps_best_epoch=True,
    batch_size=8,
    unfreeze_stages=4,
)
RECIPES: dict[str, Recipe] = {recipe.name: recipe for recipe in (DEFAULT_RECIPE, PAPER_RECIPE)}
RECIPES_BY_THRESHOLD_RULE = {recipe.threshold_rule: recipe for recipe in RECIPES.values()}


def get_recipe(name: str) -> Recipe:
    """Return the recipe called `name`, in any letter case."""
    if name.lower() not in RECIPES:
        raise UsageError(f"There is no recipe '{name}'. Choose {' or '.join(RECIPES)}.")
    return RECIPES[name.lower()]
