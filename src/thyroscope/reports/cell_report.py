"""Render the output of `detect` as a self-contained, printable HTML page."""

from collections.abc import Mapping

from thyroscope.reports.overview import render_group_overview
from thyroscope.reports.result_slide import open_result_slide
from thyroscope.reports.slide_page import render_slide_page
from thyroscope.results.cell_result import CellResult
from thyroscope.results.ranking import select_top_groups
from thyroscope.storage import PathLike


def build_cell_report(result: CellResult, identifiers: Mapping[str, str], *, slide_path: PathLike | None) -> str:
    """Return the HTML report of `result`. The arguments are those of `build_case_report`."""
    top_groups = select_top_groups(result.groups)
    with open_result_slide(result.manifest, slide_path) as slide:
        overviews = [render_group_overview(region, result.groups, top_groups) for region in slide.each_region()]
    return render_slide_page(
        "cell_report.html", result.manifest, identifiers, overviews, top_groups, reasons=result.review_reasons
    )
