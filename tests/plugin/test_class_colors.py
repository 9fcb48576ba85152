"""A project's class colors, in the layers that draw them."""

from itertools import combinations

from napari.components import ViewerModel
from shapely import Point

from thyroscope.geometry import Grid
from thyroscope.plugin.state.project import ProjectState
from thyroscope.plugin.state.viewer import ViewerState
from thyroscope.progress import run_job
from thyroscope.results.colors import convert_to_rgb, get_class_colors
from thyroscope.results.result import ResultSpec
from thyroscope.workflows.project.annotation_store import AnnotationStore
from thyroscope.workflows.project.opening import open_project_job
from thyroscope.workflows.view import open_for_viewing


def get_displayed_colors(slide, classes, name):
    """Open the project with `classes`, and return the annotation color and the overlay color of the class `name`."""
    project = run_job(open_project_job(slide.parent))
    viewer_state = ViewerState(ViewerModel())
    project.update_settings(classes=classes)
    ProjectState(viewer_state).set_project(project)
    viewer_state.open_slide(open_for_viewing(slide))
    store = AnnotationStore(project, project.find_slide_name(slide), viewer_state.slide)
    store.add_annotation(name, 0, 0, Point(5, 5))
    spec = ResultSpec(grids=(Grid(64, 64, 32, 4),), classes=classes, has_patch_head=True, has_bag_head=False)
    viewer_state.update_result(viewer_state.slide, [spec])
    return store.get_label_colors()[name], convert_to_rgb(dict(viewer_state.result_overlay.heatmaps.legend)[name])


def test_inserting_a_class_with_the_same_default_color_recolors_nothing(slide):
    pairs = combinations([f"class {index}" for index in range(18)], 2)
    existing_class, inserted_class = next(
        pair for pair in pairs if get_class_colors(pair[:1]) == get_class_colors(pair[1:])
    )
    expected, _ = get_displayed_colors(slide, ("II", existing_class), existing_class)
    assert get_displayed_colors(slide, ("II", inserted_class, existing_class), existing_class) == (expected, expected)
    assert expected not in get_displayed_colors(slide, ("II", inserted_class, existing_class), inserted_class)
