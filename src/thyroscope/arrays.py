"""NumPy array type aliases."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type Pixels = NDArray[np.uint8]
"""An 8-bit image: (height, width, 3) RGB unless stated otherwise."""
