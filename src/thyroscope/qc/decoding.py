"""Decode a sample of every level, plane and region of a slide. The output contains no file names."""

import io
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw

from thyroscope.arrays import Pixels
from thyroscope.errors import UnreadablePixelsError
from thyroscope.parallel import get_reader_count, map_prefetched
from thyroscope.progress import Job, Progress
from thyroscope.slides.levels import Level, resize_image
from thyroscope.slides.slide import Slide
from thyroscope.slides.windows import WINDOW_SIZE, iterate_window_origins, read_window

_MAX_DECODED_WINDOWS = 256
_MAX_SAMPLED_WINDOWS = 8192
_THUMBNAILS_PER_LEVEL = 8
# The contact sheet layout, in pixels.
_THUMBNAIL_SIZE = 160
_CAPTION_WIDTH = 150
_MARGIN = 4


@dataclass
class LevelCheck:
    """The outcome of decoding a sample of 256 px windows on one pyramid level."""

    region: int
    plane: int
    level: int
    decoded_count: int = 0
    unscanned_count: int = 0
    errors: dict[tuple[int, int], str] = field(default_factory=dict)
    """The cause of each decoding error, by the (y, x) of the tile in level pixels."""
    thumbnails: list[tuple[float, Pixels]] = field(default_factory=list)
    """(contrast, pixels) of the highest-contrast windows, in descending order."""

    def to_dict(self) -> dict[str, object]:
        """Return the counts and errors as a JSON-serializable dict."""
        errors = [{"y": y, "x": x, "cause": cause} for (y, x), cause in sorted(self.errors.items())]
        counts = {"decoded": self.decoded_count, "unscanned": self.unscanned_count, "faults": errors}
        return {"region": self.region, "plane": self.plane, "level": self.level} | counts


def check_levels(slide: Slide) -> Job[list[LevelCheck]]:
    """Return a `LevelCheck` for every region, plane and level of `slide`."""
    checks: list[LevelCheck] = []
    level_count = sum(len(levels) for region in slide.each_region() for levels in region.stored_levels)
    for region in slide.each_region():
        for plane, levels in enumerate(region.stored_levels):
            for level_index, level in enumerate(levels):
                yield Progress("Decoding", len(checks), level_count)
                checks.append(LevelCheck(region.region, plane, level_index))
                _decode_windows(checks[-1], level, region)
    return checks


def _decode_windows(check: LevelCheck, level: Level, region: Slide) -> None:
    """Decode a sample of the windows of `level`, and record the outcomes in `check`."""
    origins = islice(iterate_window_origins(level), _MAX_SAMPLED_WINDOWS)
    with closing(map_prefetched(partial(_read_thumbnail, level, region), origins, get_reader_count())) as windows:
        for window in windows:
            if isinstance(window, UnreadablePixelsError):
                # OS and OpenSlide messages may contain a path, which could identify a patient.
                check.errors[window.y, window.x] = "not read" if set(window.cause) & set("/\\") else window.cause
            elif window is None:
                check.unscanned_count += 1
            else:
                check.decoded_count += 1
                contrast = float(window[::4, ::4].std(axis=(0, 1)).sum())
                check.thumbnails.append((contrast, window))
                check.thumbnails.sort(key=lambda thumbnail: -thumbnail[0])
                del check.thumbnails[_THUMBNAILS_PER_LEVEL:]
            if check.decoded_count + len(check.errors) >= _MAX_DECODED_WINDOWS:
                break


def _read_thumbnail(level: Level, region: Slide, origin: tuple[int, int]) -> Pixels | UnreadablePixelsError | None:
    """Return the downscaled window at `origin`, its decoding error, or None if it was not scanned."""
    try:
        if read_window(level, *origin)[1].any():
            return resize_image(
                level.read(*origin, WINDOW_SIZE, WINDOW_SIZE, region.fill_color), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
            )
    except UnreadablePixelsError as error:
        return error
    return None


def render_contact_sheet(checks: list[LevelCheck]) -> bytes:
    """Return a PNG with one row per level, of the highest-contrast windows, which reveal color errors and seams."""
    cell_size = _THUMBNAIL_SIZE + _MARGIN
    sheet = Image.new(
        "RGB", (_CAPTION_WIDTH + _THUMBNAILS_PER_LEVEL * cell_size, len(checks) * cell_size + _MARGIN), "#303030"
    )
    for row, check in enumerate(checks):
        top = row * cell_size + _MARGIN
        caption = f"region {check.region}\nplane {check.plane}\nlevel {check.level}\n\n{check.decoded_count} decoded"
        text_color = "#ff9955" if check.errors else "white"
        ImageDraw.Draw(sheet).text((8, top + 8), f"{caption}\n{len(check.errors)} damaged", text_color, font_size=16)
        for column, (_, window) in enumerate(check.thumbnails):
            sheet.paste(Image.fromarray(np.asarray(window)), (_CAPTION_WIDTH + column * cell_size, top))
    png = io.BytesIO()
    sheet.save(png, "PNG", compress_level=1)
    return png.getvalue()
