"""Time similarity search, the map's layout and the feature exports, at a usual size and at ten times that.

The embeddings of a real result or dataset export are repeated with noise, so that their spectrum is realistic.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from thyroscope.embeddings.index import SimilarityIndex, normalize_rows
from thyroscope.embeddings.layout import compute_layout
from thyroscope.results.feature_files import build_h5_content, build_h5ad_content

QUERY_COUNT = 20
HIT_COUNT = 24
CHUNK_SIZE = 50_000
NOISE_FRACTION = 0.3


def time_call[Output](function: Callable[..., Output], *arguments: object, **options: object) -> tuple[float, Output]:
    start_time = time.perf_counter()
    output = function(*arguments, **options)
    return time.perf_counter() - start_time, output


def generate_embeddings(real: np.ndarray, count: int) -> np.ndarray:
    """Return `count` real embeddings, each moved by a fraction of the difference between two others."""
    rng, embeddings = np.random.default_rng(0), np.empty((count, real.shape[1]), np.float16)
    for start in range(0, count, CHUNK_SIZE):
        base, first, second = real[rng.integers(len(real), size=(3, min(CHUNK_SIZE, count - start)))]
        embeddings[start : start + CHUNK_SIZE] = (base + NOISE_FRACTION * (first - second)).clip(0)
    return embeddings


def time_search(embeddings: np.ndarray) -> None:
    build_seconds, index = time_call(SimilarityIndex, embeddings)
    queries = embeddings[:QUERY_COUNT]
    seconds, hits = zip(*(time_call(index.search, query, HIT_COUNT) for query in queries), strict=True)
    chunks = np.array_split(embeddings, len(embeddings) // CHUNK_SIZE)
    exact = np.concatenate([normalize_rows(chunk) @ normalize_rows(queries).T for chunk in chunks])
    expected = np.argpartition(-exact, HIT_COUNT, axis=0)[:HIT_COUNT].T
    recall = np.mean([np.isin(rows, best).mean() for (rows, _), best in zip(hits, expected, strict=True)])
    print(
        f"Search among {len(embeddings):,}: index {build_seconds:.1f} s, median {1000 * np.median(seconds):.0f} ms, "
        f"maximum {1000 * max(seconds):.0f} ms, recall {recall:.3f}"
    )


def time_exports(embeddings: np.ndarray) -> None:
    y, x = np.divmod(np.arange(len(embeddings)), 400)
    patches = pd.DataFrame({"slide": "a", "y": 256 * y, "x": 256 * x, "size": 256})
    h5_seconds, _ = time_call(build_h5_content, patches, embeddings, name="a", patch_size=256, mpp=0.5, origin=(0, 0))
    h5ad_seconds, _ = time_call(build_h5ad_content, patches, embeddings)
    print(f"Encoding {len(embeddings):,} patches: h5 {h5_seconds:.1f} s, h5ad {h5ad_seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("h5ad", type=Path, help="the output of `thyroscope export --to h5ad`")
    real = np.asarray(anndata.read_h5ad(parser.parse_args().h5ad).X)
    embeddings = generate_embeddings(real, 1_000_000)
    for count in (100_000, 1_000_000):
        time_search(embeddings[:count])
    for count in (20_000, 200_000):
        time_exports(embeddings[:count])
    for count in (3000, 30_000):
        print(f"Layout of {count:,} points: {time_call(compute_layout, embeddings[:count])[0]:.0f} s", flush=True)


if __name__ == "__main__":
    main()
