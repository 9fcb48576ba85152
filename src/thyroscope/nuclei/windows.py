"""The detector's inputs: rectangles of patches, with a margin so that a nucleus on an edge is seen whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from thyroscope.arrays import Floats, Indices, Pixels
from thyroscope.geometry import Color
from thyroscope.nuclei.channels import SIZE_MULTIPLE
from thyroscope.nuclei.detections import Detector
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.slides.levels import DecodedTiles, fill_image, resize_image
from thyroscope.slides.slide import Slide

# In detector pixels.
_MARGIN = 32
_MAX_CORE_SIZE = 1100
_ROUNDING = 0.05
# The detector tolerates this relative error of scale, and resampling by an integer factor is many times faster.
_SCALE_TOLERANCE = 0.03


@dataclass(frozen=True, kw_only=True)
class Windows:
    """W rectangles of one scan region, each on one focal plane, which cover P patches. Pairs are y, x."""

    patch_size: int
    """In level-0 pixels."""
    planes: Indices
    """(W,)."""
    origins: Indices
    """(W, 2) in level-0 pixels."""
    scales: Floats
    """(W, 2) level-0 pixels per detector pixel."""
    shapes: Indices
    """(W, 2) in detector pixels."""
    patch_rows: Indices
    """(P,) the rows of the patches in the caller's table, ordered by window."""
    patch_windows: Indices
    """(P,) the window of each."""
    patch_bounds: Floats
    """(P, 2, 2) their top left and bottom right corners in detector pixels, clipped to the slide."""

    @classmethod
    def from_patches(cls, region: Slide, locations: Indices, rows: Indices, window_ids: Indices) -> Self:
        """Return the smallest window around the `rows` of the (N, 5) `locations` that share each of `window_ids`."""
        order = window_ids.argsort(kind="stable")
        rows, is_first = rows[order], np.diff(window_ids[order], prepend=-1) > 0
        firsts, patch_windows = np.flatnonzero(is_first), is_first.cumsum() - 1
        starts = locations[rows, 2:4]
        stops = np.minimum(starts + locations[rows, 4:], region.shape)
        scale = compute_detector_scale(region)
        core_origins = np.minimum.reduceat(starts, firsts)
        origins = core_origins - round(_MARGIN * scale)
        shapes = _add_margins(np.maximum.reduceat(stops, firsts) - core_origins, scale)
        scales = np.round(shapes * scale) / shapes
        return cls(
            patch_size=int(locations[0, 4]),
            planes=locations[rows[firsts], 1],
            origins=origins,
            scales=scales,
            shapes=shapes,
            patch_rows=rows,
            patch_windows=patch_windows,
            patch_bounds=(np.stack([starts, stops], 1) - origins[patch_windows, None]) / scales[patch_windows, None],
        )

    def __len__(self) -> int:
        return len(self.planes)

    def select(self, indices: Indices) -> Self:
        """Return the windows at the increasing `indices`."""
        is_selected = np.isin(self.patch_windows, indices, kind="table")
        return replace(
            self,
            **{name: getattr(self, name)[indices] for name in ("planes", "origins", "scales", "shapes")},
            patch_rows=self.patch_rows[is_selected],
            patch_windows=indices.searchsorted(self.patch_windows[is_selected]),
            patch_bounds=self.patch_bounds[is_selected],
        )

    def read_pixels(
        self, output: Pixels, region: Slide, fill: Color, patches: Sequence[Pixels], decoded_tiles: DecodedTiles
    ) -> None:
        """Write each window to the top left of its image in `output`, mirrored at the slide's edges.

        If any pixel of a window is unreadable, it is drawn from `patches`, which `patch_rows` indexes.
        """
        level_0_shapes = np.round(self.shapes * self.scales).astype(int).tolist()
        inner_starts = np.ceil(-self.origins / self.scales - _ROUNDING).clip(0).astype(int).tolist()
        inner_stops = np.minimum((region.shape - self.origins) / self.scales + _ROUNDING, self.shapes).astype(int)
        for index, (height, width) in enumerate(self.shapes.tolist()):
            if (height, width) != output.shape[1:3]:
                # To the network, white is the same as the zero padding beyond an image.
                output[index] = 255
            pixels, plane = output[index, :height, :width], int(self.planes[index])
            if region.read_batch(
                [pixels], plane, self.origins[index, None], level_0_shapes[index], fill, decoded_tiles
            ):
                self._draw_patches(pixels, index, patches, fill)
            # Next to bare background, a clump of red cells resembles a cell group.
            (top, left), (bottom, right) = inner_starts[index], inner_stops[index].tolist()
            borders = top, height - bottom, left, width - right
            if any(borders) and bottom > top and right > left:
                pixels[:] = cv2.copyMakeBorder(pixels[top:bottom, left:right].copy(), *borders, cv2.BORDER_REFLECT)

    def _draw_patches(self, pixels: Pixels, index: int, patches: Sequence[Pixels], fill: Color) -> None:
        fill_image(pixels, fill)
        size = math.ceil(self.patch_size / self.scales[index].min())
        is_member = self.patch_windows == index
        for row, (top, left) in zip(
            self.patch_rows[is_member], self.patch_bounds[is_member, 0].astype(int), strict=True
        ):
            target = pixels[top : top + size, left : left + size]
            target[:] = resize_image(patches[row], size, size)[: len(target), : target.shape[1]]


def compute_detector_scale(region: Slide) -> float:
    """Return the number of level-0 pixels of `region` that one detector pixel spans."""
    assert region.mpp
    scale = DETECTOR_MPP / region.mpp
    return round(scale) if abs(round(scale) / scale - 1) <= _SCALE_TOLERANCE else scale


def plan_window_batches(
    region: Slide, locations: Indices, rows: Indices, bag_side: int, detector: Detector
) -> Iterator[tuple[Windows, Pixels]]:
    """Yield windows that cover each of the `rows` of the (N, 5) `locations` once, with an empty image for each.

    A window depends only on the patches of its own bag, so that no result depends on how bags are batched.
    """
    scale, patch_size = compute_detector_scale(region), int(locations[0, 4])
    block_side = min(bag_side, max(1, int(_MAX_CORE_SIZE * scale / patch_size)))
    bags, offsets = np.divmod(locations[rows, 2:4] // patch_size, bag_side)
    keys = np.column_stack([locations[rows, 1], bags * bag_side + offsets // block_side])
    block_ids = np.unique(np.ravel_multi_index(keys.T, keys.max(axis=0) + 1), return_inverse=True)[1]
    windows = Windows.from_patches(region, locations, rows, block_ids)
    patch_counts = np.bincount(block_ids)
    is_sparse = (patch_counts > 1) & (
        windows.shapes.prod(axis=1) > patch_counts * (patch_size / scale + 2 * _MARGIN) ** 2
    )
    if is_sparse.any():
        window_ids = np.where(is_sparse[block_ids], len(windows) + np.arange(len(rows)), block_ids)
        windows = Windows.from_patches(region, locations, rows, window_ids)
    shapes = windows.shapes
    if detector.pads_inputs:
        patch_window_size, block_window_size = _add_margins(patch_size * np.array([1, block_side]), scale)
        sizes = np.where(shapes.max(axis=1) <= patch_window_size, patch_window_size, block_window_size)
        shapes = np.column_stack([sizes, sizes])
    for shape in dict.fromkeys(map(tuple, shapes.tolist())):
        indices, max_count = (
            np.flatnonzero((shapes == shape).all(axis=1)),
            detector.max_batch_pixels // math.prod(shape),
        )
        for batch in np.array_split(indices, math.ceil(len(indices) / max(max_count, 1))):
            yield windows.select(batch), detector.allocate_pixels((len(batch), *shape, 3))


def _add_margins(core_sizes: Indices, scale: float) -> Indices:
    """Return the sizes in detector pixels of the windows around `core_sizes` level-0 pixels."""
    sizes = (core_sizes + round(_MARGIN * scale)) / scale + _MARGIN - 2
    return np.asarray(np.ceil(sizes / SIZE_MULTIPLE) * SIZE_MULTIPLE, np.int64)
