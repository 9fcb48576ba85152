"""The Predict page's dialog that exports the current result or detected cells."""

from functools import partial
from pathlib import Path

from qtpy.QtWidgets import QFileDialog

from thyroscope.errors import UsageError
from thyroscope.plugin.widgets.context import PanelContext
from thyroscope.results.result import Result
from thyroscope.workflows.project.panel_jobs import export_result_job

_SUFFIXES_BY_FILTER = {
    "Report (*.html)": ".html",
    "QuPath (*.geojson)": ".geojson",
    "Table (*.csv)": ".csv",
    "Table (*.parquet)": ".parquet",
    "Embeddings for CLAM and TRIDENT (*.h5)": ".h5",
    "Embeddings as AnnData (*.h5ad)": ".h5ad",
}
_MODEL_SUFFIXES = (".html", ".h5", ".h5ad")


def export_result(context: PanelContext, pseudonymize: bool) -> None:
    """Prompt for a path, and export the result there. With `pseudonymize`, codes replace identifying names."""
    slide = context.viewer_state.require_slide()
    result = context.viewer_state.finished_result or context.viewer_state.detection
    if not result:
        raise UsageError("There is no finished result to export. Predict this slide, or detect its cells, first.")
    is_predicted = isinstance(result, Result)
    filters = [name for name, suffix in _SUFFIXES_BY_FILTER.items() if is_predicted or suffix not in _MODEL_SUFFIXES]
    filename, file_filter = QFileDialog.getSaveFileName(
        context.navigator,
        "Export",
        "report" if pseudonymize else f"{slide.path.stem}-result",
        ";;".join(filters),
        options=QFileDialog.Option.DontConfirmOverwrite,
    )
    if not filename:
        return
    if Path(filename).suffix.lower() not in _SUFFIXES_BY_FILTER.values():
        filename += _SUFFIXES_BY_FILTER[file_filter]
    create_job = partial(export_result_job, result, slide.path, Path(filename), pseudonymize=pseudonymize)
    context.job_bar.start_with_overwrite_prompt(create_job, on_done=context.message_log.show_message)
