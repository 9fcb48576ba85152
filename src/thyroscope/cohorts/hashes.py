"""One-way hashes with which a model recognizes patients and slides without storing their IDs or images."""

import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import StringConstraints

from thyroscope.arrays import Mask
from thyroscope.cohorts.identity import get_split_keys

type ThumbnailHash = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]

# These constants are part of the stored format.
_HASH_BITS = 256
# 4 MiB and about 10 ms per key.
_SCRYPT_COST = 2**12
_SCRYPT_BLOCK_SIZE = 8
_ID_HASH_BYTES = 12
# A bit differs with probability angle / pi: 11.5 +/- 3.3 bits at a correlation of 0.99, and 128 +/- 8 at 0.
_MAX_HAMMING_DISTANCE = 24
_CHUNK_ROWS = 256


def hash_patient_ids(patient_ids: Collection[str], salt: str) -> dict[str, set[str]]:
    """Return the scrypt hashes of each ID's split keys."""
    keys = {patient_id: get_split_keys(patient_id) for patient_id in patient_ids}
    unique_keys = list(set().union(*keys.values()))
    with ThreadPoolExecutor() as executor:
        hashes = dict(zip(unique_keys, executor.map(lambda key: _hash_key(key, salt), unique_keys), strict=True))
    return {patient_id: {hashes[key] for key in keys[patient_id]} for patient_id in keys}


@lru_cache(maxsize=2**17)
def _hash_key(key: str, salt: str) -> str:
    return hashlib.scrypt(
        key.encode(), salt=salt.encode(), n=_SCRYPT_COST, r=_SCRYPT_BLOCK_SIZE, p=1, dklen=_ID_HASH_BYTES
    ).hex()


def hash_thumbnail(descriptor: NDArray[np.float32]) -> str:
    """Return the SimHash of a thumbnail `descriptor`: the signs of 256 fixed projections, in hexadecimal."""
    return np.packbits(_get_projections(len(descriptor)) @ descriptor > 0).tobytes().hex()


def match_thumbnail_hashes(queries: Sequence[str], references: Sequence[str]) -> Mask:
    """Return, for each hash in `queries`, whether any hash in `references` is of the same image."""
    query_signs, reference_signs = (_unpack_signs(bytes.fromhex("".join(hashes))) for hashes in (queries, references))
    query_signs, reference_signs = query_signs.reshape(-1, _HASH_BITS), reference_signs.reshape(-1, _HASH_BITS)
    matches = np.zeros(len(queries), bool)
    for start in range(0, len(queries), _CHUNK_ROWS):
        distances = (_HASH_BITS - query_signs[start : start + _CHUNK_ROWS] @ reference_signs.T) / 2
        matches[start : start + _CHUNK_ROWS] = (distances <= _MAX_HAMMING_DISTANCE).any(axis=1)
    return matches


@cache
def _get_projections(dimension: int) -> NDArray[np.float32]:
    # SHAKE returns the same bytes everywhere, while NumPy's generators may change between releases.
    random_bytes = hashlib.shake_128(b"thyroscope thumbnail").digest(_HASH_BITS * dimension // 8)
    return _unpack_signs(random_bytes).reshape(_HASH_BITS, dimension)


def _unpack_signs(packed: bytes) -> NDArray[np.float32]:
    return np.where(np.unpackbits(np.frombuffer(packed, np.uint8)), np.float32(1), np.float32(-1))
