"""Assembly of hand-written records, without the network."""

import numpy as np
import pandas as pd
import pytest
import shapely

from thyroscope.nuclei.assembly import assemble_cells
from thyroscope.nuclei.cells import count_nuclei_in_patches, load_cell_tables, locate_in_patches
from thyroscope.nuclei.records import NUCLEUS_DTYPE, TOTALS_DTYPE, VERTEX_DTYPE, CellRecords
from thyroscope.results.group_classes import classify_groups, count_group_nuclei


def create_row_records(count, y=20, x=0, region=0, **values):
    """Return a row of nuclei of radius 4, 10 px apart from `x` + 5 on, inside a box that is 20 px high."""
    nuclei = np.zeros(count, NUCLEUS_DTYPE)
    defaults = {"region": region, "y": y, "x": x + 5 + 10 * np.arange(count), "area_um2": 16 * np.pi, "radii": 4}
    for name, value in (defaults | {"score": 0.8, "is_in_window": True} | values).items():
        nuclei[name] = value
    vertices = np.zeros(4, VERTEX_DTYPE)
    vertices["x"], vertices["y"] = shapely.get_coordinates(shapely.box(x + 1, y - 10, x + 10 * count - 1, y + 10))[:4].T
    vertices["region"], vertices["starts_ring"][0] = region, True
    return CellRecords(nuclei, vertices)


def assemble(*records, mpps=(1.0,)):
    return assemble_cells(CellRecords.concatenate(records), mpps, "detector")


@pytest.mark.parametrize(("group_count", "size", "expected"), [(6, 10, True), (5, 10, False), (6, 9, False)])
def test_adequacy_requires_six_groups_of_ten(group_count, size, expected):
    cells = assemble(*(create_row_records(size, y=50 * index + 20) for index in range(group_count)))
    assert list(cells.groups["nucleus_count"]) == [size] * group_count
    assert cells.is_adequate is expected


@pytest.mark.parametrize("flag", ["blurred", "obscured", "unfamiliar"])
def test_poorly_seen_nucleus_does_not_count_toward_adequacy(flag):
    records = [create_row_records(10, y=50 * index + 20) for index in range(6)]
    records[0].nuclei[flag][0] = True
    cells = assemble(*records)
    assert (cells.summary.adequate_group_count, cells.summary.well_seen_count, cells.is_adequate) == (5, 59, False)


def test_group_of_low_scoring_nuclei_is_listed_but_does_not_count_toward_adequacy():
    cells = assemble(create_row_records(12, score=0.7), create_row_records(12, y=80, score=[0.7] * 5 + [0.9] * 7))
    assert list(cells.groups["well_seen_count"]) == [0, 12]


def test_pieces_of_adjacent_windows_form_one_group_with_each_nucleus_once():
    left, right = create_row_records(3), create_row_records(4, x=30)
    duplicate = create_row_records(1, x=31, is_in_window=False, score=0.99)
    cells = assemble(right, CellRecords(duplicate.nuclei), left)
    assert list(cells.nuclei["x"]) == list(range(5, 70, 10))
    (group,) = cells.groups.itertuples()
    assert (group.nucleus_count, group.neighbor_distance_um, group.crowding) == (7, 10, pytest.approx(0.8))
    assert group.area_um2 == pytest.approx((68 + 3.2) * (20 + 3.2), rel=0.06)


def test_scan_regions_are_separate_and_use_their_own_pixel_size():
    cells = assemble(create_row_records(6, region=1), create_row_records(4), create_row_records(5, y=90), mpps=(1, 2))
    assert cells.groups[["group", "region", "neighbor_distance_um"]].to_numpy().tolist() == [[0, 0, 10], [1, 1, 20]]
    assert list(cells.nuclei["group"]) == [-1] * 4 + [0] * 5 + [1] * 6


def test_nuclear_area_variation_is_the_coefficient_of_variation():
    areas = [30, 40, 50, 40, 40]
    (group,) = assemble(create_row_records(5, area_um2=areas)).groups.itertuples()
    assert (group.nuclear_area_um2, group.nuclear_area_cv) == pytest.approx((40, np.sqrt(200 / 4) / 40))


@pytest.mark.parametrize("count", [0, 7])
def test_tables_survive_saving(tmp_path, count):
    cells = assemble(create_row_records(count)) if count else assemble()
    cells.save_tables(tmp_path)
    loaded = load_cell_tables(tmp_path, cells.summary)
    pd.testing.assert_frame_equal(loaded.nuclei, cells.nuclei)
    pd.testing.assert_frame_equal(loaded.groups, cells.groups)
    assert shapely.area(loaded.build_nucleus_outlines()) == pytest.approx([12 * 16 * np.sin(np.pi / 12)] * count)


@pytest.mark.parametrize(
    ("areas", "expected"),
    [
        ({"cell": 5e4, "blood": 5e4}, None),
        ({"cell": 5e4, "blood": 5e4, "unfamiliar": 4e4}, "40% of the material has an unfamiliar"),
        ({"cell": 5e4, "unresolved": 4e4}, "no nuclei are resolved in 80%"),
        ({"cell": 5e4, "ambiguous": 2e4, "doubtful_count": 30}, "40% of the material and 30 of 30 possible nuclei"),
        ({"cell": 5e4, "ambiguous": 2e4}, None),
        ({"blood": 5e4, "doubtful_count": 30}, None),
        ({"cell": 500, "unresolved": 500}, None),
    ],
)
def test_doubtful_areas_are_reasons_for_review(areas, expected):
    row = tuple(areas.get(name, 0) for name in TOTALS_DTYPE.names)
    reasons = assemble(CellRecords(totals=np.array([row], TOTALS_DTYPE))).summary.list_review_reasons()
    assert [expected in reason for reason in reasons] == ([True] if expected else [])


def test_group_class_is_the_mean_over_its_nuclei_and_nondiagnostic_never_outvotes():
    cells = assemble(create_row_records(10), create_row_records(5, y=100), create_row_records(5, y=180))
    patches = pd.DataFrame(
        [(0, 0, "I", 0.9, 0.1, 0.0, 0), (0, 80, "VI", 0.0, 0.0, 1.0, 0), (80, 0, "II", 0.1, 0.7, 0.2, 5)],
        columns=["y", "x", "label", "p_I", "p_II", "p_VI", "novelty"],
    ).assign(region=0, size=80, blurred=False)
    positions = locate_in_patches(cells.nuclei, patches)
    assert list(count_nuclei_in_patches(positions, len(patches))) == [8, 2, 5]
    groups = classify_groups(
        cells, patches, count_group_nuclei(cells, positions, len(patches)), ("I", "II", "VI")
    ).groups
    assert list(groups["label"].fillna("none")) == ["VI", "II", "none"]
    assert groups.loc[0, ["p_I", "p_II", "p_VI", "uncertainty"]].tolist() == pytest.approx([0.72, 0.08, 0.2, 0.8])
    assert list(groups["reliable"]) == [True, False, False]
