import numpy as np
import pytest

from tests.nuclei.scenes import capture_canvas, create_canvas
from thyroscope.nuclei.channels import Channel
from thyroscope.nuclei.outlines import compute_vertices
from thyroscope.synthetic.canvas import Material
from thyroscope.synthetic.nuclei import NuclearFeatures, draw_nucleus
from thyroscope.synthetic.stains import Stain
from thyroscope.synthetic.tiles import draw_random_tile
from thyroscope.training.detector import CROP_SIZE, _sample_crop
from thyroscope.training.detector_samples import TARGET_SCALE, create_sample, render_sample


@pytest.mark.parametrize("seed", range(12))
def test_every_labeled_nucleus_has_chromatin_and_lies_in_the_cell_mask(seed):
    canvas = draw_random_tile(192, ("romanowsky", "pap")[seed % 2], np.random.default_rng(seed))
    chromatin = canvas.amounts[: Material.CYTOPLASM].sum(axis=0)
    is_inside = (np.abs(canvas.centers - 96) < 80).all(axis=1)
    rows, columns = (
        compute_vertices(canvas.centers, 0.6 * canvas.radii)[is_inside].astype(int).clip(0, 191).transpose(2, 0, 1)
    )
    assert (chromatin[rows, columns].mean(axis=1) > 0.1).all()
    assert canvas.cell_mask[rows, columns].all()
    assert np.isfinite(canvas.amounts).all()
    assert canvas.amounts.min() >= -1e-4


def test_transmittance_follows_the_beer_lambert_law():
    canvas = create_canvas(8, 8)
    canvas.amounts[Material.BLOOD], canvas.amounts[Material.COLLOID] = 2, 1
    densities = np.zeros((len(Material), 3), np.float32)
    densities[Material.BLOOD], densities[Material.COLLOID] = np.log([1, 2, 4]), np.log([2, 2, 1])
    assert np.allclose(Stain(densities, 0 * densities).compute_transmittance(canvas), [1 / 2, 1 / 8, 1 / 16])


def test_sample_depends_only_on_its_seed():
    first, repeated, other = (render_sample(np.random.default_rng(seed)).pixels for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("seed", range(16))
def test_flipped_and_turned_crop_keeps_its_outline_on_the_nucleus(seed):
    canvas = create_canvas(150, 150, seed)
    features = NuclearFeatures(radius=14, max_aspect_ratio=2.5, irregularity=0.1)
    draw_nucleus(canvas, np.array([40.0, 70.0]), features)
    sample = create_sample(capture_canvas(canvas), canvas.centers, canvas.radii)
    rng = np.random.default_rng(seed)
    # A simulated slide edge can cover part of the nucleus.
    crops = [_sample_crop(sample, CROP_SIZE, rng) for _ in range(6)]
    pixels, targets, outlines = max(crops, key=lambda crop: (crop[0][..., 1] < 150).sum())
    center, radii = outlines[:1, :2], outlines[:1, 2:]
    inner, outer = (
        pixels[(*compute_vertices(center, radii + offset)[0].astype(int).clip(0, 127).T, 1)] for offset in (-3, 3)
    )
    assert inner.max() < 150 < np.percentile(outer, 15)
    assert targets[(*(center[0] / 2).astype(int), Channel.CENTER)] > 0.8 * TARGET_SCALE
