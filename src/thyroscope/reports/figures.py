"""Scale bars and SVG output for matplotlib figures."""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from thyroscope.reading.frames import select_scale_bar


def render_svg(figure: Figure) -> bytes:
    """Return `figure` with its text as editable text. The same figure gives the same bytes."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "thyroscope"}):
        figure.savefig(buffer, format="svg", dpi=130, metadata={"Date": None})
    return buffer.getvalue()


def add_scale_bar(axes: Axes, width_um: float | None) -> None:
    """Draw a scale bar on `axes`, which are `width_um` wide, unless that is unknown."""
    if width_um:
        bar = select_scale_bar(width_um)
        options = {"size_vertical": 0.012, "pad": 0.2, "sep": 2, "label_top": True, "fontproperties": {"size": 7}}
        axes.add_artist(AnchoredSizeBar(axes.transAxes, bar.fraction, bar.text, "lower left", **options))
