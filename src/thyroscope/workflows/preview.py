"""Preview which patches of a slide a tiling configuration keeps."""

from contextlib import closing

from thyroscope.geometry import ViewCenterCallback
from thyroscope.preprocessing.background import check_brightfield
from thyroscope.preprocessing.batches import BagBatch, Pipeline
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Job, Progress
from thyroscope.slides.slide import Slide


def preview_job(
    slide: Slide, tiling: TilingConfig, pipeline: Pipeline, get_view_center: ViewCenterCallback | None = None
) -> Job[str]:
    """Tile `slide` without saving anything, and return a summary of the patches kept and dropped.

    The partial results are the grids of all regions, and then each `BagBatch` without its pixels, starting
    near `get_view_center()`. Blood is dropped only if `pipeline` has a detector.
    """
    check_brightfield(slide)
    tiler = SlideTiler(slide, tiling, allow_coarse=True)
    yield Progress("Previewing", 0, len(tiler), tiler.grids)
    done_count = patch_count = kept_count = faint_count = blood_count = bag_count = 0
    stained_area = dropped_area = 0.0
    with closing(
        pipeline.map_batches(BagBatch.copy_without_pixels, tiler, tiler.iterate_origins(get_view_center))
    ) as batches:
        for batch in batches:
            done_count += len(batch.bag_origins)
            patch_count += len(batch.kept)
            kept_count += int(batch.kept.sum())
            faint_count += int(batch.faint.sum())
            blood_count += int(batch.blood.sum())
            bag_count += int((batch.count_per_bag(batch.kept) > 0).sum())
            stained_area += batch.stained.sum()
            dropped_area += batch.stained[batch.faint].sum()
            yield Progress("Previewing", done_count, len(tiler), batch)
    dropped_fraction = dropped_area / stained_area if stained_area else 0
    return (
        f"Keeps {kept_count} of {patch_count} patches, in {bag_count} bags. "
        f"Drops {dropped_fraction:.2%} of the stain, in {faint_count} patches."
    ) + (f" Drops {blood_count} patches of blood alone." if blood_count else "")
