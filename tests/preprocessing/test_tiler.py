import json

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.batches import list_batches
from tests.synthetic import REAL_DATA_DIRECTORY, create_background, create_texture, needs_real_data, write_tiff
from thyroscope import ThyroscopeError, open_slide
from thyroscope.geometry import Grid
from thyroscope.preprocessing.config import TilingConfig, resolve_mpp_overrides
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.preprocessing.tiler import SlideTiler

PAPER_THRESHOLD = Threshold.from_recipe("paper")


def read_kept_patches(path, **tiling):
    """Return the pixels of each kept patch by its (y, x) origin."""
    with open_slide(path) as slide:
        batches = list_batches(slide, TilingConfig(**tiling))
    return {
        tuple(origin): pixels
        for batch in batches
        for origin, pixels in zip(batch.locations[batch.kept, 2:4].tolist(), batch.pixels, strict=True)
    }


@given(st.integers(1, 900), st.integers(1, 900), st.integers(20, 300), st.integers(1, 5))
def test_patches_cover_every_pixel_once(height, width, size, bag_side):
    grid = Grid(height, width, size, bag_side)
    coverage = np.zeros((height, width), int)
    for top, left in grid.list_bag_origins():
        for row, column in np.ndindex(grid.get_bag_shape(top, left)):
            y, x = top + row * size, left + column * size
            assert y < height
            assert x < width
            coverage[y : y + size, x : x + size] += 1
    assert (coverage == 1).all()
    assert grid.bag_count == len(grid.list_bag_origins())


def create_illumination(kind):
    y, x = np.mgrid[-1:1:1024j, -1:1:1280j]
    return {"even": 1 + 0 * x, "vignette": 1 - 0.2 * (x**2 + y**2), "slope": 0.8 + 0.2 * x, "dim": 0.6 + 0 * x}[kind]


@pytest.mark.parametrize("kind", ["even", "vignette", "slope", "dim"])
@pytest.mark.parametrize("noise", [2, 10])
@pytest.mark.parametrize("tint", [(240, 240, 240), (235, 220, 185)])
def test_noisy_shaded_background_is_dropped_and_faint_nuclei_are_kept(tmp_path, kind, noise, tint):
    transmittance = np.ones((1024, 1280, 3))
    for y, x in ((40, 60), (500, 600), (990, 1250)):
        cv2.circle(transmittance, (x, y), 10, (0.7, 0.66, 0.82), -1)
    pixels = transmittance * tint * create_illumination(kind)[..., None] + np.random.default_rng(0).normal(
        0, noise, transmittance.shape
    )
    path = write_tiff(tmp_path / "a.tif", pixels.clip(0, 255).astype(np.uint8), compression=None)
    assert set(read_kept_patches(path)) == {(0, 0), (256, 512), (768, 1024)}


def test_uniform_colloid_interior_is_kept(tmp_path):
    pixels = create_background(1024, 1024)
    pixels[200:800, 200:800] = 200, 150, 200
    assert (256, 256) in read_kept_patches(write_tiff(tmp_path / "a.tif", pixels))


def test_cell_group_split_across_four_patches_is_kept(tmp_path):
    pixels = create_background(512, 512)
    for angle in np.arange(6) * np.pi / 3:
        cv2.circle(pixels, (int(256 + 18 * np.cos(angle)), int(256 + 18 * np.sin(angle))), 7, (90, 70, 150), -1)
    assert read_kept_patches(write_tiff(tmp_path / "a.tif", pixels))


def test_paper_rule_drops_faint_patches_and_faint_bags(tmp_path):
    pixels = create_background(1024, 2048)
    pixels[:256, :256] = 126  # 6.25% of the first bag
    pixels[300:340, 300:340] = 0  # 2.4% of its patch
    pixels[512:768, 512:768] = 128
    pixels[:128, 1024:1280] = 0  # half of its patch, but 3% of the second bag
    assert set(read_kept_patches(write_tiff(tmp_path / "a.tif", pixels), threshold=PAPER_THRESHOLD)) == {(0, 0)}


def test_background_is_estimated_from_scanned_tiles(tmp_path):
    tiles = iter([create_background(256, 256, (190, 180, 150)), *[None] * 99])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(2560, 2560, 3), dtype="u1", tile=(256, 256), compression="zlib")
    with open_slide(tmp_path / "a.tif") as slide:
        assert SlideTiler(slide, TilingConfig()).background_color == (190, 180, 150)
    assert not read_kept_patches(tmp_path / "a.tif")


def test_edge_patch_is_padded_with_the_background_color(tmp_path):
    pixels = create_background(300, 300, (220, 210, 200))
    pixels[260:, 260:] = 90, 20, 120
    (patch,) = read_kept_patches(write_tiff(tmp_path / "a.tif", pixels)).values()
    assert np.array_equal(patch[:44, :44], pixels[256:, 256:])
    assert (patch[44:] == (220, 210, 200)).all()


@pytest.mark.parametrize(("mpp", "downsamples"), [(0.25, ()), (0.25, (2, 4)), (0.125, (4,)), (0.32, (4,)), (1.0, ())])
def test_patches_are_independent_of_slide_pixel_size(tmp_path, mpp, downsamples):
    specimen = create_texture(512, 512)
    scanned = cv2.resize(specimen, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
    patches = read_kept_patches(write_tiff(tmp_path / "a.tif", scanned, mpp, downsamples), mpp=0.5)
    size = 128 / mpp
    assert set(patches) == {(0, 0), (0, size), (size, 0), (size, size)}
    assert np.abs(patches[size, 0] - specimen[256:, :256].astype(float)).mean() < 1.5


@pytest.mark.parametrize(("mpp", "cause"), [(None, "--mpp"), (1.1, "twice as coarse"), (0.011, "differ over")])
def test_missing_or_incompatible_pixel_size_is_rejected(tmp_path, mpp, cause):
    with pytest.raises(ThyroscopeError, match=cause):
        read_kept_patches(write_tiff(tmp_path / "a.tif", create_background(64, 64), mpp), mpp=0.5)


def test_mpp_override_applies_to_slides_without_mpp_or_else_to_all():
    assert resolve_mpp_overrides([True, False], 0.5) == [None, 0.5]
    assert resolve_mpp_overrides([True, True], 0.5) == [0.5, 0.5]


@needs_real_data
@pytest.mark.parametrize(("density", "paper_recall"), [(1, 0.71), (0.5, 0.29)])
@pytest.mark.slow
def test_default_rule_has_higher_recall_than_paper_rule_on_real_nuclei(tmp_path, density, paper_recall):
    default_hits, paper_hits = [], []
    fade_table = np.rint(255 * (np.arange(256) / 255) ** density).astype(np.uint8)
    for field in sorted((REAL_DATA_DIRECTORY / "cric").glob("*.jpg")):
        with Image.open(field) as image:
            path = write_tiff(tmp_path / "a.tif", fade_table[np.asarray(image)], compression=None, tile=(256, 256))
        features = json.loads(field.with_suffix(".geojson").read_text())["features"]
        nuclei = {(y - y % 256, x - x % 256) for feature in features for x, y in feature["geometry"]["coordinates"]}
        default_hits += map(read_kept_patches(path).__contains__, nuclei)
        paper_hits += map(read_kept_patches(path, threshold=PAPER_THRESHOLD, bag_side=1).__contains__, nuclei)
    assert len(default_hits) == 1046
    assert np.mean(default_hits) >= 0.99
    assert np.mean(paper_hits) == pytest.approx(paper_recall, abs=0.02)
