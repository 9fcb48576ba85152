"""Fit temperatures and the slide decision threshold on the validation patients."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from thyroscope.classes import get_benign_index
from thyroscope.datasets.labels import encode_labels
from thyroscope.evaluation.metrics import fit_temperature
from thyroscope.evaluation.predictions import get_targets_and_probabilities
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import FeatureInputs
from thyroscope.inference.patches import compute_labeled_logits
from thyroscope.inference.specimens import predict_specimens
from thyroscope.progress import Job
from thyroscope.results.decision import SlideRule, compute_risk_score


def fit_temperatures(engine: InferenceEngine, inputs: FeatureInputs, patches: pd.DataFrame) -> Job[dict[str, float]]:
    """Return the temperatures of the patch and bag heads by level, fitted on the validation `patches`."""
    classes = inputs.dataset.classes
    outputs = yield from compute_labeled_logits(engine, inputs, patches, classes, "Calibrating")
    # Key instances are the easiest patches of their slides, so they must not increase confidence.
    has_key_instances = (patches["label"].isna() & (patches["label_source"] == "slide") & ~patches["ignored"]).any()
    min_temperature = 1.0 if has_key_instances else 0.0
    return {
        level: max(min_temperature, fit_temperature(encode_labels(table["label"], classes), logits))
        for level, table, logits in outputs
    }


def calibrate_slide_head(
    engine: InferenceEngine, inputs: FeatureInputs, patients: set[str], sensitivity: float
) -> Job[tuple[float, SlideRule]]:
    """Return the slide head's temperature, and the rule that reaches `sensitivity` on the specimens of `patients`.

    The temperature is at least 1, because a few correctly classified specimens must not increase confidence.
    """
    classes = inputs.dataset.classes
    table = yield from predict_specimens(engine, inputs, patients, rule=None, classes=classes)
    if table.empty or not table["has_patches"].any():
        return 1.0, SlideRule.from_validation([], 0, sensitivity)
    targets, probabilities = get_targets_and_probabilities(table[table["has_patches"]], classes)
    logits, is_positive = np.log(probabilities + 1e-300), targets > get_benign_index(classes)
    temperature = max(1.0, fit_temperature(targets, logits))
    risk_scores = compute_risk_score(softmax(logits / temperature, axis=1), classes)[is_positive]
    return temperature, SlideRule.from_validation(risk_scores.tolist(), int((~is_positive).sum()), sensitivity)
