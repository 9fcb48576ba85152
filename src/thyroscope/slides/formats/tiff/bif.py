"""Ventana BIF with LEFT or DOWN joints, which OpenSlide rejects. Tile positions are computed as in OpenSlide."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile, TiffPage

from thyroscope.geometry import WHITE
from thyroscope.slides.formats.metadata import resolve_mpp
from thyroscope.slides.formats.shared_file import SharedFile
from thyroscope.slides.formats.tiff.pages import create_page_planes, get_icc_profile
from thyroscope.slides.formats.variants import create_unsupported_error
from thyroscope.slides.levels import Level, create_stored_levels
from thyroscope.slides.limits import check_regions
from thyroscope.slides.protocol import Region, Samples, Tiles

_XMP_TAG = 700
_TILE_SIZE = 256
# A direction is the edge from which an overlap was measured. Opposite directions join the same tiles.
_JOINT_AXES = {"UP": 0, "DOWN": 0, "LEFT": 1, "RIGHT": 1}
_OPENSLIDE_DIRECTIONS = {"UP", "RIGHT"}


@dataclass(frozen=True)
class _Span:
    """The tiles of one scanned area along one axis. Lengths are in level-0 pixels."""

    first_index: int
    tile_count: int
    tile_size: int
    overlap: float

    @property
    def end(self) -> float:
        return (self.first_index + self.tile_count) * (self.tile_size - self.overlap) + self.overlap

    def map_pixels(self, start: int, downsample: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the offsets from `start` of the output tile's pixels in this span, and their stored coordinates."""
        centers = (start + np.arange(_TILE_SIZE) + 0.5) * downsample
        stride = self.tile_size - self.overlap
        offsets = np.flatnonzero((centers >= self.first_index * stride) & (centers < self.end))
        indices = np.minimum(centers[offsets] // stride, self.first_index + self.tile_count - 1)
        return offsets, ((centers[offsets] + indices * self.overlap) / downsample).astype(np.intp)


def read_bif_region(file: SharedFile, tiff: TiffFile) -> Region | None:
    """Return the stitched region of `tiff`, or None if OpenSlide supports the direction of every joint."""
    pages = [page for page in (frame.aspage() for frame in tiff.pages) if "level=" in page.description]
    if not pages or _XMP_TAG not in pages[0].tags:
        return None
    root = ElementTree.fromstring(_get_xmp(pages[0]))
    directions = {joint.get("Direction", "") for joint in root.iter("TileJointInfo")}
    if directions <= _OPENSLIDE_DIRECTIONS:
        return None
    if unknown_directions := directions - _JOINT_AXES.keys():
        raise create_unsupported_error(file.path, f"BIF joint direction {min(unknown_directions)!r}")
    areas = _parse_areas(root, (pages[0].tilelength, pages[0].tilewidth))
    magnifications = [float(re.findall(r"mag=([\d.]+)", page.description)[0]) for page in pages]
    downsamples = [magnifications[0] / magnification for magnification in magnifications]
    unstitched_planes = [
        [_crop_padding(tiles, levels[0], downsample) for tiles, downsample in zip(levels, downsamples, strict=True)]
        for levels in zip(*(create_page_planes(file, page) for page in pages), strict=False)
    ]
    unstitched = Region(unstitched_planes, mpp=None)
    check_regions(file.path, [unstitched])
    planes = [
        [_stitch_level(level, areas, downsample) for level, downsample in zip(levels, downsamples, strict=True)]
        for levels in create_stored_levels(file.path, unstitched)
    ]

    def parse_pixel_size() -> tuple[float, float]:
        mpp = float(re.findall(rb"""ScanRes=["']([\d.]+)""", _get_xmp(tiff.pages.first))[0])
        return mpp, mpp

    return Region(
        planes=planes, mpp=resolve_mpp(parse_pixel_size), canvas_origin=(0, 0), icc_profile=get_icc_profile(pages[0])
    )


def _get_xmp(page: TiffPage) -> bytes:
    value = page.tags[_XMP_TAG].value
    return (value.encode() if isinstance(value, str) else bytes(value)).rstrip(b"\0")


def _parse_areas(root: ElementTree.Element, tile_shape: tuple[int, int]) -> list[list[_Span]]:
    """Return the y and x spans of each scanned area. The overlap on an axis is the confidence-weighted mean."""
    pairs = zip(root.findall(".//SlideStitchInfo/ImageInfo"), root.findall(".//AoiOrigin/*"), strict=True)
    scanned = [(info, origin) for info, origin in pairs if int(info.attrib["AOIScanned"])]
    totals = [0.0, 0.0]
    weights = [0.0, 0.0]
    for joint in (joint for info, _ in scanned for joint in info.iter("TileJointInfo")):
        axis = _JOINT_AXES[joint.attrib["Direction"]]
        confidence = float(joint.attrib["Confidence"])
        totals[axis] += confidence * float(joint.attrib[f"Overlap{'YX'[axis]}"])
        weights[axis] += confidence
    overlaps = [total / weight if weight else 0.0 for total, weight in zip(totals, weights, strict=True)]
    return [
        [
            _Span(
                first_index=int(origin.attrib[f"Origin{name}"]) // size,
                tile_count=int(info.attrib[count_attribute]),
                tile_size=size,
                overlap=overlap,
            )
            for name, count_attribute, size, overlap in zip(
                "YX", ("NumRows", "NumCols"), tile_shape, overlaps, strict=True
            )
        ]
        for info, origin in scanned
    ]


def _crop_padding(tiles: Tiles, base: Tiles, downsample: float) -> Tiles:
    """Return `tiles` cropped to the shape of `base` divided by `downsample`."""
    height, width = (
        min(size, math.ceil(base_size / downsample)) for size, base_size in zip(tiles.shape, base.shape, strict=True)
    )
    return replace(tiles, shape=(height, width))


def _stitch_level(mosaic: Level, areas: Sequence[Sequence[_Span]], downsample: float) -> Tiles:
    """Return RGBA tiles of `mosaic` with the overlaps removed.

    Every stored level is a mosaic of the level-0 tiles, overlaps included, reduced by `downsample`.
    """

    def decode_tile(row: int, column: int) -> Samples:
        rgba = np.zeros((_TILE_SIZE, _TILE_SIZE, 4), np.uint8)
        for y_span, x_span in areas:
            rows, y = y_span.map_pixels(row * _TILE_SIZE, downsample)
            columns, x = x_span.map_pixels(column * _TILE_SIZE, downsample)
            if len(rows) and len(columns):
                top, left = int(y.min()), int(x.min())
                window = mosaic.read(top, left, int(y.max()) - top + 1, int(x.max()) - left + 1, WHITE)
                target = rgba[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
                target[..., :3] = window.take(y - top, axis=0).take(x - left, axis=1)
                target[..., 3] = 255
        return rgba

    height, width = (max(1, round(max(area[axis].end for area in areas) / downsample)) for axis in (0, 1))
    return Tiles(shape=(height, width), tile_shape=(_TILE_SIZE, _TILE_SIZE), decode=decode_tile)
