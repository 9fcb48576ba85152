"""Simulate review on an annotated cohort, with its annotations as the reviewer, and print AUC by number of labels.

Each fold of the table is the test set in turn, for each seed. Review starts from a few labels per class, and the
heads are retrained after every round on a frozen encoder's cached features.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

import thyroscope
from thyroscope.backends.device import CPU
from thyroscope.datasets.labels import encode_labels
from thyroscope.defaults import DEFAULT_PRETRAINED_ENCODER, DEFAULT_REVIEW_COUNT
from thyroscope.evaluation.metrics import compute_metrics
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import FeatureInputs, load_feature_inputs
from thyroscope.inference.patches import predict_patches
from thyroscope.models.config import TrainConfig
from thyroscope.models.network import Network
from thyroscope.progress import run_job
from thyroscope.results.review_queue import rank_for_review
from thyroscope.training.initialization import Initialization, prepare_initialization
from thyroscope.training.loop import TrainingLoop
from thyroscope.training.stages import StagePlanner

INITIAL_LABELS_PER_CLASS = 10


def train_heads(initialization: Initialization, inputs: FeatureInputs, patches: pd.DataFrame) -> Network:
    """Return a new network whose dense layers and patch head are trained on `patches`, without validation."""
    network = initialization.create_network().move_to(CPU.torch)
    planner = StagePlanner(network, inputs, initialization.config, CPU.torch, is_fine_tuning=False)
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint_path = Path(temporary_directory, "checkpoint")
        loop = TrainingLoop(network, initialization.config, CPU.torch, checkpoint_path, title_prefix="")
        run_job(loop.run(planner.plan_encoder(patches, validation=patches[:0])))
    return network


def simulate_review(
    initialization: Initialization,
    inputs: FeatureInputs,
    *,
    pool: pd.DataFrame,
    test_patches: pd.DataFrame,
    round_count: int,
    uses_queue: bool,
    seed: int,
) -> Iterator[tuple[int, float]]:
    """Yield the number of labels and the test AUC, initially and after each round.

    A round reveals the labels of more patches of `pool`: the review queue's if `uses_queue`, or else random ones.
    """
    shuffled = pool.sample(frac=1, random_state=seed)
    labeled_rows = shuffled.groupby("label").head(INITIAL_LABELS_PER_CLASS).index
    targets = encode_labels(test_patches["label"], initialization.classes)
    for _ in range(round_count + 1):
        engine = InferenceEngine(train_heads(initialization, inputs, pool.loc[labeled_rows]), CPU.torch)
        unlabeled = shuffled.drop(labeled_rows)
        test_predictions, pool_predictions = (
            run_job(predict_patches(engine, inputs, patches.assign(bag=0), stage=""))
            for patches in (test_patches, unlabeled)
        )
        yield len(labeled_rows), compute_metrics(targets, softmax(test_predictions.patch_logits, axis=1))["macro_auc"]
        if uses_queue:
            probabilities = softmax(pool_predictions.patch_logits, axis=1)
            stained_fractions = unlabeled["stained"].to_numpy()
            queue = rank_for_review(probabilities, pool_predictions.embeddings, stained_fractions, DEFAULT_REVIEW_COUNT)
            labeled_rows = labeled_rows.append(unlabeled.index[queue])
        else:
            labeled_rows = labeled_rows.append(unlabeled.index[:DEFAULT_REVIEW_COUNT])


def print_summary(runs: pd.DataFrame) -> None:
    """Print the AUC over seeds, and the number of queue labels that match each AUC of random order."""
    auc_by_seed = runs.groupby(["labels", "order", "seed"])["AUC"].mean()
    table = auc_by_seed.groupby(["labels", "order"]).agg(["mean", "std"]).unstack()
    queue_auc = table["mean"]["queue"].cummax()
    random_auc = table["mean"]["random"]
    table["labels to match random", "queue"] = np.interp(random_auc, queue_auc, queue_auc.index, right=np.nan).round()
    print(table.round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path, help="a cohort table with a fold column")
    parser.add_argument("dataset", type=Path, help="the output directory for its dataset")
    parser.add_argument("--classes", default="normal,low-grade,high-grade")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    dataset = thyroscope.tile(options.cohort, options.dataset, classes=options.classes)
    annotated = dataset.patches[dataset.patches["label_source"] == "annotation"].dropna(subset="label")
    folds = annotated["slide"].map(dataset.slides.set_index("slide")["fold"])
    rows = []
    for seed in options.seeds:
        config = TrainConfig.from_options(arch="tcs-cnn", encoder=DEFAULT_PRETRAINED_ENCODER, seed=seed)
        initialization = run_job(prepare_initialization(config, dataset, None))
        network = initialization.create_network().move_to(CPU.torch)
        inputs = run_job(load_feature_inputs(dataset, network, CPU.torch, annotated, augmented_patches=annotated))
        for fold in sorted(folds.unique()):
            for order, uses_queue in (("queue", True), ("random", False)):
                curve = simulate_review(
                    initialization,
                    inputs,
                    pool=annotated[folds != fold],
                    test_patches=annotated[folds == fold],
                    round_count=options.rounds,
                    uses_queue=uses_queue,
                    seed=seed,
                )
                rows += [(seed, order, label_count, auc) for label_count, auc in curve]
    print_summary(pd.DataFrame(rows, columns=["seed", "order", "labels", "AUC"]))


if __name__ == "__main__":
    main()
