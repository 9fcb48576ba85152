"""Nearest neighbors by cosine similarity."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

from thyroscope.arrays import Floats, Indices, Mask

# A search reads every vector, so a large index holds their principal components and ranks its best hits again.
_MAX_EXACT_COUNT = 50_000
_COMPONENT_COUNT = 48
_CANDIDATE_COUNT = 2000
_CHUNK_SIZE = 20_000


def normalize_rows(vectors: Floats) -> Floats:
    values = vectors.astype(np.float32)
    return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True).clip(1e-12))


class SimilarityIndex:
    """An index of the rows of the (N, D) `embeddings`."""

    def __init__(self, embeddings: Floats) -> None:
        self.embeddings = embeddings
        self._components: Floats = np.eye(embeddings.shape[1], dtype=np.float32)
        if len(embeddings) > _MAX_EXACT_COUNT:
            sample = normalize_rows(embeddings[:: len(embeddings) // _CHUNK_SIZE])
            self._components = np.linalg.eigh(np.cov(sample.T))[1][:, -_COMPONENT_COUNT:].astype(np.float32)
        starts = range(0, len(embeddings), _CHUNK_SIZE)
        chunks = [self._project(embeddings[start : start + _CHUNK_SIZE]) for start in starts]
        self._neighbors = NearestNeighbors(algorithm="brute").fit(np.concatenate(chunks)) if chunks else None

    def search(self, query: Floats, count: int, is_excluded: Mask | None = None) -> tuple[Indices, Floats]:
        """Return the `count` rows that are most similar to the (D,) `query`, best first, and their similarities."""
        rows, candidate_count = np.empty(0, np.int64), count + _CANDIDATE_COUNT
        while self._neighbors:
            candidate_count = min(candidate_count, len(self.embeddings))
            rows = self._neighbors.kneighbors(self._project(query[None]), candidate_count, return_distance=False)[0]
            rows = rows if is_excluded is None else rows[~is_excluded[rows]]
            if len(rows) >= count or candidate_count == len(self.embeddings):
                break
            candidate_count *= 8
        similarities = normalize_rows(self.embeddings[rows]) @ normalize_rows(query)
        order = np.lexsort((rows, -similarities))[:count]
        return rows[order], similarities[order]

    def _project(self, vectors: Floats) -> Floats:
        return np.asarray(normalize_rows(vectors) @ self._components)
