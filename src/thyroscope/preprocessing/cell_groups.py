"""Outline the cell group or single cell at a clicked point, by running the detector around it."""

from itertools import product

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.errors import MissingPixelSizeError, UsageError
from thyroscope.geometry import Color, Grid, Point
from thyroscope.nuclei.analysis import CellAnalyzer
from thyroscope.nuclei.assembly import assemble_cells
from thyroscope.nuclei.channels import AREA_STRIDE, Channel
from thyroscope.nuclei.detections import Detector
from thyroscope.nuclei.groups import NO_GROUP
from thyroscope.nuclei.lookup import CellIndex
from thyroscope.nuclei.outlines import DETECTOR_MPP, build_polygons
from thyroscope.nuclei.records import CellRecords
from thyroscope.nuclei.windows import Windows
from thyroscope.preprocessing.background import estimate_background_color
from thyroscope.slides.slide import Slide

# Distances in µm.
_PATCH_SIZE_UM = 128.0
_SEARCH_RADIUS_UM = 64.0
_MIN_TOLERANCE_UM = 10.0
_MAX_TOLERANCE_UM = 48.0
_GROUP_MARGIN_UM = 8.0
_MIN_CYTOPLASM_WIDTH_UM = 2.0
_MAX_CYTOPLASM_WIDTH_UM = 12.0
_MAX_PATCH_COUNT = 400
_BAG_SIDE = 4


def outline_cell_group(
    slide: Slide, point: Point, plane: int, detector: Detector, tolerance: float = 0
) -> BaseGeometry:
    """Return the outline of the cell group or single cell at `point`, in (x, y) level-0 pixels.

    The analyzed area grows until it contains the whole group.

    Args:
        slide: Any region of the slide.
        point: The clicked point.
        plane: The index of the focal plane to analyze.
        detector: The cell detector.
        tolerance: How far `point` may miss, in level-0 pixels. It is limited to between 10 and 48 µm.

    Raises:
        MissingPixelSizeError: The region has no pixel size.
        UsageError: There is no cell near `point`, or the group is too large.
    """
    region = slide.get_region(point.region)
    if not (mpp := region.mpp):
        raise MissingPixelSizeError(
            f"{slide.path} records no pixel size, which outlining a cell group requires. Give its pixel size (--mpp)."
        )
    plane = min(plane, region.planes - 1)
    analyzer = CellAnalyzer(detector, region, estimate_background_color(slide), _BAG_SIDE)
    grid = Grid(*region.shape, round(_PATCH_SIZE_UM / mpp), 1)
    analyzed_origins: set[tuple[int, int]] = set()
    records = []
    outline = None
    required_area = shapely.Point(point.x, point.y).buffer(_SEARCH_RADIUS_UM / mpp)
    while origins := sorted(_find_patch_origins(grid, required_area) - analyzed_origins):
        analyzed_origins.update(origins)
        if len(analyzed_origins) > _MAX_PATCH_COUNT:
            raise UsageError("This group is too large to outline from a click. Press Detect cells, and click it again.")
        locations = np.array([(point.region, plane, y, x, grid.size) for y, x in origins], np.int64)
        patches = [region.read_square(plane, y, x, grid.size, grid.size, analyzer.background_color) for y, x in origins]
        rows, is_ink = np.arange(len(origins)), np.zeros(len(origins), bool)
        records.append(analyzer.analyze_patches(locations, rows, patches, is_ink, {})[0])
        cells = assemble_cells(CellRecords.concatenate(records), [mpp] * (point.region + 1), detector.fingerprint)
        if outline := select_clicked_group(CellIndex(cells), point, mpp, tolerance):
            required_area = outline.buffer(_GROUP_MARGIN_UM / mpp)
    if not analyzed_origins:
        raise UsageError("The pointer is outside the slide.")
    return outline or _outline_single_cell(region, point, plane, detector, analyzer.background_color, tolerance)


def select_clicked_group(index: CellIndex, point: Point, mpp: float, tolerance: float = 0) -> BaseGeometry | None:
    """Return the outline of the group at or near `point`, or None if there is none or a single cell is nearer."""
    group = index.find_nearest_group(point, _limit_tolerance(tolerance, mpp))
    if group is None:
        return None
    nucleus = index.find_nearest_nucleus(point, mpp, group.distance)
    is_on_single_cell = group.distance and nucleus and index.cells.nuclei["group"].iloc[nucleus.row] == NO_GROUP
    return None if is_on_single_cell else index.geometries[group.row]


def _limit_tolerance(tolerance: float, mpp: float) -> float:
    return min(max(tolerance, _MIN_TOLERANCE_UM / mpp), _MAX_TOLERANCE_UM / mpp)


def _find_patch_origins(grid: Grid, area: BaseGeometry) -> set[tuple[int, int]]:
    """Return the (y, x) origins of the patches of `grid` that intersect `area`."""
    left, top, right, bottom = (int(edge // grid.size) * grid.size for edge in area.bounds)
    rows = range(max(top, 0), min(bottom + 1, grid.height), grid.size)
    columns = range(max(left, 0), min(right + 1, grid.width), grid.size)
    return {
        (y, x) for y, x in product(rows, columns) if area.intersects(shapely.box(x, y, x + grid.size, y + grid.size))
    }


def _outline_single_cell(
    region: Slide, point: Point, plane: int, detector: Detector, background_color: Color, tolerance: float
) -> BaseGeometry:
    """Return the outline of the nucleus nearest to `point` with its cytoplasm, or raise `UsageError`."""
    assert region.mpp
    radius = round(_SEARCH_RADIUS_UM / region.mpp)
    locations = np.array([(point.region, plane, point.y - radius, point.x - radius, 2 * radius)], np.int64)
    window = Windows.from_patches(region, locations, np.array([0]), np.array([0]))
    origin, scale, shape = window.origins[0], window.scales[0], window.shapes[0]
    height, width = np.round(shape * scale).astype(int).tolist()
    top, left = origin.tolist()
    pixels = region.read_resampled(plane, top, left, (height, width), tuple(shape), background_color)
    detections = detector.detect(pixels[None])
    # Until the last line, lengths are in detector pixels.
    y, x = ((point.y, point.x) - origin) / scale
    nuclei = build_polygons(detections.centers, detections.radii)
    distances = shapely.distance(nuclei, shapely.Point(x, y))
    masks = detections.maps[0] > 0.5
    if not (distances * scale.mean() <= _limit_tolerance(tolerance, region.mpp)).any():
        row, column = int(y // AREA_STRIDE), int(x // AREA_STRIDE)
        if masks[Channel.BLOOD, max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3].any():
            raise UsageError("This is blood, with no cells under the pointer. To label it, use the Polygon or Brush.")
        raise UsageError("There are no cells under the pointer. Click on a cell group, or use the Polygon or Brush.")
    nucleus = nuclei[distances.argmin()]
    contours, _ = cv2.findContours(masks[Channel.CELL].astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    # A contour passes through the centers of the boundary pixels.
    components = [
        shapely.Polygon((contour[:, 0] + 0.5) * AREA_STRIDE).buffer(AREA_STRIDE / 2, quad_segs=2)
        for contour in contours
        if len(contour) > 2
    ]
    cytoplasm = shapely.union_all(components) & nucleus.buffer(_MAX_CYTOPLASM_WIDTH_UM / DETECTOR_MPP)
    parts = shapely.get_parts(cytoplasm | nucleus.buffer(_MIN_CYTOPLASM_WIDTH_UM / DETECTOR_MPP))
    cell: BaseGeometry = parts[shapely.area(shapely.intersection(parts, nucleus)).argmax()].simplify(0.5)
    return shapely.transform(cell, lambda xy: origin[::-1] + xy * scale[::-1])
