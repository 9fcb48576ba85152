"""Class colors and colormaps that remain distinguishable under the common color vision deficiencies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb
from numpy.typing import NDArray

from thyroscope.arrays import Pixels
from thyroscope.classes import normalize_name, parse_bethesda_category
from thyroscope.errors import FileError
from thyroscope.geometry import Color
from thyroscope.storage import compute_digest, wrap_os_errors

CLASS_COLORS_FILE = "class-colors.json"

# From Okabe and Ito's palette, with gray for Nondiagnostic.
_BETHESDA_COLORS = {
    "I": "#999999",
    "II": "#0072b2",
    "III": "#56b4e9",
    "IV": "#f0e442",
    "V": "#e69f00",
    "VI": "#d55e00",
}
# Under normal vision, protanopia, deuteranopia and tritanopia, each is more than 15 CIELAB units from the others, from
# the Bethesda colors, from `NOVEL_COLOR`, and from black and white. Changing this tuple changes the default colors.
_CUSTOM_COLORS = (
    *("#661199", "#bbee66", "#8899ff", "#ddbbdd", "#2211bb", "#aa6699", "#33ffbb", "#662266", "#880011"),
    *("#ccaa55", "#770044", "#776666", "#668855", "#bb0000", "#88bb88", "#99ee88", "#dd3344"),
)

NOVEL_COLOR = "#9200ff"
UNREADABLE_COLOR = "#000000"
UNCLASSIFIED_COLOR = "#40ff60"
TAG_COLOR = "#00e5ff"
_RESERVED_COLORS = {*_BETHESDA_COLORS.values(), NOVEL_COLOR, UNREADABLE_COLOR}
# Each colormap increases monotonically in lightness.
UNCERTAINTY_COLORMAP = "magma"
ATTENTION_COLORMAP = "viridis"
NOVELTY_COLORMAP = "cividis"
PROBABILITY_COLORMAP = "plasma"
_HEATMAP_OPACITY = 0.55


def get_class_colors(classes: Sequence[str], custom_colors: Mapping[str, str] | None = None) -> list[str]:
    """Return a distinct color for each of `classes`.

    A Bethesda category has a fixed color in any spelling. Any other class has its color in `custom_colors`, which is
    a project's saved assignment, or else the one that `assign_custom_colors` derives from its name.
    """
    categories = _find_categories(classes)
    colors = assign_custom_colors(classes, custom_colors or {})
    return [
        _BETHESDA_COLORS[categories[name]] if name in categories else colors[normalize_name(name)] for name in classes
    ]


def assign_custom_colors(classes: Sequence[str], assigned: Mapping[str, str]) -> dict[str, str]:
    """Return `assigned` with a color added for each custom class that lacks one. Keys are `normalize_name(name)`.

    A class that is no longer in `classes` keeps its entry until all of `_CUSTOM_COLORS` are in use.
    """
    categories = _find_categories(classes)
    colors = dict(assigned)
    keys = [normalize_name(name) for name in classes if name not in categories]
    for key in keys:
        if key in colors:
            continue
        start = int(compute_digest(key), 16) % len(_CUSTOM_COLORS)
        preferred = _CUSTOM_COLORS[start:] + _CUSTOM_COLORS[:start]
        unused = (color for color in preferred if color not in colors.values())
        active = {colors.get(other_key) for other_key in keys} | _RESERVED_COLORS
        candidates = chain(unused, preferred, _generate_colors(key))
        color = next(candidate for candidate in candidates if candidate not in active)
        colors = {other_key: value for other_key, value in colors.items() if value != color} | {key: color}
    return colors


def load_custom_colors(path: Path | None) -> dict[str, str]:
    """Return the saved assignment of the project that contains `path`. It is empty outside a project."""
    directories = (path.absolute(), *path.absolute().parents) if path else ()
    colors_path = next(filter(Path.is_file, (directory / CLASS_COLORS_FILE for directory in directories)), None)
    if colors_path is None:
        return {}
    with wrap_os_errors(colors_path):
        content = colors_path.read_bytes()
    try:
        return {normalize_name(name): to_hex(color) for name, color in json.loads(content).items()}
    except (ValueError, AttributeError) as error:
        raise FileError(f"{colors_path} does not map class names to colors ({error}). Correct or delete it.") from error


def _find_categories(classes: Sequence[str]) -> dict[str, str]:
    """Map class names to Bethesda categories. Of two names for one category, the second counts as a custom class."""
    name_by_category = {category: name for name in reversed(classes) if (category := parse_bethesda_category(name))}
    return {name: category for category, name in name_by_category.items()}


def _generate_colors(key: str) -> Iterator[str]:
    """Yield an endless, deterministic sequence of hex colors for `key`."""
    return (f"#{compute_digest(key, attempt)[:6]}" for attempt in count())


def convert_to_rgb(color: str) -> Color:
    """Return the 8-bit RGB components of a matplotlib `color`, such as "#0072b2"."""
    red, green, blue = (round(255 * value) for value in to_rgb(color))
    return red, green, blue


def overlay_heatmap(pixels: Pixels, heatmap: NDArray[Any]) -> Pixels:
    """Return the (H, W, 3) `pixels` blended with an (H, W) `heatmap` of values in [0, 1]. NaN is transparent."""
    rgba = colormaps[ATTENTION_COLORMAP](heatmap)
    alpha = _HEATMAP_OPACITY * rgba[..., 3:]
    return np.asarray(((1 - alpha) * pixels + alpha * 255 * rgba[..., :3]).round(), np.uint8)
