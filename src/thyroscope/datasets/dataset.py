"""A stored dataset: patches, their labels, and the slides that they came from."""

import shutil
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import shapely
from pydantic import Field

from thyroscope.arrays import Pixels
from thyroscope.classes import get_label_scale
from thyroscope.cohorts.linking import link_patients
from thyroscope.datasets.patch_store import PatchStore
from thyroscope.errors import format_name_list
from thyroscope.nuclei.adequacy import CellSummary
from thyroscope.nuclei.weights import DetectorWeights, load_stored_weights
from thyroscope.preprocessing.config import TilingConfig
from thyroscope.storage import Manifest, PathLike, wrap_load_errors

PARTS_DIRECTORY = "parts"
"""The subdirectory that holds the patch stores."""
EXCLUDED_DIRECTORY = "aside"
"""The subdirectory that holds the nested dataset of `Dataset.load_excluded`."""
SPLIT_BY_SLIDE = "split by slide; may leak"
_PATCHES_FILE = "patches.parquet"
_SLIDES_FILE = "slides.parquet"
_ANNOTATIONS_FILE = "annotations.parquet"
_ANNOTATION_COLUMNS = ["slide", "region", "label", "geometry"]
_PIXEL_CACHE_BYTES = 2**28


class DatasetManifest(Manifest):
    """The contents of `dataset.json`."""

    kind: ClassVar[str] = "dataset"

    classes: tuple[str, ...]
    tiling: TilingConfig
    knows_patients: bool
    """Whether the cohort has patient IDs. Without them, splits are by slide."""
    max_patches: int | None = None
    """The maximum number of patches per slide."""
    left_out: dict[str, int]
    """The number of slides excluded for each label that is not in `classes`."""
    from_class_folders: bool = False
    """Whether the cohort was a directory with one subdirectory per class."""
    has_aside: bool = False
    """Whether the excluded slides are stored in `EXCLUDED_DIRECTORY`."""
    has_icc_profiles: bool = False
    """Whether `tiling.convert_to_srgb` affects any slide's pixels. Format 1 does not record it."""
    failed: tuple[str, ...] = ()
    """The names of the slides that could not be opened."""
    answer_fingerprints: dict[str, str] = Field(default_factory=dict)
    """By row digest, the slide fingerprint of each label override that states none and whose slide changed or moved."""
    cells: dict[str, CellSummary] = Field(default_factory=dict)
    """The cell counts by slide name, for each slide on which the detector ran."""


class Dataset:
    """The labeled patches of a cohort, as returned by `tile` and `load_dataset`.

    Attributes:
        path: The dataset's directory.
        manifest: The classes, tiling configuration and counts of excluded slides.
        classes: The class names, least severe first.
        patches: One row per patch, with its `slide`, `patient`, location, `bag` and `label`.
        slides: One row per slide, with its `patient`, `specimen`, `label` and `fold`.
    """

    def __init__(self, path: Path, manifest: DatasetManifest, patches: pd.DataFrame, slides: pd.DataFrame) -> None:
        self.path = path
        self.manifest = manifest
        self.classes = manifest.classes
        self.patches = patches
        self.slides = slides
        self._store_names = patches["part"].to_numpy()
        self._store_indices = patches["part_row"].to_numpy()
        open_store = cache(lambda store_name: PatchStore(path / PARTS_DIRECTORY / store_name))
        # With this cache, a small dataset is decompressed once instead of in every epoch.
        cached_patch_count = _PIXEL_CACHE_BYTES // (3 * manifest.tiling.patch_size**2)
        self._read_patch = lru_cache(cached_patch_count)(lambda store_name, index: open_store(store_name).read(index))

    def read_pixels(self, rows: Iterable[int]) -> list[Pixels]:
        """Return a (patch_size, patch_size, 3) uint8 RGB array for each of the positions `rows` in `patches`."""
        return [self._read_patch(self._store_names[row], int(self._store_indices[row])) for row in rows]

    @property
    def label_scale(self) -> tuple[str, ...]:
        """Every possible slide label, least severe first, including Bethesda categories that are not in `classes`."""
        return get_label_scale(self.classes)

    @cached_property
    def background_colors(self) -> Pixels:
        """The (N, 3) color of the bare slide around each patch."""
        colors = np.empty((len(self.patches), 3), np.uint8)
        for store_name, rows in self.patches.groupby("part").indices.items():
            locations = PatchStore(self.path / PARTS_DIRECTORY / str(store_name)).read_locations()
            colors[rows] = locations[["glass_red", "glass_green", "glass_blue"]].to_numpy()[self._store_indices[rows]]
        return colors

    def load_annotations(self) -> pd.DataFrame:
        """Return the `slide`, `region`, `label` and shapely `geometry` of each annotation. Format 1 stores none."""
        if not (path := self.path / _ANNOTATIONS_FILE).exists():
            return pd.DataFrame(columns=_ANNOTATION_COLUMNS)
        with wrap_load_errors(path):
            table = pd.read_parquet(path)
            return table.assign(geometry=shapely.from_wkb(table["geometry"].to_numpy(object)))

    def load_detector(self) -> DetectorWeights | None:
        """Return the cell detector that the dataset was tiled with, or None if there was none."""
        fingerprint = self.manifest.tiling.detector
        return load_stored_weights(self.path, fingerprint) if fingerprint else None

    def load_excluded(self) -> "Dataset | None":
        """Return the dataset of the slides whose Bethesda category is not in `classes`, or None if there are none."""
        return load_dataset(self.path / EXCLUDED_DIRECTORY) if self.manifest.has_aside else None

    def get_all_slides(self) -> pd.DataFrame:
        """Return `slides` followed by the excluded slides, with `person` linked across both tables."""
        if not (excluded := self.load_excluded()):
            return self.slides
        slides = pd.concat([self.slides, excluded.slides], ignore_index=True)
        return slides.assign(person=link_patients(slides))

    def flag_slide_labeled(self) -> pd.Series:
        """Return a mask of the patches whose label is only inherited from their slide.

        A single-bag image in a class directory is a user-selected crop, so its label counts as a patch label.
        """
        patches = self.patches
        is_single_bag = patches.groupby("slide")["bag"].transform("nunique") == 1
        is_crop = self.manifest.from_class_folders & is_single_bag
        return (patches["label_source"] == "slide") & patches["label"].notna() & ~is_crop

    def format_summary(self) -> str:
        """Return a paragraph with the dataset's size, its label counts and what was excluded."""
        manifest = self.manifest
        resolution = f"at {manifest.tiling.mpp:g} µm/px" if manifest.tiling.mpp else "with no known pixel size"
        label_counts = self.patches["label"].value_counts()
        class_counts = ", ".join(f"{name}: {label_counts.get(name, 0)}" for name in self.classes)
        sentences = [
            f"{len(self.patches)} patches in {self.patches['bag'].nunique()} bags from {len(self.slides)} slides, "
            f"{resolution}.",
            f"Labels: {class_counts}, none: {len(self.patches) - label_counts.sum()}.",
        ]
        kept_area, dropped_area = self.slides[["stain_kept", "stain_dropped"]].sum()
        if stained_area := kept_area + dropped_area:
            sentences.append(f"Stained area excluded by the threshold: {dropped_area / stained_area:.2%}.")
        if blood_count := self.slides.filter(["blood_patches"]).to_numpy().sum():
            sentences.append(f"Patches dropped as blood alone: {blood_count}.")
        if ink_count := self.patches["ink"].sum():
            sentences.append(f"Patches excluded as pen ink: {ink_count}.")
        if manifest.left_out:
            excluded_counts = ", ".join(f"{label}: {count}" for label, count in manifest.left_out.items())
            sentences.append(f"Slides excluded because their label is not among the classes: {excluded_counts}.")
        if manifest.failed:
            sentences.append(f"Slides that could not be used: {format_name_list(manifest.failed)}.")
        return " ".join(sentences)

    def save(self, store_names: set[str], detector: DetectorWeights | None, annotations: list[pd.DataFrame]) -> None:
        """Write the tables, `detector` and the manifest, then delete every patch store that is not in `store_names`.

        `annotations` are the parts of the table that `load_annotations` returns.
        """
        table = pd.concat(annotations or [pd.DataFrame(columns=_ANNOTATION_COLUMNS)], ignore_index=True)
        table["geometry"] = shapely.to_wkb(table["geometry"].to_numpy(object))
        with self.manifest.stage_files(self.path) as staging_directory:
            table[_ANNOTATION_COLUMNS].to_parquet(staging_directory / _ANNOTATIONS_FILE)
            self.patches.to_parquet(staging_directory / _PATCHES_FILE)
            self.slides.to_parquet(staging_directory / _SLIDES_FILE)
            if detector:
                detector.save(staging_directory)
        if self.manifest.failed:
            return  # The failure may be temporary, such as an unmounted network share, so those slides' stores stay.
        if not self.manifest.has_aside:
            shutil.rmtree(self.path / EXCLUDED_DIRECTORY, ignore_errors=True)
        for store_directory in (self.path / PARTS_DIRECTORY).iterdir():
            if store_directory.name not in store_names:
                shutil.rmtree(store_directory, ignore_errors=True)


def shuffle_by_hash(patches: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Return `patches` sorted by a hash of `columns`: a pseudorandom order that is stable when rows are added."""
    return patches.loc[pd.util.hash_pandas_object(patches[columns], index=False).sort_values().index]


def load_dataset(path: PathLike) -> Dataset:
    """Load a dataset that `tile` wrote. Pixels are read on demand.

    Args:
        path: The dataset's directory.

    Returns:
        The dataset, with its `patches` and `slides` tables.

    Raises:
        ThyroscopeError: `path` is not a dataset, is damaged, or was written by a newer version.
    """
    directory = Path(path)
    manifest = DatasetManifest.read(directory)
    with wrap_load_errors(directory):
        patches = pd.read_parquet(directory / _PATCHES_FILE)
        slides = pd.read_parquet(directory / _SLIDES_FILE)
        if not all(store_name.isalnum() for store_name in patches["part"].unique()):
            raise ValueError(f"{_PATCHES_FILE} refers to a patch store outside its directory")
        # `person` is recomputed because format 1 linked fewer spellings of a patient ID.
        return Dataset(directory, manifest, patches, slides.assign(person=link_patients(slides)))


def resolve_dataset(dataset: Dataset | PathLike) -> Dataset:
    """Return `dataset`, loading it if it is a path."""
    return dataset if isinstance(dataset, Dataset) else load_dataset(dataset)
