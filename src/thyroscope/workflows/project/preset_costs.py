"""Estimate the training time of each preset for a project, without tiling it or downloading an encoder."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import numpy as np
import shapely

from thyroscope.backends.device import Device, select_device
from thyroscope.classes import IGNORE
from thyroscope.cohorts.paths import PathResolver
from thyroscope.cohorts.records import SlideRecord
from thyroscope.datasets.annotation_labels import AnnotationLabeler
from thyroscope.errors import ThyroscopeError
from thyroscope.inference.pipeline import load_pipeline
from thyroscope.models.config import TrainConfig
from thyroscope.models.pretrained import create_untrained
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.tiler import SlideTiler
from thyroscope.progress import Job, Progress
from thyroscope.slides.slide import open_slide
from thyroscope.training.cost import NetworkTiming, estimate_run_seconds, estimate_tiling, time_network
from thyroscope.workflows.project.presets import Preset, recommend_preset
from thyroscope.workflows.project.project import Project
from thyroscope.workflows.project.tiling import get_effective_tiling

_SAMPLED_SLIDE_COUNT = 8


def estimate_presets_job(
    project: Project, configs: Mapping[Preset, TrainConfig], device: str
) -> Job[tuple[dict[Preset, float], Preset] | None]:
    """Return the seconds that each of `configs` takes and the recommended preset, or None if nothing is labeled."""
    tiling, resolver = get_effective_tiling(project), PathResolver()
    records = [project.get_record(slide, resolver) for slide in list(project.rows)]
    annotated = [record for record in records if record.annotations]
    totals = np.zeros(2)
    for group in (annotated, [record for record in records if record.label and not record.annotations]):
        counts: list[tuple[float, float]] = []
        for index in np.random.default_rng(0).permutation(len(group))[:_SAMPLED_SLIDE_COUNT]:
            yield Progress("Sampling the slides", len(counts), _SAMPLED_SLIDE_COUNT)
            # Training reports the slides that cannot be used.
            with suppress(ThyroscopeError):
                counts.append(_estimate_patch_counts(project, group[index], tiling))
        totals += len(group) * np.mean(counts, axis=0) if counts else 0
    labeled_count, patch_count = totals.tolist()
    if not labeled_count:
        return None
    selected_device, seconds = (yield from select_device(device)), dict[Preset, float]()
    for preset, config in configs.items():
        yield Progress("Timing the networks", len(seconds), len(configs))
        options = config.model_dump_json(include={"architecture", "recipe", "encoder"})
        timing = _time_untrained_network(options, tiling.patch_size, selected_device)
        seconds[preset] = estimate_run_seconds(config, timing, labeled_count, patch_count)
    return seconds, recommend_preset(seconds, labeled_count)


def _estimate_patch_counts(project: Project, record: SlideRecord, tiling: TilingConfig) -> tuple[float, float]:
    """Return the approximate numbers of labeled and of all patches that `tile` would take from one slide."""
    with open_slide(record.path, record.mpp) as slide:
        tiler = SlideTiler(slide, tiling, allow_coarse=True)
        # The cell detector would take too long, so patches of blood are counted too.
        patch_count, _ = estimate_tiling(tiler, project.settings.max_patches, load_pipeline(None, "cpu"))
        if not record.annotations:
            return patch_count, patch_count
        table = AnnotationLabeler(
            slide, record.annotations, project.settings.classes, project.load_aliases()
        ).build_table()
    size = tiler.grids[0].size
    # A patch touches an annotation if its center is within half a patch of it.
    reaches = shapely.buffer(table.loc[table["label"] != IGNORE, "geometry"].to_numpy(), size / 2, cap_style="square")
    return min(shapely.union_all(reaches).area / size**2, patch_count), patch_count


@lru_cache(8)
def _time_untrained_network(config_json: str, patch_size: int, device: Device) -> NetworkTiming:
    config = TrainConfig.model_validate_json(config_json)
    return time_network(config, create_untrained(config.encoder) if config.encoder else None, patch_size, device.torch)
