"""The history of a case, and its PDF report."""

import io
import re
from datetime import UTC, datetime

import pytest
from pypdf import PdfReader

import thyroscope
from tests.cell_grid import build_grid_result
from tests.synthetic import create_background, write_tiff
from thyroscope.errors import UsageError
from thyroscope.progress import LogMessage, run_job
from thyroscope.reading.frames import Frame
from thyroscope.workflows.project.case_report import build_pdf_report
from thyroscope.workflows.project.cases import Case, load_project_histories


def get_statuses(project):
    return [history.status for history in run_job(load_project_histories(project)).values()]


def read_pdf(content):
    """Return the text on one line, and the number of images."""
    pages = PdfReader(io.BytesIO(content)).pages
    text = " ".join(" ".join(page.extract_text() for page in pages).split())
    return text, sum(len(page.images) for page in pages)


def test_amendments_and_second_readings_only_add_files(grid):
    history = grid.sign("Reader A", "III")
    assert abs((history.diagnosis.time - datetime.now(UTC)).total_seconds()) < 60
    assert get_statuses(grid.project) == ["Signed", "Signed", "Not signed"]
    contents = {path: path.read_bytes() for path in (grid.project.directory / "sign-offs").glob("*.j*")}
    with pytest.raises(UsageError, match="amendment needs a comment"):
        grid.sign("reader  a", "V")
    for reader, category, status in (("reader a", "V", "Amended"), ("B", "VI", "Discordant"), ("B", "V", "Concordant")):
        history = grid.sign(reader, category, "Seen again")
        assert (history.diagnosis.category, history.status, get_statuses(grid.project)[0]) == ("V", status, status)
    assert [entry.kind for entry in history.entries] == ["Diagnosis", "Amendment", "Second reading", "Amendment"]
    assert run_job(grid.open_case().load_history()) == history
    assert {path: path.read_bytes() for path in contents} == contents


@pytest.mark.parametrize(("reader", "category", "message"), [(" ", "II", "your name"), ("A", None, "category")])
def test_an_incomplete_form_signs_nothing(grid, reader, category, message):
    with pytest.raises(UsageError, match=message):
        grid.sign(reader, category)
    assert set(get_statuses(grid.project)) == {"Not signed"}


def test_a_diagnosis_does_not_cover_a_later_slide_or_a_rescan(grid):
    grid.sign("A", "II")
    grid.project.edit_rows({"../c.tif": {"patient": "P1", "specimen": "S1"}})
    assert set(get_statuses(grid.project)) == {"Slides changed"}
    assert grid.sign("A", "II", "One more slide").status == get_statuses(grid.project)[2] == "Amended"
    with thyroscope.open_slide(write_tiff(grid.slide.path.with_name("b.tif"), create_background(64, 64))) as rescan:
        assert run_job(Case.open(rescan, grid.project, None, None).load_history()).status == "Slides changed"


def test_a_damaged_entry_is_reported_and_hides_no_other(grid):
    grid.sign("A", "II")
    (grid.project.directory / "sign-offs" / "damaged.json").write_text('{"number": 1')
    events = []
    assert run_job(grid.open_case().load_history(), events.append).status == "Signed"
    assert ["damaged.json" in event.text for event in events if isinstance(event, LogMessage)] == [True]


def test_a_case_signed_outside_a_project_keeps_its_history_and_marks_in_one(grid):
    case = Case.open(grid.slide, None, grid.result, grid.result.cells)
    case.reading.update_mark(2, is_pinned=True)
    grid.sign("A", "VI", case=case)
    assert grid.open_case().reading.findings["is_pinned"].sum() == 1
    text, image_count = read_pdf(run_job(build_pdf_report(grid.open_case(), None, pseudonymize=False)))
    assert ("Bethesda VI Malignant" in text, image_count) == (True, 1)


def test_the_report_leads_with_the_diagnosis_and_keeps_the_signed_evidence(grid):
    case = grid.open_case()
    case.reading.update_mark(2, is_pinned=True)
    case.reading.pin_view(Frame(0, 0, 0, 0, 600, 800))
    comment = "<b>Grooves</b> & µ-follicles, Ω, Жд, 갑상선"
    grid.sign("Reader A", "V", comment, case)
    grid.sign("Reader B", "VI")
    retrained = build_grid_result(grid.slide, grid.result.cells, ["VI"] * 8)
    text, image_count = read_pdf(run_job(build_pdf_report(grid.open_case(retrained), None, pseudonymize=False)))
    expected_in_order = [
        "Patient: P1 · Specimen: S1 · Slides: a.tif, b.tif",
        "Bethesda V Suspicious for malignancy",
        comment,
        "Signed by Reader A",
        "The readers disagree",
        "74% (67 to 83%",
        "Adequate: 7 groups",
        "20 µm a.tif, Group 2 Nuclei 12",
        "100 µm a.tif, Field of view",
        "Automatic assessment (not the diagnosis) a.tif: Needs review",
        "II Benign 97%",
        "History",
    ]
    positions = [text.index(expected) for expected in expected_in_order]
    assert (positions, image_count) == (sorted(positions), 2)


def test_export_writes_a_draft_and_then_the_signed_report_with_codes(grid, tmp_path):
    grid.result.save(directory := grid.project.directory / "results" / "a")
    (path,) = thyroscope.export(directory, "pdf", tmp_path / "draft.pdf")
    text, _ = read_pdf(path.read_bytes())
    assert ("Draft: not signed" in text, "selected automatically" in text) == (True, True)
    assert re.findall(r"a.tif, Group (\d)", text)[:2] == ["2", "4"]
    grid.sign("A", "II", "Long. " * 3000)
    (path,) = thyroscope.export(directory, "pdf", tmp_path / "signed.pdf", codes=True)
    text, _ = read_pdf(path.read_bytes())
    assert ("Bethesda II Benign" in text, text.count("Long.")) == (True, 3000)
    assert not any(name in text for name in ("P1", "S1", "a.tif", "b.tif"))
