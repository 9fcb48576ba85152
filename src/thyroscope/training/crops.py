"""Random affine crops around training patches, cut from the neighboring patches that the dataset stores."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from thyroscope.arrays import Floats, Indices, Mask
from thyroscope.backends.transfer import upload_array
from thyroscope.datasets.crop_labels import NO_ROW, CropLabeler, Crops, PatchGrid
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.labels import encode_labels
from thyroscope.inference.inputs import Inputs
from thyroscope.progress import Job

# In patches. Without annotations to follow, a larger shift could lose the cells that carry the label.
_MAX_ANNOTATED_SHIFT, _MAX_SHIFT = 0.5, 0.125
# Any crop with its center this close to the patch's lies within the 3 × 3 patches.
_MAX_OFFSET = 0.68
# Nuclear size is diagnostic, so the scale changes little.
_MAX_LOG_SCALE = 0.14
_ATTEMPT_COUNT = 8
DRAW_SHAPE = (_ATTEMPT_COUNT, 4)
"""The random numbers of one crop: for each attempt, its vertical and horizontal shift, scale and rotation."""


def flag_annotated_patches(dataset: Dataset, patches: pd.DataFrame) -> Mask:
    """Return a mask of the `patches` whose label is from annotations that `dataset` stores."""
    is_annotated = (patches["label_source"] == "annotation") & patches["label"].notna()
    return is_annotated.to_numpy() & bool(len(dataset.load_annotations()))


class CropSampler:
    """Samples crops that have the same label as their patch. Run `prepare` first.

    Args:
        dataset: The source of the positions and annotations.
        patches: The rows of the training set, with any `max_label` of key-instance selection. No others are shown.
    """

    def __init__(self, dataset: Dataset, patches: pd.DataFrame) -> None:
        self._dataset = dataset
        grid = PatchGrid(dataset)
        table = patches.reindex(dataset.patches.index)
        self._targets = encode_labels(table["label"].fillna(table.get("max_label", "")), dataset.classes)
        self._is_annotated = flag_annotated_patches(dataset, table)
        self._labeler = CropLabeler(dataset, grid, dataset.load_annotations()) if self._is_annotated.any() else None
        group_offsets = table.reindex(columns=["group_y", "group_x"]).to_numpy(float) - table[["y", "x"]].to_numpy(
            float
        )
        self._anchors = np.nan_to_num(group_offsets / table[["size"]].to_numpy(float) - 0.5)
        neighbors = grid.find_neighbors(dataset.patches.index.to_numpy())
        targets, neighbor_targets = self._targets[:, None, None], self._targets[neighbors]
        # A label that is not from annotations says nothing about a neighbor, which may be more severe.
        is_compatible = np.where(
            self._is_annotated[:, None, None],
            (table["label_source"] != "review").to_numpy()[neighbors] | (neighbor_targets == targets),
            (neighbor_targets >= 0) & (neighbor_targets <= targets),
        )
        is_usable = (neighbors != NO_ROW) & table["ignored"].eq(False).to_numpy()[neighbors]
        self.neighbors = np.where(is_usable & is_compatible, neighbors, NO_ROW)
        """(dataset patches, 3, 3) the rows that each patch's crops may show."""

    def prepare(self) -> Job[None]:
        if self._labeler:
            rows = np.unique(self.neighbors[self._is_annotated])
            yield from self._labeler.measure_patches(rows[rows != NO_ROW])

    def load_batch(self, rows: Indices, inputs: Inputs, device: torch.device, rng: np.random.Generator) -> Tensor:
        """Return the pixels of a random crop around each of the labeled `rows`."""
        return self.load_crops(self.sample_crops(rows, rng), inputs, device)

    def sample_crops(self, rows: Indices, rng: np.random.Generator) -> Crops:
        return self.select_crops(rows, rng.random((len(rows), *DRAW_SHAPE)))

    def select_crops(self, rows: Indices, draws: Floats) -> Crops:
        """Return a crop around each of the labeled `rows`. If no attempt has the patch's label, it is the patch.

        `draws` holds uniform numbers from 0 to 1, in `DRAW_SHAPE` for each row.
        """
        crops = Crops(self.neighbors[rows], np.zeros((len(rows), 2)), np.tile(np.eye(2), (len(rows), 1, 1)))
        pending = np.arange(len(rows))
        for attempt in range(_ATTEMPT_COUNT):
            pending_rows, values = rows[pending], 2 * draws[pending, attempt] - 1
            is_annotated = self._is_annotated[pending_rows]
            shifts = values[:, :2] * np.where(is_annotated, _MAX_ANNOTATED_SHIFT, _MAX_SHIFT)[:, None]
            edges = np.exp(_MAX_LOG_SCALE * values[:, 2] + 1j * np.pi * values[:, 3])
            attempts = Crops(
                crops.neighbors[pending],
                (self._anchors[pending_rows] + shifts).clip(-_MAX_OFFSET, _MAX_OFFSET),
                np.column_stack([edges.real, edges.imag, -edges.imag, edges.real]).reshape(-1, 2, 2),
            )
            is_accepted = ~is_annotated
            if self._labeler and is_annotated.any():
                is_accepted |= self._labeler.rank_crops(attempts) == self._targets[pending_rows]
            crops.centers[pending[is_accepted]] = attempts.centers[is_accepted]
            crops.axes[pending[is_accepted]] = attempts.axes[is_accepted]
            if not len(pending := pending[~is_accepted]):
                break
        return crops

    def flag_shown_neighbors(self, crops: Crops) -> Mask:
        """Return a (B, 3, 3) mask of the stored patches that each crop's bounding box reaches."""
        # Interpolation needs two more pixels.
        extents = np.abs(crops.axes).sum(axis=1) / 2 + 0.5 + 2 / self._dataset.manifest.tiling.patch_size
        is_near = np.abs(np.arange(-1, 2) - crops.centers[..., None]) < extents[..., None]
        return np.asarray((crops.neighbors != NO_ROW) & is_near[:, 0, :, None] & is_near[:, 1, None])

    def load_crops(self, crops: Crops, inputs: Inputs, device: torch.device) -> Tensor:
        """Return the (B, size, size, 3) uint8 pixels of `crops` on `device`."""
        count, size = len(crops.neighbors), self._dataset.manifest.tiling.patch_size
        is_read = self.flag_shown_neighbors(crops)
        colors = upload_array(self._dataset.background_colors[crops.neighbors[:, 1, 1]], device)
        mosaics = colors.repeat(1, size).view(count, 1, 1, 1, size, 3).repeat(1, 3, size, 3, 1, 1)
        indices, rows, columns = upload_array(np.array(is_read.nonzero()), device)
        mosaics[indices, rows, :, columns] = inputs.load_batch(crops.neighbors[is_read], device)
        # `affine_grid` works in x, y, from −1 to 1 across both the crop and the mosaic.
        matrices = np.dstack([crops.axes.mT[:, ::-1, ::-1], 2 * crops.centers[:, ::-1]]) / 3
        grid = functional.affine_grid(upload_array(matrices.astype(np.float32), device), [count, 3, size, size], False)
        images = mosaics.view(count, 3 * size, 3 * size, 3).permute(0, 3, 1, 2).float()
        # Bilinear interpolation would make training crops blurrier than the patches at prediction.
        resampled = functional.grid_sample(images, grid, "bicubic", "border", align_corners=False)
        return resampled.round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()
