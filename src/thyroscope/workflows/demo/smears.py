"""Save rendered smears as OME-TIFF slides with QuPath annotations."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile

from thyroscope.classes import NONDIAGNOSTIC
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.slides.levels import resize_image
from thyroscope.synthetic.smears import Layout, Radii, Smear, draw_smear

# In pixels. A wider margin would give a group's class to patches that hold only the blood around it.
_ANNOTATION_MARGIN = 6
# A leukocyte nearer to a group than this many pixels is not annotated, as its patch may hold part of the group.
_MIN_LEUKOCYTE_DISTANCE = 128


def save_smear(path: Path, layout: Layout, seed: int, is_annotated: bool = True, radii: Radii | None = None) -> None:
    """Write the result of `draw_smear` as a two-level OME-TIFF, unless `path` exists.

    If `is_annotated`, its groups and leukocytes are written next to it as GeoJSON.
    """
    if path.exists():
        return
    smear = draw_smear(layout, seed, radii)
    pixels = smear.pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_annotated:
        features = _build_features(smear)
        path.with_suffix(".geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    temporary_path = path.with_name(f".{path.name}")
    options: dict[str, Any] = {"tile": (256, 256), "compression": "jpeg", "compressionargs": {"level": 90}}
    metadata = {"PhysicalSizeX": DETECTOR_MPP, "PhysicalSizeY": DETECTOR_MPP}
    with tifffile.TiffWriter(temporary_path, ome=True) as writer:
        writer.write(pixels, subifds=1, metadata=metadata, **options)
        writer.write(resize_image(pixels, pixels.shape[0] // 4, pixels.shape[1] // 4), subfiletype=1, **options)
    temporary_path.replace(path)


def _build_features(smear: Smear) -> list[dict[str, Any]]:
    """Return a GeoJSON polygon around each group of `smear`, and a point of class I on each isolated leukocyte."""
    shapes = [
        (label, shapely.convex_hull(outline).buffer(_ANNOTATION_MARGIN).simplify(2)) for label, outline in smear.groups
    ]
    points = np.asarray(shapely.points(smear.centers[:, ::-1]))
    all_groups = shapely.union_all([polygon for _, polygon in shapes])
    shapes += [
        (NONDIAGNOSTIC, point) for point in points[~shapely.dwithin(all_groups, points, _MIN_LEUKOCYTE_DISTANCE)]
    ]
    return [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.set_precision(shape, 1)),
            "properties": {"objectType": "annotation", "classification": {"name": label}},
        }
        for label, shape in shapes
    ]
