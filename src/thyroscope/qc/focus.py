"""Focal plane selection."""

from thyroscope.arrays import Indices, Mask, Pixels
from thyroscope.image_ops import Array, ImageOps


def measure_sharpness(ops: ImageOps, patches: Array) -> Array:
    """Return the (N,) gradient energy of (N, size, size, 3) `patches`, after a blur that suppresses sensor noise."""
    return ops.measure_gradient_energy(ops.convert_to_gray(patches))


def flag_blank_planes(stacks: Pixels, inner_shapes: Indices) -> Mask:
    """Return an (N, planes) mask of the planes that are all zeros, which scanners write where they did not focus.

    Args:
        stacks: (N, planes, size, size, 3) pixels.
        inner_shapes: The (N, 2) height and width of the part of each patch that lies inside the image.
    """
    is_blank: Mask = ~stacks[:, :, 0, 0].any(axis=2)
    for index, plane in zip(*is_blank.nonzero(), strict=True):
        height, width = inner_shapes[index]
        is_blank[index, plane] = not stacks[index, plane, :height, :width].any()
    return is_blank
