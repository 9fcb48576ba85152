"""The grid of patches and bags. Coordinates are (y, x) in level-0 pixels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

type Color = tuple[int, int, int]

WHITE: Color = (255, 255, 255)
BLACK: Color = (0, 0, 0)
LOCATION_COLUMNS = ["region", "plane", "y", "x", "size"]


def get_bag_origin[Coordinate: Any](coordinate: Coordinate, bag_size: Any) -> Coordinate:
    """Return the y or x origin of the bag that contains `coordinate`. Both arguments may be scalars or arrays."""
    origin: Coordinate = coordinate // bag_size * bag_size
    return origin


class Point(NamedTuple):
    region: int
    y: float
    x: float


class Location(NamedTuple):
    """The position and size of a patch or bag. Its fields are the columns in `LOCATION_COLUMNS`."""

    region: int
    plane: int
    y: int
    x: int
    size: int

    @property
    def center(self) -> Point:
        return Point(self.region, self.y + self.size / 2, self.x + self.size / 2)


type ViewCenterCallback = Callable[[], Point | None]
"""Returns the current center of the viewer's camera, or None if it is unknown."""


@dataclass(frozen=True)
class Grid:
    """Square patches of `size` level-0 pixels from the slide's origin, in bags of `bag_side` × `bag_side` patches."""

    height: int
    width: int
    size: int
    bag_side: int

    @property
    def shape(self) -> tuple[int, int]:
        """The number of patch rows and columns, including patches that extend past the edge."""
        return math.ceil(self.height / self.size), math.ceil(self.width / self.size)

    @property
    def bag_size(self) -> int:
        """The edge length of a bag in level-0 pixels."""
        return self.size * self.bag_side

    @property
    def bag_count(self) -> int:
        return math.ceil(self.height / self.bag_size) * math.ceil(self.width / self.bag_size)

    def list_bag_origins(self) -> list[tuple[int, int]]:
        """Return the (y, x) origin of every bag in row-major order."""
        return [(y, x) for y in range(0, self.height, self.bag_size) for x in range(0, self.width, self.bag_size)]

    def get_bag_shape(self, y: int, x: int) -> tuple[int, int]:
        """Return the number of patch rows and columns of the bag at (`y`, `x`). A bag at the slide's edge has fewer."""
        return min(self.bag_side, -((y - self.height) // self.size)), min(
            self.bag_side, -((x - self.width) // self.size)
        )
