import shutil

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import thyroscope
from tests.synthetic import PATCH_SIZE, corrupt_tile, create_background, create_texture, write_cohort, write_tiff
from thyroscope import ThyroscopeError
from thyroscope.datasets import extraction, patch_store
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.workflows.tile import tile_job


def tile_cohort(source, output_directory, **options):
    return thyroscope.tile(source, output_directory, patch_size=PATCH_SIZE, **options)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in (directory / "parts").rglob("*") if path.is_file()}


def test_stored_patches_match_slide_pixels(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(patch_store, "_SHARD_BYTES", 7 * 3 * PATCH_SIZE**2)
    tile_cohort(cohort, tmp_path / "first")
    dataset = thyroscope.load_dataset(shutil.move(tmp_path / "first", tmp_path / "moved"))
    patches = dataset.patches
    assert len(patches) == 200
    for patch, pixels in zip(patches.itertuples(), dataset.read_pixels(patches.index), strict=True):
        image = tifffile.imread(cohort.parent / patch.slide)
        assert np.array_equal(pixels, image[patch.y : patch.y + patch.size, patch.x : patch.x + patch.size])
    first = patches[patches["part"] == patches["part"][0]]
    through_zarr = zarr.open_array(dataset.path / "parts" / first["part"][0] / "pixels.zarr")[:]
    assert np.array_equal(through_zarr, dataset.read_pixels(first.index))
    bag_groups = patches.groupby(["slide", patches["y"] // (4 * PATCH_SIZE), patches["x"] // (4 * PATCH_SIZE)])
    assert (bag_groups["bag"].nunique() == 1).all()
    assert bag_groups.ngroups == patches["bag"].nunique()


def test_patches_use_median_pixel_size_of_cohort(tmp_path):
    for index, mpp in enumerate((0.25, 0.5, 0.8)):
        write_tiff(tmp_path / "II" / f"{index}.tif", create_texture(200, 200), mpp)
    assert tile_cohort(tmp_path, tmp_path / ".dataset").patches["size"].unique().tolist() == [64, 32, 20]


@pytest.mark.parametrize(("column", "names"), [("patient", ["007", "7", "70"]), ("specimen", ["A", "a", "B"])])
def test_ambiguous_ids_are_grouped_as_one_person(tmp_path, column, names):
    write_cohort(tmp_path, 2)
    rows = [f"slide-{index}.tif,{name},II" for index, name in enumerate(names)]
    (tmp_path / "cohort.csv").write_text("\n".join([f"slide,{column},label", *rows]))
    first, second, third = tile_cohort(tmp_path / "cohort.csv", tmp_path / "dataset").slides["person"]
    assert first == second != third


def test_class_directories_label_images_and_single_patches_skip_thresholding(tmp_path):
    for name, size in (("Benign/small.png", PATCH_SIZE), ("6/deeper/small.PNG", PATCH_SIZE - 4), ("6/large.png", 99)):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_background(size, size)).save(tmp_path / "images" / name)
    (tmp_path / "images" / "6" / "._large.png").touch()
    patches = tile_cohort(tmp_path / "images", tmp_path / "dataset").patches
    assert patches.set_index("slide")["label"].to_dict() == {"Benign/small.png": "II", "6/deeper/small.PNG": "VI"}


def test_changed_label_needs_overwrite_and_rewrites_no_pixels(tmp_path):
    cohort = write_cohort(tmp_path, 1)
    output_directory = tmp_path / "dataset"
    tile_cohort(cohort, output_directory)
    before = get_modification_times(output_directory)
    tile_cohort(cohort, output_directory)
    cohort.write_text(cohort.read_text().replace(",VI", ",IV"))
    with pytest.raises(ThyroscopeError, match="--overwrite"):
        tile_cohort(cohort, output_directory)
    assert set(tile_cohort(cohort, output_directory, overwrite=True).patches["label"]) == {"II", "IV"}
    assert get_modification_times(output_directory) == before


def test_canceled_run_is_marked_unfinished_and_resumes(cohort, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "_MAX_SMALL_SLIDE_AREA", 0)
    job = tile_job(cohort, tmp_path, TilingConfig(patch_size=PATCH_SIZE), "II,VI")
    next(step for step in job if getattr(step, "stage", "") == "Tiling" and step.done > 0.55 * step.total)
    job.close()
    with pytest.raises(ThyroscopeError, match="unfinished"):
        thyroscope.load_dataset(tmp_path)
    finished = {
        path: mtime for path, mtime in get_modification_times(tmp_path).items() if path.name == "places.parquet"
    }
    resumed = tile_cohort(cohort, tmp_path, classes="II,VI")
    assert len(finished) == 5
    assert finished.items() <= get_modification_times(tmp_path).items()
    assert np.array_equal(resumed.read_pixels(range(200)), dataset.read_pixels(range(200)))


def test_all_slides_unreadable_lists_each_and_writes_nothing(tmp_path):
    cohort = write_cohort(tmp_path, 1)
    (tmp_path / "slide-0.tif").write_text("no image")
    (tmp_path / "slide-1.tif").write_bytes((tmp_path / "slide-1.tif").read_bytes()[:900])
    with pytest.raises(ThyroscopeError, match=r"slide-0.tif is not an image.*\n.*slide-1.tif is truncated"):
        tile_cohort(cohort, tmp_path / "dataset")
    assert not (tmp_path / "dataset").exists()


def test_unreadable_patches_and_blank_slides_are_reported(tmp_path, caplog):
    cohort = write_cohort(tmp_path, 1)
    corrupt_tile(tmp_path / "slide-0.tif", 0)
    write_tiff(tmp_path / "slide-1.tif", create_background(100, 100))
    assert set(tile_cohort(cohort, tmp_path / "dataset").patches["slide"]) == {"slide-0.tif"}
    assert "slide-0.tif: 4 of its patches could not be read" in caplog.text
    assert "No stained material was found on slide-1.tif" in caplog.text


def test_missing_pixel_shard_raises_error(cohort, tmp_path):
    tile_cohort(cohort, tmp_path)
    next(tmp_path.glob("parts/*/pixels.zarr/c/0/0/0/0")).unlink()
    with pytest.raises(ThyroscopeError, match="missing or damaged"):
        thyroscope.load_dataset(tmp_path).read_pixels([0])
