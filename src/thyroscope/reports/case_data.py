"""Collect the images of a case report from its slide and model."""

from collections.abc import Mapping

from thyroscope.errors import FileError
from thyroscope.geometry import LOCATION_COLUMNS, Location
from thyroscope.models.grad_cam import grad_cam
from thyroscope.models.model import Model, load_model
from thyroscope.preprocessing.background import read_location
from thyroscope.progress import Job, LogMessage, Progress
from thyroscope.reports.case_report import GalleryItem, render_case_report
from thyroscope.reports.overview import render_overview
from thyroscope.reports.result_slide import open_result_slide
from thyroscope.results.colors import overlay_heatmap
from thyroscope.results.heatmaps import Heatmaps
from thyroscope.results.ranking import select_top_groups, select_top_patches
from thyroscope.results.result import Result
from thyroscope.storage import PathLike


def build_case_report(
    result: Result, identifiers: Mapping[str, str], *, slide_path: PathLike | None, model_path: PathLike | None
) -> Job[str]:
    """Return the HTML report of `result`.

    Args:
        result: The slide's predictions.
        identifiers: The slide, patient and specimen names to print, by title.
        slide_path: The slide, or None for the path that `result` records.
        model_path: The model, or None for the path that `result` records.
    """
    manifest = result.manifest
    heatmaps = Heatmaps.from_result(result)
    top_groups = select_top_groups(result.groups, manifest.layout.classes)
    gallery: list[GalleryItem] = []
    model = yield from _load_result_model(result, model_path)
    with open_result_slide(manifest, slide_path, convert_to_srgb=manifest.tiling.convert_to_srgb) as slide:
        overviews = [render_overview(region, heatmaps, result.groups, top_groups) for region in slide.each_region()]
        top_patches = select_top_patches(result)[["label", "confidence", "similar", *LOCATION_COLUMNS]].to_numpy()
        for label, confidence, similar_count, *coordinates in top_patches:
            location = Location(*coordinates)
            patch = read_location(slide, location, manifest.tiling.patch_size)
            region_prefix = f"region {location.region}, " if slide.region_count > 1 else ""
            caption = f"Confidence: {confidence:.0%}. Location: {region_prefix}x {location.x}, y {location.y}."
            if similar_count:
                caption += f" Similar patches: {similar_count}."
            overlay = overlay_heatmap(patch, grad_cam(model, patch, label)) if model else None
            gallery.append(GalleryItem(label=label, caption=caption, patch=patch, grad_cam_overlay=overlay))
            yield Progress("Rendering the gallery", len(gallery), len(top_patches))
    return render_case_report(result, identifiers, overviews, top_groups, gallery)


def _load_result_model(result: Result, model_path: PathLike | None) -> Job[Model | None]:
    """Load the model that produced `result`. A failure raises if `model_path` is set, and otherwise only warns."""
    path = model_path or result.manifest.model
    try:
        model = load_model(path) if path else None
        if not model or model.compute_fingerprint() != result.manifest.model_fingerprint:
            raise FileError(f"{path or 'An unsaved model'} is not the model that produced this result.")
    except FileError as error:
        if model_path:
            raise
        yield LogMessage(f"{error} The report has no Grad-CAM. Pass the model's path with --model.", warning=True)
        return None
    return model
