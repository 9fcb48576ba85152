"""The parts of an evaluation report other than metrics: example galleries, cohort counts and model settings."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from thyroscope.backends.device import CPU
from thyroscope.cohorts.confounders import crosstab_covariates
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.labels import get_bag_labels
from thyroscope.evaluation.predictions import PATCH
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import Inputs, PixelInputs, load_feature_inputs
from thyroscope.inference.patches import predict_patches
from thyroscope.models.grad_cam import compute_grad_cams
from thyroscope.models.model import Model
from thyroscope.progress import run_job
from thyroscope.reports.galleries import GalleryBag, plot_attention_gallery, plot_grad_cam_gallery
from thyroscope.reports.text import Rows
from thyroscope.results.columns import get_probability_column, get_probability_columns

type UsageCounts = dict[str, dict[str, int]]
"""For each subset of a dataset, its number of "patients", "slides" and "patches"."""

_PATCHES_PER_CLASS = 5
# The keys are stored in scores.json.
_SUBSET_TITLES = {
    "in the dataset": "Dataset",
    "trained the final model": "Training set (final model)",
    "tuned the final model": "Validation set (final model)",
    "scored": "Evaluated",
    "left out: no label": "Excluded: unlabeled",
    "left out: marked Ignore": "Excluded: marked Ignore",
    "left out: pen ink": "Excluded: pen ink",
    "left out: unreadable": "Excluded: unreadable",
}


def create_galleries(model: Model, dataset: Dataset, predictions: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Yield the file stem and figure of each gallery, preferring patients outside the final model's training set."""
    patches = dataset.patches[dataset.patches["patient"].isin(predictions["patient"])]
    patches = patches.assign(is_training=patches["patient"].map(model.manifest.find_roles(dataset.slides)) == "train")
    keys = ["slide", *LOCATION_COLUMNS]
    probabilities = predictions[predictions["level"] == PATCH].set_index(keys)[get_probability_columns(model.classes)]
    examples = {}
    for label, rows in patches.join(probabilities, on=keys).groupby("label"):
        name = str(label)
        # Round-robin over patients by descending confidence, so that one slide does not fill the row.
        rows = rows.sort_values(get_probability_column(name), ascending=False)
        ranked = rows.assign(rank=rows.groupby("patient").cumcount())
        selected = ranked.sort_values(["is_training", "rank"], kind="stable").index[:_PATCHES_PER_CLASS]
        pixels = dataset.read_pixels(selected)
        heatmaps = compute_grad_cams(model, model.network, pixels, [name] * len(pixels))
        examples[name] = list(zip(pixels, heatmaps, strict=True))
    tiling = dataset.manifest.tiling
    patch_um = tiling.patch_um
    examples = {name: examples[name] for name in model.classes if name in examples}
    yield "grad-cam", plot_grad_cam_gallery(examples, patch_um)
    if model.network.bag_head is not None:
        yield "attention", plot_attention_gallery(list(_select_gallery_bags(model, dataset, patches)), patch_um)


def _select_gallery_bags(model: Model, dataset: Dataset, patches: pd.DataFrame) -> Iterator[GalleryBag]:
    """Yield the bag with the most patches of each class, preferring bags outside the training set."""
    engine = InferenceEngine(model.network, CPU.torch)
    bag_side = dataset.manifest.tiling.bag_side
    labels = get_bag_labels(patches, model.classes)
    for name in (name for name in model.classes if (labels == name).any()):
        bags = patches[labels == name].groupby("bag")["is_training"].agg(["first", "size"])
        rows = patches[patches["bag"] == bags.sort_values(["first", "size"], ascending=[True, False]).index[0]]
        inputs: Inputs = PixelInputs(dataset)
        if model.manifest.training.is_frozen:
            inputs = run_job(load_feature_inputs(dataset, model.network, CPU.torch, rows))
        yield GalleryBag(
            label=name,
            bag_side=bag_side,
            positions=rows[["y", "x"]].to_numpy() // rows[["size"]].to_numpy() % bag_side,
            pixels=dataset.read_pixels(rows.index),
            attention=run_job(predict_patches(engine, inputs, rows, "")).attention,
        )


def count_usage(model: Model, dataset: Dataset, predictions: pd.DataFrame) -> UsageCounts:
    """Count the patients, slides and patches in `dataset`, in each split, and excluded for each reason."""
    patches = dataset.patches
    slides = dataset.slides
    labeled = patches[patches["label"].notna()]

    def count_rows(table: pd.DataFrame) -> dict[str, int]:
        return {"patients": table["patient"].nunique(), "slides": table["slide"].nunique(), "patches": len(table)}

    roles = labeled["patient"].map(model.manifest.roles if model.manifest.dataset == dataset.manifest.inputs else {})
    counts = {
        "in the dataset": count_rows(slides) | {"patches": len(patches)},
        "trained the final model": count_rows(labeled[roles == "train"]),
        "tuned the final model": count_rows(labeled[roles == "tune"]),
        "scored": count_rows(labeled[labeled["patient"].isin(predictions["patient"])]),
        "left out: no label": {
            "slides": int((~slides["slide"].isin(labeled["slide"])).sum()),
            "patches": int((patches["label"].isna() & ~patches["ignored"]).sum()),
        },
        "left out: marked Ignore": {"patches": int((patches["ignored"] & ~patches["ink"]).sum())},
        "left out: pen ink": {"patches": int(patches["ink"].sum())},
        "left out: unreadable": {
            "slides": len(dataset.manifest.failed),
            "patches": int(slides["unread_patches"].sum()),
        },
    }
    return counts | {_get_exclusion_key(label): {"slides": count} for label, count in dataset.manifest.left_out.items()}


def _get_exclusion_key(label: str) -> str:
    return f"left out: labelled {label}"


def build_data_tables(model: Model, dataset: Dataset, counts: UsageCounts) -> dict[str, Rows]:
    """Return the tables of `counts`, of each covariate against the labels, and of the model's settings, by caption."""
    units = ("patients", "slides", "patches")
    titles = _SUBSET_TITLES | {
        _get_exclusion_key(label): f"Excluded: labeled {label}" for label in dataset.manifest.left_out
    }
    count_rows = [[titles[key], *(str(subset.get(unit, "")) for unit in units)] for key, subset in counts.items()]
    tables = {"Counts": [["", *map(str.capitalize, units)], *count_rows]}
    for column, table in crosstab_covariates(dataset.slides, dataset.patches, dataset.classes).items():
        tables[f"Slides by {column} and label"] = [["", *table], *table.reset_index().astype(str).to_numpy().tolist()]
    config = model.manifest.training
    tiling = model.manifest.tiling
    architecture = config.architecture
    pretrained = architecture.pretrained
    settings = {
        "Heads": architecture.arch or "tcs-cnn and ad-mil" + ", with a slide head" * architecture.has_slide_head,
        "Encoder": pretrained.architecture if pretrained else "-".join(map(str, architecture.widths)),
        **({"Unfreezing stages": config.unfreeze} if pretrained else {}),
        "Training recipe": config.recipe,
        "Epochs": config.epochs or "Automatic",
        "Seed": config.seed,
        "Threshold rule": tiling.threshold.rule,
        "Patch size": f"{tiling.patch_size} px" + (f" at {tiling.mpp:g} µm/px" if tiling.mpp else ""),
        "Maximum patches per slide": dataset.manifest.max_patches or "no limit",
    }
    return tables | {"Model": [["", ""], *([name, str(value)] for name, value in settings.items())]}
