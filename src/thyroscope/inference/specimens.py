"""Predictions for the slides and specimens of a dataset."""

from collections.abc import Iterator, Sequence

import pandas as pd
from scipy.special import softmax

from thyroscope.classes import NEEDS_REVIEW
from thyroscope.cohorts.specimens import get_specimen_keys, get_specimen_labels
from thyroscope.evaluation.predictions import SLIDE
from thyroscope.geometry import LOCATION_COLUMNS
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import FeatureInputs
from thyroscope.inference.patches import predict_patches
from thyroscope.progress import Job, Progress, run_job
from thyroscope.results.columns import (
    Predictions,
    build_labeled_table,
    build_patch_columns,
    build_probability_columns,
    convert_to_records,
    get_probability_columns,
)
from thyroscope.results.decision import SlideRule, compute_risk_score, decide_slide_category, decide_specimen_category


def predict_each_slide(
    engine: InferenceEngine, inputs: FeatureInputs, patches: pd.DataFrame
) -> Iterator[tuple[str, pd.DataFrame, Predictions]]:
    """Yield each slide's name, its rows of `patches`, and their predictions."""
    for slide, slide_patches in patches.groupby("slide", sort=False):
        yield str(slide), slide_patches, run_job(predict_patches(engine, inputs, slide_patches, ""))


def predict_specimens(
    engine: InferenceEngine,
    inputs: FeatureInputs,
    patients: set[str],
    *,
    rule: SlideRule | None,
    classes: Sequence[str],
) -> Job[pd.DataFrame]:
    """Return one row of a predictions table for each labeled specimen of `patients`.

    A row has the specimen's `category`, the probabilities of its highest-risk slide, and `has_patches`.
    """
    dataset = inputs.dataset
    labels = get_specimen_labels(dataset.slides, dataset.label_scale)
    slides = dataset.slides.assign(key=get_specimen_keys(dataset.slides), label=dataset.slides["slide"].map(labels))
    slides = slides[slides["patient"].isin(patients) & slides["label"].notna()].set_index("slide")
    if slides.empty:
        return pd.DataFrame()
    all_logits = pd.DataFrame(0.0, slides.index, range(len(classes)))
    slides = slides.assign(category=NEEDS_REVIEW, has_patches=False)
    all_patches = dataset.patches[dataset.patches["slide"].isin(slides.index)]
    for index, (slide, patches, predictions) in enumerate(predict_each_slide(engine, inputs, all_patches)):
        logits = engine.heads.compute_slide_logits(predictions.bag_embeddings, predictions.bag_logits, classes)
        all_logits.loc[slide] = logits
        predicted = build_labeled_table(convert_to_records(build_patch_columns(predictions, classes)), classes)
        patches = patches.filter([*LOCATION_COLUMNS, "stained", "ink", "nucleus_count"]).join(
            predicted.set_axis(patches.index)
        )
        unreadable = "part of it is unreadable" if slides.loc[slide, "unread_patches"] else ""
        category, _ = decide_slide_category(
            classes, softmax(logits), rule, patches, dataset.manifest.cells.get(slide), unreadable
        )
        slides.loc[slide, ["category", "has_patches"]] = category, True
        yield Progress("Classifying the slides", index + 1, len(slides))
    probability_columns = build_probability_columns(all_logits.to_numpy(), classes)
    table = slides.assign(**probability_columns).reset_index()
    table["category"] = table.groupby("key")["category"].transform(decide_specimen_category, classes)
    table["risk_score"] = compute_risk_score(table[get_probability_columns(classes)].to_numpy(), classes)
    table = table.sort_values(["has_patches", "risk_score"], ascending=False).drop_duplicates("key").sort_index()
    columns = ["slide", "patient", "label", "category", "has_patches", *probability_columns]
    return table[columns].assign(level=SLIDE, label_source="slide", **dict.fromkeys(LOCATION_COLUMNS, 0))
