"""Patch embeddings as HDF5 for CLAM and TRIDENT, and as AnnData."""

import io

import numpy as np
import pandas as pd

from thyroscope.arrays import Floats
from thyroscope.defaults import ASSUMED_MPP, MPP_AT_1X
from thyroscope.extras import import_extra
from thyroscope.results.file_content import FileContent


def check_hdf5_extra() -> None:
    for module_name in ("h5py", "anndata"):
        import_extra(module_name, "hdf5", "Exporting h5 or h5ad, which needs Python 3.14 for h5py's wheels,")


def build_h5_content(
    patches: pd.DataFrame, embeddings: Floats, *, name: str, patch_size: int, mpp: float | None, origin: tuple[int, int]
) -> FileContent:
    """Return the `features` and x, y `coords` of the `patches` of one scan region.

    Args:
        patches: Their `y` and `x`, in level-0 pixels.
        embeddings: One row for each.
        name: The slide's name.
        patch_size: In level-0 pixels.
        mpp: The slide's pixel size. TRIDENT requires a magnification, so 20× is recorded if it is unknown.
        origin: The (y, x) of the region in OpenSlide's coordinates, with which both tools read the slide.
    """
    import h5py

    buffer = io.BytesIO()
    magnification = max(1, round(MPP_AT_1X / (mpp or ASSUMED_MPP)))
    with h5py.File(buffer, "w") as file:
        file["features"] = embeddings.astype(np.float32)
        file["coords"] = patches[["x", "y"]].to_numpy(np.int64) + origin[::-1]
        file["features"].attrs.update(name=name, encoder="thyroscope")
        file["coords"].attrs.update(
            name=name,
            patch_level=0,
            patch_size=patch_size,
            patch_size_level0=patch_size,
            level0_magnification=magnification,
            target_magnification=magnification,
            overlap=0,
        )
    return FileContent.from_bytes(buffer.getvalue())


def build_h5ad_content(patches: pd.DataFrame, embeddings: Floats) -> FileContent:
    """Return AnnData with `embeddings` as X, `patches` as obs, and the patches' x, y centers as obsm["spatial"]."""
    import anndata
    import h5py

    def convert_text(values: pd.Series) -> pd.Series:
        categories = pd.Index(sorted(values.dropna().unique()), dtype="object")
        return values.astype(pd.CategoricalDtype(categories))

    # Categories and an index of Python strings are the encodings that every release of anndata reads.
    obs = patches.assign(**{name: convert_text(patches[name]) for name in patches.columns[patches.dtypes == "str"]})
    obs.index = pd.Index(np.arange(len(obs)).astype(str), dtype="object")
    var = pd.DataFrame(index=pd.Index([f"embedding_{index}" for index in range(embeddings.shape[1])], dtype="object"))
    centers = patches[["x", "y"]].to_numpy(np.float64) + patches[["size"]].to_numpy(np.float64) / 2
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        data = anndata.AnnData(embeddings.astype(np.float32), obs, var, obsm={"spatial": centers})
        anndata.io.write_elem(file, "/", data)
    return FileContent.from_bytes(buffer.getvalue())
