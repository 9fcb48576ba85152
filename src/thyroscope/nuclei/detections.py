"""The interface of the cell detector, which `inference/detector.py` implements with torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from thyroscope.arrays import Floats, Indices, Pixels


@dataclass(frozen=True, kw_only=True)
class Detections:
    """The detector's output for B images at about `DETECTOR_MPP`. Lengths are in their pixels."""

    image_indices: Indices
    """(N,) the image of each nucleus."""
    centers: Floats
    """(N, 2) y, x."""
    radii: Floats
    """(N, RAY_COUNT)."""
    scores: Floats
    """(N,), from 0 to 1."""
    doubtful_indices: Indices
    """(M,) the image of each of `doubtful_points`."""
    doubtful_points: Floats
    """(M, 2) y, x of the peaks of the center map that are too low to be nuclei, but too high to be disregarded."""
    maps: Floats
    """(B, len(Channel), H / AREA_STRIDE, W / AREA_STRIDE) probabilities."""


class Detector(Protocol):
    fingerprint: str
    pads_inputs: bool
    """Whether images should be padded to a few shapes, as each new shape has a setup cost."""
    max_batch_pixels: int
    """The number of pixels that a batch of several images should not exceed."""

    def allocate_pixels(self, shape: Sequence[int]) -> Pixels:
        """Return an uninitialized array that is quick to copy to the detector's device."""

    def detect(self, pixels: Pixels) -> Detections:
        """Analyze (B, H, W, 3) `pixels`, with H and W multiples of `SIZE_MULTIPLE`. It is thread-safe."""
