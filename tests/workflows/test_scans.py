"""Tiling and predicting slides with several regions, focal planes, bounds or no bright background."""

import json

import cv2
import numpy as np
import pytest
import tifffile
from shapely import Point

import thyroscope
from tests.scanners.multi_file import write_dicom, write_mrxs, write_zarr
from tests.scanners.olympus import Stack, get_ets_path, write_vsi
from tests.scanners.tiffs import write_ndpi, write_scn
from tests.synthetic import (
    PATCH_SIZE,
    REAL_DATA_DIRECTORY,
    create_background,
    create_texture,
    draw_spots,
    needs_real_data,
    write_annotations,
    write_tiff,
)
from thyroscope import ThyroscopeError

LOCATION_COLUMNS = ["region", "y", "x", "size"]


def tile_slide(slide, label="", **options):
    (slide.parent / "cohort.csv").write_text(f"slide,label\n{slide.name},{label}")
    options = {"classes": "II,VI", "patch_size": PATCH_SIZE, "overwrite": True} | options
    return thyroscope.tile(slide.parent / "cohort.csv", slide.parent / "dataset", **options)


@pytest.fixture
def vsi(tmp_path):
    """Return a VSI with a spot at the same y and x in two regions, at 0.5 and 0.25 µm per pixel."""
    first = draw_spots(create_background(128, 192), {(2, 2): "II"})
    second = draw_spots(create_background(256, 256), {(1, 1): "VI", (3, 0): "VI"}, size=2 * PATCH_SIZE)
    return write_vsi(tmp_path / "a.vsi", Stack([first], "20x"), Stack([second], "40x", 0.25, codec="png"))


def test_every_region_is_predicted_at_its_own_pixel_size(vsi, model, tmp_path):
    result = thyroscope.load_result(thyroscope.predict(vsi, model, out=tmp_path / "out").path)
    expected = [[0, 64, 64, 32, "II"], [1, 64, 64, 64, "VI"], [1, 192, 0, 64, "VI"]]
    assert result.patches[[*LOCATION_COLUMNS, "label"]].to_numpy().tolist() == expected
    assert result.patches["bag"].tolist() == [0, 1, 1]
    assert result.bags[LOCATION_COLUMNS].to_numpy().tolist() == [[0, 0, 0, 128], [1, 0, 0, 256]]


def test_changed_pixel_file_invalidates_result_and_damage_is_located(vsi, model, tmp_path):
    thyroscope.predict(vsi, model, out=tmp_path / "out")
    content = get_ets_path(vsi, 1).read_bytes()
    get_ets_path(vsi, 1).write_bytes(content.replace(b"IDAT", b"\0\0\0\0"))
    with pytest.raises(ThyroscopeError, match="previous result"):
        thyroscope.predict(vsi, model, out=tmp_path / "out")
    result = thyroscope.predict(vsi, model)
    assert (len(result.patches), len(result.unread), set(result.unread["region"])) == (1, 16, {1})
    assert result.reasons[0] == "16 of the slide's patches could not be read, starting at region 1, y 0, x 0"


@pytest.mark.parametrize("name", ["a.region-1.geojson", "a.vsi - 40x.geojson", "a.geojson"])
def test_annotation_labels_only_its_region(vsi, name):
    path = write_annotations(vsi.with_name(name), ("VI", Point(70, 70)))
    if name == "a.geojson":
        content = json.loads(path.read_text())
        content["features"][0]["properties"]["metadata"] = {"region": "1"}
        path.write_text(json.dumps(content))
    patches = tile_slide(vsi).patches
    assert patches[["region", "bag", "label"]].fillna("-").to_numpy().tolist() == [
        [0, 0, "-"],
        [1, 1, "VI"],
        [1, 1, "-"],
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.geojson", "which of the 2 scan regions.*'VI' at x 70, y 60"),
        ("a.vsi - 60x.geojson", "which of the 2 scan regions"),
        ("a.vsi - Overview.geojson", "overview, which is not specimen"),
        ("a.region-2.geojson", "on region 2 .'VI' at x 70, y 60"),
    ],
)
def test_annotations_on_unknown_region_are_reported(vsi, name, message):
    write_annotations(vsi.with_name(name), ("VI", Point(70, 60)))
    with pytest.raises(ThyroscopeError, match=message):
        tile_slide(vsi)


def test_fully_cellular_region_uses_background_of_other_regions(tmp_path):
    slide = write_vsi(
        tmp_path / "a.vsi", Stack([create_background(64, 64, (150, 90, 170))]), Stack([create_background(64, 64)])
    )
    assert tile_slide(slide, drop_blood=False).patches["region"].tolist() == [0] * 4


SPOTTED_IMAGE = draw_spots(create_background(128, 192), {(0, 0): "II", (1, 2): "VI"})


@pytest.mark.parametrize(
    ("name", "write", "region"),
    [
        ("a.mrxs", lambda path: write_mrxs(path, SPOTTED_IMAGE), 0),
        ("a.scn", lambda path: write_scn(path, {(0, 0): [create_background(64, 64)], (128, 256): [SPOTTED_IMAGE]}), 1),
    ],
)
def test_qupath_uses_region_origin_and_asap_uses_canvas_origin(tmp_path, name, write, region):
    write(tmp_path / name)
    dot = '<Coordinates><Coordinate Order="0" X="326" Y="168"/></Coordinates>'
    xml = f'<ASAP_Annotations><Annotations><Annotation Type="Dot" PartOfGroup="VI">{dot}</Annotation></Annotations>'
    (tmp_path / "a.xml").write_text(xml + "</ASAP_Annotations>")
    from_asap = tile_slide(tmp_path / name).patches.dropna(subset="label")
    (tmp_path / "a.xml").unlink()
    write_annotations(tmp_path / f"a.region-{region}.geojson", ("VI", Point(70, 40)))
    from_qupath = tile_slide(tmp_path / name).patches.dropna(subset="label")
    assert (
        from_asap[LOCATION_COLUMNS].to_numpy().tolist()
        == from_qupath[LOCATION_COLUMNS].to_numpy().tolist()
        == [[region, 32, 64, 32]]
    )


@pytest.mark.parametrize("noise", [0, 6])
def test_each_patch_comes_from_its_sharpest_plane(tmp_path, model, noise):
    rng = np.random.default_rng(0)
    depths = {(0, 0): 0, (0, 3): 4, (2, 1): 2, (3, 3): 1}
    planes = []
    for z in range(5):
        plane = rng.normal(create_background(128, 128), noise)
        for cell, depth in depths.items():
            stain = draw_spots(create_background(128, 128), {cell: "VI"}) - create_background(128, 128).astype(float)
            plane += cv2.GaussianBlur(stain, (0, 0), 0.5 + 0.7 * abs(z - depth))
        planes.append(plane.clip(0, 255).astype(np.uint8))
    slide = write_vsi(tmp_path / "a.vsi", Stack(planes))
    dataset = tile_slide(slide)
    for patches in (dataset.patches, thyroscope.predict(slide, model).patches):
        assert {(y // PATCH_SIZE, x // PATCH_SIZE): z for z, y, x in patches[["plane", "y", "x"]].to_numpy()} == depths
    assert np.array_equal(dataset.read_pixels([1])[0], planes[4][:PATCH_SIZE, 3 * PATCH_SIZE :])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.ndpi", lambda path: write_ndpi(path, {0: create_texture(128, 128)}, is_fluorescence=True)),
        ("a.ome.tif", lambda path: tifffile.imwrite(path, np.full((2, 64, 64), 200, "u2"), metadata={"axes": "CYX"})),
        ("a.zarr", lambda path: write_zarr(path, [np.full((64, 64, 4), 200, "u1")])),
        ("a.tif", lambda path: write_tiff(path, draw_spots(create_background(128, 128, 0), {(1, 1): "II"}))),
    ],
)
def test_fluorescence_can_be_viewed_but_not_tiled_or_predicted(tmp_path, model, name, write):
    write(tmp_path / name)
    with thyroscope.open_slide(tmp_path / name) as slide:
        assert slide.levels[0].compute().max() > 100
    for run_command in (tile_slide, lambda path: thyroscope.predict(path, model, mpp=0.5)):
        with pytest.raises(ThyroscopeError, match=f"{name} is not brightfield"):
            run_command(tmp_path / name)
    assert not (tmp_path / "dataset").exists()


def test_eyepiece_photograph_is_brightfield(tmp_path):
    pixels = cv2.circle(create_background(512, 1024, 5), (512, 256), 230, (235, 230, 225), -1)
    assert len(tile_slide(write_tiff(tmp_path / "a.tif", pixels)).patches)


def test_directory_slide_is_tiled_and_result_keeps_full_name(tmp_path, model):
    slide = write_dicom(tmp_path / "1.2.840", [SPOTTED_IMAGE])
    assert len(tile_slide(slide, "II").patches) == 2
    assert thyroscope.predict(slide, model, out=tmp_path / "out").path.name == "1.2.840"


def test_label_aliases_persist_until_removed(tmp_path):
    slide = write_tiff(tmp_path / "a.tif", SPOTTED_IMAGE)
    write_annotations(tmp_path / "a.geojson", ("Tumor", Point(70, 40)))
    with pytest.raises(ThyroscopeError, match="cannot mean 'IX'"):
        tile_slide(slide, "PTC", map={"PTC": "IX"})
    with pytest.raises(ThyroscopeError, match="'Tumor' is not among"):
        tile_slide(slide, "PTC", map={"PTC": "VI"})
    for options in ({"map": {"tumor": "Malignant"}}, {}):
        assert tile_slide(slide, "PTC", **options).patches["label"].fillna("-").tolist() == ["-", "VI"]
    with pytest.raises(ThyroscopeError, match="previous dataset"):
        tile_slide(slide, "PTC", map={"TUMOR": "II"}, overwrite=False)
    with pytest.raises(ThyroscopeError, match="'PTC' is not among"):
        tile_slide(slide, "PTC", map={"PTC": ""})


def test_summary_counts_excluded_slides(tmp_path):
    for name in "abc":
        write_tiff(tmp_path / f"{name}.tif", SPOTTED_IMAGE)
    (tmp_path / "cohort.csv").write_text("slide,label\na.tif,II\nb.tif,III\nc.tif,V")
    thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset")
    assert (
        thyroscope.load_dataset(tmp_path / "dataset").format_summary().endswith("not among the classes: III: 1, V: 1.")
    )


@needs_real_data
def test_both_regions_of_real_vsi_are_tiled(tmp_path):
    (tmp_path / "cohort.csv").write_text(f"slide\n{REAL_DATA_DIRECTORY / 'slides' / 'sparse-jpeg2000.vsi'}")
    patches = thyroscope.tile(tmp_path / "cohort.csv", tmp_path / "dataset", drop_blood=False).patches
    # Each region has a crop of skin at y and x 1024 to 2048, and one tile of that crop at its origin.
    on_crop = patches[patches[["y", "x"]].isin(range(1024, 2048)).all(axis=1)]
    assert on_crop["region"].tolist() == [0] * 16 + [1] * 16
    assert len(patches) <= 2 * (16 + 4)
