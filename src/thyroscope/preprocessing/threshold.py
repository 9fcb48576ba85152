"""Tissue detection: separate stained pixels and patches from the background."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.geometry import Color
from thyroscope.image_ops import OPENCV_OPS, Array, ImageOps
from thyroscope.recipes import DEFAULT_RECIPE, RECIPES_BY_THRESHOLD_RULE, Recipe, ThresholdRule, get_recipe
from thyroscope.settings import Settings

# Shading from uneven illumination is smooth, has the hue of the background, and is never very dark.
_SHADING_WINDOW_SIZE = 33
_MIN_SHADING_SMOOTHNESS = 0.88
_MIN_SHADING_CHANNEL_RATIO = 0.9
_MIN_SHADING_BRIGHTNESS = 0.5


class StainLevels(NamedTuple):
    """The levels that the threshold uses on one slide, as numbers or as scalar tensors."""

    gray_limit: Array
    """A darker pixel is stained, unless it is shading."""
    min_shading_gray: Array
    """A darker pixel is not shading."""
    red: Array
    """This and the next two are the background color, and are at least 1."""
    green: Array
    blue: Array

    @property
    def background_color(self) -> tuple[Array, Array, Array]:
        return self.red, self.green, self.blue


def compute_blurred_gray(ops: ImageOps, images: Array) -> Array:
    """Convert (N, H, W, 3) RGB `images` to (N, H, W) grayscale images with a 5 × 5 box blur."""
    return ops.blur(ops.convert_to_gray(images), 5)


def compute_gray_level(color: Color) -> float:
    """Return the BT.601 luma of `color`, from 0 to 255."""
    return 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2]


class Threshold(Settings):
    """The criteria for a stained pixel, and for keeping a patch."""

    rule: ThresholdRule = DEFAULT_RECIPE.threshold_rule
    cutoff: float = Field(default=DEFAULT_RECIPE.cutoff, gt=0, le=1)
    """The gray limit, as a fraction of the background level or of white: see `Recipe.is_background_relative`."""
    min_stained: float = Field(default=DEFAULT_RECIPE.min_stained, ge=0, le=1)
    """The fraction of stained pixels that keeps a patch."""

    @property
    def recipe(self) -> Recipe:
        """The recipe that `rule` selects. The fields of this object override its `cutoff` and `min_stained`."""
        return RECIPES_BY_THRESHOLD_RULE[self.rule]

    @classmethod
    def from_recipe(cls, recipe_name: str, cutoff: float | None = None, min_stained: float | None = None) -> Self:
        """Return the threshold of the recipe called `recipe_name`, with optional overrides."""
        recipe = get_recipe(recipe_name)
        return cls(
            rule=recipe.threshold_rule,
            cutoff=recipe.cutoff if cutoff is None else cutoff,
            min_stained=recipe.min_stained if min_stained is None else min_stained,
        )

    def compute_gray_limit(self, background_color: Color) -> int:
        """Return the gray level below which a pixel is stained."""
        reference_level = compute_gray_level(background_color) if self.recipe.is_background_relative else 255
        return round(self.cutoff * reference_level)

    def compute_levels(self, background_color: Color) -> StainLevels:
        gray_limit = self.compute_gray_limit(background_color)
        min_shading_gray = round(_MIN_SHADING_BRIGHTNESS * compute_gray_level(background_color))
        return StainLevels(
            gray_limit,
            min_shading_gray if self.recipe.is_background_relative else gray_limit,
            *(max(level, 1) for level in background_color),
        )

    def flag_stained_pixels(self, patch: Pixels, background_color: Color) -> Mask:
        """Return a (height, width) mask of the stained pixels of one `patch`."""
        return np.asarray(flag_stained_pixels(OPENCV_OPS, patch[None], self.compute_levels(background_color))[0])

    def flag_kept_patches(self, stained_fractions: NDArray[np.float64], bag_indices: Indices, bag_side: int) -> Mask:
        """Return a mask of the patches to keep, given the stained fraction and the bag of each.

        With `Recipe.filters_bags`, none is kept in a bag that is below `min_stained` as a whole.
        """
        is_kept = stained_fractions >= self.min_stained
        if self.recipe.filters_bags:
            is_kept &= np.bincount(bag_indices, stained_fractions)[bag_indices] / bag_side**2 >= self.min_stained
        return is_kept


def flag_stained_pixels(ops: ImageOps, patches: Array, levels: StainLevels) -> Array:
    """Return an (N, H, W) mask of the stained pixels of (N, H, W, 3) `patches`."""
    gray = compute_blurred_gray(ops, patches)
    is_dark = gray < levels.gray_limit
    is_shading = is_dark & (gray >= levels.min_shading_gray)
    if ops.may_have_any(is_shading):
        is_shading &= gray >= ops.multiply(ops.dilate(gray, _SHADING_WINDOW_SIZE), _MIN_SHADING_SMOOTHNESS)
    if ops.may_have_any(is_shading):
        is_shading &= _flag_background_hue(ops, patches, levels)
    return is_dark & ~is_shading


def _flag_background_hue(ops: ImageOps, patches: Array, levels: StainLevels) -> Array:
    """Return a mask of the pixels whose channels are nearly proportional to the background color."""
    channels = ops.split_channels(ops.blur(patches, 9))
    red, green, blue = (
        ops.multiply(channel, 255 / level) for channel, level in zip(channels, levels.background_color, strict=True)
    )
    min_channel, max_channel = ops.minimum(ops.minimum(red, green), blue), ops.maximum(ops.maximum(red, green), blue)
    return min_channel >= ops.multiply(max_channel, _MIN_SHADING_CHANNEL_RATIO)
