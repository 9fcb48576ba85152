"""The GeoJSON export of a result, and the exclusion of its predictions from labels."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import shapely
from napari.layers import Layer
from shapely.geometry import mapping, shape

import thyroscope
from tests.synthetic import PATCH_SIZE, create_background, draw_spots, write_tiff
from thyroscope.cohorts.paths import PathResolver
from thyroscope.geometry import Grid
from thyroscope.plugin.reader import read_annotations, write_annotations
from thyroscope.progress import LogMessage, run_job
from thyroscope.results.export_files import build_geojson_files
from thyroscope.results.qupath import format_result_geojson
from thyroscope.slides.annotations.placement import load_slide_annotations
from thyroscope.workflows.view import load_annotations_job

USER_FEATURE = {
    "type": "Feature",
    "geometry": mapping(shapely.Point(2.5 * PATCH_SIZE, 2.5 * PATCH_SIZE)),
    "properties": {"objectType": "annotation", "classification": {"name": "II"}},
}


def create_result(cells, slide="a.tif", margin=0):
    """Return a stub result. `cells` is a grid of 0 (no patch), 1 (II), 2 (VI), 3 (novel) and 4 (unreadable)."""
    cells = np.array(cells)
    rows, columns = np.nonzero(cells)
    values = cells[rows, columns]
    table = pd.DataFrame({"region": 0, "plane": 0, "y": rows * PATCH_SIZE, "x": columns * PATCH_SIZE})
    p_malignant = np.where(values == 2, 0.75, 0.125)
    patches = table.assign(
        label=np.where(values == 2, "VI", "II"), p_II=1 - p_malignant, p_VI=p_malignant, novelty=1000.0 * (values == 3)
    )
    patches["attention"] = np.where(columns % 2, np.nan, 0.5)
    grid = Grid(cells.shape[0] * PATCH_SIZE - margin, cells.shape[1] * PATCH_SIZE - margin, PATCH_SIZE, 4)
    layout = SimpleNamespace(grids=[grid], classes=("II", "VI"), is_ensemble=False)
    manifest = SimpleNamespace(layout=layout, slide=str(slide), slide_mpps=[0.5])
    return SimpleNamespace(
        manifest=manifest,
        path=None,
        cells=None,
        get_patch_predictions=lambda: patches[values < 4],
        unread=table[values == 4],
    )


def export_features(cells, removed_properties=(), margin=0):
    features = json.loads(format_result_geojson(create_result(cells, margin=margin), 0))["features"]
    for feature in features:
        for key in removed_properties:
            feature["properties"].pop(key, None)
    return features


def select_features(features, object_type, label):
    return [
        feature
        for feature in features
        if (feature["properties"]["objectType"], feature["properties"]["classification"]["name"])
        == (object_type, label)
    ]


def parse_geometries(features):
    return [shape(feature["geometry"]) for feature in features]


def write_features(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.mark.parametrize("seed", range(12))
def test_merged_regions_are_the_valid_polygons_of_the_geos_union(seed):
    rng = np.random.default_rng(seed)
    special_cases = [np.ones((9, 7), int), np.indices((9, 7)).sum(axis=0) % 2]
    cells = special_cases[seed] if seed < 2 else (rng.random((23, 19)) < seed / 13).astype(int)
    features = export_features(cells, margin=5)
    rows, columns = np.nonzero(cells)
    bounds = shapely.box(0, 0, cells.shape[1] * PATCH_SIZE - 5, cells.shape[0] * PATCH_SIZE - 5)
    tiles = shapely.box(
        columns * PATCH_SIZE, rows * PATCH_SIZE, (columns + 1) * PATCH_SIZE, (rows + 1) * PATCH_SIZE
    ) & np.array(bounds)
    expected = shapely.union_all(tiles)
    merged = shapely.MultiPolygon(parse_geometries(select_features(features, "annotation", "II")))
    assert merged.is_valid
    assert merged.equals(expected)
    assert len(merged.geoms) == shapely.get_num_geometries(expected)
    assert shapely.equals(parse_geometries(select_features(features, "tile", "II")), tiles).all()


def test_measurements_omit_missing_values():
    properties = [feature["properties"] for feature in export_features([[2, 2, 4]])]
    tiles = [tile for tile in properties if tile["objectType"] == "tile"]
    common = {"p_II": 0.25, "p_VI": 0.75, "novelty": 0}
    assert [tile["measurements"] for tile in tiles] == [common | {"attention": 0.5}, common, {}]


# The properties that an exported feature loses in each scenario.
REMOVED_PROPERTIES = {
    "copied": (),
    "measurements excluded in QuPath": ("metadata", "measurements"),
    "names cleared in QuPath": ("name",),
    "unmarked": ("name", "metadata"),
    "unmarked, measurements excluded": ("name", "metadata", "measurements"),
}
parametrize_removed_properties = pytest.mark.parametrize(
    "removed_properties", REMOVED_PROPERTIES.values(), ids=REMOVED_PROPERTIES
)


@parametrize_removed_properties
def test_only_user_annotations_are_loaded(tmp_path, caplog, removed_properties):
    features = export_features([[1, 1, 0], [2, 1, 3], [4, 0, 1]], removed_properties, margin=5)
    path = write_features(tmp_path / "a.geojson", [*features, USER_FEATURE])
    annotations = thyroscope.load_annotations(path)
    assert [annotation.geometry for annotation in annotations] == [shape(USER_FEATURE["geometry"])]
    assert "predictions are not used as labels (12 of 13 objects)" in caplog.text


@parametrize_removed_properties
def test_a_relabeled_or_accepted_prediction_is_a_label(tmp_path, removed_properties):
    features = export_features([[1, 1, 0, 2, 2, 0, 1]], removed_properties)
    select_features(features, "annotation", "VI")[0]["properties"]["name"] = "accepted"
    select_features(features, "annotation", "II")[0]["properties"]["classification"]["name"] = "VI"
    annotations = thyroscope.load_annotations(write_features(tmp_path / "a.geojson", features))
    actual = [(annotation.label, annotation.geometry.bounds[0]) for annotation in annotations]
    assert actual == [("VI", 0), ("VI", 3 * PATCH_SIZE)]
    saved_path = thyroscope.save_annotations(annotations, tmp_path / "b.geojson")[0]
    assert thyroscope.load_annotations(saved_path) == annotations


@pytest.mark.parametrize("removed_properties", [(), ("name", "metadata")])
def test_a_relabeled_tile_is_a_label_and_a_renamed_region_is_not(tmp_path, removed_properties):
    region, first_tile, second_tile = export_features([[1, 1]], removed_properties)
    region["properties"]["name"] = "check this"
    second_tile["properties"]["classification"]["name"] = "VI"
    (annotation,) = thyroscope.load_annotations(
        write_features(tmp_path / "a.geojson", [region, first_tile, second_tile])
    )
    assert (annotation.label, annotation.geometry.bounds) == ("VI", (PATCH_SIZE, 0, 2 * PATCH_SIZE, PATCH_SIZE))


@parametrize_removed_properties
def test_predictions_stay_marked_through_napari_layers(tmp_path, removed_properties):
    path = write_features(tmp_path / "a.geojson", [*export_features([[1, 2]], removed_properties), USER_FEATURE])
    layers = [Layer.create(*data).as_layer_data_tuple() for data in read_annotations(str(path))]
    (saved_path,) = write_annotations(str(tmp_path / "b.geojson"), layers)
    annotations = thyroscope.load_annotations(saved_path, include_predictions=True)
    assert [annotation.is_prediction for annotation in annotations] == [True] * 4 + [False]


def test_tiling_importing_and_projects_exclude_predictions(tmp_path, caplog):
    slide_path = write_tiff(
        tmp_path / "case.ome.tif",
        draw_spots(create_background(4 * PATCH_SIZE, 4 * PATCH_SIZE), {(0, 0): "II", (2, 2): "II"}),
    )
    path = write_features(tmp_path / "case.geojson", export_features([[2, 3]]))
    (tmp_path / "cohort.csv").write_text("slide,label\ncase.ome.tif,II")
    dataset = thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset", classes="II,VI", patch_size=PATCH_SIZE)
    assert dataset.patches[["label", "label_source"]].to_numpy().tolist() == [["II", "slide"]] * 2
    assert caplog.text.count("predictions are not used as labels (4 of 4") == 1

    write_features(path, [*export_features([[2, 3]]), USER_FEATURE])
    events = []
    with thyroscope.open_slide(slide_path) as slide:
        for annotations in (
            load_slide_annotations(slide, path),
            run_job(load_annotations_job([path], slide), events.append),
        ):
            assert [annotation.label for annotation in annotations] == ["II"]
    assert ["(4 of 5" in event.text for event in events if isinstance(event, LogMessage)] == [True]


def test_an_exported_result_does_not_hide_xml_annotations(tmp_path):
    write_features(tmp_path / "a.geojson", export_features([[1]]))
    (tmp_path / "a.xml").write_text("<Annotations></Annotations>")
    assert tmp_path / "a.xml" in PathResolver().find_annotations(tmp_path / "a.svs")


@pytest.mark.parametrize(
    "name",
    ["case.geojson", "CASE.ome.geojson", "case.ome.tif.json", "case.region-0.geojson", "case.ome.tif - 20x.geojson"],
)
def test_export_rejects_the_slides_annotation_file_names(tmp_path, name):
    result = create_result([[1]], tmp_path / "case.ome.tif")
    with pytest.raises(thyroscope.ThyroscopeError, match="own annotations"):
        build_geojson_files(result, tmp_path / name)
    for path in (tmp_path / "results" / name, tmp_path / f"result-{name}"):
        assert list(build_geojson_files(result, path)) == [path]
