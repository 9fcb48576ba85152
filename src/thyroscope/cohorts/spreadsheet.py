"""Read CSV and xlsx tables as rows of text, and write CSV files that are safe to open in a spreadsheet."""

import csv
import io
import json
import re
import unicodedata
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from thyroscope.errors import FileError, UsageError
from thyroscope.storage import wrap_os_errors, write_file

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
EXTRA_CELLS_KEY = ""
"""The column name under which `read_table` returns any cells beyond the header's last column."""
# A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe precedes it.
_FORMULA_START = re.compile(r"^(?='*[-=+@\t\r])")
_FORMULA_ESCAPE = re.compile(r"^'(?='*[-=+@\t\r])")

type NumberedRows = dict[int, list[str]]
"""The cells of each non-empty row, by 1-based row number."""


def read_table(
    path: Path, resolve_column: Callable[[str], str], encoding: str | None = None
) -> dict[int, dict[str, str]]:
    """Return each non-empty row as {column name: cell}, by its row number in the file.

    Args:
        path: A CSV, TSV or xlsx file with a `slide` column.
        resolve_column: Maps a heading to its column name.
        encoding: The text encoding of a CSV or TSV file. Default: UTF-8, or what its byte order mark states.
    """
    column_names, rows = read_cells(path, resolve_column, encoding)
    table = {}
    for row_number, cells in rows.items():
        row = {name: cell for name, cell in zip(column_names, cells + [""] * len(column_names), strict=False) if name}
        table[row_number] = row | (
            {EXTRA_CELLS_KEY: surplus} if (surplus := "".join(cells[len(column_names) :])) else {}
        )
    return table


def read_cells(
    path: Path, resolve_column: Callable[[str], str], encoding: str | None = None
) -> tuple[list[str], NumberedRows]:
    """Return the column names and the rows below the header, which is the widest row with a `slide` column."""
    with wrap_os_errors(path):
        content = path.read_bytes()
    text = None if path.suffix.lower() == ".xlsx" else _decode_text(path, content, encoding)
    try:
        candidates = _parse_workbook(content) if text is None else _parse_text(text)
    except Exception as error:  # openpyxl and zipfile raise many types on a damaged file.
        raise FileError(f"{path} is not a table ({error}). Save it as CSV UTF-8 or as xlsx.") from error
    headers = [
        (sum(map(bool, cells)), row_number, rows)
        for rows in candidates
        for row_number, cells in rows.items()
        if "slide" in map(resolve_column, cells)
    ]
    if not headers:
        raise FileError(
            f"{path} has no column named 'slide'. Add one with each slide's path, or map yours (--map \"File=slide\")."
        )
    _, header_row_number, rows = max(headers, key=lambda header: (header[0], -header[1]))
    column_names = [resolve_column(cell) for cell in rows[header_row_number]]
    if duplicates := [name for name, count in Counter(column_names).items() if name and count > 1]:
        raise FileError(f"{path} has two columns named '{duplicates[0]}'. Rename one.")
    body = {
        row_number: list(map(_clean_cell, cells))
        for row_number, cells in rows.items()
        if row_number > header_row_number
    }
    return column_names, {row_number: cells for row_number, cells in body.items() if any(cells)}


def format_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as UTF-8 CSV with a byte order mark for Excel, escaping text that looks like a formula."""
    escaped = table.copy()
    for name in table.columns[table.dtypes == "str"]:
        escaped[name] = table[name].map(lambda text: _FORMULA_START.sub("'", text), na_action="ignore")
    header = [_FORMULA_START.sub("'", name) for name in table.columns]
    return escaped.to_csv(index=False, header=header).encode("utf-8-sig")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_file(path, format_csv(table))


def _clean_cell(cell: str) -> str:
    return _FORMULA_ESCAPE.sub("", unicodedata.normalize("NFC", cell)).strip()


def _decode_text(path: Path, content: bytes, encoding: str | None) -> str:
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not {encoding or error.encoding.upper()} text (byte {error.start} is invalid). Save it as CSV "
            "UTF-8 or xlsx, or give its encoding: --encoding cp1252 (Western Windows), cp949 (Korean) or another."
        ) from error
    except LookupError as error:
        raise UsageError(f"There is no text encoding '{encoding}'. Give one such as cp1252 or cp949.") from error


def _parse_text(text: str) -> list[NumberedRows]:
    """Parse `text` once with each separator."""
    if "\0" in text:
        raise ValueError("it contains null bytes")
    return [
        dict(enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 1))
        for separator in ",;\t"
    ]


def _parse_workbook(content: bytes) -> list[NumberedRows]:
    from openpyxl import load_workbook  # slow to import

    return [_parse_sheet(sheet) for sheet in load_workbook(io.BytesIO(content), data_only=True).worksheets]


def _parse_sheet(sheet: "Worksheet") -> NumberedRows:
    """Return the cells as displayed: a vertically merged cell fills its rows, and a format like 000 keeps its zeros."""
    rows: dict[int, dict[int, str]] = defaultdict(dict)
    # iter_rows() would allocate every cell up to the last formatted one, which may be in row 1,048,576.
    for (row, column), cell in sorted(sheet._cells.items()):
        if cell.value is not None:
            is_padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format)
            rows[row][column] = str(cell.value).zfill(len(cell.number_format) if is_padded else 0)
    row_numbers = list(rows)
    for merged in sheet.merged_cells.ranges:
        left, top, _, bottom = merged.bounds
        for row in row_numbers[bisect_right(row_numbers, top) : bisect_right(row_numbers, bottom)]:
            rows[row][left] = rows.get(top, {}).get(left, "")
    return {row: [cells.get(column, "") for column in range(1, max(cells) + 1)] for row, cells in rows.items()}
