"""Split a slide into batches of bags, and read their patches. It is the first stage of `inference/pipeline.py`."""

import math
import random
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, groupby
from operator import itemgetter

import numpy as np

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.geometry import ViewCenterCallback
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.preprocessing.background import estimate_background_color
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.prefilter import Prefilter
from thyroscope.slides.levels import DecodedTiles, fill_image
from thyroscope.slides.slide import Slide

_PREFILTER_VALIDATION_BAG_COUNT = 32
_MAX_CANDIDATE_FRACTION = 0.9
# A batch of empty bags also ends, so that progress is reported and cancellation is noticed.
_MAX_BAGS_PER_BATCH = 256

type BagOrigin = tuple[int, int, int]
"""A bag's region, y and x."""


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """B bags of one scan `region`, and their N patches in bag order."""

    region: Slide
    bag_origins: Indices
    """(B, 3) region, y and x."""
    bag_indices: Indices
    """(N,) the bag of each patch."""
    locations: Indices
    """(N, 5) `LOCATION_COLUMNS` of each patch, on plane 0."""
    candidate_rows: Indices
    """The patches that may be stained. The others are not read."""


class SlideTiler:
    """Splits every region of `slide` into bags according to `tiling`. Its length is the total number of bags."""

    def __init__(self, slide: Slide, tiling: TilingConfig, allow_coarse: bool = False) -> None:
        slide = slide.select_color_space(tiling.convert_to_srgb)
        self.tiling = tiling
        self.grids = tuple(tiling.create_grid(region, allow_coarse) for region in slide.each_region())
        self.mpps = [region.mpp for region in slide.each_region()]
        self.max_plane_count = max(region.planes for region in slide.each_region())
        self.background_color = estimate_background_color(slide)
        self._slide = slide
        self._prefilters, fractions = zip(*map(self._create_validated_prefilter, slide.each_region()), strict=True)
        self.candidate_count = float(np.dot(fractions, [math.prod(grid.shape) for grid in self.grids]))
        """An estimate of the number of patches that may be stained."""

    def __len__(self) -> int:
        return sum(grid.bag_count for grid in self.grids)

    def iterate_origins(
        self, get_view_center: ViewCenterCallback | None = None, done_origins: Container[BagOrigin] = ()
    ) -> Iterable[BagOrigin]:
        """Return the origin of every bag that is not in `done_origins`.

        With `get_view_center`, the bags nearest to its current point come first. Default: row-major order.
        """
        origins = [origin for origin in self._list_bag_origins() if origin not in done_origins]
        return self._iterate_nearest_first(origins, get_view_center) if get_view_center else origins

    def list_shuffled_origins(
        self, has_priority: Callable[[int, int, int, int], bool] | None = None, done_origins: Container[BagOrigin] = ()
    ) -> list[BagOrigin]:
        """Return the origin of every bag that is not in `done_origins`, in a fixed pseudorandom order.

        `has_priority` takes the region, y, x and size of a bag. Bags for which it returns True come first.
        """
        origins = self._list_bag_origins()
        random.Random(0).shuffle(origins)
        if has_priority:
            origins.sort(
                key=lambda origin: not has_priority(origin[0], origin[1], origin[2], self.grids[origin[0]].bag_size)
            )
        return [origin for origin in origins if origin not in done_origins]

    def plan_batches(self, origins: Iterable[BagOrigin], batch_size: int) -> Generator[BatchPlan, None, None]:
        """Group consecutive bags at `origins`, including empty ones, until they have `batch_size` candidates."""
        # Each region has a separate tile cache, so only the current region is retained.
        get_region = lru_cache(1)(self._slide.get_region)
        chunk_size = max(1, batch_size // self.tiling.bag_side**2)
        chunks = (
            (get_region(index), chunk)
            for index, region_origins in groupby(origins, itemgetter(0))
            for chunk in batched(region_origins, chunk_size)
        )
        with closing(map_prefetched(lambda item: self._prefilter_bags(*item), chunks, get_reader_count())) as outputs:
            bags = (bag for chunk in outputs for bag in chunk)
            for region, region_bags in groupby(bags, itemgetter(0)):
                pending: list[tuple[BagOrigin, Mask]] = []
                candidate_count = 0
                for _, origin, is_candidate in region_bags:
                    pending.append((origin, is_candidate))
                    candidate_count += int(np.count_nonzero(is_candidate))
                    if candidate_count >= batch_size or len(pending) == _MAX_BAGS_PER_BATCH:
                        yield self._create_plan(region, pending)
                        pending, candidate_count = [], 0
                if pending:
                    yield self._create_plan(region, pending)

    def read_patches(self, output: Pixels, region: Slide, origins: Indices, decoded_tiles: DecodedTiles) -> Mask:
        """Read every focal plane of the patches at N y, x `origins` into the (N, planes, size, size, 3) `output`.

        Returns:
            An (N,) mask of the unreadable patches, which are filled with the background color.
        """
        size, fill = self.grids[region.region].size, self.background_color
        is_unreadable = np.zeros(len(origins), bool)
        for plane in range(region.planes):
            errors = region.read_batch(list(output[:, plane]), plane, origins, (size, size), fill, decoded_tiles)
            for index in errors:
                is_unreadable[index] = True
                fill_image(output[index, plane], fill)
        return is_unreadable

    def _list_bag_origins(self) -> list[BagOrigin]:
        return [(region, y, x) for region, grid in enumerate(self.grids) for y, x in grid.list_bag_origins()]

    def _prefilter_bags(self, region: Slide, origins: Iterable[BagOrigin]) -> list[tuple[Slide, BagOrigin, Mask]]:
        """Return each bag with a (rows, columns) mask of its patches that may be stained."""
        grid, prefilter = self.grids[region.region], self._prefilters[region.region]
        return [
            (
                region,
                (index, y, x),
                prefilter.flag_candidates(region, y, x) if prefilter else np.ones(grid.get_bag_shape(y, x), bool),
            )
            for index, y, x in origins
        ]

    def _create_plan(self, region: Slide, bags: list[tuple[BagOrigin, Mask]]) -> BatchPlan:
        size, bag_origins = self.grids[region.region].size, np.array([origin for origin, _ in bags])
        shapes = np.array([mask.shape for _, mask in bags])
        counts = shapes.prod(axis=1)
        bag_indices = np.arange(len(bags)).repeat(counts)
        positions = np.divmod(np.arange(counts.sum()) - (counts.cumsum() - counts)[bag_indices], shapes[bag_indices, 1])
        locations = np.tile(np.array([region.region, 0, 0, 0, size]), (len(bag_indices), 1))
        locations[:, 2:4] = bag_origins[bag_indices, 1:] + size * np.column_stack(positions)
        return BatchPlan(
            region=region,
            bag_origins=bag_origins,
            bag_indices=bag_indices,
            locations=locations,
            candidate_rows=np.flatnonzero(np.concatenate([mask for _, mask in bags], axis=None)),
        )

    def _create_validated_prefilter(self, region: Slide) -> tuple[Prefilter | None, float]:
        """Return a prefilter for `region` and the fraction of patches that it passes, from a sample of bags.

        There is none if it would skip a stained or unreadable patch of the sample, or too few to repay its own time.
        """
        grid = self.grids[region.region]
        if not (prefilter := Prefilter.create(region, grid, self.tiling, self.background_color)):
            return None, 1
        sample_size, fractions = min(_PREFILTER_VALIDATION_BAG_COUNT, grid.bag_count), []
        for top, left in random.Random(0).sample(grid.list_bag_origins(), sample_size):
            is_candidate = prefilter.flag_candidates(region, top, left)
            fractions.append(is_candidate.mean())
            # Read only the first skipped patch of the bag.
            skipped_origins = np.argwhere(~is_candidate)[:1] * grid.size + (top, left)
            if not all(self._is_background(region, y, x) for y, x in skipped_origins.tolist()):
                return None, 1
        fraction = float(np.mean(fractions))
        return (prefilter, fraction) if fraction < _MAX_CANDIDATE_FRACTION else (None, 1)

    def _is_background(self, region: Slide, y: int, x: int) -> bool:
        """Return whether the patch at `y`, `x` is readable, and is blank or fails the threshold on every plane."""
        threshold, size = self.tiling.threshold, self.tiling.patch_size
        stack = np.empty((1, region.planes, size, size, 3), np.uint8)
        if self.read_patches(stack, region, np.array([(y, x)]), {}).any():
            return False
        masks = (threshold.flag_stained_pixels(plane, self.background_color) for plane in stack[0] if plane.any())
        return all(mask.mean() < threshold.min_stained for mask in masks)

    def _iterate_nearest_first(
        self, bag_origins: list[BagOrigin], get_view_center: ViewCenterCallback
    ) -> Iterator[BagOrigin]:
        """Yield `bag_origins` by distance from the view center, re-sorting the remainder whenever it moves."""
        origins = np.array(bag_origins)
        sorted_center = None
        half_sizes = np.array([grid.bag_size / 2 for grid in self.grids])
        while len(origins):
            if (center := get_view_center()) and center != sorted_center:
                regions, y, x = origins.T
                distances = np.hypot(y + half_sizes[regions] - center.y, x + half_sizes[regions] - center.x)
                origins = origins[np.lexsort((distances, regions, regions != center.region))]
                sorted_center = center
            region, top, left = origins[0].tolist()
            origins = origins[1:]
            yield region, top, left
