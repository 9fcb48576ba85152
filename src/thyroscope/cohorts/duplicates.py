"""Find duplicate slides, including copies saved in another format or size."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import cv2
import numpy as np
from numpy.typing import NDArray

from thyroscope.cohorts.hashes import hash_thumbnail
from thyroscope.errors import UnreadablePixelsError
from thyroscope.slides.slide import Slide

type ThumbnailDescriptor = NDArray[np.float32]
"""The flattened, unit-length Laplacian of a grayscale thumbnail."""

_THUMBNAIL_SIZE = 32
_MAX_READ_SIZE = 4096
_EDGE_THRESHOLD = 4.0
_MIN_EDGE_FRACTION = 0.3
_MIN_CORRELATION = 0.99
_LSH_TABLE_COUNT = 16
_LSH_BIT_COUNT = 16
_MIN_OBJECT_COUNT = 4
_MAX_OBJECT_ENERGY_FRACTION = 0.5


def describe_thumbnail(slide: Slide) -> tuple[ThumbnailDescriptor | None, str | None]:
    """Return the unit-length Laplacian of the thumbnail of `slide`, and the hash by which a model recognizes it.

    The Laplacian is None if it has too little detail to compare. Both are None if the pixels are unreadable.
    """
    level = slide.stored_levels[0][-1]
    height, width = (min(size, _MAX_READ_SIZE) for size in level.shape)
    try:
        pixels = level.read(
            (level.shape[0] - height) // 2, (level.shape[1] - width) // 2, height, width, slide.fill_color
        )
    except UnreadablePixelsError:
        return None, None
    gray = cv2.resize(
        cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA
    )
    laplacian = cv2.Laplacian(gray, cv2.CV_32F).ravel().astype(np.float32)
    # A single round cell, or a liquid-based preparation's outline, looks the same on any slide.
    is_distinctive = (np.abs(laplacian) > _EDGE_THRESHOLD).mean() > _MIN_EDGE_FRACTION
    if is_distinctive or _has_separate_objects(laplacian.reshape(_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)):
        return laplacian / np.linalg.norm(laplacian) if is_distinctive else None, hash_thumbnail(laplacian)
    # This has the length of a SimHash, and matches only a lossless copy.
    return None, hashlib.sha256(pixels.tobytes()).hexdigest()


def _has_separate_objects(laplacian: NDArray[np.float32]) -> bool:
    """Whether `laplacian` shows several objects and none dominates, so that their layout identifies a sparse slide."""
    mask = np.abs(laplacian) > _EDGE_THRESHOLD
    _, components = cv2.connectedComponents(mask.astype(np.uint8))
    energies = np.bincount(np.asarray(components, np.intp)[mask], laplacian[mask] ** 2)[1:]
    return len(energies) >= _MIN_OBJECT_COUNT and bool(energies.max() <= _MAX_OBJECT_ENERGY_FRACTION * energies.sum())


def find_duplicates(
    fingerprints: Sequence[str], descriptors: Sequence[ThumbnailDescriptor | None]
) -> list[tuple[int, int]]:
    """Return the sorted index pairs of slides with equal `fingerprints` or highly correlated `descriptors`.

    Descriptors are compared only within the buckets of a locality-sensitive hash (LSH).
    """
    first_indices: dict[str, int] = {}
    pairs = {(first_indices.setdefault(fingerprint, index), index) for index, fingerprint in enumerate(fingerprints)}
    hyperplanes = (
        np.random.default_rng(0).normal(size=(_LSH_TABLE_COUNT, _LSH_BIT_COUNT, _THUMBNAIL_SIZE**2)).astype(np.float32)
    )
    buckets = defaultdict(list)
    for index in first_indices.values():
        if (descriptor := descriptors[index]) is not None:
            for table_index, bits in enumerate(hyperplanes @ descriptor > 0):
                buckets[table_index, bits.tobytes()].append((index, descriptor))
    for bucket in buckets.values():
        for (index, descriptor), (other_index, other_descriptor) in combinations(bucket, 2):
            if descriptor @ other_descriptor > _MIN_CORRELATION:
                pairs.add((index, other_index))
    return sorted((index, other_index) for index, other_index in pairs if index != other_index)
