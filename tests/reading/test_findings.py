"""The findings of a slide, their sections, and the reader's marks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests.cell_grid import build_cell_grid, build_grid_result
from tests.reading.grid_case import LABELS, NUCLEUS_COLOR, ORIGINS
from tests.results.cell_tables import load_format_1_result
from thyroscope import open_slide
from thyroscope.geometry import Point
from thyroscope.reading.assessment import assess_slide
from thyroscope.reading.frames import Frame, read_frame, select_scale_bar
from thyroscope.reading.selection import build_sections, get_evidence_filter
from thyroscope.slides.annotations.annotation import Annotation
from thyroscope.workflows.project.cases import Case


def list_sections(reading, *arguments):
    return {section.title: sorted(section.rows.tolist()) for section in build_sections(reading, *arguments)}


def test_sections_are_ordered_by_severity(grid):
    assert list(list_sections(grid.open_case().reading).items()) == [
        ("VI Malignant", [2]),
        ("IV Follicular neoplasm", [4]),
        ("II Benign", [0, 1, 3, 5, 6, 7]),
    ]


def test_each_reason_leads_to_its_evidence_even_within_or_outside_a_group(grid):
    other_patches = [
        {"y": 1024, "x": 256, "label": "VI"},  # Half of group 6.
        {"y": 1280, "x": 512, "label": "VI"},
        {"y": 1280, "x": 768, "label": "II"},
        {"y": 1280, "x": 1280, "label": "II", "novelty": 2},
        {"y": 0, "x": 0, "label": "II", "blurred": True},  # All of group 0.
    ]
    cells = build_cell_grid(ORIGINS, (3, 4), mpp=0.5)
    reading = grid.open_case(build_grid_result(grid.slide, cells, LABELS, other_patches, "II")).reading
    centers_by_reason = {}
    for reason in assess_slide(reading).review_reasons:
        rows = np.concatenate([s.rows for s in build_sections(reading, get_evidence_filter(reason, reading.findings))])
        centers_by_reason[reason.label or reason.evidence] = {reading.get_frame(row).center[1:] for row in rows}
    assert centers_by_reason == {
        "IV": {(624, 636)},
        "groups": {(y + 24, x + 36) for y, x in ORIGINS},  # Too few nuclei are in reliable benign patches.
        "VI": {(124, 1136), (1124, 256), (1408, 640)},
        "unreliable": {(124, 136), (1408, 1408)},
    }
    assert list(reading.findings["focus"][:8]) == [""] * 6 + ["VI", ""]


def test_adequacy_follows_the_overrides_and_a_lost_adequacy_is_a_reason(grid):
    reading = grid.open_case().reading
    assert assess_slide(reading).cellularity.describe_adequacy() == "Adequate: 7 groups"
    assert assess_slide(reading).cellularity.blurred_fraction == 1 / 8
    for row, is_counted in ((0, False), (1, False), (2, False), (7, True)):
        reading.update_mark(row, is_counted=is_counted)
    assessment = assess_slide(grid.open_case().reading)
    assert assessment.cellularity.describe_adequacy() == "Low cellularity: 5 groups (4 overrides)"
    assert "after the reader's overrides" in assessment.review_reasons[0].text


def test_marks_follow_their_groups_into_a_new_result_and_none_is_dropped(grid):
    first_window, second_window = grid.open_case().reading, grid.open_case().reading
    first_window.update_mark(2, is_flagged=True)
    second_window.update_mark(4, is_pinned=True)
    first_window.mark_seen(2)
    first_window.coverage.save()
    # The new detector shifts and reorders the groups, and misses group 4.
    cells = build_cell_grid([np.add(ORIGINS[2], 5), ORIGINS[0]], (3, 4), mpp=0.5)
    reading = grid.open_case(build_grid_result(grid.slide, cells, ["II", "II"])).reading
    flags = reading.findings[["is_flagged", "is_seen", "is_pinned"]].to_numpy().tolist()
    assert flags == [[True, True, False], [False, False, False], [False, False, True]]
    assert (list_sections(reading)["Marked earlier"], reading.get_frame(2).center) == ([2], (0, 624, 636))
    reading.update_mark(2, is_pinned=False)
    assert len(grid.open_case().reading.saved.marks) == 1


def test_tagged_annotations_have_sections_and_keep_their_pins(grid):
    colloid = Annotation(None, shapely.box(300, 300, 400, 400), region=0, tags=("Colloid", "Macrophages"))
    reading = grid.open_case().reading
    assert reading.update_tagged_findings([colloid, Annotation("II", shapely.Point(5, 5))])
    assert (list_sections(reading)["Colloid"], list_sections(reading)["Macrophages"]) == ([8], [9])
    reading.update_mark(8, is_pinned=True)
    reading = grid.open_case().reading
    reading.update_tagged_findings([colloid])
    assert reading.findings[["tag", "is_pinned"]][8:].to_numpy().tolist() == [["Colloid", True], ["Macrophages", False]]
    reading.update_tagged_findings([])
    assert ("Colloid" in list_sections(reading), "Macrophages" in list_sections(reading)) == (True, False)


def test_coverage_is_the_union_of_the_saved_views(grid):
    for frame in (Frame(0, 0, 0, 0, 768, 768), Frame(0, 0, 384, 384, 1152, 1152)):
        coverage = grid.open_case().reading.coverage
        assert (coverage.add_view(frame), coverage.add_view(frame)) == (True, False)
        coverage.save()
    assert grid.open_case().reading.coverage.masks[0].mean() == 1 / 4 + 1 / 4 - 1 / 16


def test_a_groups_image_is_centered_and_whole(grid):
    reading = grid.open_case().reading
    pixels, width_um = read_frame(grid.slide, reading.get_frame(6).add_surroundings(0.5), 200)
    rows, columns = (pixels[..., 1] < (NUCLEUS_COLOR[1] + 240) / 2).nonzero()
    assert (rows.mean(), columns.mean()) == pytest.approx((99.5, 99.5), abs=1)
    assert np.ptp(columns) * width_um / 200 == pytest.approx((3 * 24 + 14) * 0.5, abs=1)
    assert [reading.find_row(Point(0, 1124, x), 10) for x in (256, 325, 340)] == [6, 6, None]


@given(st.floats(1, 1e5))
def test_a_scale_bar_has_the_length_that_it_states(width_um):
    text, fraction = select_scale_bar(width_um)
    value, unit = text.split()
    assert float(value) * {"µm": 1, "mm": 1000}[unit] == pytest.approx(fraction * width_um)
    assert 0.35 / 2.5 - 1e-9 <= fraction <= 0.35 + 1e-9


def test_unreadable_patches_are_findings(grid):
    unreadable = pd.DataFrame({"region": [0], "plane": [0], "y": [256], "x": [512], "size": [256]})
    assert list_sections(grid.open_case(replace(grid.result, unread=unreadable)).reading)["Unreadable"] == [8]


def test_a_format_1_result_lists_its_patches_and_reasons(tmp_path):
    result = load_format_1_result(tmp_path / "slides")
    with open_slide(result.manifest.slide) as slide:
        reading = Case.open(slide, None, result, None).reading
    assert sum(map(len, list_sections(reading).values())) == len(result.patches)
    assert [reason.text for reason in assess_slide(reading).reasons] == result.reasons
