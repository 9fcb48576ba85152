"""The format-independent interface to an open slide."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from thyroscope.arrays import Indices, Pixels
from thyroscope.errors import FileError, UnreadablePixelsError, UsageError
from thyroscope.geometry import BLACK, Color
from thyroscope.slides.extended_focus import FusedLevel
from thyroscope.slides.formats.registry import read_contents
from thyroscope.slides.icc import load_profile
from thyroscope.slides.levels import DecodedTiles, Level, add_coarse_levels, create_stored_levels, resize_image
from thyroscope.slides.protocol import Contents
from thyroscope.storage import Fingerprint, PathLike

if TYPE_CHECKING:
    import dask.array as da


@dataclass(frozen=True)
class _SharedState:
    """The state that all regions of an open slide share."""

    path: Path
    contents: Contents
    resources: ExitStack
    stated_mpp: float | None
    convert_to_srgb: bool


class Slide:
    """One scan region of a slide, as returned by `open_slide`. Use it in a `with` block, or call `close`.

    Attributes:
        path: The slide's file or directory.
        format: The format's name, such as "Aperio SVS".
        region: The index of this scan region.
        region_count: The number of scan regions in the slide.
        shape: The (height, width) of level 0, in pixels.
        planes: The number of focal planes.
        fill_color: The RGB color of unscanned areas.
    """

    def __init__(self, state: _SharedState, region: int) -> None:
        self._state = state
        self.path = state.path
        self.format = state.contents.format
        self.region = region
        self.stored_region = state.contents.regions[region]
        self.stated_mpp = state.stated_mpp
        """The user's override of the file's pixel size, in µm, or None. It applies to every region."""
        self.mpp = self.stated_mpp or self.stored_region.mpp
        """µm per level-0 pixel, or None if unknown."""
        self.shape = self.stored_region.planes[0][0].shape
        self.planes = len(self.stored_region.planes)
        self.region_count = len(state.contents.regions)
        self.fill_color = BLACK if self.stored_region.is_fluorescence else self.stored_region.fill_color
        self.color_profile = load_profile(
            None if self.stored_region.is_fluorescence else self.stored_region.icc_profile
        )
        converter = self.color_profile.converter if state.convert_to_srgb else None
        self.stored_levels = create_stored_levels(self.path, self.stored_region, converter)
        """The levels that the file stores, indexed by `[plane][level]`."""
        self._levels = [add_coarse_levels(self.path, levels, self.fill_color) for levels in self.stored_levels]

    def get_region(self, region: int) -> Slide:
        """Return the scan region with index `region`. All regions share file handles, so closing one closes all."""
        return self if region == self.region else Slide(self._state, region)

    def select_color_space(self, convert_to_srgb: bool) -> Slide:
        """Return this region of the same open slide, with or without ICC conversion. Closing one closes both."""
        has_profile = any(region.icc_profile for region in self._state.contents.regions)
        return self._alternate_color_space if has_profile and convert_to_srgb != self._state.convert_to_srgb else self

    @cached_property
    def _alternate_color_space(self) -> Slide:
        return Slide(replace(self._state, convert_to_srgb=not self._state.convert_to_srgb), self.region)

    def each_region(self) -> Iterator[Slide]:
        """Iterate over all scan regions in file order. Each has a tile cache, which is freed with it."""
        return map(self.get_region, range(self.region_count))

    @cached_property
    def levels(self) -> list[da.Array]:
        """Lazy (height, width, 3) arrays of plane 0, finest first. Coarse ones are added if the file lacks them."""
        from thyroscope.slides.lazy import create_lazy_array  # dask and zarr are slow to import

        return [create_lazy_array(level, self.fill_color) for level in self._levels[0]]

    def read(
        self, y: int, x: int, height: int, width: int, level: int = 0, plane: int = 0, fill: Color | None = None
    ) -> Pixels:
        """Read a rectangle of pixels.

        Args:
            y: The top edge, in level-0 pixels.
            x: The left edge, in level-0 pixels.
            height: The number of rows, in pixels of `level`.
            width: The number of columns, in pixels of `level`.
            level: The pyramid level. 0 is the full resolution.
            plane: The index of the focal plane.
            fill: The RGB color of unscanned and out-of-bounds pixels. Default: `fill_color`.

        Returns:
            A (height, width, 3) uint8 RGB array.

        Raises:
            ThyroscopeError: If an argument is out of range, or a tile cannot be decoded.
        """
        self._check_rectangle(height, width, level, plane)
        selected_level = self._levels[plane][level]
        return selected_level.read(*self._scale_to_level(selected_level, y, x), height, width, fill or self.fill_color)

    def read_extended_focus(self, y: int, x: int, height: int, width: int, level: int = 0) -> Pixels:
        """Read a rectangle as `read` does, with each pixel taken from the focal plane on which it is sharpest."""
        self._check_rectangle(height, width, level, 0)
        fused = FusedLevel([levels[level] for levels in self._levels if level < len(levels)])
        return fused.read(*self._scale_to_level(fused, y, x), height, width, self.fill_color)

    def _check_rectangle(self, height: int, width: int, level: int, plane: int) -> None:
        if not (0 <= plane < self.planes and 0 <= level < len(self._levels[plane])):
            last_level = len(self._levels[0]) - 1
            raise UsageError(f"{self.path} has levels 0 to {last_level}, and planes 0 to {self.planes - 1}.")
        if height < 1 or width < 1:
            raise UsageError(f"Cannot read {height} × {width} pixels: height and width must be at least 1.")

    def read_square(self, plane: int, y: int, x: int, size: int, resampled_size: int, fill: Color) -> Pixels:
        """Return a square of `size` level-0 pixels at `y`, `x`, resized to (resampled_size, resampled_size, 3)."""
        return self.read_resampled(plane, y, x, (size, size), (resampled_size, resampled_size), fill)

    def read_resampled(
        self, plane: int, y: int, x: int, shape: tuple[int, int], resampled_shape: tuple[int, int], fill: Color
    ) -> Pixels:
        """Return a rectangle of `shape` level-0 pixels at `y`, `x`, resized to (*resampled_shape, 3).

        It is read from the coarsest stored level of `plane` that needs no upsampling. Unscanned pixels are `fill`.
        """
        pixels = np.empty((*resampled_shape, 3), np.uint8)
        for error in self.read_batch([pixels], plane, np.array([(y, x)]), shape, fill, {}).values():
            raise error
        return pixels

    def read_batch(
        self,
        outputs: Sequence[Pixels],
        plane: int,
        origins: Indices,
        shape: tuple[int, int],
        fill: Color,
        decoded_tiles: DecodedTiles,
    ) -> dict[int, UnreadablePixelsError]:
        """Write `read_resampled` of each of the (N, 2) y, x `origins` into one or more equally shaped `outputs`.

        Calls that pass the same `decoded_tiles` share tiles, so their `outputs` must not change in between.

        Returns:
            The error of each unreadable rectangle by its index. Its output is undefined.
        """
        output_shape = outputs[0].shape[:2]
        level, *coarser_levels = self.stored_levels[plane]
        for coarser in coarser_levels:
            height, width = self._scale_to_level(coarser, *shape)
            if min(height / output_shape[0], width / output_shape[1]) >= 0.99:
                level = coarser
        level_shape = self._scale_to_level(level, *shape)
        level_origins = np.rint(origins * level.shape / self.shape).astype(np.int64)
        is_done, scratch = np.zeros(len(outputs), bool), None
        if level_shape == output_shape:
            is_done = level.decode_whole_tiles(outputs, level_origins, decoded_tiles)
        else:
            scratch = np.empty((*level_shape, 3), np.uint8)
        errors = {}
        for index, (top, left) in zip(np.flatnonzero(~is_done).tolist(), level_origins[~is_done].tolist(), strict=True):
            try:
                level.read_into(outputs[index] if scratch is None else scratch, top, left, fill, decoded_tiles)
            except UnreadablePixelsError as error:
                errors[index] = error
            else:
                if scratch is not None:
                    resize_image(scratch, output_shape[0], output_shape[1], outputs[index])
        return errors

    def list_files(self) -> list[Path]:
        """Return every file that the slide consists of."""
        return list(self._state.contents.list_files())

    def compute_fingerprint(self) -> Fingerprint:
        """Return the fingerprint of all the slide's files."""
        return Fingerprint.from_files(*self.list_files())

    def describe(self) -> dict[str, Any]:
        """Return the format, shapes, pixel sizes and levels as a JSON-serializable dict.

        Descriptions, region names and label images are omitted, because they can identify a patient.
        """

        def describe_region(slide: Slide) -> dict[str, Any]:
            levels = [
                {"height": height, "width": width, "downsample": slide.shape[1] / width}
                for height, width in (level.shape for level in slide.stored_levels[0])
            ]
            height, width = slide.shape
            geometry = {"height": height, "width": width, "mpp": slide.mpp, "planes": slide.planes, "levels": levels}
            return geometry | {"icc_profile": slide.color_profile.status}

        return {
            "format": self.format,
            **describe_region(self),
            "regions": [describe_region(region) for region in self.each_region()],
        }

    def _scale_to_level(self, level: Level, y: int, x: int) -> tuple[int, int]:
        """Convert `y` and `x` from level-0 pixels to the pixels of `level`."""
        return round(y * level.shape[0] / self.shape[0]), round(x * level.shape[1] / self.shape[1])

    def close(self) -> None:
        """Close the slide's files, for all of its regions."""
        self._state.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_slide(path: PathLike, mpp: float | None = None, region: int = 0, *, convert_to_srgb: bool = True) -> Slide:
    """Open one scan region of a slide.

    Args:
        path: The slide's file, or its directory for DICOM and OME-Zarr.
        mpp: The pixel size in µm. Overrides the value that the file records.
        region: The zero-based index of the scan region.
        convert_to_srgb: Whether to convert pixels from the file's ICC profile. An invalid profile is logged as a
            warning and ignored.

    Returns:
        The open region. Use it in a `with` block, or call its `close` method.

    Raises:
        ThyroscopeError: If the file is missing, damaged or unsupported, or `mpp` or `region` is invalid.
    """
    check_pixel_size(mpp)
    with ExitStack() as resources:
        contents = read_contents(Path(path), resources)
        if not 0 <= region < len(contents.regions):
            raise FileError(
                f"{path} has no region {region}: its region count is {len(contents.regions)}, and indices start at 0."
            )
        if convert_to_srgb and any(load_profile(scan.icc_profile).status == "invalid" for scan in contents.regions):
            logging.getLogger("thyroscope").warning(
                "%s has an ICC profile that is invalid or not RGB. Its colors are not converted.", path
            )
        state = _SharedState(
            path=Path(path),
            contents=contents,
            resources=resources.pop_all(),
            stated_mpp=mpp,
            convert_to_srgb=convert_to_srgb,
        )
        return Slide(state, region)


def check_pixel_size(mpp: float | None) -> None:
    """Raise `UsageError` unless `mpp` is None or a positive, finite number."""
    if mpp is not None and not 0 < mpp < math.inf:
        raise UsageError(f"The pixel size cannot be {mpp}: it must be a positive number of µm, such as 0.25.")
