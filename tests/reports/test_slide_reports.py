"""The cell counts and the table of groups in the HTML reports of `predict` and `detect`."""

import re
from dataclasses import replace

import numpy as np
import pytest

import thyroscope
from tests.results.cell_tables import (
    DETECTOR_FINGERPRINT,
    add_cells,
    create_cell_result,
    create_cells,
    load_format_1_result,
)
from thyroscope.nuclei.adequacy import ADEQUACY_CAVEAT
from thyroscope.reports.overview import render_group_overview


@pytest.fixture
def stored_result(tmp_path):
    return load_format_1_result(tmp_path / "slides")


def export_page(source, tmp_path, **options):
    """Return the report of `source`, without its images."""
    (path,) = thyroscope.export(source, "html", tmp_path / "a.html", **options)
    return re.sub('"data:[^"]*', "", path.read_text("utf-8"))


def parse_group_table(page):
    rows = re.findall("<tr>(.*?)</tr>", re.search('<table class="groups">(.*?)</table>', page, re.DOTALL)[1])
    titles, *values = (re.findall("<t[hd]>(.*?)</t[hd]>", row) for row in rows)
    return dict(zip(titles, map(list, zip(*values, strict=True)), strict=True))


def update_manifest(result, **values):
    return replace(result, manifest=result.manifest.model_copy(update=values))


def test_case_report_has_counts_areas_and_groups(stored_result, tmp_path):
    cells = create_cells([(0, 0, 20, 10, False), (0, 0, 50, 5, True), (0, 0, 80, 11, False), (0, 0, 110, 6, False)])
    result = add_cells(stored_result, cells, [0.1, 0.8, 0.75, np.nan], is_reliable=[True, False, True, False])
    page = export_page(update_manifest(result, blood_patch_count=17), tmp_path)
    for expected_text in (
        "Low cellularity: 2 cell groups with 10 or more well-seen nuclei (6 required)",
        "<th>Nuclei</th><td>32</td>",
        "<th>Well-seen nuclei</th><td>27</td>",
        "<th>Cell groups</th><td>4</td>",
        "<th>Blood</th><td>0.250 mm²</td>",
        "<th>Acellular stain</th><td>0.125 mm²</td>",
        "Patches of blood alone, not classified: 17.",
        ADEQUACY_CAVEAT,
        f"cell detector {DETECTOR_FINGERPRINT}",
    ):
        assert expected_text in page
    assert "touching" not in page
    table = parse_group_table(page)
    assert table["Group"] == ["2", "1", "0", "3"]
    assert table["Class"] == ["VI Malignant", "VI Malignant (unreliable)", "II Benign", "Not classified"]
    assert table["Confidence"] == ["75%", "80%", "90%", "\N{EN DASH}"]
    assert table["Nuclear area (µm²)"] == ["12", "\N{EN DASH}", "12", "12"]


def test_format_1_report_says_that_cells_were_not_counted(stored_result, tmp_path):
    page = export_page(stored_result, tmp_path)
    assert "Groups of touching patches: <strong>3</strong>" in page
    assert "cells were not counted" in page
    assert not re.search("Blood|cell detector|<h2>Cell groups", page)


def test_adequacy_is_unknown_without_any_count(stored_result, tmp_path):
    assert "Adequacy: unknown" in export_page(update_manifest(stored_result, cellularity=None), tmp_path)


def test_detection_report_lists_the_largest_groups_under_pseudonyms(stored_result, tmp_path, monkeypatch):
    cells = create_cells([(0, 0, 20 * row, 5 + row, False) for row in range(14)])
    page = export_page(create_cell_result(stored_result, cells), tmp_path, codes=True)
    table = parse_group_table(page)
    assert (table["Nuclei"], "Class" in table) == ([str(count) for count in range(18, 6, -1)], False)
    for expected_text in ("Adequate: 9 cell groups", "12 of 14 groups", ADEQUACY_CAVEAT, "For research, not diagnosis"):
        assert expected_text in page
    assert not re.search(r"1\.tif|Needs review|Suggested", page)


def test_detection_report_gives_the_reasons_for_review(stored_result, tmp_path):
    cells = create_cells([(0, 0, 20, 11, True)])
    page = export_page(create_cell_result(stored_result, cells, unreadable=[(0, 0, 32, 64, 32)]), tmp_path)
    for expected_text in ("<h1>Needs review", "could not be read", "11 of 11 nuclei are blurred", "are unreliable"):
        assert expected_text in page


def test_overview_outlines_only_the_groups_of_its_scan_region(stored_result):
    groups = create_cells([(0, 0, 20, 10, False), (1, 0, 100, 10, False)], region_count=2).groups
    with thyroscope.open_slide(stored_result.manifest.slide) as slide:
        plain, outlined = (render_group_overview(slide, table, table) for table in (groups[:0], groups))
    changed_rows = np.flatnonzero((plain != outlined).any(axis=(1, 2)))
    # The outline spans y = 20 ± 7 of the slide's 128 rows.
    assert changed_rows[[0, -1]] / len(plain) == pytest.approx([13 / 128, 27 / 128], abs=0.03)
