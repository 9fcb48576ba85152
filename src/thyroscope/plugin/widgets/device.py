"""The selector for the device on which models run."""

from functools import partial

from qtpy.QtWidgets import QComboBox, QHBoxLayout, QWidget

from thyroscope.defaults import DEVICES
from thyroscope.plugin.widgets.factory import create_label
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.workflows.project.panel_jobs import resolve_device_name_job


class DeviceSelector(QWidget):
    """A combo box of device options, and the name of the device that the selected option resolves to."""

    def __init__(self, message_log: MessageLog) -> None:
        super().__init__()
        self.combo_box = QComboBox()
        self.combo_box.addItems(DEVICES)
        self.name_label = create_label()
        self.job_bar = JobBar(message_log, hidden_parent=self)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.combo_box)
        layout.addWidget(self.name_label, stretch=1)
        self.combo_box.currentTextChanged.connect(self._resolve_device)

    @property
    def requested_device(self) -> str:
        return self.combo_box.currentText()

    def ensure_resolved(self) -> None:
        """Look up the device's name, which imports torch, unless that has been done."""
        if not self.name_label.text():
            self._resolve_device()

    def _resolve_device(self) -> None:
        self._show_name("…")
        self.job_bar.start(partial(resolve_device_name_job, self.requested_device), on_done=self._show_name)

    def _show_name(self, name: str) -> None:
        self.name_label.setText(f"Device: {name}")
