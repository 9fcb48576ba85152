"""napari's readers for slides, detected cells and annotations, and its writer for annotations."""

from collections.abc import Callable
from pathlib import Path

import napari
from napari.utils.notifications import show_warning

from thyroscope.plugin.layers.annotations import create_annotation_layer_data, extract_annotations
from thyroscope.plugin.layers.cell_overlay import GROUPS_LAYER, NUCLEI_LAYER, CellOverlay
from thyroscope.plugin.layers.factory import (
    ANNOTATED_SLIDE_KEY,
    DETECTION_KEY,
    READER_OVERLAY_KEY,
    LayerData,
    create_slide_layer_data,
    find_topmost_slide,
)
from thyroscope.progress import Event, LogMessage, run_job
from thyroscope.results.cell_result import CellManifest, CellResult
from thyroscope.results.result import ResultManifest
from thyroscope.slides.annotations.containers import is_annotation_file, split_suffix
from thyroscope.slides.annotations.files import save_annotations
from thyroscope.slides.formats.registry import SLIDE_SUFFIXES, is_slide_directory
from thyroscope.slides.slide import Slide
from thyroscope.workflows.view import Viewable, load_annotations_job, open_for_viewing


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Return the function that reads `path`, or None if it is not a slide, `detect` output or annotations."""
    if not isinstance(path, str):
        return None
    if _find_detection_directory(Path(path)):
        return read_detection
    if Path(path).is_dir():
        return read_slide if is_slide_directory(Path(path)) else None
    # Other plugins read JSON files and archives too, so those are identified by content.
    if path.lower().endswith((".xml", ".geojson")) or is_annotation_file(Path(path)):
        return read_annotations
    return read_slide if path.lower().endswith(SLIDE_SUFFIXES) else None


def read_slide(path: str) -> list[LayerData]:
    """Return an image layer for each scan region of the slide at `path`, and show the viewer's scale bar."""
    return _create_slide_layers(open_for_viewing(Path(path)))


def read_detection(path: str) -> list[LayerData]:
    """Return the slide, cell group and nuclei layers of `detect` output, given its directory or its manifest."""
    viewable = open_for_viewing(None, _find_detection_directory(Path(path)))
    assert isinstance(viewable.result, CellResult)
    overlay = CellOverlay(viewable.slide, viewable.result)
    slide_layers = _create_slide_layers(viewable)
    cell_layers = [*overlay.create_layer_data(GROUPS_LAYER), *overlay.create_layer_data(NUCLEI_LAYER)]
    for _, options, _ in slide_layers:
        options["metadata"][DETECTION_KEY] = viewable.result
    for _, options, _ in cell_layers:
        options["metadata"][READER_OVERLAY_KEY] = True
    return slide_layers + cell_layers


def read_annotations(path: str) -> list[LayerData]:
    """Return Shapes and Points layers for the annotation file at `path`, aligned with the current slide, if any."""

    def show_message(event: Event) -> None:
        if isinstance(event, LogMessage):
            show_warning(event.text)

    slide = _get_current_slide()
    annotations = run_job(load_annotations_job([Path(path)], slide, include_predictions=True), show_message)
    return create_annotation_layer_data(annotations, slide, split_suffix(Path(path).name)[0])


def write_annotations(path: str, layers: list[LayerData]) -> list[str]:
    """Save Shapes and Points `layers` as QuPath GeoJSON, with a file for each scan region. Return the files' paths."""
    metadata = [options["metadata"] for _, options, _ in layers]
    slide = next(
        (entry[ANNOTATED_SLIDE_KEY] for entry in metadata if ANNOTATED_SLIDE_KEY in entry), _get_current_slide()
    )
    annotations = extract_annotations(layers, slide)
    # napari has confirmed overwriting `path`, but not the files of individual scan regions.
    is_single_file = slide is None or slide.region_count == 1
    return [str(saved_path) for saved_path in save_annotations(annotations, path, overwrite=is_single_file)]


def _create_slide_layers(viewable: Viewable) -> list[LayerData]:
    layers = create_slide_layer_data(viewable)
    if viewer := napari.current_viewer():
        viewer.canvas.overlays.scale_bar.visible = True
    return layers


def _find_detection_directory(path: Path) -> Path | None:
    """Return the directory of `detect` output that `path` is or whose manifest it is, or None."""
    directory = path.parent if path == CellManifest.get_path(path.parent) else path
    is_detection = CellManifest.get_path(directory).is_file() and not ResultManifest.get_path(directory).exists()
    return directory if is_detection else None


def _get_current_slide() -> Slide | None:
    viewer = napari.current_viewer()
    return find_topmost_slide(viewer.layers) if viewer else None
