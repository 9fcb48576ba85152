"""Run the pipeline over a whole slide."""

from thyroscope.inference.pipeline import load_pipeline
from thyroscope.preprocessing.tiler import SlideTiler


def list_batches(slide, tiling, pipeline=None):
    """Return every `BagBatch` of `slide`. By default the pipeline runs on the CPU, without a detector."""
    tiler = SlideTiler(slide, tiling)
    return list(
        (pipeline or load_pipeline(None, "cpu")).map_batches(lambda batch: batch, tiler, tiler.iterate_origins())
    )
