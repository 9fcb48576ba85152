import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness

from thyroscope.embeddings import index as index_module
from thyroscope.embeddings.index import SimilarityIndex
from thyroscope.embeddings.layout import compute_layout, measure_separation, select_mosaic_rows
from thyroscope.results.embeddings import Embeddings


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("max_exact_count", [0, 10**6])
def test_search_matches_scipy_even_when_most_rows_are_excluded(seed, max_exact_count, monkeypatch):
    monkeypatch.setattr(index_module, "_MAX_EXACT_COUNT", max_exact_count)
    monkeypatch.setattr(index_module, "_CHUNK_SIZE", 2500)
    rng = np.random.default_rng(seed)
    embeddings = (rng.normal(size=(6000, 12)) @ rng.normal(size=(12, 256))).clip(0).astype(np.float16)
    index, expected = SimilarityIndex(embeddings), 1 - cdist(embeddings[:1], embeddings, "cosine")[0]
    for is_excluded in (np.zeros(6000, bool), expected > np.median(expected)):
        rows, similarities = index.search(embeddings[0], 10, is_excluded)
        assert not is_excluded[rows].any()
        assert similarities == pytest.approx(np.sort(expected[~is_excluded])[:-11:-1], abs=1e-5)
        assert similarities == pytest.approx(expected[rows], abs=1e-5)


def test_empty_and_fully_excluded_indexes_have_no_hits():
    assert not len(SimilarityIndex(np.empty((0, 4))).search(np.ones(4), 3)[0])
    assert not len(SimilarityIndex(np.eye(4)).search(np.ones(4), 3, np.ones(4, bool))[0])


def test_a_group_is_the_mean_over_its_nuclei():
    patches = np.array([[4, 0], [9, 9], [0, 8]], np.float16)
    groups = Embeddings.from_patches(patches, csr_array(np.array([[3.0, 0, 1], [0, 0, 0]]))).groups
    assert groups.tolist() == [[3, 2], [0, 0]]


def test_separation_ignores_a_patients_own_points():
    rng = np.random.default_rng(0)
    patients = np.arange(40).repeat(15)
    sites, labels = patients % 2, patients // 2 % 2
    embeddings = np.column_stack([20 * sites, 20 - 20 * sites, rng.normal(size=(40, 30))[patients]])
    separations = [measure_separation(embeddings, pd.Series(values), pd.Series(patients)) for values in (sites, labels)]
    assert separations == [pytest.approx(1), pytest.approx(0, abs=0.35)]
    assert measure_separation(embeddings, pd.Series(patients), pd.Series(patients)) is None


def test_layout_keeps_neighbors_and_the_mosaic_has_one_point_per_cell():
    rng = np.random.default_rng(0)
    embeddings = 5 + rng.normal(size=(90, 3)) @ rng.normal(size=(3, 64))
    points = compute_layout(embeddings)
    assert trustworthiness(embeddings, points, metric="cosine") > 0.9
    rows, cells = select_mosaic_rows(points, 4)
    assert sorted(map(tuple, cells)) == sorted(set(map(tuple, np.minimum(points * 4 // 1, 3))))
    assert (np.abs(points[rows] * 4 - cells - 0.5) <= 0.5).all()
