"""The batched pipeline of `predict`, `tile`, `detect` and the preview, on any device.

Each worker thread takes a batch of bags through every step: it decodes the patches into one buffer, copies that to the
device, selects focal planes, applies the threshold, screens for blood, detects cells, and calls the caller's function.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

import imagecodecs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.backends.batch_kernel import BatchKernel
from thyroscope.backends.device import select_device
from thyroscope.backends.image_ops import adapt_image_function
from thyroscope.backends.profile import select_profile
from thyroscope.backends.transfer import allocate_buffer, download_tensors, stack_on_device, upload_array
from thyroscope.backends.workers import map_on_device
from thyroscope.host_memory import release_free_memory
from thyroscope.image_ops import Array, ImageOps
from thyroscope.inference.detector import CellDetector
from thyroscope.nuclei.analysis import MAX_DETECTION_MPP, CellAnalyzer
from thyroscope.nuclei.assembly import assemble_cells
from thyroscope.nuclei.blood import flag_screened_blood, get_screening_size
from thyroscope.nuclei.cells import Cells
from thyroscope.nuclei.records import CellRecords, create_totals
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.preprocessing.batches import BagBatch
from thyroscope.preprocessing.threshold import StainLevels, flag_stained_pixels
from thyroscope.preprocessing.tiler import BagOrigin, BatchPlan, SlideTiler
from thyroscope.progress import IntervalTimer, run_job
from thyroscope.qc.focus import flag_blank_planes, measure_sharpness
from thyroscope.qc.ink import flag_ink
from thyroscope.recipes import DEFAULT_RECIPE
from thyroscope.slides.levels import DecodedTiles

_SAMPLE_BAG_COUNT = 16
_MAX_SEARCHED_BAGS = 1024
_RELEASE_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class DeviceBatch(BagBatch):
    get_tensor: Callable[[], Tensor]
    """Returns `pixels` as one tensor on the device. Call it on the worker thread."""


@dataclass(frozen=True, kw_only=True)
class _Patches:
    """The C candidates of a batch, each on its sharpest plane."""

    pixels: Sequence[Pixels]
    tensor: Tensor
    """`pixels` on the device."""
    planes: Indices
    stained: NDArray[np.float64]
    is_ink: Mask
    is_unreadable: Mask
    decoded_tiles: DecodedTiles


class PatchPipeline:
    """Implements `preprocessing.batches.Pipeline` on `device`.

    With a `detector`, it also finds cells, and drops patches of blood alone if the tiling says so. The detector is not
    used on a slide whose pixel size is unknown or above `MAX_DETECTION_MPP`.
    """

    def __init__(self, device: torch.device, detector: CellDetector | None = None) -> None:
        self.profile = select_profile(device)
        self._device = device
        self._detector = detector
        self._release_timer = IntervalTimer(_RELEASE_INTERVAL_SECONDS)
        self._sharpness_kernel = BatchKernel(adapt_image_function(_measure_sharpness, self.profile), self.profile)
        self._stain_kernel = BatchKernel(adapt_image_function(_measure_stain, self.profile), self.profile)

    def map_batches[Output](
        self, function: Callable[[DeviceBatch], Output], tiler: SlideTiler, origins: Iterable[BagOrigin]
    ) -> Generator[Output, None, None]:
        with (
            closing(tiler.plan_batches(origins, self._get_batch_size(tiler))) as plans,
            closing(self._map(lambda plan: function(self._analyze_batch(tiler, plan)), plans)) as outputs,
        ):
            for output in outputs:
                if self._device.type == "cpu" and self._release_timer.is_due():
                    release_free_memory()
                yield output

    def assemble_cells(self, tiler: SlideTiler, records: CellRecords) -> Cells | None:
        if not (detector := self._get_detector(tiler)):
            return None
        return assemble_cells(records, [mpp for mpp in tiler.mpps if mpp], detector.fingerprint)

    def sample_patches(self, tiler: SlideTiler) -> list[Pixels]:
        """Return two stained patches from each of a fixed sample of bags, or [] if too few searched bags have any.

        Only the screener excludes blood from the sample, because detection would take longer than classifying it.
        """

        def sample_bags(plan: BatchPlan) -> list[list[Pixels]]:
            batch = self._analyze_batch(tiler, plan, detects_cells=False)
            counts = batch.count_per_bag(batch.kept)
            bounds = zip((counts.cumsum() - counts)[counts > 0], counts.cumsum()[counts > 0] - 1, strict=True)
            return [[batch.pixels[row].copy() for row in rows] for rows in bounds]

        origins = tiler.list_shuffled_origins()[:_MAX_SEARCHED_BAGS]
        with closing(tiler.plan_batches(origins, 1)) as plans, closing(self._map(sample_bags, plans, 2)) as samples:
            pairs = list(islice((pair for sample in samples for pair in sample), _SAMPLE_BAG_COUNT))
        return [patch for pair in pairs for patch in pair] if len(pairs) == _SAMPLE_BAG_COUNT else []

    def compile_kernels(self, tiler: SlideTiler, patches: Sequence[Pixels], encoder: BatchKernel) -> None:
        """Compile the threshold and `encoder`, checking them on a sample of the slide's `patches`."""

        def compile_all(_: object) -> None:
            tensor = stack_on_device(patches, self._device)
            self._stain_kernel.compile(tensor, self._get_stain_levels(tiler))
            encoder.compile(tensor)

        list(self._map(compile_all, [None], 1))

    def _map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item], worker_count: int | None = None
    ) -> Generator[Output, None, None]:
        return map_on_device(function, items, self._device, worker_count or self.profile.worker_count)

    def _get_batch_size(self, tiler: SlideTiler) -> int:
        return self.profile.count_patches_per_batch(tiler.max_plane_count * tiler.tiling.patch_size**2)

    def _get_detector(self, tiler: SlideTiler) -> CellDetector | None:
        return self._detector if all(mpp and mpp <= MAX_DETECTION_MPP for mpp in tiler.mpps) else None

    def _get_stain_levels(self, tiler: SlideTiler) -> Sequence[float] | Tensor:
        """Return the slide's `StainLevels`. On an accelerator they are a tensor, so that one compilation serves all."""
        levels = tiler.tiling.threshold.compute_levels(tiler.background_color)
        return upload_array(np.array(levels, np.float32), self._device) if self.profile.is_accelerator else levels

    def _analyze_batch(self, tiler: SlideTiler, plan: BatchPlan, detects_cells: bool = True) -> DeviceBatch:
        tiling, rows = tiler.tiling, plan.candidate_rows

        def expand[Scalar: np.generic](values: NDArray[Scalar]) -> NDArray[Scalar]:
            """Return the candidates' `values` for all patches, with zeros for the others."""
            expanded = np.zeros(len(plan.locations), values.dtype)
            expanded[rows] = values
            return expanded

        patches = self._read_candidates(tiler, plan)
        locations, stained = plan.locations.copy(), expand(patches.stained)
        locations[rows, 1] = patches.planes
        is_kept = tiling.threshold.flag_kept_patches(stained, plan.bag_indices, tiling.bag_side)[rows]
        is_kept &= ~patches.is_unreadable
        # A stricter threshold than the default selects patches to classify, and must not hide cells.
        is_stained = is_kept | (patches.stained >= DEFAULT_RECIPE.min_stained)
        cells, is_blood = CellRecords(), np.zeros(len(rows), bool)
        if (detector := self._get_detector(tiler)) and is_stained.any():
            analyzer = CellAnalyzer(detector, plan.region, tiler.background_color, tiling.bag_side)
            cells, is_blood = self._screen_blood(detector, plan, patches, is_stained & ~patches.is_ink)
            if detects_cells and len(pending := np.flatnonzero(is_stained & ~is_blood)):
                detected, is_detected_blood = analyzer.analyze_patches(
                    locations[rows], pending, patches.pixels, patches.is_ink, patches.decoded_tiles
                )
                cells, is_blood = CellRecords.concatenate([cells, detected]), is_blood | is_detected_blood
        is_dropped = is_blood & is_kept & bool(tiling.drops_blood)
        kept_rows = np.flatnonzero(is_kept & ~is_dropped)
        batch = DeviceBatch(
            bag_origins=plan.bag_origins,
            bag_indices=plan.bag_indices,
            locations=locations,
            stained=stained,
            kept=expand(is_kept & ~is_dropped),
            blood=expand(is_dropped),
            unreadable=expand(patches.is_unreadable),
            pixels=[patches.pixels[row] for row in kept_rows.tolist()],
            get_tensor=lambda: self._select_rows(patches.tensor, kept_rows),
            ink=patches.is_ink[kept_rows],
            bloody=is_blood[kept_rows],
            cells=cells,
        )
        if (quality := tiling.threshold.recipe.jpeg_quality) is None or not batch.pixels:
            return batch
        pixels = [imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(patch, quality)) for patch in batch.pixels]
        return replace(batch, pixels=pixels, get_tensor=lambda: stack_on_device(pixels, self._device))

    def _read_candidates(self, tiler: SlideTiler, plan: BatchPlan) -> _Patches:
        """Decode the candidates, select their focal planes and measure their stain."""
        locations, size = plan.locations[plan.candidate_rows], tiler.tiling.patch_size
        count, plane_count = len(locations), plan.region.planes
        buffer = allocate_buffer((count, plane_count, size, size, 3), self._device)
        decoded_tiles: DecodedTiles = {}
        is_unreadable = (
            tiler.read_patches(buffer, plan.region, locations[:, 2:4], decoded_tiles) if count else np.zeros(0, bool)
        )
        tensor, planes = upload_array(buffer, self._device).flatten(0, 1), np.zeros(count, np.int64)
        if count and plane_count > 1:
            inner_shapes = ((plan.region.shape - locations[:, 2:4]) / locations[:, 4:] * size).astype(int) - 2
            (sharpness,) = download_tensors(*self._sharpness_kernel(tensor))
            is_blank = flag_blank_planes(buffer, inner_shapes.clip(1))
            planes = np.where(is_blank, -1, sharpness.reshape(count, -1)).argmax(axis=1) * ~is_unreadable
            tensor = self._select_rows(tensor, np.arange(count) * plane_count + planes)
        stained_counts, is_ink = np.zeros(0), np.zeros(0, bool)
        if count:
            stained_counts, is_ink = download_tensors(*self._stain_kernel(tensor, self._get_stain_levels(tiler)))
        return _Patches(
            pixels=[stack[plane] for stack, plane in zip(buffer, planes.tolist(), strict=True)],
            tensor=tensor,
            planes=planes,
            stained=stained_counts.astype(np.float64) * ~is_unreadable / size**2,
            is_ink=is_ink,
            is_unreadable=is_unreadable,
            decoded_tiles=decoded_tiles,
        )

    def _screen_blood(
        self, detector: CellDetector, plan: BatchPlan, patches: _Patches, is_selected: Mask
    ) -> tuple[CellRecords, Mask]:
        """Return the areas of the selected patches in which the screener finds only blood, and a mask of them."""
        assert plan.region.mpp
        size_um, is_blood = plan.locations[0, 4] * plan.region.mpp, np.zeros(len(is_selected), bool)
        input_size = get_screening_size(size_um, patches.tensor.shape[1])
        if not (input_size and is_selected.any()):
            return CellRecords(), is_blood
        rows = np.flatnonzero(is_selected)
        summaries = detector.screen_patches(self._select_rows(patches.tensor, rows), input_size)
        is_blood[rows] = flag_screened_blood(summaries, size_um)
        return CellRecords(totals=create_totals(summaries[is_blood[rows]] * size_um**2)), is_blood

    def _select_rows(self, tensor: Tensor, rows: Indices) -> Tensor:
        """Return the increasing `rows` of `tensor`."""
        return tensor if len(rows) == len(tensor) else tensor.index_select(0, upload_array(rows, self._device))


def _measure_sharpness(ops: ImageOps, patches: Array) -> list[Array]:
    return [measure_sharpness(ops, patches)]


def _measure_stain(ops: ImageOps, patches: Array, values: Array) -> list[Array]:
    """Return the number of stained pixels of each patch and whether it is ink, given the `StainLevels` as `values`."""
    levels = StainLevels(*values)
    return [
        ops.count_pixels(flag_stained_pixels(ops, patches, levels)),
        flag_ink(ops, patches, levels.background_color),
    ]


@lru_cache(2)
def load_pipeline(weights: DetectorWeights | None, device: str = "auto") -> PatchPipeline:
    """Return a cached pipeline with the detector `weights`, on the device that the name `device` selects."""
    torch_device = run_job(select_device(device), lambda event: None).torch
    return PatchPipeline(torch_device, CellDetector(weights, torch_device) if weights else None)
