"""The action that detects the current slide's cells, which the Predict and Annotate pages share."""

from collections.abc import Callable
from functools import partial

from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.progress import LogMessage
from thyroscope.results.cell_result import CellResult
from thyroscope.workflows.project.cell_jobs import detect_slide_job


def detect_current_slide(context: PanelContext, on_shown: Callable[[], object] | None = None) -> None:
    """Detect and display the cells, after asking for any missing pixel size, and then call `on_shown`."""
    viewer_state = context.viewer_state
    slide = viewer_state.require_slide()
    if not slide.mpp:
        context.loader.prompt_for_pixel_size(on_opened=partial(detect_current_slide, context, on_shown))
        return

    def on_done(detection: CellResult) -> None:
        save_status = f"Saved at {detection.path}." if detection.path else "Not saved: the slide is not in a project."
        context.message_log.show_message(LogMessage(f"Detected the cells of {slide.path.name}. {save_status}"))
        for reason in detection.review_reasons:
            context.message_log.show_message(LogMessage(f"Needs review: {reason}.", warning=True))
        if slide is not viewer_state.slide:
            return
        result = viewer_state.finished_result
        # A result's own cells take precedence, and would hide those of another detector.
        if result and result.cells and result.cells.summary.detector != detection.summary.detector:
            viewer_state.clear_result()
        viewer_state.show_detection(slide, detection)
        viewer_state.update_style(is_hidden=False)
        if on_shown:
            on_shown()

    create_job = partial(
        detect_slide_job,
        slide,
        context.project_state.project,
        device=context.device_selector.requested_device,
        get_view_center=partial(viewer_state.camera.get_view_center, slide),
    )
    context.job_bar.start_with_overwrite_prompt(create_job, on_done=on_done)
