"""Create the small widgets and layouts that pages and views are built from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import runtime_checkable

from magicgui.types import FileDialogMode
from magicgui.widgets import Container, FileEdit, FloatSpinBox, Widget
from magicgui.widgets.protocols import ContainerProtocol
from qtpy.QtCore import Qt
from qtpy.QtGui import QIcon, QImage, QKeySequence, QPixmap, QShortcut  # type: ignore[attr-defined]
from qtpy.QtWidgets import QFrame, QHBoxLayout, QLabel, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from thyroscope.arrays import Pixels

type AnyWidget = QWidget | Widget
"""A Qt or magicgui widget."""

MAX_MPP = 100
_MIN_FORM_LABEL_WIDTH = 110

# magicgui 0.10 passes this protocol to isinstance() without the decorator, which Python 3.15 deprecates.
runtime_checkable(ContainerProtocol)


def create_label(text: str = "") -> QLabel:
    """Return a word-wrapped plain-text label, which cannot mistake a file or class name for markup."""
    label = QLabel()
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setText(text)
    label.setWordWrap(True)
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    return label


def create_caption(text: str = "") -> QLabel:
    """Return a label for secondary text."""
    label = create_label(text)
    label.setStyleSheet("QLabel { font-size: 11px; }")
    return label


def create_separator() -> QFrame:
    line = QFrame()
    line.setFixedHeight(1)
    line.setStyleSheet("padding: 0; background: rgba(128, 128, 128, 110);")
    return line


def create_column(*children: AnyWidget, is_top_aligned: bool = False) -> QWidget:
    column = _Box(QVBoxLayout, children)
    if is_top_aligned:
        column.box_layout.addStretch()
    return column


def create_row(*children: AnyWidget, stretched: QWidget | None = None) -> QWidget:
    """Return a row of `children`, of which `stretched` takes any spare width."""
    row = _Box(QHBoxLayout, children)
    if stretched:
        row.box_layout.setStretchFactor(stretched, 1)
    return row


def create_form(*fields: Widget) -> Container[Widget]:
    """Return a column of magicgui `fields` with aligned labels."""
    container = Container(widgets=fields)
    container.margins = (0, 0, 0, 0)
    # magicgui computes the label width before napari's larger font is applied.
    for label in container.native.findChildren(QLabel):
        label.setMinimumWidth(_MIN_FORM_LABEL_WIDTH)
    return container


def get_qt_widget(widget: AnyWidget) -> QWidget:
    qt_widget: QWidget = widget.native if isinstance(widget, Widget) else widget
    return qt_widget


class _Box(QWidget):
    """A row or column of `children` without margins."""

    def __init__(self, layout_class: type[QVBoxLayout] | type[QHBoxLayout], children: Sequence[AnyWidget]) -> None:
        super().__init__()
        # Qt owns only the native widget, so this reference keeps a magicgui wrapper from being garbage collected.
        self._children = children
        self.box_layout = layout = layout_class(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        for child in children:
            layout.addWidget(get_qt_widget(child))


def create_button(text: str, tooltip: str = "", *, is_checkable: bool = False) -> QPushButton:
    """Return a button that does not take keyboard focus when clicked."""
    button = QPushButton(text.replace("&", "&&"))
    button.setToolTip(tooltip)
    button.setCheckable(is_checkable)
    button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    return button


def add_shortcut(widget: QWidget, keys: str, callback: Callable[[], object]) -> QShortcut:
    """Bind the space-separated `keys` window-wide while `widget` is visible. They override napari's bindings."""
    shortcut = QShortcut(widget)
    shortcut.setKeys([QKeySequence(key) for key in keys.split()])
    shortcut.activated.connect(callback)
    return shortcut


def create_pixmap(pixels: Pixels, size: int) -> QPixmap:
    """Convert (height, width, 3) RGB `pixels` to a pixmap whose longer edge is `size` pixels."""
    height, width, _ = pixels.shape
    image = QImage(pixels.tobytes(), width, height, 3 * width, QImage.Format.Format_RGB888).copy()
    return QPixmap.fromImage(image).scaled(
        size, size, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
    )


def create_icon(pixmap: QPixmap) -> QIcon:
    """Return an icon that Qt does not tint when its item is selected."""
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)
    return icon


def create_limit_field(label: str, unset_text: str, *, maximum: int, step: int, tooltip: str) -> FloatSpinBox:
    """Return a field for a whole number that shows `unset_text` for 0, which magicgui's `SpinBox` cannot."""
    field = FloatSpinBox(label=label, value=0, min=0, max=maximum, step=step, tooltip=tooltip)
    field.native.setDecimals(0)
    field.native.setSpecialValueText(unset_text)
    return field


def create_mpp_field(*, label: str, unset_text: str, tooltip: str) -> FloatSpinBox:
    """Return a field for a pixel size in µm, which displays `unset_text` while its value is 0."""
    field = FloatSpinBox(label=label, value=0, min=0, max=MAX_MPP, step=0.05, tooltip=tooltip)
    field.native.setDecimals(4)
    field.native.setSuffix(" µm")
    field.native.setSpecialValueText(unset_text)
    return field


def create_directory_field(label: str, tooltip: str) -> FileEdit:
    field = FileEdit(mode=FileDialogMode.EXISTING_DIRECTORY, label=label, tooltip=tooltip)
    field.choose_btn.text = "Choose…"
    return field


def get_field_path(field: FileEdit) -> Path | None:
    """Return the path in `field`, or None if it is blank."""
    # Windows' "Copy as path" adds quotes.
    text = field.line_edit.value.strip().strip('"')
    return Path(text).expanduser() if text else None


def format_file_filter(title: str, suffixes: Sequence[str]) -> str:
    """Return a file dialog filter for `suffixes`, followed by a filter for all files."""
    return f"{title} ({' '.join('*' + suffix for suffix in suffixes)});;All files (*)"
