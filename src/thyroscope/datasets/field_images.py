"""Read a field of marked nuclei at the detector's resolution."""

from dataclasses import dataclass

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from thyroscope.arrays import Floats, Pixels
from thyroscope.datasets.nucleus_fields import NucleusField
from thyroscope.nuclei.channels import SIZE_MULTIPLE
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.slides.slide import Slide

# In detector pixels.
_MARGIN = 32


@dataclass(frozen=True)
class FieldImage:
    """A field with a margin, at `DETECTOR_MPP`. Geometries are in x, y pixels of `pixels`."""

    pixels: Pixels
    """(H, W, 3)."""
    geometry: BaseGeometry
    nuclei: tuple[BaseGeometry, ...]
    origin: Floats
    """(2,) y, x of the top left corner in level-0 pixels."""
    scale: Floats
    """(2,) level-0 pixels per pixel of `pixels`."""

    def pad_pixels(self) -> Pixels:
        """Return `pixels` extended at the bottom and right to a size that the detector accepts."""
        height, width, _ = self.pixels.shape
        return np.pad(self.pixels, [(0, -height % SIZE_MULTIPLE), (0, -width % SIZE_MULTIPLE), (0, 0)], "symmetric")

    def to_level_0(self, geometry: BaseGeometry) -> BaseGeometry:
        return shapely.transform(geometry, lambda xy: xy * self.scale[::-1] + self.origin[::-1])


def read_field_image(slide: Slide, field: NucleusField) -> FieldImage:
    """Read `field` from `slide`, which must have a pixel size. The margin ends at the slide's edge."""
    region = slide.get_region(field.region)
    assert region.mpp
    nominal_scale = DETECTOR_MPP / region.mpp
    corners = np.reshape(field.geometry.bounds, (2, 2))[:, ::-1] + nominal_scale * np.array([[-_MARGIN], [_MARGIN]])
    origin, stop = np.round(corners).clip(0, region.shape).astype(int)
    shape = np.round((stop - origin) / nominal_scale).astype(int)
    scale = (stop - origin) / shape
    y, x = origin.tolist()
    pixels = region.read_resampled(
        field.plane, y, x, tuple((stop - origin).tolist()), tuple(shape.tolist()), region.fill_color
    )
    geometry, *nuclei = shapely.transform([field.geometry, *field.nuclei], lambda xy: (xy - origin[::-1]) / scale[::-1])
    return FieldImage(pixels, geometry, tuple(nuclei), origin.astype(float), scale)
