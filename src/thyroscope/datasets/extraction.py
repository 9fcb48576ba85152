"""Extract the patches of a cohort's slides into patch stores."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thyroscope.arrays import Floats, Indices
from thyroscope.datasets.cell_checkpoints import CellCheckpoints, delete_cell_checkpoints
from thyroscope.datasets.patch_store import PatchStoreWriter, SlideCells, compress_patch
from thyroscope.datasets.sources import SlideSource
from thyroscope.geometry import LOCATION_COLUMNS, Color
from thyroscope.nuclei.cells import Cells, count_nuclei_in_patches, locate_in_patches
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.nuclei.weights import DetectorWeights
from thyroscope.preprocessing.batches import BagBatch, Pipeline
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.preprocessing.tiler import BagOrigin, SlideTiler
from thyroscope.progress import IntervalTimer
from thyroscope.recipes import RECIPES_BY_THRESHOLD_RULE
from thyroscope.slides.slide import open_slide
from thyroscope.storage import compute_digest, wrap_os_errors

_MAX_SMALL_SLIDE_AREA = 2**24
"""A slide of up to this many level-0 pixels shares a store with others."""
_SHARED_STORE_AREA = 2**27
"""A shared store is closed once its slides total this many level-0 pixels."""
_INTEGER_COLUMNS = [*LOCATION_COLUMNS, "source", "bag", "glass_red", "glass_green", "glass_blue", "stored", "ink"]
"""The columns of a store's location table, except the last: the float column `stained`."""
_COLUMNS = [*_INTEGER_COLUMNS, "stained"]


def group_into_stores(sources: Sequence[SlideSource]) -> Iterator[list[SlideSource]]:
    """Yield the slides of each patch store. A large slide has its own, and small images share one to save files."""
    small_sources: list[SlideSource] = []
    total_area = 0
    for source in sources:
        if source.area > _MAX_SMALL_SLIDE_AREA:
            yield [source]
            continue
        small_sources.append(source)
        total_area += source.area
        if total_area >= _SHARED_STORE_AREA:
            yield small_sources
            small_sources = []
            total_area = 0
    if small_sources:
        yield small_sources


@dataclass
class _ExtractionState:
    """The location table of a store that is being written, and the position from which to resume."""

    stained_areas: NDArray[np.float64]
    """(slide count, 2): the stained area that was kept and dropped, in patches."""
    source_index: int = 0
    """The index of the current slide in the store."""
    done_origins: list[BagOrigin] = field(default_factory=list)
    """The finished bags of the current slide."""
    stored_rows: list[Floats] = field(default_factory=lambda: [np.empty((0, len(_COLUMNS)))])
    """Blocks of rows of the location table."""
    unreadable_rows: list[Floats] = field(default_factory=list)
    cells: list[SlideCells] = field(default_factory=list)
    """One item for each finished slide."""
    blood_patch_count: int = 0
    """The number of patches of the current slide that were dropped as blood."""

    @classmethod
    def from_checkpoint(cls, checkpoint: pd.DataFrame) -> Self:
        return cls(
            stained_areas=np.array(checkpoint.attrs["stain"]),
            source_index=checkpoint.attrs["source"],
            done_origins=list(map(tuple, checkpoint.attrs["corners"])),
            stored_rows=[checkpoint.to_numpy(np.float64)],
            cells=[SlideCells(**values) for values in checkpoint.attrs.get("cells", [{}] * checkpoint.attrs["source"])],
            blood_patch_count=checkpoint.attrs.get("blood", 0),
        )

    def to_checkpoint(self) -> pd.DataFrame:
        """Return the location table, with the rest of the state in its `attrs`."""
        table = self.build_location_table()
        table.attrs = {"source": self.source_index, "corners": self.done_origins, "stain": self.stained_areas.tolist()}
        table.attrs |= {"cells": [item.model_dump() for item in self.cells], "blood": self.blood_patch_count}
        return table

    def add_batch(self, batch: BagBatch, background_color: Color, excludes_ink: bool) -> None:
        """Record the kept and unreadable patches of `batch`."""
        rows = np.zeros((len(batch.locations), len(_COLUMNS)))
        rows[:, : len(LOCATION_COLUMNS)] = batch.locations
        columns = dict(zip(_COLUMNS, rows.T, strict=True))
        columns["source"][:], columns["bag"][:] = self.source_index, len(self.done_origins) + batch.bag_indices
        columns["glass_red"][:], columns["glass_green"][:], columns["glass_blue"][:] = background_color
        columns["stored"][:], columns["stained"][:] = batch.kept, batch.stained
        columns["ink"][batch.kept] = batch.ink & excludes_ink
        self.stored_rows.append(rows[batch.kept])
        if batch.unreadable.any():
            self.unreadable_rows.append(rows[batch.unreadable])
        self.stained_areas[self.source_index] += batch.stained[batch.kept].sum(), batch.stained[batch.faint].sum()
        self.blood_patch_count += int(batch.blood.sum())
        self.done_origins += map(tuple, batch.bag_origins.tolist())

    def finish_slide(self, cells: Cells | None) -> None:
        """Record the `cells` of the current slide, and move on to the next."""
        slide_cells = SlideCells(blood_patch_count=self.blood_patch_count)
        if cells:
            patches = pd.DataFrame(self.list_current_locations(), columns=LOCATION_COLUMNS)
            positions = locate_in_patches(cells.nuclei, patches)
            is_grouped = (cells.nuclei["group"] != NO_GROUP).to_numpy()
            means = cells.nuclei.loc[is_grouped, ["y", "x"]].groupby(positions[is_grouped]).mean()
            centers = dict(zip(means.index, map(tuple, means.to_numpy(np.int64).tolist()), strict=True))
            slide_cells = SlideCells(
                summary=cells.summary,
                blood_patch_count=self.blood_patch_count,
                nucleus_counts=count_nuclei_in_patches(positions, len(patches)).tolist(),
                group_centers=tuple(map(centers.get, range(len(patches)))),
            )
        self.cells.append(slide_cells)
        self.blood_patch_count = 0
        self.source_index += 1
        self.done_origins = []

    def list_current_locations(self) -> Indices:
        """Return the (N, 5) locations of the patches that are already stored for the current slide."""
        self.stored_rows = [rows := np.concatenate(self.stored_rows)]
        return rows[rows[:, _COLUMNS.index("source")] == self.source_index, : len(LOCATION_COLUMNS)].astype(np.int64)

    def build_location_table(self) -> pd.DataFrame:
        """Return one row per stored patch, followed by one per unreadable patch."""
        rows = np.concatenate(self.stored_rows + self.unreadable_rows)
        table = pd.DataFrame(rows[:, :-1].astype(np.int64), columns=_INTEGER_COLUMNS)
        return table.assign(stained=rows[:, -1].astype(np.float32))


@dataclass(frozen=True)
class PatchExtractor:
    """The settings that determine which patches are stored."""

    tiling: TilingConfig
    allow_coarse: bool
    """Whether to accept slides whose resolution is coarser than `tiling.mpp`."""
    keeps_single_patches: bool
    """Whether an image that fits in one patch is a user-selected crop, exempt from the threshold and ink detection."""
    max_patches: int | None
    """The maximum per slide. Bags are sampled at random, annotated ones first, until the next would exceed it."""
    detector: DetectorWeights | None = None
    """The weights whose fingerprint is `tiling.detector`."""
    load_pipeline: Callable[[DetectorWeights | None], Pipeline] | None = None
    """A picklable function that prepares a pipeline with `detector` on a device. `write_store` requires it."""

    def get_store_name(self, sources: Sequence[SlideSource]) -> str:
        """Return a digest of everything that determines the pixels stored for `sources`.

        Annotations are included only with `max_patches`, when they affect which bags are sampled.
        """
        slide_keys = [(astuple(source.fingerprint), source.mpps) for source in sources]
        inputs: list[object] = [_INTEGER_COLUMNS, self.tiling.model_dump(), self.keeps_single_patches, slide_keys]
        if self.max_patches:
            inputs.append((self.max_patches, [source.annotations_fingerprint for source in sources]))
        return compute_digest(*inputs)

    def write_store(self, sources: Sequence[SlideSource], directory: Path) -> Generator[float, None, None]:
        """Write or resume the store of `sources` in `directory`. After each batch, yield the level-0 pixels done."""
        with wrap_os_errors(directory):
            writer = PatchStoreWriter(directory, self.tiling.patch_size)
            checkpoint_timer = IntervalTimer()
            if writer.checkpoint is None:
                state = _ExtractionState(stained_areas=np.zeros((len(sources), 2)))
            else:
                state = _ExtractionState.from_checkpoint(writer.checkpoint)
            area_offsets = np.cumsum([0, *(source.area for source in sources)]).tolist()
            for source in sources[state.source_index :]:
                cell_checkpoints = CellCheckpoints(
                    directory, state.source_index, len(state.done_origins) if self.detector else 0
                )
                with closing(self._extract_slide(source, state, writer, cell_checkpoints)) as done_fractions:
                    for done_fraction in done_fractions:
                        # A resumed run must retry unreadable patches, so checkpoints stop at the first one.
                        if checkpoint_timer.is_due() and not state.unreadable_rows:
                            cell_checkpoints.save()
                            writer.save_checkpoint(state.to_checkpoint())
                        yield area_offsets[state.source_index] + done_fraction * source.area
            writer.finish(state.build_location_table(), state.stained_areas.tolist(), state.cells)
            delete_cell_checkpoints(directory)

    def _extract_slide(
        self, source: SlideSource, state: _ExtractionState, writer: PatchStoreWriter, cell_checkpoints: CellCheckpoints
    ) -> Generator[float, None, None]:
        """Add the remaining bags of `source` to `writer` and `state`. After each batch, yield the fraction done."""
        with open_slide(source.record.path, source.record.mpp) as slide:
            tiling = self.tiling
            is_single_patch = len(source.shapes) == 1 and tiling.create_grid(slide, self.allow_coarse).shape == (1, 1)
            is_crop = self.keeps_single_patches and is_single_patch
            excludes_ink = not is_crop and RECIPES_BY_THRESHOLD_RULE[tiling.threshold.rule].excludes_ink
            if is_crop:
                tiling = tiling.model_copy(update={"threshold": Threshold(min_stained=0), "drops_blood": False})
            assert self.load_pipeline
            pipeline, tiler = self.load_pipeline(self.detector), SlideTiler(slide, tiling, self.allow_coarse)
            origins: Iterable[BagOrigin]
            if self.max_patches:
                is_annotated = source.labeler.has_class_in_square if source.labeler else None
                origins = tiler.list_shuffled_origins(is_annotated, set(state.done_origins))
            else:
                origins = tiler.iterate_origins(done_origins=set(state.done_origins))
            max_count = (self.max_patches or math.inf) - len(state.list_current_locations())
            with closing(_iterate_compressed_batches(pipeline, tiler, origins, max_count)) as batches:
                for batch, chunks in batches:
                    writer.add_chunks(chunks)
                    state.add_batch(batch, tiler.background_color, excludes_ink)
                    if self.detector:
                        cell_checkpoints.add(batch.cells, len(batch.bag_origins))
                    yield len(state.done_origins) / len(tiler)
            state.finish_slide(pipeline.assemble_cells(tiler, cell_checkpoints.concatenate()))


def _iterate_compressed_batches(
    pipeline: Pipeline, tiler: SlideTiler, origins: Iterable[BagOrigin], max_count: float
) -> Generator[tuple[BagBatch, list[bytes]], None, None]:
    """Yield batches with their compressed patches, up to the last bag with which they total at most `max_count`."""

    def compress_batch(batch: BagBatch) -> tuple[BagBatch, list[bytes]]:
        return batch.copy_without_pixels(), list(map(compress_patch, batch.pixels))

    with closing(pipeline.map_batches(compress_batch, tiler, origins)) as batches:
        for batch, chunks in batches:
            if len(chunks) > max_count:
                break
            max_count -= len(chunks)
            yield batch, chunks
        else:
            return
    # Cell records cannot be split by bag, so the bags that still fit are analyzed again.
    fitting_origins = batch.bag_origins[batch.count_per_bag(batch.kept).cumsum() <= max_count]
    yield from pipeline.map_batches(compress_batch, tiler, map(tuple, fitting_origins.tolist()))
