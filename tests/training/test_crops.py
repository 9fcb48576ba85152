"""Random affine crops: their pixels, their labels, and the patches that they may show."""

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import shapely.affinity
import torch

import thyroscope
from tests.synthetic import (
    BACKGROUND_COLOR,
    PATCH_SIZE,
    create_background,
    create_texture,
    write_annotations,
    write_tiff,
)
from thyroscope.datasets.crop_labels import NO_RANK, NO_ROW, CropLabeler, Crops, PatchGrid
from thyroscope.inference.inputs import FeatureInputs, PixelInputs
from thyroscope.models.backbone import Backbone
from thyroscope.models.config import Architecture
from thyroscope.models.network import Network
from thyroscope.progress import run_job
from thyroscope.training.crops import CropSampler
from thyroscope.training.frozen_crops import count_crops_per_patch, load_frozen_crops

CPU = torch.device("cpu")
STAINED_SIZE = 6 * PATCH_SIZE


def create_dataset(directory, *annotations, label=""):
    """Return a dataset of one slide whose top left 6 × 6 patches are stained, and the slide's pixels."""
    pixels = create_background(12 * PATCH_SIZE, 12 * PATCH_SIZE)
    pixels[:STAINED_SIZE, :STAINED_SIZE] = create_texture(STAINED_SIZE, STAINED_SIZE) // 2
    write_tiff(directory / "a.tif", pixels)
    if annotations:
        write_annotations(directory / "a.geojson", *annotations)
    (directory / "cohort.csv").write_text(f"slide,label\na.tif,{label}")
    options = {"classes": "II,VI", "patch_size": PATCH_SIZE, "drop_blood": False}
    return thyroscope.tile(directory / "cohort.csv", directory / "dataset", **options), pixels


def sample_crops(dataset, rows, patches=None):
    sampler = CropSampler(dataset, dataset.patches if patches is None else patches)
    run_job(sampler.prepare())
    return sampler, sampler.sample_crops(rows, np.random.default_rng(0))


def get_outlines(dataset, crops):
    """Return each crop's square in the slide's x, y."""
    origins = dataset.patches.loc[crops.neighbors[:, 1, 1], ["y", "x"]].to_numpy()
    outlines = []
    for origin, center, (down, right) in zip(origins, crops.centers, crops.axes, strict=True):
        corners = [center + 0.5 + (y * down + x * right) / 2 for y, x in ((-1, -1), (-1, 1), (1, 1), (1, -1))]
        outlines.append(shapely.Polygon((origin + PATCH_SIZE * np.array(corners))[:, ::-1]))
    return np.array(outlines)


def test_pixels_match_an_affine_warp_of_the_slide(tmp_path):
    dataset, pixels = create_dataset(tmp_path, ("II", shapely.box(0, 0, STAINED_SIZE, STAINED_SIZE)))
    rows = dataset.patches.index[dataset.patches[["y", "x"]].min(axis=1) > 0].to_numpy()
    sampler, crops = sample_crops(dataset, rows)
    actual = sampler.load_crops(crops, PixelInputs(dataset), CPU).numpy()
    assert len(rows) == 25
    for crop, outline in zip(actual, get_outlines(dataset, crops), strict=True):
        # OpenCV puts pixel centers at integers.
        source = np.float32(outline.exterior.coords[:3]) - 0.5
        matrix = cv2.getAffineTransform(source, np.float32([(0, 0), (1, 0), (1, 1)]) * PATCH_SIZE - 0.5)
        expected = cv2.warpAffine(pixels, matrix, (PATCH_SIZE, PATCH_SIZE), flags=cv2.INTER_CUBIC)
        assert np.abs(crop.astype(int) - expected).mean() < 0.6
    scales = np.sqrt(np.linalg.det(crops.axes))
    assert 0.85 < scales.min() < 0.95 < 1.05 < scales.max() < 1.16
    assert np.abs(crops.centers).max() > 0.4


def test_crop_contains_its_point_and_no_more_severe_or_ignored_one(tmp_path):
    rng = np.random.default_rng(0)
    points = {name: shapely.points(rng.uniform(0, STAINED_SIZE, (count, 2))) for name, count in (("II", 20), ("VI", 6))}
    ignored = shapely.Point(100, 100)
    dataset, _ = create_dataset(tmp_path, ("Ignore", ignored), *((k, point) for k in points for point in points[k]))
    labeled = dataset.patches.dropna(subset="label")
    rows = labeled.index.repeat(20).to_numpy()
    _, crops = sample_crops(dataset, rows)
    outlines, labels = get_outlines(dataset, crops), labeled.loc[rows, "label"].to_numpy()
    contains = {name: shapely.intersects(outlines, shapely.multipoints(points[name])) for name in points}
    assert contains["VI"][labels == "VI"].all()
    assert contains["II"][labels == "II"].all()
    # The ignored patch is drawn as background, so its points are not visible.
    visible = shapely.multipoints(points["VI"]).difference(shapely.box(96, 96, 128, 128))
    assert not shapely.intersects(outlines[labels == "II"], visible).any()
    assert not dataset.patches["ignored"].to_numpy()[crops.neighbors[crops.neighbors != NO_ROW]].any()
    assert (crops.centers != 0).any(axis=1).mean() > 0.9


def test_polygon_labels_a_crop_that_it_covers_by_a_quarter(tmp_path):
    polygon = shapely.affinity.rotate(shapely.box(60, 60, 130, 130), 20)
    dataset, _ = create_dataset(tmp_path, ("VI", polygon))
    grid, rng = PatchGrid(dataset), np.random.default_rng(0)
    is_inner = dataset.patches[["y", "x"]].isin(PATCH_SIZE * np.arange(1, 5)).all(axis=1)
    rows = dataset.patches.index[is_inner].repeat(20).to_numpy()
    angles = rng.uniform(0, 2 * np.pi, len(rows))
    axes = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).transpose(2, 0, 1)
    crops = Crops(grid.find_neighbors(rows), rng.uniform(-0.5, 0.5, (len(rows), 2)), axes)
    labeler = CropLabeler(dataset, grid, dataset.load_annotations())
    run_job(labeler.measure_patches(dataset.patches.index.to_numpy()))
    coverages = shapely.area(shapely.intersection(get_outlines(dataset, crops), polygon)) / PATCH_SIZE**2
    ranks = labeler.rank_crops(crops)
    assert set(ranks[coverages > 0.28]) == {1}
    assert set(ranks[coverages < 0.22]) == {NO_RANK}


def test_crops_show_no_patch_outside_the_training_set(tmp_path):
    """A split by patch would otherwise leak test pixels."""
    dataset, _ = create_dataset(tmp_path, label="VI")
    train = dataset.patches[(dataset.patches["y"] == 2 * PATCH_SIZE) & (dataset.patches["x"] == 2 * PATCH_SIZE)]
    sampler, crops = sample_crops(dataset, train.index.repeat(10).to_numpy(), train)
    assert set(crops.neighbors.ravel()) == {NO_ROW, *train.index}
    is_background = sampler.load_crops(crops, PixelInputs(dataset), CPU).numpy() > (min(BACKGROUND_COLOR) + 64) / 2
    visible = shapely.intersection(get_outlines(dataset, crops), shapely.box(*PATCH_SIZE * np.array([2, 2, 3, 3])))
    expected = 1 - shapely.area(visible) / shapely.area(get_outlines(dataset, crops))
    assert is_background.all(axis=3).mean(axis=(1, 2)) == pytest.approx(expected, abs=0.02)


def test_crops_are_centered_on_the_cell_group(tmp_path):
    dataset, _ = create_dataset(tmp_path, label="VI")
    patches = dataset.patches.assign(group_y=lambda table: table["y"] + 4, group_x=lambda table: table["x"] + 24)
    _, crops = sample_crops(dataset, patches.index.repeat(10).to_numpy(), pd.DataFrame(patches))
    assert crops.centers.mean(axis=0) == pytest.approx([4 / PATCH_SIZE - 0.5, 24 / PATCH_SIZE - 0.5], abs=0.02)


class DarkFractionBackbone(Backbone):
    """Its one feature is the fraction of an image that is stained, under any augmentation."""

    num_features = 1
    image_count = 0

    def forward(self, images):
        type(self).image_count += len(images)
        return (images.mean(dim=1) < 0.6).float().mean(dim=(1, 2))[:, None]


def load_crops_and_count_encoded(dataset, patches):
    DarkFractionBackbone.image_count = 0
    network = Network(Architecture(), 2, DarkFractionBackbone())
    return run_job(load_frozen_crops(dataset, patches, network, CPU)), DarkFractionBackbone.image_count


def get_row(dataset, row_index, column_index):
    return dataset.patches.query(f"y == {row_index * PATCH_SIZE} and x == {column_index * PATCH_SIZE}").index[0]


def test_frozen_crops_show_the_neighbors_and_are_encoded_once(tmp_path, monkeypatch):
    dataset, _ = create_dataset(tmp_path, ("II", shapely.box(0, 0, STAINED_SIZE, STAINED_SIZE)))
    crops, encoded_count = load_crops_and_count_encoded(dataset, dataset.patches)
    assert encoded_count == 36 * 8
    fractions = pd.DataFrame(crops.features[..., 0], crops.rows)
    assert fractions.loc[get_row(dataset, 2, 2)].min() > 0.95
    assert fractions.loc[get_row(dataset, 5, 5)].min() < 0.8
    monkeypatch.setattr("thyroscope.training.frozen_crops._CHUNK_SIZE", 5)
    cached, encoded_count = load_crops_and_count_encoded(dataset, dataset.patches)
    assert encoded_count == 0
    assert np.array_equal(cached.features, crops.features)
    # Only the crops that showed the patch which leaves the training set change.
    _, encoded_count = load_crops_and_count_encoded(dataset, dataset.patches.drop(get_row(dataset, 5, 5)))
    assert 0 < encoded_count <= 3 * 8


@pytest.mark.parametrize("review", [{"label": "VI"}, {"label": None, "ignored": True}])
def test_review_disables_the_frozen_crops_that_show_its_patch_without_encoding_any(tmp_path, review):
    dataset, _ = create_dataset(tmp_path, ("II", shapely.box(0, 0, STAINED_SIZE, STAINED_SIZE)))
    assert load_crops_and_count_encoded(dataset, dataset.patches)[0].is_valid.all()
    patches, reviewed_row = dataset.patches.copy(), get_row(dataset, 2, 2)
    patches.loc[reviewed_row, ["label_source", *review]] = ["review", *review.values()]
    crops, encoded_count = load_crops_and_count_encoded(dataset, patches)
    assert encoded_count == 0
    assert reviewed_row not in crops.rows
    affected = patches.loc[crops.rows[~crops.is_valid.all(axis=1)], ["y", "x"]] // PATCH_SIZE
    assert len(affected) >= 4
    assert affected.isin([1, 2, 3]).all(axis=None)

    row = crops.rows[crops.is_valid.sum(axis=1).argmin()]
    crops.features[..., 0] = np.arange(8)
    inputs = FeatureInputs(dataset, [np.full((len(patches), crops.features.shape[2]), -1, np.float32)])
    batch = crops.load_batch(np.repeat([row, reviewed_row], 200), inputs, CPU, np.random.default_rng(0))[:, 0]
    assert set(batch[:200].tolist()) == {-1, *np.flatnonzero(crops.is_valid[crops.rows.get_loc(row)])}
    assert set(batch[200:].tolist()) == {-1}


@pytest.mark.parametrize(("patch_count", "expected"), [(0, 8), (1000, 8), (2000, 4), (10**6, 2)])
def test_larger_training_sets_get_fewer_frozen_crops(patch_count, expected):
    assert count_crops_per_patch(patch_count) == expected
