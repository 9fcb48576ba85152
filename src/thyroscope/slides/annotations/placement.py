"""Assigning annotations to the scan regions of a slide."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import shapely
from shapely import affinity

from thyroscope.errors import FileError, format_name_list
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.slides.annotations.containers import split_suffix
from thyroscope.slides.annotations.files import load_annotations
from thyroscope.slides.annotations.qupath_images import find_region_in_file_name
from thyroscope.slides.slide import Slide


def load_slide_annotations(slide: Slide, path: Path) -> list[Annotation]:
    """Load the annotations in `path`, excluding predictions, and assign them to the regions of `slide`."""
    return assign_regions(load_annotations(path), slide, path)


def assign_regions(annotations: Sequence[Annotation], slide: Slide, path: Path) -> list[Annotation]:
    """Return `annotations`, loaded from `path`, each with its region index and in that region's pixels."""
    regions = list(slide.each_region())
    default_region = find_region_in_file_name(path, regions)
    assigned = [_assign_region(annotation, regions, default_region) for annotation in annotations]
    if unassigned_titles := [annotation.title for annotation in assigned if annotation.region is None]:
        suffix = split_suffix(path.name)[1]
        raise FileError(
            f"{path} does not specify which of the {len(regions)} scan regions of {slide.path.name} its annotations "
            f"are on ({format_name_list(unassigned_titles)}). "
            f"Use one file per region, named like {slide.path.stem}.region-0{suffix}."
        )
    if out_of_range := [annotation for annotation in assigned if (annotation.region or 0) >= len(regions)]:
        titles = format_name_list([annotation.title for annotation in out_of_range])
        raise FileError(
            f"{path} has annotations on region {out_of_range[0].region} ({titles}), but the region count of "
            f"{slide.path.name} is {len(regions)}, and indices start at 0. Check that the file belongs to this slide."
        )
    return assigned


def is_outside(annotation: Annotation, regions: Sequence[Slide]) -> bool:
    """Return whether `annotation` lies entirely outside its scan region."""
    height, width = regions[annotation.region or 0].shape
    return not annotation.geometry.intersects(shapely.box(0, 0, width, height))


def _assign_region(annotation: Annotation, regions: Sequence[Slide], default_region: int | None) -> Annotation:
    """Return `annotation` with its region index, which is `default_region` if it has none.

    An annotation in OpenSlide's coordinates is translated to the first region that it intersects.
    """
    origins = {
        region.region: region.stored_region.canvas_origin for region in regions if region.stored_region.canvas_origin
    }
    if not annotation.is_on_canvas or not origins:
        return replace(annotation, region=default_region if annotation.region is None else annotation.region)
    candidates = [
        replace(annotation, geometry=affinity.translate(annotation.geometry, -x, -y), region=index, is_on_canvas=False)
        for index, (y, x) in origins.items()
    ]
    return min(candidates, key=lambda candidate: is_outside(candidate, regions))
