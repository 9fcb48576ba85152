"""The export of nuclei and cell groups as GeoJSON and CSV."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from shapely.geometry import shape
from typer.testing import CliRunner

import thyroscope
from tests.results.cell_tables import (
    MPP,
    NUCLEAR_AREA,
    RADIUS,
    SPACING,
    add_cells,
    create_cell_result,
    create_cells,
    load_format_1_result,
)
from tests.synthetic import write_tiff
from thyroscope.cli.app import app
from thyroscope.cohorts.paths import PathResolver
from thyroscope.results.qupath_features import format_coordinates
from thyroscope.synthetic.smears import draw_smear
from thyroscope.workflows.export import export_job

# A group of ten, a blurred group of five on another focal plane, and a single nucleus.
ROWS = [(0, 0, 20, 10, False), (0, 2, 60, 5, True), (0, 0, 100, 1, False)]


@pytest.fixture
def stored_result(tmp_path):
    return load_format_1_result(tmp_path / "slides")


@pytest.fixture
def cell_result(stored_result):
    return create_cell_result(stored_result, create_cells(ROWS))


@pytest.fixture
def result(stored_result):
    return add_cells(stored_result, create_cells(ROWS), [0.75, 0.125], is_reliable=[True, False])


def set_chunk_size(monkeypatch, row_count):
    for module in ("file_content", "qupath_cells"):
        monkeypatch.setattr(f"thyroscope.results.{module}.ROWS_PER_CHUNK", row_count)


def read_features(path):
    return json.loads(path.read_bytes(), parse_constant=pytest.fail)["features"]


def get_labels(features):
    return [feature["properties"]["classification"]["name"] for feature in features]


def export_names(source, output_path, **options):
    return [path.name for path in thyroscope.export(source, output_path.suffix[1:], output_path, **options)]


def test_nuclei_are_detections_with_outlines_planes_and_measurements(cell_result, tmp_path):
    assert export_names(cell_result, tmp_path / "a.geojson") == ["a.geojson"]
    nuclei = read_features(tmp_path / "a.geojson")[2:]
    outlines = [shape(feature["geometry"]) for feature in nuclei]
    expected_centers = [(SPACING * (index + 1), y) for _, _, y, count, _ in ROWS for index in range(count)]
    expected_outlines = shapely.buffer(shapely.points(expected_centers), RADIUS, quad_segs=6)
    assert shapely.hausdorff_distance(outlines, expected_outlines).max() < 0.01
    assert all(ring[0] == ring[-1] for feature in nuclei for ring in feature["geometry"]["coordinates"])
    planes = [feature["geometry"].get("plane") for feature in nuclei]
    assert planes == [None] * 10 + [{"c": -1, "z": 2, "t": 0}] * 5 + [None]

    assert get_labels(nuclei) == ["Nucleus"] * 16
    assert {feature["properties"]["objectType"] for feature in nuclei} == {"detection"}
    measurements = [feature["properties"]["measurements"] for feature in nuclei]
    assert [values.get("Group") for values in measurements] == [0] * 10 + [1] * 5 + [None]
    assert [values["Well seen"] for values in measurements] == [1] * 10 + [0] * 5 + [1]
    expected = {"Area µm^2": NUCLEAR_AREA, "Perimeter µm": 48 * RADIUS * MPP * np.sin(np.pi / 24), "Elongation": 1}
    expected |= {"Chromatin density OD": 0.5, "Detection score": 0.875}
    assert {name: measurements[0][name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_groups_are_detections_without_their_missing_measurements(cell_result, tmp_path):
    groups = read_features(thyroscope.export(cell_result, "geojson", tmp_path / "a.geojson")[0])[:2]
    assert get_labels(groups) == ["Cell group"] * 2
    assert [feature["properties"]["objectType"] for feature in groups] == ["detection"] * 2
    assert groups[1]["geometry"]["plane"]["z"] == 2
    well_seen, blurred = (feature["properties"]["measurements"] for feature in groups)
    expected = {"Nucleus count": 10, "Mean nuclear area µm^2": NUCLEAR_AREA, "Neighbor distance µm": SPACING * MPP}
    expected["Group area µm^2"] = shape(groups[0]["geometry"]).area * MPP**2
    assert {name: well_seen[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert (blurred["Well-seen nucleus count"], "Mean nuclear area µm^2" in blurred) == (0, False)


def test_coordinates_keep_holes_and_large_values():
    polygons = np.array([shapely.box(0, 0, 9, 9) - shapely.box(2, 2, 3.25, 3), shapely.box(-1.5, 0, 999_999.25, 1e-7)])
    actual = [json.loads(text) for text in format_coordinates(polygons, decimals=7)]
    assert actual == [json.loads(shapely.to_geojson(polygon))["coordinates"] for polygon in polygons]


@pytest.mark.parametrize(
    ("suffix", "patch_names"), [(".geojson", ["a.geojson"]), (".csv", ["a.csv", "a.bags.csv"])], ids=["geojson", "csv"]
)
def test_cells_of_a_prediction_are_written_beside_unchanged_files(stored_result, result, tmp_path, suffix, patch_names):
    before, after = tmp_path / "before", tmp_path / "after"
    assert export_names(stored_result, before / f"a{suffix}") == patch_names
    assert export_names(result, after / f"a{suffix}") == [*patch_names, f"a.groups{suffix}", f"a.nuclei{suffix}"]
    assert all((before / name).read_bytes() == (after / name).read_bytes() for name in patch_names)


def test_classified_groups_have_probabilities_and_unreliable_groups_need_review(result, tmp_path):
    _, groups, nuclei = map(read_features, thyroscope.export(result, "geojson", tmp_path / "a.geojson"))
    assert (get_labels(groups), get_labels(nuclei)) == (["VI", "Needs review"], ["Nucleus"] * 16)
    assert groups[0]["properties"]["classification"]["color"] == [0xD5, 0x5E, 0x00]
    assert groups[0]["properties"]["measurements"].items() >= {"p_II": 0.25, "p_VI": 0.75, "uncertainty": 0.25}.items()


def test_each_scan_region_has_its_own_files(stored_result, tmp_path):
    cells = create_cells([(0, 0, 20, 5, False), (2, 0, 20, 6, False)], region_count=3)

    def list_regions(source, name):
        paths = thyroscope.export(source, "geojson", tmp_path / name)
        return {
            path.name: [item.region for item in thyroscope.load_annotations(path, include_predictions=True)]
            for path in paths
        }

    assert list_regions(create_cell_result(stored_result, cells, region_count=3), "a.geojson") == {
        "a.region-0.geojson": [0] * 6,
        "a.region-1.geojson": [],
        "a.region-2.geojson": [2] * 7,
    }
    regions = list_regions(add_cells(stored_result, cells, [1, 0], region_count=3), "b.geojson")
    assert len(regions) == 9
    assert (regions["b.groups.region-2.geojson"], regions["b.nuclei.region-2.geojson"]) == ([2], [2] * 6)


def test_slide_without_nuclei_gives_empty_files_and_marks_unreadable_patches(stored_result, tmp_path):
    blank = create_cell_result(stored_result, create_cells([]), unreadable=[(0, 0, 32, 64, 32)])
    (tile,) = read_features(thyroscope.export(blank, "geojson", tmp_path / "a.geojson")[0])
    assert (get_labels([tile]), shape(tile["geometry"]).bounds) == (["Could not be read"], (64, 32, 96, 64))
    assert export_names(blank, tmp_path / "a.csv") == ["a.csv", "a.groups.csv", "a.unread.csv"]
    nuclei = pd.read_csv(tmp_path / "a.csv")
    assert (len(nuclei), "area_um2" in nuclei) == (0, True)


@pytest.mark.parametrize("removed_properties", [(), ("metadata", "measurements"), ("name",)])
def test_exported_cells_are_labels_only_once_accepted(result, cell_result, tmp_path, removed_properties):
    paths = thyroscope.export(result, "geojson", tmp_path / "a.geojson")[1:]
    paths += thyroscope.export(cell_result, "geojson", tmp_path / "b.geojson")
    features = [feature for path in paths for feature in read_features(path)]
    for feature in features:
        for key in removed_properties:
            del feature["properties"][key]
    path = tmp_path / "edited.geojson"
    path.write_text(json.dumps(features))
    assert thyroscope.load_annotations(path) == []
    assert [item.label for item in thyroscope.load_annotations(path, include_predictions=True)].count("Nucleus") == 32

    features[0]["properties"]["name"] = "Accepted"
    features[18]["properties"]["classification"]["name"] = "II"
    path.write_text(json.dumps(features))
    assert [annotation.label for annotation in thyroscope.load_annotations(path)] == ["VI", "II"]


def test_exports_beside_a_slide_are_not_its_annotations(result, cell_result):
    slide_path = Path(result.manifest.slide)
    thyroscope.export(result, "geojson", slide_path.with_name("1-result.geojson"))
    thyroscope.export(cell_result, "geojson", slide_path.with_name("1.nuclei.geojson"))
    for output_path in (slide_path.parent, slide_path.with_name("1.tif.geojson")):
        with pytest.raises(thyroscope.ThyroscopeError, match="own annotations"):
            thyroscope.export(cell_result, "geojson", output_path, overwrite=True)
    assert PathResolver().find_annotations(slide_path) == ()


def test_reserved_names_apply_to_the_additional_files(result, tmp_path):
    result = replace(result, manifest=result.manifest.model_copy(update={"slide": str(tmp_path / "a.nuclei.tif")}))
    with pytest.raises(thyroscope.ThyroscopeError, match=r"a\.nuclei\.geojson is a file name reserved"):
        thyroscope.export(result, "geojson", tmp_path / "a.geojson")
    assert not list(tmp_path.glob("*.geojson"))


def test_csv_has_the_tables_and_escapes_or_pseudonymizes_the_slide_name(cell_result, tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 3)
    named = replace(cell_result, manifest=cell_result.manifest.model_copy(update={"slide": "/lab/=Kim.tif"}))
    nuclei, groups = map(pd.read_csv, thyroscope.export(named, "csv", tmp_path / "a.csv"))
    pd.testing.assert_frame_equal(nuclei.drop(columns="slide"), named.nuclei, check_dtype=False)
    pd.testing.assert_frame_equal(
        groups.drop(columns="slide"), named.groups.drop(columns="geometry"), check_dtype=False
    )
    assert {*nuclei["slide"], *groups["slide"]} == {"'=Kim.tif"}
    for output_format in ("csv", "geojson"):
        for path in thyroscope.export(named, output_format, tmp_path, codes=True):
            assert "Kim" not in path.name + path.read_text("utf-8")


@pytest.mark.parametrize("suffix", [".geojson", ".csv"])
def test_no_file_is_written_if_one_has_other_content(result, tmp_path, monkeypatch, suffix):
    patch_path, *_, nucleus_path = thyroscope.export(result, suffix[1:], tmp_path / f"a{suffix}")
    content = nucleus_path.read_bytes()
    set_chunk_size(monkeypatch, 3)
    assert export_names(result, patch_path)[-1] == nucleus_path.name
    patch_path.unlink()
    for edited in (content + b" ", content[:-1], content[:-1] + b"x"):
        nucleus_path.write_bytes(edited)
        with pytest.raises(thyroscope.ThyroscopeError, match="already exists"):
            export_names(result, patch_path)
        assert (patch_path.exists(), nucleus_path.read_bytes()) == (False, edited)
    export_names(result, patch_path, overwrite=True)
    assert nucleus_path.read_bytes() == content


def test_canceled_export_keeps_the_previous_file(cell_result, tmp_path):
    (path := tmp_path / "out" / "a.geojson").parent.mkdir()
    path.write_text("previous")
    job = export_job(cell_result, "geojson", path, overwrite=True)
    assert next(event for event in job if event.done == 2).total > 2
    job.close()
    assert [file.read_text() for file in path.parent.iterdir()] == ["previous"]


def test_memory_is_bounded_by_the_chunk_size(stored_result, tmp_path, monkeypatch):
    set_chunk_size(monkeypatch, 100)
    source = create_cell_result(stored_result, create_cells([(0, 0, 20 * row, 500, False) for row in range(10)]))
    # The first export imports modules, which would count as allocations.
    thyroscope.export(source, "geojson", tmp_path / "a.geojson")
    tracemalloc.start()
    try:
        (path,) = thyroscope.export(source, "geojson", tmp_path / "b.geojson")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 2
    assert len(read_features(path)) == 5010


def test_sources_of_the_wrong_kind_are_rejected(result, cell_result, tmp_path):
    with pytest.raises(thyroscope.ThyroscopeError, match="Pass a model instead"):
        thyroscope.export(cell_result, "wsinfer", tmp_path / "out")
    with pytest.raises(thyroscope.ThyroscopeError, match="Pass the result"):
        thyroscope.export(result.cells, "csv", tmp_path / "a.csv")


def test_command_exports_the_output_of_detect(tmp_path):
    smear = draw_smear([["II"]], seed=0, square_size=320, has_blood=False)
    cells = thyroscope.detect_cells(write_tiff(tmp_path / "case.tif", smear.pixels), out=tmp_path / "cells")
    for output_format in ("geojson", "csv", "html"):
        arguments = ["export", str(cells.path), "--to", output_format, "--out", str(tmp_path / f"a.{output_format}")]
        assert CliRunner().invoke(app, arguments).exit_code == 0
    group, *nuclei = thyroscope.load_annotations(tmp_path / "a.geojson", include_predictions=True)
    assert group.geometry.intersection(smear.groups[0].outline).area > 0.7 * smear.groups[0].outline.area
    outlines = shapely.union_all([nucleus.geometry for nucleus in nuclei])
    assert shapely.contains_xy(outlines, smear.centers[:, ::-1]).mean() > 0.7
    assert len(pd.read_csv(tmp_path / "a.csv")) == len(nuclei)
    assert f"<th>Nuclei</th><td>{len(nuclei)}</td>" in (tmp_path / "a.html").read_text("utf-8")
