"""The Tile page's fields for the tissue threshold."""

from magicgui.widgets import ComboBox, FloatSlider, FloatSpinBox

from thyroscope.preprocessing.threshold import Threshold
from thyroscope.recipes import DEFAULT_RECIPE, PAPER_RECIPE, RECIPES_BY_THRESHOLD_RULE

_CUTOFF_STEP_PERCENT = 0.1


class ThresholdFields:
    """Edits a `Threshold`. The fields display its fractions as percentages."""

    def __init__(self) -> None:
        rules = [("Relative to the background", DEFAULT_RECIPE.name), ("Fixed gray level (paper)", PAPER_RECIPE.name)]
        self.recipe_field = ComboBox(label="Rule", choices=rules)
        self.cutoff_field = FloatSlider(
            label="Darker than, %",
            value=80,
            min=20,
            max=98,
            step=_CUTOFF_STEP_PERCENT,
            tooltip="Percent of the background's brightness (of white, in the paper's rule). Raise it for pale cells.",
        )
        self.min_stained_field = FloatSpinBox(
            label="Stained area, %", min=0, max=100, step=0.25, tooltip="The minimum stained area of a kept patch."
        )
        self.recipe_field.changed.connect(self._reset_to_recipe)
        self._reset_to_recipe()

    def get_threshold(self) -> Threshold:
        recipe_name = self.recipe_field.value
        default_percent = 100 * Threshold.from_recipe(recipe_name).cutoff
        # An unmoved slider means the recipe's unrounded cutoff, so that the panel and the command line agree.
        is_modified = abs(self.cutoff_field.value - default_percent) > _CUTOFF_STEP_PERCENT / 2
        cutoff = round(self.cutoff_field.value / 100, 4) if is_modified else None
        return Threshold.from_recipe(recipe_name, cutoff, round(self.min_stained_field.value / 100, 6))

    def set_threshold(self, threshold: Threshold) -> None:
        with self.recipe_field.changed.blocked():
            self.recipe_field.value = RECIPES_BY_THRESHOLD_RULE[threshold.rule].name
        self.cutoff_field.value = 100 * threshold.cutoff
        self.min_stained_field.value = 100 * threshold.min_stained

    def _reset_to_recipe(self) -> None:
        self.set_threshold(Threshold.from_recipe(self.recipe_field.value))
