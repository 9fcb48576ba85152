import unicodedata

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thyroscope import ThyroscopeError
from thyroscope.classes import DEFAULT_CLASSES
from thyroscope.cohorts.aliases import Aliases
from thyroscope.cohorts.cohort import load_cohort

COHORT_CSV = "slide,patient,label,mpp,site\nscans/a.svs,007,II,0.25,Seoul\nscans/b.svs,NA,VI,,Köln\n"
EXPECTED_ROWS = [("scans/a.svs", "007", "II", 0.25, "Seoul"), ("scans/b.svs", "NA", "VI", None, "Köln")]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in "abcd":
        (tmp_path / "scans" / f"{name}.svs").touch()
    return tmp_path / "cohort.csv"


def load_with_aliases(table, classes=DEFAULT_CLASSES, **aliases):
    return load_cohort(table, classes, Aliases(aliases))


def load_rows(table):
    records = load_with_aliases(table).records
    return [(record.name, record.patient, record.label, record.mpp, record.extras["site"]) for record in records]


@pytest.mark.parametrize(
    "text",
    [
        COHORT_CSV,
        "\ufeff" + COHORT_CSV.replace("\n", "\r\n"),
        COHORT_CSV.replace(",", ";").replace("0.25", "0,25"),
        COHORT_CSV.replace(",", "\t"),
        COHORT_CSV.replace("slide,patient", " Slide , PATIENT").replace(",II", ", benign ").replace("VI", "6"),
        "Thyroid cohort, 2026\n\n" + COHORT_CSV.replace("\n", "\n,,,,\n\n"),
        COHORT_CSV.replace("/", "\\"),
        "sep=;\n" + COHORT_CSV.replace(",", " ; ").replace("0.25", "0,25 µm").replace(" II ", "Bethesda II (Benign)"),
    ],
)
def test_csv_dialects_parse_identically(table, text):
    table.write_bytes(text.encode())
    assert load_rows(table) == EXPECTED_ROWS


def test_workbook_parses_like_csv(table):
    frame = pd.DataFrame(EXPECTED_ROWS, columns=["slide", "patient", "label", "mpp", "site"])
    frame.to_excel(table.with_suffix(".xlsx"), index=False, startrow=2)
    assert load_rows(table.with_suffix(".xlsx")) == EXPECTED_ROWS


def test_all_problems_are_reported_with_row_numbers(table):
    lines = ["slide,patient,label,fold", "scans/a.svs,1,II,1", "scans/a.svs,2,II,", "gone.svs,3,II,"]
    table.write_text("\n".join([*lines, "scans/b.svs,,II,", "scans/c.svs,5,PTC,", "scans/d.svs,1,II,2"]))
    with pytest.raises(ThyroscopeError) as raised:
        load_rows(table)
    causes = ["already in row 2", "no file", "patient is blank", "'PTC'", "two folds"]
    for number, (line, cause) in enumerate(zip(str(raised.value).splitlines(), causes, strict=True), start=3):
        assert f"row {number}:" in line
        assert cause in line


def test_patient_ids_are_case_insensitive_and_share_the_test_fold(table):
    table.write_text("slide,patient,fold\nscans/a.svs,P1,\nscans/b.svs,p1,TEST\n")
    assert {(record.patient, record.fold) for record in load_with_aliases(table).records} == {("P1", "test")}


def test_categories_outside_the_classes_are_excluded_and_counted(table):
    table.write_text("slide,label\nscans/a.svs,III\nscans/b.svs,II\nscans/c.svs,5\nscans/d.svs,bethesda 3\n")
    cohort = load_with_aliases(table)
    assert (len(cohort.records), cohort.left_out, cohort.knows_patients) == (1, {"III": 2, "V": 1}, False)
    assert [record.label for record in load_with_aliases(table, ("II", "III", "V")).records] == [
        "III",
        "II",
        "V",
        "III",
    ]


KOREAN_NAMES = ["김민준", "이서연", "박지후", "최", "갑상선 01", "정하윤"]
WESTERN_NAMES = ["Müller", "Zoë", "François", "Muñoz", "Åsa Lindén", "Søren Ødegård", "O’Brien", "José"]  # noqa: RUF001


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp949", KOREAN_NAMES),
        ("cp1252", WESTERN_NAMES),
        *((encoding, KOREAN_NAMES + WESTERN_NAMES) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    ],
)
@given(data=st.data())
def test_patient_names_round_trip_in_excel_encodings(tmp_path_factory, encoding, names, data):
    directory = tmp_path_factory.mktemp("names")
    patients = data.draw(st.lists(st.sampled_from(names), min_size=1))
    for number in range(len(patients)):
        (directory / f"{number}.svs").touch()
    text = "slide\tpatient\r\n" + "".join(f"{number}.svs\t{name}\r\n" for number, name in enumerate(patients))
    (directory / "cohort.tsv").write_bytes(text.encode(encoding))
    cohort = load_cohort(
        directory / "cohort.tsv", DEFAULT_CLASSES, Aliases({}), None if "utf" in encoding else encoding
    )
    assert [record.patient for record in cohort.records] == patients


def test_windows_and_macos_paths_are_resolved(table):
    decomposed = table.parent / "scans" / unicodedata.normalize("NFD", "김é.svs")
    decomposed.touch()
    lines = ["slide", r"SCANS\A.SVS", r"D:\study\scans\b.svs", r"\\lab\share\scans\c.svs", "scans/김é.svs"]
    table.write_text("\n".join(lines), "utf-8")
    cohort = load_with_aliases(table)
    expected = [*(table.parent / "scans" / f"{name}.svs" for name in "abc"), decomposed]
    assert all(record.path.samefile(path) for record, path in zip(cohort.records, expected, strict=True))
    assert "There is no D: here" in cohort.notes[0]


def test_padded_numbers_and_merged_cells_parse_as_displayed(table):
    workbook = openpyxl.Workbook()
    for row in (["slide", "patient", "label"], ["scans/a.svs", 7, 6], ["scans/b.svs"], ["scans/c.svs", "007", 2]):
        workbook.active.append(row)
    workbook.active["B2"].number_format = "000"
    for cells in ("B2:B3", "C2:C3"):
        workbook.active.merge_cells(cells)
    workbook.save(table.with_suffix(".xlsx"))
    records = load_with_aliases(table.with_suffix(".xlsx")).records
    assert [(record.patient, record.label) for record in records] == [("007", "VI"), ("007", "VI"), ("007", "II")]


def test_ids_differing_in_leading_zeros_are_merged_with_a_warning(table):
    table.write_text("slide,patient\nscans/a.svs,007\nscans/b.svs,7\nscans/c.svs,70\n")
    assert "treated as one patient: '007' = '7'." in load_with_aliases(table).notes[0]


def test_multiple_problems_per_row_are_all_reported(table):
    table.write_text(
        "slide,label,mpp\ngone.svs,PTC,big,surplus\n" + "".join(f"{index}.svs,PTC,\n" for index in range(9))
    )
    with pytest.raises(ThyroscopeError) as raised:
        load_with_aliases(table)
    lines = str(raised.value).splitlines()
    assert sum("row 2:" in line for line in lines) == 3
    assert sum("there is no file" in line for line in lines) == 10
    assert sum("row 2–11: 'PTC'" in line for line in lines) == 1


def test_aliases_map_columns_and_classes(table):
    table.write_text("File name,환자,Dx\nscans/a.svs,1,ptc\nscans/b.svs,2,Benign\nscans/c.svs,3,AUS\n", "utf-8")
    cohort = load_with_aliases(table, file_name="slide", 환자="patient", DX="Label", PTC="6", AUS="III")
    assert [(record.patient, record.label) for record in cohort.records] == [("1", "VI"), ("2", "II")]
    assert cohort.left_out == {"III": 1}


def test_annotation_files_are_found_under_each_naming_convention(table):
    scans = table.parent / "scans"
    for name in ("A.GeoJSON", "b.region-0.geojson", "b.svs - 20x.geojson", "bb.geojson"):
        (scans / name).touch()
    for name, root in (("a.xml", "Annotations"), ("c.xml", "ASAP_Annotations"), ("d.xml", "ScanInfo")):
        (scans / name).write_text(f"<{root}/>")
    table.write_text("slide\n" + "".join(f"scans/{name}.svs\n" for name in "abcd"))
    cohort = load_with_aliases(table)
    annotation_names = [[file.name for file in record.annotations] for record in cohort.records]
    assert annotation_names == [["A.GeoJSON"], ["b.region-0.geojson", "b.svs - 20x.geojson"], ["c.xml"], []]
    assert "a.xml is not used" in cohort.notes[0]


def test_spellings_of_one_patient_id_are_merged_with_a_warning(table):
    table.write_text("slide,patient\nscans/a.svs,P-02\nscans/b.svs,p_2\nscans/c.svs,1-12\nscans/d.svs,11-2\n")
    cohort = load_with_aliases(table)
    assert [record.patient for record in cohort.records] == ["P-02", "P-02", "1-12", "11-2"]
    assert "treated as one patient: 'P-02' = 'p_2'." in cohort.notes[0]
