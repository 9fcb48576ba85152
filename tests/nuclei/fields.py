"""A rendered field for the tests of fine-tuning the cell detector."""

from functools import cache

import numpy as np

from tests.nuclei.scenes import add_blood, capture_canvas, create_canvas
from thyroscope.synthetic.groups import BENIGN_SHEET, draw_group


@cache
def render_field():
    """Return the pixels of a 256 × 384 image at 0.5 µm, and its canvas. A group is centered on y 128, x 96 in blood."""
    canvas = create_canvas(256, 384)
    draw_group(canvas, np.array([128.0, 96.0]), 64, BENIGN_SHEET)
    add_blood(canvas)
    return capture_canvas(canvas), canvas
