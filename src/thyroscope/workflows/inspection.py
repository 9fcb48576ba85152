"""Explain a model's predictions for individual patches with Grad-CAM and attention."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, chain

import cv2
import numpy as np

from thyroscope.arrays import Floats, Pixels
from thyroscope.backends.device import select_device
from thyroscope.backends.profile import select_profile
from thyroscope.backends.workers import map_on_device
from thyroscope.geometry import Location, get_bag_origin
from thyroscope.models.grad_cam import compute_grad_cams, grad_cam
from thyroscope.models.model import Model
from thyroscope.preprocessing.background import read_location
from thyroscope.progress import Job, Progress, StreamingJob, run_job
from thyroscope.results.colors import overlay_heatmap
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.slides.slide import Slide

_MAX_BATCH_SIZE = 16
_BAG_CELL_SIZE = 64
"""The size in pixels of each patch in a bag's attention image."""


@dataclass(frozen=True)
class Inspection:
    """What the inspector shows for one patch."""

    text: str
    patch: Pixels
    """The patch at the model's input resolution."""
    grad_cam_overlay: Pixels | None
    """The patch with its Grad-CAM overlay, or None without a model."""
    bag: Pixels | None
    """The patch's bag with an attention overlay, or None without a bag head."""


def inspection_job(slide: Slide, heatmaps: Heatmaps, location: Location, model: Model | None) -> Job[Inspection]:
    """Return the `Inspection` of the patch at `location`. Without `model`, the patch is read at level 0."""
    yield Progress("Inspecting", 0, 1)
    slide = slide.select_color_space(model.manifest.tiling.convert_to_srgb) if model else slide
    patch = read_location(slide, location, model.manifest.tiling.patch_size if model else location.size)
    overlay = overlay_heatmap(patch, grad_cam(model, patch, heatmaps.get_class(location))) if model else None
    bag = _render_bag_attention(slide, heatmaps, location) if heatmaps.spec.has_bag_head else None
    return Inspection(heatmaps.describe_patch(location), patch, overlay, bag)


def grad_cams_job(
    slide: Slide, heatmaps: Heatmaps, locations: Sequence[Location], model: Model, device: str = "auto"
) -> StreamingJob[tuple[Location, Floats], None]:
    """Yield each of `locations` with the Grad-CAM of its predicted class, as partial results."""
    tiling = model.manifest.tiling
    slide = slide.select_color_space(tiling.convert_to_srgb)
    torch_device = run_job(select_device(device), lambda event: None).torch
    network = model.network if torch_device.type == "cpu" else model.network.fold_batch_norms().move_to(torch_device)

    def explain_batch(batch: Sequence[Location]) -> Iterable[tuple[Location, Floats]]:
        patches = [read_location(slide, location, tiling.patch_size) for location in batch]
        return zip(batch, compute_grad_cams(model, network, patches, list(map(heatmaps.get_class, batch))), strict=True)

    batch_size = min(_MAX_BATCH_SIZE, select_profile(torch_device).count_images_per_chunk(tiling.patch_size**2))
    with closing(map_on_device(explain_batch, batched(locations, batch_size), torch_device)) as outputs:
        for done_count, output in enumerate(chain.from_iterable(outputs), start=1):
            yield Progress("Grad-CAM", done_count, len(locations), output)


def _render_bag_attention(slide: Slide, heatmaps: Heatmaps, location: Location) -> Pixels:
    """Return the bag that contains `location`, with an attention overlay and an outline around that patch."""
    grid = heatmaps.spec.grids[location.region]
    top = get_bag_origin(location.y, grid.bag_size)
    left = get_bag_origin(location.x, grid.bag_size)
    bottom = top + grid.bag_size - 1
    right = left + grid.bag_size - 1
    pixels = read_location(slide, location._replace(y=top, x=left, size=grid.bag_size), _BAG_CELL_SIZE * grid.bag_side)
    attention = np.full((grid.bag_side, grid.bag_side), np.nan, np.float32)
    for patch in heatmaps.find_locations(location.region, top, left, bottom, right):
        attention[(patch.y - top) // grid.size, (patch.x - left) // grid.size] = heatmaps.get_value(patch, "attention")
    heatmap = (attention / np.nanmax(attention)).repeat(_BAG_CELL_SIZE, 0).repeat(_BAG_CELL_SIZE, 1)
    image = overlay_heatmap(pixels, heatmap)
    y = (location.y - top) // grid.size * _BAG_CELL_SIZE
    x = (location.x - left) // grid.size * _BAG_CELL_SIZE
    cv2.rectangle(image, (x + 1, y + 1), (x + _BAG_CELL_SIZE - 2, y + _BAG_CELL_SIZE - 2), (0, 0, 0), 2)
    return image
