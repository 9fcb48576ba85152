"""The radio buttons that select a training preset or another encoder."""

from collections.abc import Mapping

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QButtonGroup, QCheckBox, QLineEdit, QRadioButton, QVBoxLayout, QWidget

from thyroscope.errors import UsageError
from thyroscope.models.config import TrainConfig
from thyroscope.plugin.widgets.factory import create_row
from thyroscope.progress import format_duration
from thyroscope.workflows.project.presets import Preset, find_preset

_TOOLTIPS = {
    Preset.QUICK: "Trains a classifier on a pretrained encoder, which is downloaded once. Retraining is much faster.",
    Preset.STANDARD: "Trains a small network from scratch. It predicts fastest.",
    Preset.BEST: "Trains a whole pretrained encoder, which is downloaded once. It needs a GPU in practice.",
}


class PresetSelector(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.buttons = {preset: QRadioButton(preset.value) for preset in Preset}
        for preset, button in self.buttons.items():
            button.setToolTip(_TOOLTIPS[preset])
        self.custom_button = QRadioButton("Another encoder")
        self.encoder_field = QLineEdit()
        self.encoder_field.setPlaceholderText("Encoder name")
        self.encoder_field.setToolTip("An encoder's name, owner/name on the Hugging Face Hub, or a directory.")
        self.fine_tune_checkbox = QCheckBox("Fine-tune")
        self._is_chosen = False
        self._group = QButtonGroup(self)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        for button in (*self.buttons.values(), self.custom_button):
            self._group.addButton(button)
            layout.addWidget(button, alignment=Qt.AlignmentFlag.AlignLeft)
        layout.addWidget(custom_row := create_row(self.encoder_field, self.fine_tune_checkbox))
        custom_row.hide()
        self.custom_button.toggled.connect(custom_row.setVisible)
        self._group.buttonClicked.connect(self.keep_selection)
        self.buttons[Preset.STANDARD].setChecked(True)

    def keep_selection(self) -> None:
        """Prevent a later recommendation from changing the selection."""
        self._is_chosen = True

    def show_config(self, config: TrainConfig, is_chosen: bool) -> None:
        """Select the encoder of `config`. Unless it `is_chosen`, a recommendation replaces it."""
        preset = find_preset(config)
        (self.buttons[preset] if preset else self.custom_button).setChecked(True)
        self.encoder_field.setText("" if preset else config.encoder)
        self.fine_tune_checkbox.setChecked(config.fine_tune and not preset)
        self._is_chosen = is_chosen
        self.show_estimates(None)

    def show_estimates(self, estimates: tuple[Mapping[Preset, float], Preset] | None) -> None:
        """Display the seconds that each preset takes, and select the recommended one if the user has chosen none."""
        for preset, button in self.buttons.items():
            button.setText(preset.value + (f", about {format_duration(estimates[0][preset])}" if estimates else ""))
        if estimates and not self._is_chosen:
            self.buttons[estimates[1]].setChecked(True)

    def get_encoder(self) -> tuple[str | None, bool]:
        """Return the name of the selected pretrained encoder, if any, and whether to fine-tune it."""
        if preset := next((preset for preset, button in self.buttons.items() if button.isChecked()), None):
            return preset.encoder, preset.fine_tunes
        if not (name := self.encoder_field.text().strip()):
            raise UsageError("Enter the encoder's name first.")
        return name, self.fine_tune_checkbox.isChecked()
