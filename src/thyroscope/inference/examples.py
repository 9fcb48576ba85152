"""Build a model's known examples from a dataset."""

import imagecodecs
import numpy as np
import pandas as pd
import torch

from thyroscope.datasets.dataset import Dataset, shuffle_by_hash
from thyroscope.datasets.label_overrides import OVERRIDE_KEY, add_fingerprints
from thyroscope.datasets.splits import get_test_patients
from thyroscope.embeddings.examples import ExamplesManifest, KnownExamples
from thyroscope.errors import FileError
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.inference.detector import CellDetector
from thyroscope.inference.embedding import embed_patches
from thyroscope.models.model import Model
from thyroscope.nuclei.channels import SIZE_MULTIPLE
from thyroscope.nuclei.morphometry import measure_chromatin_density, measure_shapes
from thyroscope.nuclei.outlines import DETECTOR_MPP
from thyroscope.progress import Job, Progress
from thyroscope.slides.levels import resize_image
from thyroscope.storage import compute_digest

MAX_EXAMPLES_PER_CLASS = 250
_MIN_GROUP_NUCLEUS_COUNT = 5
_JPEG_QUALITY = 92


def compute_examples_digest(model: Model, dataset: Dataset) -> str:
    return compute_digest(model.compute_fingerprint(), dataset.manifest.inputs)


def build_examples(model: Model, dataset: Dataset, device: torch.device) -> Job[KnownExamples]:
    """Embed and measure up to `MAX_EXAMPLES_PER_CLASS` labeled patches of each class. Test patients are excluded."""
    patches = _select_patches(model, dataset)
    embeddings, _ = yield from embed_patches(model, dataset, patches, device, "Embedding the known examples")
    tiling = dataset.manifest.tiling
    field_um = tiling.patch_um
    detector, rows = CellDetector(model.get_detector(), device), []
    for index in patches.index:
        (pixels,) = dataset.read_pixels([index])
        row = {"image": bytes(imagecodecs.jpeg8_encode(pixels, level=_JPEG_QUALITY))}
        rows.append(row | (_measure_nuclei(detector, dataset, index, field_um) if field_um else {}))
        yield Progress("Measuring the known examples", len(rows), len(patches))
    table = add_fingerprints(patches[["slide", "patient", *LOCATION_COLUMNS, "label", "label_source"]], dataset.slides)
    manifest = ExamplesManifest(
        inputs=compute_examples_digest(model, dataset), model_fingerprint=model.compute_fingerprint(), field_um=field_um
    )
    return KnownExamples(manifest, table.reset_index(drop=True).join(pd.DataFrame(rows)), embeddings)


def _select_patches(model: Model, dataset: Dataset) -> pd.DataFrame:
    """Sample each class round-robin over patients. Labels given to the patch come first, and then cell groups."""
    patches = dataset.patches.assign(is_copied=dataset.flag_slide_labeled())
    test_patients = get_test_patients(dataset, model.manifest.find_roles(dataset.slides))
    patches = patches[patches["label"].isin(model.classes) & ~patches["patient"].isin(test_patients)]
    if patches.empty:
        raise FileError(f"{dataset.path} has no labeled patch outside the test set, so there are no known examples.")
    patches = patches[~patches["is_copied"] | patches.groupby("label")["is_copied"].transform("all")]
    counts = patches.get("nucleus_count", pd.Series(pd.NA, patches.index, "Int64"))
    patches = shuffle_by_hash(patches.assign(is_sparse=counts.fillna(0) < _MIN_GROUP_NUCLEUS_COUNT), OVERRIDE_KEY)
    ranked = patches.assign(rank=patches.groupby(["label", "is_sparse", "patient"]).cumcount())
    ranked = ranked.sort_values(["is_sparse", "rank"], kind="stable")
    return ranked.groupby("label").head(MAX_EXAMPLES_PER_CLASS).sort_index()


def _measure_nuclei(detector: CellDetector, dataset: Dataset, index: int, field_um: float) -> dict[str, float]:
    """Return the count of the nuclei in the patch at `index`, and their means under the column names of a group."""
    size = max(1, round(field_um / DETECTOR_MPP))
    background = dataset.background_colors[index]
    padded_size = -(-size // SIZE_MULTIPLE) * SIZE_MULTIPLE
    image = np.full((1, padded_size, padded_size, 3), background, np.uint8)
    image[0, :size, :size] = resize_image(dataset.read_pixels([index])[0], size, size)
    detections = detector.detect(image)
    # A nucleus that the border cuts would be measured too small.
    extents = detections.radii.max(axis=1, keepdims=True, initial=0)
    is_whole = ((detections.centers >= extents) & (detections.centers + extents <= size)).all(axis=1)
    if not is_whole.any():
        return {"nucleus_count": len(is_whole)}
    centers, radii = detections.centers[is_whole], detections.radii[is_whole]
    shapes = pd.DataFrame(measure_shapes(radii * field_um / size))
    densities = measure_chromatin_density(image, detections.image_indices[is_whole], centers, radii, tuple(background))
    return {
        "nucleus_count": len(is_whole),
        "nuclear_area_um2": shapes["area_um2"].mean(),
        "nuclear_area_cv": shapes["area_um2"].std() / shapes["area_um2"].mean(),
        "elongation": shapes["elongation"].mean(),
        "irregularity": shapes["irregularity"].mean(),
        "chromatin_density": float(densities.mean()),
    }
