"""Tiling settings. A dataset stores them, and a model trained on it applies them to every new slide."""

from collections.abc import Sequence
from operator import not_
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from thyroscope.errors import FileError, MissingPixelSizeError
from thyroscope.geometry import Grid
from thyroscope.preprocessing.threshold import Threshold
from thyroscope.settings import Settings
from thyroscope.slides.slide import Slide

_MAX_UPSAMPLING = 2.0
_MAX_SCALE_RATIO = 32.0
# The ratio of 20× to 40× pixel sizes is only approximately 2, such as 0.504 and 0.250 µm.
_MPP_TOLERANCE = 1.02
_FORMAT_1_KEYS = {"patch_size", "bag_side", "mpp", "threshold"}


def _is_none(value: object) -> bool:
    return value is None


class TilingConfig(Settings):
    patch_size: int = Field(default=256, ge=32, le=1024)
    """The edge length of a patch in network input pixels."""
    bag_side: int = Field(default=4, ge=1, le=8)
    """The number of patches along each edge of a bag."""
    mpp: float | None = Field(default=None, gt=0)
    """The working resolution in µm/px, or None to use each slide's level-0 pixels."""
    threshold: Threshold = Threshold()
    convert_to_srgb: bool = Field(default=True, exclude_if=not_)
    """Whether a slide's ICC profile is applied. A dump omits False, so that format-1 digests do not change."""
    drops_blood: bool | None = Field(default=None, exclude_if=_is_none)
    """Whether patches of blood alone are dropped. None is the default in a request, and False in format 1."""
    detector: str | None = Field(default=None, exclude_if=_is_none)
    """The fingerprint of the cell detector that was used, whose weights are stored alongside. Format 1 has none."""

    @model_validator(mode="before")
    @classmethod
    def _restore_omitted_conversion(cls, values: Any) -> Any:
        """Set `convert_to_srgb` to False when loading a dump that omits it.

        A dump has all format-1 keys and a dict as `threshold`, whereas a constructor call passes a `Threshold` or none.
        """
        is_dump = isinstance(values, dict) and values.keys() >= _FORMAT_1_KEYS and isinstance(values["threshold"], dict)
        return {"convert_to_srgb": False} | values if is_dump else values

    @property
    def patch_um(self) -> float | None:
        """The edge length of a patch in µm, or None without a working resolution."""
        return self.mpp and self.mpp * self.patch_size

    def create_grid(self, slide: Slide, allow_coarse: bool = False) -> Grid:
        """Return the patch grid of `slide`. `allow_coarse` accepts pixels over twice as large as `mpp`."""
        return Grid(*slide.shape, self.get_level_0_patch_size(slide.path, slide.mpp, allow_coarse), self.bag_side)

    def get_level_0_patch_size(self, slide_path: Path, slide_mpp: float | None, allow_coarse: bool) -> int:
        """Return the edge length of a patch in level-0 pixels of a slide with `slide_mpp` µm/px."""
        if self.mpp is None:
            return self.patch_size
        if slide_mpp is None:
            raise MissingPixelSizeError(
                f"{slide_path} records no pixel size, and patches are extracted at {self.mpp:g} µm/px. "
                "Give its pixel size (--mpp)."
            )
        message_prefix = f"{slide_path} has {slide_mpp:g} µm pixels and patches are extracted at {self.mpp:g}"
        if slide_mpp > _MAX_UPSAMPLING * _MPP_TOLERANCE * self.mpp and not allow_coarse:
            raise FileError(f"{message_prefix}: it is over twice as coarse. Rescan it, or use --allow-coarse.")
        if not 1 / _MAX_SCALE_RATIO <= self.mpp / slide_mpp <= _MAX_SCALE_RATIO:
            raise FileError(
                f"{message_prefix}: they differ over {_MAX_SCALE_RATIO:g} times. Check that both are in µm."
            )
        return round(self.patch_size * self.mpp / slide_mpp)


def resolve_mpp_overrides(has_mpp: Sequence[bool], mpp: float | None) -> list[float | None]:
    """Return the pixel size override of each slide, or None where it keeps its recorded size.

    Args:
        has_mpp: Whether each slide records a pixel size.
        mpp: The `--mpp` value. It applies to the slides without a pixel size, or to all if every slide has one.
    """
    is_correction = all(has_mpp)
    return [mpp if is_correction or not is_known else None for is_known in has_mpp]
