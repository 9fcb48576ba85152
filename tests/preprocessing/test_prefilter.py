import cv2
import numpy as np
import pytest
import tifffile

from tests.batches import list_batches
from tests.synthetic import BACKGROUND_COLOR, corrupt_tile, create_background, write_tiff
from thyroscope import open_slide
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.slides.slide import Slide

HEIGHT, WIDTH = 3000, 4100
JPEG_OPTIONS = {"compression": "jpeg", "compressionargs": {"level": 70}, "tile": (256, 256)}


@pytest.fixture(autouse=True)
def prefilter_small_slides(monkeypatch):
    monkeypatch.setattr("thyroscope.preprocessing.prefilter._MIN_PATCH_COUNT", 0)


def draw_isolated_nuclei(seed, count=50):
    """Return an image of `count` nuclei, down to the smallest and faintest that the threshold keeps."""
    rng, pixels = np.random.default_rng(seed), create_background(HEIGHT, WIDTH)
    for y, x in rng.integers((HEIGHT, WIDTH), size=(count, 2)).tolist():
        color = np.multiply(BACKGROUND_COLOR, (0.95, 0.95, 1.1)) * rng.uniform(0.68, 0.8)
        cv2.circle(pixels, (x, y), int(rng.integers(8, 11)), color.tolist(), -1)
    return pixels


def list_kept_and_unreadable(path, tiling):
    with open_slide(path) as slide:
        batches = list_batches(slide, tiling)
    kept = [location for batch in batches for location in batch.locations[batch.kept].tolist()]
    unreadable = [location for batch in batches for location in batch.locations[batch.unreadable].tolist()]
    return [kept, unreadable]


@pytest.mark.parametrize(("seed", "downsample", "mpp"), [(0, 4, 0.5), (1, 8, 0.5), (2, 2, 0.5), (3, 8, 0.55)])
def test_prefilter_keeps_the_same_patches_with_fewer_reads(tmp_path, monkeypatch, seed, downsample, mpp):
    tiling = TilingConfig(mpp=mpp)
    pixels = draw_isolated_nuclei(seed)
    expected = list_kept_and_unreadable(write_tiff(tmp_path / "flat.tif", pixels, **JPEG_OPTIONS), tiling)
    reads = []
    read_batch = Slide.read_batch
    monkeypatch.setattr(Slide, "read_batch", lambda *arguments: reads.extend(arguments[3]) or read_batch(*arguments))
    assert (
        list_kept_and_unreadable(
            write_tiff(tmp_path / "pyramid.tif", pixels, downsamples=(downsample, 32), **JPEG_OPTIONS), tiling
        )
        == expected
    )
    assert 20 < len(expected[0]) <= len(reads) < 100


@pytest.mark.parametrize("threshold", [Threshold(min_stained=0), Threshold(min_stained=0.0002), Threshold(cutoff=0.97)])
def test_prefilter_keeps_the_same_patches_at_other_thresholds(tmp_path, threshold):
    pixels = draw_isolated_nuclei(4)
    tiling = TilingConfig(threshold=threshold)
    slides = (
        write_tiff(tmp_path / f"{len(levels)}.tif", pixels, downsamples=levels, **JPEG_OPTIONS)
        for levels in ((), (4, 8))
    )
    assert list_kept_and_unreadable(next(slides), tiling) == list_kept_and_unreadable(next(slides), tiling)


def test_prefilter_is_disabled_if_the_pyramid_omits_cells(tmp_path):
    pixels = draw_isolated_nuclei(0, 200)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(pixels, subifds=1, **JPEG_OPTIONS)
        file.write(create_background(HEIGHT // 4, WIDTH // 4), subfiletype=1, **JPEG_OPTIONS)
    assert list_kept_and_unreadable(tmp_path / "a.tif", TilingConfig()) == list_kept_and_unreadable(
        write_tiff(tmp_path / "b.tif", pixels, **JPEG_OPTIONS), TilingConfig()
    )


def test_damage_under_cells_and_widespread_background_damage_are_detected(tmp_path):
    pixels = cv2.circle(create_background(HEIGHT, WIDTH), (400, 100), 30, (90, 40, 160), -1)
    corrupt_tile(path := write_tiff(tmp_path / "a.tif", pixels, downsamples=(4,), **JPEG_OPTIONS), 1)
    assert list_kept_and_unreadable(path, TilingConfig()) == [[], [[0, 0, 0, 256, 256]]]
    for index in range(50, 100):
        corrupt_tile(path, index)
    assert len(list_kept_and_unreadable(path, TilingConfig())[1]) == 51
