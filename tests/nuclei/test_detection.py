"""The shipped detector on rendered smears, whose labels are exact."""

from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile

import thyroscope
from tests.nuclei.scenes import add_blood, capture_canvas, create_canvas, detect_in_pixels, match_centers
from tests.synthetic import REAL_DATA_DIRECTORY, corrupt_tile, needs_real_data, write_tiff
from thyroscope.nuclei.outlines import build_polygons
from thyroscope.synthetic.acellular import draw_colloid
from thyroscope.synthetic.canvas import sample_lattice
from thyroscope.synthetic.groups import BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP, draw_group
from thyroscope.synthetic.nuclei import NuclearFeatures, draw_nucleus
from thyroscope.synthetic.single_cells import draw_cytoplasm, draw_lymphocyte, draw_neutrophil


@pytest.fixture(scope="module")
def smear():
    """Return a canvas with six groups in blood, and their outlines."""
    canvas = create_canvas(512, 768)
    centers = [np.array([y, x], float) for y in (128, 384) for x in (128, 384, 640)]
    kinds = [BENIGN_SHEET, MICROFOLLICLES, PAPILLARY_GROUP] * 2
    outlines = [draw_group(canvas, center, 72, kind) for center, kind in zip(centers, kinds, strict=True)]
    add_blood(canvas)
    return canvas, outlines


@pytest.mark.parametrize(("stain", "mpp"), [("romanowsky", 0.5), ("pap", 0.5), ("romanowsky", 0.23)])
def test_nuclei_groups_and_areas_match_the_labels(tmp_path, smear, stain, mpp):
    canvas, outlines = smear
    scale = 0.5 / mpp
    pixels = cv2.resize(capture_canvas(canvas, stain), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
    cells = detect_in_pixels(tmp_path, pixels, mpp)
    matches = match_centers(scale * canvas.centers, cells.nuclei, 4 * scale)
    assert (matches >= 0).mean() > 0.92
    assert len(cells.nuclei) == pytest.approx(len(matches), rel=0.07)
    expected_areas = shapely.area(build_polygons(canvas.centers, canvas.radii))[matches >= 0] / 4
    assert np.median(np.abs(cells.nuclei["area_um2"].to_numpy()[matches[matches >= 0]] / expected_areas - 1)) < 0.1
    detected = shapely.transform(shapely.union_all(cells.groups["geometry"]), lambda points: points / scale)
    expected = shapely.union_all(outlines)
    assert detected.intersection(expected).area / detected.union(expected).area > 0.7
    assert cells.summary.blood_area_mm2 == pytest.approx(canvas.blood_mask.sum() / 4e6, rel=0.15)
    assert (cells.is_adequate, cells.review_reasons) == (True, [])


def test_group_measurements_separate_papillary_from_benign_nuclei(tmp_path, smear):
    groups = detect_in_pixels(tmp_path, capture_canvas(smear[0])).groups
    benign, papillary = (groups[abs(groups["x"] - x) < 60].mean(numeric_only=True) for x in (128, 640))
    assert benign["nuclear_area_um2"] == pytest.approx(np.pi * (BENIGN_SHEET.nuclei.radius / 2) ** 2, rel=0.12)
    assert benign["neighbor_distance_um"] == pytest.approx(0.85 * 3.3 * BENIGN_SHEET.nuclei.radius / 2, rel=0.15)
    for name in ("nuclear_area_um2", "elongation", "irregularity", "crowding"):
        assert papillary[name] > benign[name], name
    assert papillary["chromatin_density"] < benign["chromatin_density"]


def test_nucleus_on_a_window_border_counts_once(tmp_path):
    canvas = create_canvas(1200, 1200)
    # Bags meet at 1024 px, and isolated patches are separate windows, which meet at multiples of 256 px.
    offsets = np.linspace(-9, 9, 25)
    centers = [(1024 + offset, 30 + 38 * index) for index, offset in enumerate(offsets)]
    centers += [(x, y) for y, x in centers] + [(1024, 1024), (256, 256), (512.4, 100)]
    for center in np.array(centers, float):
        draw_cytoplasm(canvas, center, canvas.sample_outline(12), 1)
        draw_nucleus(canvas, center, NuclearFeatures())
    nuclei = detect_in_pixels(tmp_path, capture_canvas(canvas)).nuclei
    assert sorted(match_centers(canvas.centers, nuclei)) == list(range(len(centers)))
    assert len(nuclei) == len(centers)


def test_group_on_a_corner_of_four_bags_is_one_group(tmp_path):
    canvas = create_canvas(1200, 1200)
    draw_group(canvas, np.array([1024.0, 1024.0]), 90, BENIGN_SHEET)
    pixels = capture_canvas(canvas)
    (split,) = detect_in_pixels(tmp_path, pixels).groups.itertuples()
    (whole,) = detect_in_pixels(tmp_path, pixels[640:, 640:]).groups.itertuples()
    assert split.nucleus_count == whole.nucleus_count == len(canvas.centers)
    assert split.area_um2 == pytest.approx(whole.area_um2, rel=0.03)


def test_blood_with_scattered_leukocytes_and_colloid_has_no_group(tmp_path):
    canvas = create_canvas(512, 512)
    for index, (y, x) in enumerate(np.mgrid[30:300:55, 30:500:55].reshape(2, -1).T):
        (draw_lymphocyte, draw_neutrophil)[index % 2](canvas, np.array([y, x], float))
    draw_colloid(canvas, np.array([410.0, 256.0]), 60, 1.5)
    colloid_area = canvas.acellular_mask.sum() / 4e6
    add_blood(canvas, 0.3)
    cells = detect_in_pixels(tmp_path, capture_canvas(canvas))
    assert len(cells.nuclei) == pytest.approx(len(canvas.centers), rel=0.2)
    assert (len(cells.groups), cells.is_adequate) == (0, False)
    assert cells.summary.acellular_area_mm2 == pytest.approx(colloid_area, rel=0.3)


@pytest.mark.parametrize("fault", ["blur", "green nuclei", "enlarged", "reduced", "coarse"])
def test_smear_outside_the_detectors_range_needs_review(tmp_path, smear, fault):
    pixels = capture_canvas(smear[0], blur_sigma=3.5 if fault == "blur" else 0.65)
    if fault == "green nuclei":
        pixels = pixels[..., [0, 2, 1]]
    if fault == "coarse":
        pixels = cv2.resize(pixels, None, fx=1 / 3, fy=1 / 3, interpolation=cv2.INTER_AREA)
    if fault == "reduced":
        pixels = np.tile(pixels, (2, 2, 1))
    if fault == "enlarged":
        pixels = cv2.resize(pixels[:256, :384], None, fx=3, fy=3)
    cells = detect_in_pixels(tmp_path, pixels, {"reduced": 0.14, "coarse": 1.5}.get(fault, 0.5))
    assert cells.review_reasons
    assert "Needs review" in cells.format_summary()
    assert fault == "coarse" or not cells.is_adequate


def test_each_nucleus_is_found_on_its_sharpest_plane(tmp_path):
    canvas = create_canvas(256, 512)
    for x in (128, 384):
        draw_group(canvas, np.array([128.0, x]), 60, replace(BENIGN_SHEET, jitter=0.05))
    sharp, blurred = capture_canvas(canvas), capture_canvas(canvas, blur_sigma=4)
    planes = [np.hstack([sharp[:, :256], blurred[:, 256:]]), np.hstack([blurred[:, :256], sharp[:, 256:]])]
    metadata = {"axes": "ZYXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "stack.ome.tif", np.stack(planes), photometric="rgb", metadata=metadata)
    cells = thyroscope.detect_cells(tmp_path / "stack.ome.tif")
    assert list(cells.groups.sort_values("x")["plane"]) == [0, 1]
    assert cells.summary.well_seen_count == len(canvas.centers)


def test_unreadable_tile_is_reported_and_its_neighbors_are_still_counted(tmp_path, smear):
    canvas, _ = smear
    path = write_tiff(tmp_path / "damaged.tif", capture_canvas(canvas), tile=(256, 256))
    corrupt_tile(path, 1)
    cells = thyroscope.detect_cells(path)
    assert cells.unread[["y", "x"]].to_numpy().tolist() == [[0, 256]]
    assert "could not be read" in cells.review_reasons[0]
    is_readable = (canvas.centers // 256 != (0, 1)).any(axis=1)
    assert len(cells.nuclei) == pytest.approx(is_readable.sum(), rel=0.07)


def test_saved_cells_are_reused_and_never_replaced_unasked(tmp_path, smear):
    path = write_tiff(tmp_path / "case.tif", capture_canvas(smear[0])[:256, :256])
    cells = thyroscope.detect_cells(path, out=tmp_path / "cells")
    saved_time = (cells.path / "nuclei.parquet").stat().st_mtime_ns
    for reloaded in (
        thyroscope.load_cells(tmp_path / "cells" / "case"),
        thyroscope.detect_cells(path, out=tmp_path / "cells"),
    ):
        pd.testing.assert_frame_equal(reloaded.nuclei, cells.nuclei)
    with pytest.raises(thyroscope.ThyroscopeError, match="--overwrite"):
        thyroscope.detect_cells(path, mpp=0.4, out=tmp_path / "cells")
    assert (cells.path / "nuclei.parquet").stat().st_mtime_ns == saved_time


@pytest.mark.parametrize(("mpp", "message"), [(None, "records no pixel size"), (4, "requires 2 µm or less")])
def test_unusable_pixel_size_is_refused(tmp_path, smear, mpp, message):
    with pytest.raises(thyroscope.ThyroscopeError, match=message):
        detect_in_pixels(tmp_path, capture_canvas(smear[0]), mpp)


@pytest.mark.parametrize(("content", "message"), [(None, "is not a detector"), (b"text", "missing or damaged")])
def test_invalid_detector_is_refused(tmp_path, smear, content, message):
    if content:
        (tmp_path / "detector.safetensors").write_bytes(content)
    with pytest.raises(thyroscope.ThyroscopeError, match=message):
        thyroscope.detect_cells(write_tiff(tmp_path / "case.tif", capture_canvas(smear[0])), detector=tmp_path)


@needs_real_data
def test_labeled_nuclei_of_real_pap_fields_are_found():
    directory = REAL_DATA_DIRECTORY / "cric"
    matches = []
    for name in pd.read_csv(directory / "cohort.csv").query("fold == 4")["slide"][::3]:
        annotations = thyroscope.load_annotations((directory / name).with_suffix(".geojson"))
        points = shapely.get_coordinates([annotation.geometry for annotation in annotations])[:, ::-1]
        matches += list(match_centers(points, thyroscope.detect_cells(directory / name, 0.25).nuclei, 20) >= 0)
    assert np.mean(matches) > 0.85


@needs_real_data
def test_real_tissue_section_needs_review():
    assert thyroscope.detect_cells(REAL_DATA_DIRECTORY / "slides" / "cmu-1.svs").review_reasons


@pytest.mark.parametrize("has_cytoplasm", [True, False])
def test_smear_full_of_single_cells_is_not_taken_for_blood(tmp_path, has_cytoplasm):
    canvas = create_canvas(512, 512)
    for center in sample_lattice(canvas.rng, canvas.shape, 30, 0.1):
        if has_cytoplasm:
            draw_lymphocyte(canvas, center)
        else:
            draw_nucleus(canvas, center, NuclearFeatures())
    cells = detect_in_pixels(tmp_path, capture_canvas(canvas))
    assert len(cells.nuclei) == pytest.approx(len(canvas.centers), rel=0.1)
    assert cells.summary.blood_area_mm2 < 0.02 * canvas.cell_mask.sum() / 4e6
