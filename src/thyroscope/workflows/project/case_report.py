"""Build the PDF report of a case."""

from pathlib import Path

from thyroscope.progress import Job, LogMessage
from thyroscope.reading.evidence import has_unsigned_changes
from thyroscope.reading.sign_offs import load_image_files
from thyroscope.reports.result_slide import open_result_slide
from thyroscope.results.cell_result import CellResult
from thyroscope.results.result import Result
from thyroscope.storage import PathLike
from thyroscope.workflows.project.cases import Case, collect_case_evidence
from thyroscope.workflows.project.project import Project, ProjectManifest
from thyroscope.workflows.pseudonyms import create_pseudonym, pseudonymize_identifiers

UNSIGNED_CHANGES_TEXT = "Pins or adequacy changed after signing. The report shows them once you sign an amendment."


def build_pdf_report(case: Case, model_path: Path | None, *, pseudonymize: bool) -> Job[bytes]:
    """Return the report of `case`. A signed case has the evidence of its diagnosis, whatever was predicted since."""
    from thyroscope.reports.signed_report import render_signed_report  # reportlab is slow to import

    history = yield from case.load_history()
    if diagnosis := history.diagnosis:
        slides, files = list(diagnosis.slides), load_image_files(case.reading.root, [diagnosis])
        if has_unsigned_changes(case.reading, slides):
            yield LogMessage(UNSIGNED_CHANGES_TEXT, warning=True)
    else:
        slides, files = yield from collect_case_evidence(case, model_path)
    identifiers, titles = case.get_identifiers(), [Path(slide.slide).name for slide in slides]
    if pseudonymize:
        identifiers = pseudonymize_identifiers(identifiers)
        titles = [create_pseudonym("Slide", slide.fingerprint or slide.slide) for slide in slides]
    return render_signed_report(identifiers, history, slides, titles, files)


def build_result_pdf_report(
    result: Result | CellResult, slide_path: PathLike | None, *, pseudonymize: bool
) -> Job[bytes]:
    """Return the report of the case that `result` belongs to, in the project that contains it, if any."""
    directories = result.path.resolve().parents if result.path else ()
    project = next((Project(path) for path in directories if ProjectManifest.get_path(path).exists()), None)
    with open_result_slide(result.manifest, slide_path) as slide:
        if isinstance(result, CellResult):
            case, model = Case.open(slide, project, None, result), None
        else:
            case, model = Case.open(slide, project, result, result.cells), result.manifest.model
        model_path = Path(model) if model and Path(model).exists() else None
        return (yield from build_pdf_report(case, model_path, pseudonymize=pseudonymize))
