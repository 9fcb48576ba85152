"""OME-Zarr 0.1 to 0.5: one image, or the numbered images that bioformats2raw writes."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr

from thyroscope.errors import FileError
from thyroscope.slides.formats.channels import is_fluorescence
from thyroscope.slides.formats.metadata import MICRONS_PER_UNIT, is_specimen, resolve_mpp
from thyroscope.slides.formats.tiff.flattened import merge_flattened_levels
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.limits import MAX_CHANNELS, MAX_PLANES, MAX_TILE_PIXELS, check_limit, check_regions
from thyroscope.slides.protocol import Contents, Region, Samples, Tiles


def read_ome_zarr(path: Path, resources: ExitStack) -> Contents:
    """Read each specimen image in the zarr group `path` as a region."""
    root = zarr.open(path, mode="r")
    images = []
    if isinstance(root, zarr.Group) and _get_multiscale(root):
        images = [root]
    elif isinstance(root, zarr.Group):
        numbered_groups = sorted((int(name), group) for name, group in root.groups() if name.isdigit())
        images = [group for _, group in numbered_groups if _get_multiscale(group)]
    if not images:
        raise FileError(
            f"{path} is zarr, but not an OME-Zarr image. Select the directory that has the multiscales metadata."
        )
    names = [str(_get_multiscale(image).get("name") or "") for image in images]
    if (xml_path := path / "OME" / "METADATA.ome.xml").is_file():
        xml_names = [image.get("Name", "") for image in ElementTree.parse(xml_path).findall("{*}Image")]
        names = xml_names if len(xml_names) == len(images) else names
    regions = [
        _create_region(path, image, name) for image, name in zip(images, names, strict=True) if is_specimen(name)
    ]
    check_regions(path, regions)
    regions = merge_flattened_levels(path, regions)
    return Contents(
        format="OME-Zarr",
        regions=regions,
        list_files=lambda: sorted(file for file in path.rglob("[!.]*") if file.is_file()),
    )


def _get_multiscale(group: zarr.Group) -> dict[str, Any]:
    """Return the first `multiscales` entry of `group`, or an empty dict."""
    attributes: dict[str, Any] = dict(group.attrs)
    multiscale: dict[str, Any] = attributes.get("ome", attributes).get("multiscales", [{}])[0]
    return multiscale


def _create_region(path: Path, image: zarr.Group, name: str) -> Region:
    """Return the region of the multiscale group `image` in the slide `path`."""
    multiscale = _get_multiscale(image)
    # Early versions list only the axis names, or omit them and imply "tczyx".
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    axis_order = "".join("c" if axis.get("type") == "channel" else axis["name"].lower()[0] for axis in axes)
    # zarr rejects some pickled arrays itself, as an unknown data type.
    metadata_files = (path / image.path / level["path"] / ".zarray" for level in multiscale["datasets"])
    if any(file.is_file() and b'"pickle"' in file.read_bytes() for file in metadata_files):
        raise _create_pickle_error(path)
    arrays = [zarr.open_array(image.store_path / level["path"], mode="r") for level in multiscale["datasets"]]
    sizes = dict(zip(axis_order, arrays[0].shape, strict=True))
    if arrays[0].dtype.kind != "u" or arrays[0].dtype.itemsize > 2:
        raise create_unsupported_error(path, f"{arrays[0].dtype} samples, and not RGB or gray of 8 to 16 bits")
    if any(size > 1 for axis, size in sizes.items() if axis not in "czyx"):
        raise create_unsupported_error(path, "a time series", "Export one time point.")
    plane_count = sizes.get("z", 1)
    check_limit(path, plane_count, "focal planes", MAX_PLANES)
    check_limit(path, sizes.get("c", 1), "channels", MAX_CHANNELS)
    for array in arrays:
        check_limit(path, math.prod(array.chunks) // 4, "pixels in one chunk", MAX_TILE_PIXELS)
        if "pickle" in str(array.metadata.to_dict() | {"attributes": None}).lower():
            raise _create_pickle_error(path)
    # Coarser levels of a volume may have fewer planes.
    arrays = [array for array in arrays if dict(zip(axis_order, array.shape, strict=True)).get("z", 1) == plane_count]

    def parse_pixel_size() -> tuple[float, float]:
        transforms = multiscale["datasets"][0]["coordinateTransformations"] + multiscale.get(
            "coordinateTransformations", []
        )
        y, x = (
            math.prod(transform["scale"][axis] for transform in transforms if "scale" in transform)
            * MICRONS_PER_UNIT[axes[axis]["unit"]]
            for axis in map(axis_order.index, "yx")
        )
        return y, x

    planes = [[_create_tiles(path, array, axis_order, plane) for array in arrays] for plane in range(plane_count)]
    return Region(
        planes, mpp=resolve_mpp(parse_pixel_size), name=name, is_fluorescence=is_fluorescence(sizes.get("c", 1))
    )


def _create_pickle_error(path: Path) -> FileError:
    return FileError(f"{path} is stored as Python pickles, which can run code. Export it again, with zstd.")


def _create_tiles(path: Path, array: "zarr.Array[Any]", axis_order: str, plane: int) -> Tiles:
    """Return focal plane `plane` of `array`, with one tile per chunk. `axis_order` is a string such as "tczyx"."""
    y_axis, x_axis = axis_order.index("y"), axis_order.index("x")
    height, width = array.chunks[y_axis], array.chunks[x_axis]
    tile_axes = [axis for axis in axis_order if axis in "yxc"]
    permutation = [tile_axes.index(axis) for axis in "yxc" if axis in tile_axes]

    directory = path / array.path
    file_shape = array.shards or array.chunks
    channel_count = array.shape[axis_order.index("c")] if "c" in axis_order else 1

    def has_chunk_file(position: dict[str, int]) -> bool:
        index = tuple(position.get(axis, 0) // size for axis, size in zip(axis_order, file_shape, strict=True))
        return (directory / array.metadata.encode_chunk_key(index)).exists()

    def decode_tile(row: int, column: int) -> Samples | None:
        # A missing tile is looked up in every finer level, and zarr is slow to find that a chunk is absent.
        origin = {"z": plane, "y": row * height, "x": column * width}
        if not any(has_chunk_file(origin | {"c": channel}) for channel in range(channel_count)):
            return None
        rows, columns = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
        selection: dict[str, int | slice] = {"z": plane, "c": slice(None), "y": rows, "x": columns}
        chunk = np.asarray(array[tuple(selection.get(axis, 0) for axis in axis_order)])
        # A chunk that was never written reads as zeros.
        return np.ascontiguousarray(np.atleast_3d(chunk.transpose(permutation))) if chunk.any() else None

    return Tiles(shape=(array.shape[y_axis], array.shape[x_axis]), tile_shape=(height, width), decode=decode_tile)
