"""A pyramid level as a dask array, backed by a zarr store that decodes chunks on demand."""

import asyncio
import uuid

import dask.array as da
import zarr
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.storage import MemoryStore

from thyroscope.geometry import Color
from thyroscope.slides.levels import Level

# napari draws chunks of this size far faster than the small tiles that files store.
CHUNK_SIZE = 1024


class _LevelStore(MemoryStore):
    """A zarr store that holds the array metadata in memory and reads chunks from `level`."""

    def __init__(self, level: Level, fill: Color, chunk_size: int) -> None:
        super().__init__()
        self._chunk_size = chunk_size
        self._level = level
        self._fill = fill

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        prototype = prototype or default_buffer_prototype()
        if not key.startswith("c/"):
            return await super().get(key, prototype, byte_range)
        size = self._chunk_size
        top, left, _ = (int(index) * size for index in key.split("/")[1:])
        pixels = await asyncio.to_thread(self._level.read, top, left, size, size, self._fill)
        return prototype.buffer.from_array_like(pixels.reshape(-1))


def create_lazy_array(level: Level, fill: Color, chunk_size: int = CHUNK_SIZE) -> da.Array:
    """Return `level` as a lazy (height, width, 3) uint8 array, with `fill` in unscanned areas."""
    array = zarr.create_array(
        _LevelStore(level, fill, chunk_size),
        shape=(*level.shape, 3),
        chunks=(chunk_size, chunk_size, 3),
        dtype="uint8",
        compressors=None,
    )
    # Without a name, dask would try to hash the open file.
    dask_array: da.Array = da.from_zarr(array, name=f"slide-{uuid.uuid4().hex}")
    return dask_array
