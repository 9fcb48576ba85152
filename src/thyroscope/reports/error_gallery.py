"""Thumbnails of the misclassified patches in each cell of a confusion matrix."""

import base64
from typing import NamedTuple

import imagecodecs
import pandas as pd

from thyroscope.datasets.dataset import Dataset
from thyroscope.reading.frames import ScaleBar, select_scale_bar
from thyroscope.slides.levels import resize_image

_MAX_IMAGE_COUNT = 12
_MAX_IMAGE_SIZE = 192


class ErrorGallery(NamedTuple):
    error_count: int
    images: list[tuple[str, str]]
    """The caption and the base64 JPEG of the most confident errors."""
    scale_bar: ScaleBar | None


def build_error_galleries(dataset: Dataset, errors: pd.DataFrame) -> dict[tuple[str, str], ErrorGallery]:
    """Return a gallery for each pair of label and prediction in `errors`, the output of `find_errors`."""
    tiling = dataset.manifest.tiling
    size = min(tiling.patch_size, _MAX_IMAGE_SIZE)
    scale_bar = select_scale_bar(tiling.patch_um) if tiling.patch_um else None
    galleries = {}
    for (label, prediction), rows in errors.groupby(["label", "prediction"]):
        shown = rows.iloc[:_MAX_IMAGE_COUNT]
        captions = (f"{slide}, y {y}, x {x}" for slide, y, x in shown[["slide", "y", "x"]].to_numpy())
        jpegs = (
            imagecodecs.jpeg8_encode(resize_image(image, size, size)) for image in dataset.read_pixels(shown.index)
        )
        images = [(caption, base64.b64encode(jpeg).decode()) for caption, jpeg in zip(captions, jpegs, strict=True)]
        galleries[str(label), str(prediction)] = ErrorGallery(len(rows), images, scale_bar)
    return galleries
