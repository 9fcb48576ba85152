"""Detect marker pen ink."""

from collections.abc import Sequence

from thyroscope.image_ops import Array, ImageOps

_DOWNSAMPLE = 4
# Ink lies on the coverslip, far out of focus, so it is smooth over an area that would hold several nuclei.
_BLUR_SIZE = 3
_MAX_ROUGHNESS = 3.5 / 255
_OPENING_SIZE = 11
_MIN_INK_FRACTION = 0.1
_MIN_SATURATION = 0.55
# Fractions of the background intensity.
_MAX_BLACK_TRANSMITTANCE = 0.25
_MAX_DARKEST_CHANNEL = 0.4
# In degrees. Hematoxylin and thick Romanowsky colloid are violet, and keratin is orange.
_GREEN_TO_BLUE_HUES = (90, 235)
_RED_HUES = (-20, 10)


def flag_ink(ops: ImageOps, patches: Array, background_color: Sequence[Array]) -> Array:
    """Return an (N,) mask of the patches of which smooth black, green, blue or red ink covers at least 10%.

    Args:
        ops: The implementation for the type of `patches`.
        patches: (N, size, size, 3) RGB pixels.
        background_color: The positive red, green and blue levels of the unstained slide.
    """
    size = patches.shape[1] // _DOWNSAMPLE
    channels = ops.split_channels(ops.resize(patches, size))
    red, green, blue = (
        ops.convert_to_float(channel) / level for channel, level in zip(channels, background_color, strict=True)
    )
    brightest, darkest = ops.maximum(ops.maximum(red, green), blue), ops.minimum(ops.minimum(red, green), blue)
    chroma = brightest - darkest
    is_saturated = (chroma > _MIN_SATURATION * brightest) & (darkest < _MAX_DARKEST_CHANNEL)
    # The hue is that of the brightest channel, plus 60° times the difference of the others divided by `chroma`.
    red_offset, green_offset, blue_offset = 60 * (green - blue), 60 * (blue - red), 60 * (red - green)
    has_pen_hue = (
        ((red == brightest) & (red_offset > _RED_HUES[0] * chroma) & (red_offset < _RED_HUES[1] * chroma))
        | ((green == brightest) & (green_offset > (_GREEN_TO_BLUE_HUES[0] - 120) * chroma))
        | ((blue == brightest) & (blue_offset < (_GREEN_TO_BLUE_HUES[1] - 240) * chroma))
    )
    is_ink = (brightest < _MAX_BLACK_TRANSMITTANCE) | (has_pen_hue & is_saturated)
    min_count = _MIN_INK_FRACTION * size**2
    if ops.may_have_any(ops.count_pixels(is_ink) >= min_count):
        gray = 0.299 * red + 0.587 * green + 0.114 * blue
        is_smooth = abs(gray - ops.blur(gray, _BLUR_SIZE)) < _MAX_ROUGHNESS
        is_ink = ops.open_masks(is_ink & is_smooth, _OPENING_SIZE)
    return ops.count_pixels(is_ink) >= min_count
