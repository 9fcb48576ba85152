import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist
from skimage.color import rgb2lab

from thyroscope.errors import FileError
from thyroscope.results.colors import (
    ATTENTION_COLORMAP,
    CLASS_COLORS_FILE,
    NOVEL_COLOR,
    NOVELTY_COLORMAP,
    UNCERTAINTY_COLORMAP,
    UNREADABLE_COLOR,
    assign_custom_colors,
    get_class_colors,
    load_custom_colors,
)

CATEGORIES = ["I", "II", "III", "IV", "V", "VI"]
CUSTOM_CLASSES = [f"class {index}" for index in range(17)]
# Machado, Oliveira and Fernandes (2009), at full severity, for linear RGB.
VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def simulate_vision(colors, vision):
    """Return the (N, 3) CIELAB values of `colors` as perceived with the color vision type `vision`."""
    linear = np.array([to_rgb(color) for color in colors]) ** 2.2
    return rgb2lab(np.clip(linear @ np.transpose(VISION_MATRICES[vision]), 0, 1) ** (1 / 2.2))


@pytest.mark.parametrize("vision", VISION_MATRICES)
@pytest.mark.parametrize(
    "classes", [("I", "II", "IV", "VI"), "ab", "abc", "abcd", "abcdef", [*CATEGORIES, *CUSTOM_CLASSES]]
)
def test_class_colors_are_distinguishable_with_color_vision_deficiency(vision, classes):
    # The just-noticeable difference in CIELAB is about 2.3.
    assert pdist(simulate_vision([*get_class_colors(classes), NOVEL_COLOR, UNREADABLE_COLOR], vision)).min() > 15


def test_bethesda_colors_are_unchanged_by_a_custom_class_or_another_spelling():
    blue, vermilion = "#0072b2", "#d55e00"  # Okabe and Ito
    assert get_class_colors(["II", "VI"]) == [blue, vermilion]
    assert get_class_colors(["Benign", "Colloid", "6"])[::2] == [blue, vermilion]


def test_appending_a_class_changes_no_color_and_all_colors_are_distinct():
    classes = ["II", "Benign", *(f"class {index}" for index in range(30))]
    colors = get_class_colors(classes)
    assert len(set(colors)) == len(classes)
    for class_count in range(2, len(classes)):
        assert get_class_colors(classes[:class_count]) == colors[:class_count]


@given(st.lists(st.lists(st.sampled_from([*CATEGORIES, *CUSTOM_CLASSES]), min_size=2, unique=True), max_size=5))
def test_no_sequence_of_class_lists_changes_an_assigned_color(class_lists):
    assigned = {}
    first_colors = {}
    for classes in class_lists:
        assigned = assign_custom_colors(classes, assigned)
        colors = get_class_colors(classes, assigned)
        assert colors == [first_colors.setdefault(name, color) for name, color in zip(classes, colors, strict=True)]
        assert len(set(colors)) == len(classes)


def test_colors_of_removed_classes_are_reused_before_indistinguishable_ones():
    assigned = assign_custom_colors([f"old {index}" for index in range(17)], {})
    classes = ["old 3", *(f"new {index}" for index in range(16))]
    assert pdist(simulate_vision(get_class_colors(classes, assigned), "deuteranopia")).min() > 15


def test_saved_colors_are_found_from_a_subdirectory_and_validated(tmp_path):
    (tmp_path / CLASS_COLORS_FILE).write_text('{"Colloid": "red"}')
    assert get_class_colors(["II", "colloid"], load_custom_colors(tmp_path / "results" / "a"))[1] == "#ff0000"
    (tmp_path / CLASS_COLORS_FILE).write_text('{"Colloid": "reddish"}')
    with pytest.raises(FileError, match="does not map class names to colors"):
        load_custom_colors(tmp_path)


@pytest.mark.parametrize("vision", VISION_MATRICES)
@pytest.mark.parametrize("colormap_name", [UNCERTAINTY_COLORMAP, ATTENTION_COLORMAP, NOVELTY_COLORMAP])
def test_colormap_lightness_increases_with_color_vision_deficiency(vision, colormap_name):
    lightness = simulate_vision(colormaps[colormap_name](np.linspace(0, 1, 10)), vision)[:, 0]
    assert (np.diff(lightness) > 0).all()
