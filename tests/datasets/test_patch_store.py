import numpy as np
import pandas as pd
import pytest
import zarr

from thyroscope.datasets.patch_store import PatchStore, PatchStoreWriter, compress_patch

PATCHES = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)


@pytest.mark.parametrize("checkpoint_count", [0, 3, 5, 7])
def test_zarr_reads_a_store_that_was_resumed_from_a_checkpoint(tmp_path, monkeypatch, checkpoint_count):
    monkeypatch.setattr("thyroscope.datasets.patch_store._SHARD_BYTES", 5 * PATCHES[0].nbytes)
    writer = PatchStoreWriter(tmp_path / "store", 32)
    writer.add_chunks(map(compress_patch, PATCHES[:checkpoint_count]))
    writer.save_checkpoint(pd.DataFrame({"stored": [1] * checkpoint_count}))
    # These complete a shard, but are lost with the interrupted run.
    writer.add_chunks(map(compress_patch, 255 - PATCHES[:6]))
    writer = PatchStoreWriter(tmp_path / "store", 32)
    writer.add_chunks(map(compress_patch, PATCHES[checkpoint_count:]))
    writer.finish(pd.DataFrame({"stored": [1] * len(PATCHES)}), [], [])
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "store" / "pixels.zarr")[:], PATCHES)
    np.testing.assert_array_equal(list(map(PatchStore(tmp_path / "store").read, range(len(PATCHES)))), PATCHES)
