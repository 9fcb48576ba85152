"""The smear renderer. It has exact labels, and supplies the detector's training tiles, the demo and the tests.

Draw on a `Canvas` (`canvas.py`) with the functions of `groups.py`, `single_cells.py`, `blood.py` and `acellular.py`.
Then convert it to pixels with a `Stain` (`stains.py`) and `optics.py`. `tiles.py` does all of this at random,
and `smears.py` from a layout of classes.
Lengths are in pixels of 0.5 µm unless a name says otherwise.
"""
