"""Arrays with one row for every patch of a dataset, which may not fit in memory."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from thyroscope.arrays import Indices
from thyroscope.errors import FileError
from thyroscope.storage import wrap_os_errors

_MAX_IN_MEMORY_BYTES = 2**25


def allocate_array(
    row_count: int, row_shape: tuple[int, ...], dtype: np.dtype[Any] | type = np.float32
) -> NDArray[Any]:
    """Return zeros. Above 32 MiB they are mapped to a temporary file in the cache directory, as /tmp may be in RAM."""
    shape = row_count, *row_shape
    if (byte_count := int(np.prod(shape)) * np.dtype(dtype).itemsize) <= _MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    directory = user_cache_path("thyroscope")
    with wrap_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        # Writing to a mapped file on a full disk kills the process with SIGBUS.
        if 2 * byte_count > shutil.disk_usage(directory).free:
            raise FileError(f"{directory} needs {2 * byte_count / 1e9:.1f} GB of free space. Free some on its disk.")
        with tempfile.TemporaryFile(dir=directory) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def iterate_batches(rows: Indices, batch_size: int) -> Iterator[Indices]:
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
