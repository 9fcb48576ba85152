import tracemalloc

import pytest
from openpyxl import Workbook
from openpyxl.styles import Font

from thyroscope import ThyroscopeError
from thyroscope.cohorts.spreadsheet import read_table

NAME = "Leë Dâvé-Miçtöfä"


@pytest.mark.parametrize(
    ("name", "saved_as", "encoding"),
    [(NAME, "utf-8", None), (NAME, "utf-8-sig", None), (NAME, "utf-16", None), ("최", "cp949", "cp949")],
)
def test_text_is_decoded_exactly(tmp_path, name, saved_as, encoding):
    (tmp_path / "a.csv").write_text(f"slide,patient\na.svs,{name}", saved_as)
    assert read_table(tmp_path / "a.csv", str, encoding) == {2: {"slide": "a.svs", "patient": name}}


@pytest.mark.parametrize(
    ("encoding", "message"), [(None, "not UTF-8 text.*--encoding"), ("klingon", "no text encoding")]
)
def test_an_undecodable_table_is_an_error_that_names_the_cause(tmp_path, encoding, message):
    (tmp_path / "a.csv").write_text("slide,patient\na.svs,최", "cp949")
    with pytest.raises(ThyroscopeError, match=message):
        read_table(tmp_path / "a.csv", str, encoding)


def test_a_formatted_empty_cell_in_the_last_row_takes_no_memory(tmp_path):
    workbook = Workbook()
    workbook.active.append(["slide", "patient"])
    workbook.active.append(["a.svs", "P1"])
    workbook.active["H1048576"].font = Font(bold=True)
    workbook.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    table = read_table(tmp_path / "a.xlsx", str)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table == {2: {"slide": "a.svs", "patient": "P1"}}
    assert peak_bytes < 2**22
