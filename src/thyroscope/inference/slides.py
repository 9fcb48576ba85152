"""Stream a slide's batches through the pipeline into result records, saving them for resuming."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from thyroscope.errors import FileError
from thyroscope.geometry import ViewCenterCallback
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.ensemble import Ensemble
from thyroscope.inference.pipeline import DeviceBatch, PatchPipeline
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Progress, StreamingJob
from thyroscope.results.columns import (
    PartialResult,
    build_location_columns,
    build_patch_columns,
    build_probability_columns,
    convert_to_records,
)
from thyroscope.results.embeddings import convert_to_half
from thyroscope.results.journal import Journal, ResultBatch
from thyroscope.results.result import ResultSpec

# Batches are concatenated in chunks, because thousands of small arrays would fragment the heap.
_CHUNK_SIZE = 32


def record_slide(
    pipeline: PatchPipeline,
    tiler: SlideTiler,
    record_batch: Callable[[DeviceBatch], ResultBatch],
    *,
    stage: str,
    spec: ResultSpec | None = None,
    get_view_center: ViewCenterCallback | None = None,
    journal: Journal | None = None,
) -> StreamingJob[ResultSpec | PartialResult, ResultBatch]:
    """Return the records of every bag of a slide as one batch.

    Args:
        pipeline: Analyzes the bags.
        tiler: The slide's bags.
        record_batch: Converts a batch into records, on a worker thread.
        stage: The title of the progress events.
        spec: If given, the partial results are `spec`, and then each batch's `PartialResult`.
        get_view_center: Returns the point whose nearest bags come first.
        journal: Provides the batches of an interrupted run, which are skipped, and records the new ones.
    """

    def report_progress(batch: ResultBatch) -> Progress[ResultSpec | PartialResult]:
        return Progress(stage, done_count, len(tiler), spec and PartialResult(batch.patches, batch.bags, batch.unread))

    chunks = journal.load() if journal else []
    done_origins = {(region, y, x) for chunk in chunks for region, y, x in chunk.bag_origins.tolist()}
    done_count, pending = len(done_origins), list[ResultBatch]()
    yield Progress(stage, done_count, len(tiler), spec)
    yield from map(report_progress, chunks)
    origins = tiler.iterate_origins(get_view_center, done_origins)
    try:
        with closing(pipeline.map_batches(record_batch, tiler, origins)) as batches:
            for batch in batches:
                pending.append(batch)
                if len(pending) == _CHUNK_SIZE:
                    chunks, pending = [*chunks, ResultBatch.concatenate(pending)], []
                if journal:
                    journal.add(batch)
                done_count += len(batch.bag_origins)
                yield report_progress(batch)
    except BaseException:
        with suppress(FileError):
            if journal:
                journal.save()
        raise
    return ResultBatch.concatenate(chunks + pending)


def predict_batch(
    engine: InferenceEngine, ensemble: Ensemble | None, spec: ResultSpec, batch: DeviceBatch
) -> ResultBatch:
    """Predict those bags of `batch` that have kept patches, and return the batch's result records."""
    counts, locations = batch.count_per_bag(batch.kept), batch.locations[batch.kept]
    origins, bag_sizes = batch.bag_origins[counts > 0], counts[counts > 0]
    features = engine.encode(pixels := batch.get_tensor())
    predictions = engine.heads.predict_bags(features, bag_sizes.tolist())
    bag_rows = np.arange(len(bag_sizes)).repeat(bag_sizes)
    patch_columns = {
        **build_location_columns(locations),
        "bag": bag_rows,
        **build_patch_columns(predictions, spec.classes),
        "bloody": batch.bloody,
        "ink": batch.ink,
        "stained": batch.stained[batch.kept],
    }
    # A bag's focal plane is the most frequent among its kept patches.
    plane_counts = np.zeros((len(bag_sizes), locations[:, 1].max(initial=0) + 1), np.int64)
    np.add.at(plane_counts, (bag_rows, locations[:, 1]), 1)
    bag_locations = np.column_stack(
        [
            origins[:, 0],
            plane_counts.argmax(axis=1),
            origins[:, 1:],
            np.full(len(origins), spec.grids[batch.region].bag_size),
        ]
    )
    bag_columns = build_location_columns(bag_locations) | build_probability_columns(
        predictions.bag_logits, spec.classes
    )
    if ensemble:
        averages = ensemble.average_predictions(predictions, pixels, features, bag_sizes.tolist())
        for columns, average in zip((patch_columns, bag_columns), averages, strict=True):
            columns |= build_probability_columns(average.logits, spec.classes) | {"disagreement": average.disagreement}
    return replace(
        ResultBatch.from_bags(batch),
        patches=convert_to_records(patch_columns),
        patch_embeddings=convert_to_half(predictions.embeddings),
        bags=convert_to_records(bag_columns),
        bag_embeddings=predictions.bag_embeddings,
        bag_logits=predictions.bag_logits,
    )
