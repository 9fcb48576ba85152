"""Compare three ways to select the patches that carry a slide's label, in five folds by patient.

DATASET must have slide labels and annotations. The methods see only the slide labels, and the same features: those
of a frozen encoder, or of TCS-CNN after its warm-up. The annotations are the reference.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import scale
from torch import Tensor, nn

import thyroscope
from thyroscope.arrays import Floats, Mask
from thyroscope.backends.device import CPU
from thyroscope.classes import get_benign_index
from thyroscope.cli.console import run_with_progress
from thyroscope.datasets.dataset import Dataset
from thyroscope.datasets.labels import encode_labels
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.inputs import Inputs, PixelInputs, extract_multiscale_features, load_feature_inputs
from thyroscope.models.config import TrainConfig
from thyroscope.models.network import EMBEDDING_DIM, BagHead
from thyroscope.progress import Job
from thyroscope.training.initialization import prepare_initialization
from thyroscope.training.key_instances import LabeledPatches, find_key_instances
from thyroscope.training.loop import TrainingLoop
from thyroscope.training.stages import StagePlanner

FOLD_COUNT, TOP_COUNT, STEP_COUNT = 5, 3, 150


def extract_features(dataset: Dataset, patches: pd.DataFrame, config: TrainConfig) -> Job[Floats]:
    """Return the features that key-instance selection would use for `patches`, which have their slides' labels."""
    initialization = yield from prepare_initialization(config, dataset, None)
    network = initialization.create_network().move_to(CPU.torch)
    inputs: Inputs = PixelInputs(dataset)
    if config.encoder:
        inputs = yield from load_feature_inputs(dataset, network, CPU.torch, patches)
    planner = StagePlanner(network, inputs, initialization.config, CPU.torch, is_fine_tuning=False)
    with tempfile.TemporaryDirectory() as name:
        yield from TrainingLoop(network, config, CPU.torch, Path(name, "a"), "").run(planner.plan_warmup(patches))
    engine = InferenceEngine(network, CPU.torch)
    return (yield from extract_multiscale_features(engine, inputs, patches.index.to_numpy(), "Encoding"))


def select_with_mil(patches: LabeledPatches, uses_attention: bool) -> Mask:
    """Train top-k or attention MIL on the slides, and select each slide's best `TOP_COUNT` cellular patches."""
    torch.manual_seed(0)
    rows = np.flatnonzero(patches.flag_cellular())
    rows = rows[np.argsort(patches.specimen_ids[rows], kind="stable")]
    _, starts, sizes = np.unique(patches.specimen_ids[rows], return_index=True, return_counts=True)
    features, targets = torch.tensor(scale(patches.features[rows])).float(), torch.tensor(patches.targets[rows[starts]])
    class_count = int(targets.max()) + 1
    embed = nn.Sequential(nn.Dropout(0.25), nn.Linear(features.shape[1], EMBEDDING_DIM), nn.ReLU())
    network = nn.ModuleList([embed, head := BagHead(class_count)])

    def compute_logits_and_scores() -> tuple[Tensor, Tensor]:
        if uses_attention:
            outputs = head(embed(features), sizes.tolist())
            return outputs.logits, outputs.attention_scores
        logits = head.classifier(embed(features))
        pooled = [bag.topk(min(TOP_COUNT, len(bag)), dim=0).values.mean(dim=0) for bag in logits.split(sizes.tolist())]
        return torch.stack(pooled), logits[torch.arange(len(rows)), patches.targets[rows]]

    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0.05)
    class_weights = 1 / targets.bincount().clamp(min=1)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        nn.functional.cross_entropy(compute_logits_and_scores()[0], targets, class_weights).backward()
        optimizer.step()
    network.eval()
    scores = pd.Series(compute_logits_and_scores()[1].detach().numpy())
    is_selected = patches.targets == 0
    is_selected[rows[scores.groupby(patches.specimen_ids[rows]).rank("first", ascending=False) <= TOP_COUNT]] = True
    return is_selected


def flag_true_instances(dataset: Dataset, patches: pd.DataFrame) -> Mask:
    """Return a mask of the `patches` that touch an annotation of their `label`."""
    annotations, (y, x, size) = dataset.load_annotations(), patches[["y", "x", "size"]].to_numpy().T
    boxes = shapely.box(x, y, x + size, y + size)
    rows, indices = shapely.STRtree(annotations["geometry"]).query(boxes, "intersects")
    keys = ["slide", "region", "label"]
    is_match = (patches[keys].to_numpy()[rows] == annotations[keys].to_numpy()[indices]).all(axis=1)
    return np.isin(np.arange(len(patches)), rows[is_match])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--widths")
    parser.add_argument("--encoder")
    options = parser.parse_args()
    dataset = thyroscope.load_dataset(options.dataset)
    annotated = dataset.patches[~dataset.patches["ignored"]]
    patches = annotated.assign(label=annotated["slide"].map(dataset.slides.set_index("slide")["label"]))
    config = TrainConfig.from_options(arch="tcs-cnn", widths=options.widths, encoder=options.encoder)
    features = np.array(run_with_progress(extract_features(dataset, patches, config)), np.float64)
    arrays = {
        "features": features,
        "targets": encode_labels(patches["label"], dataset.classes),
        "is_slide_labeled": np.ones(len(patches), bool),
        "is_reference": np.ones(len(patches), bool),
        "patient_ids": pd.factorize(patches["patient"])[0],
        "specimen_ids": pd.factorize(patches["slide"])[0],
        "nucleus_counts": patches["nucleus_count"].to_numpy(np.int64, na_value=0),
    }
    instances = LabeledPatches(**arrays, benign_index=get_benign_index(dataset.classes))
    is_true, true_targets = flag_true_instances(dataset, patches), encode_labels(annotated["label"], dataset.classes)
    methods: dict[str, Callable[[LabeledPatches], Mask]] = {
        "every patch": lambda subset: subset.is_reference,
        "key instances": find_key_instances,
        "top-k MIL": lambda subset: select_with_mil(subset, uses_attention=False),
        "attention MIL": lambda subset: select_with_mil(subset, uses_attention=True),
    }
    normalized = scale(features) / np.sqrt(features.shape[1])
    for name, select in methods.items():
        probabilities, tables = np.zeros((len(patches), len(dataset.classes))), []
        for train, test in GroupKFold(FOLD_COUNT).split(features, groups=instances.patient_ids):
            rows = train[select(replace(instances, **{key: values[train] for key, values in arrays.items()}))]
            probe = LogisticRegression(class_weight="balanced", max_iter=300)
            probabilities[test] = probe.fit(normalized[rows], instances.targets[rows]).predict_proba(normalized[test])
            rows = rows[instances.targets[rows] > instances.benign_index]
            tables.append(pd.Series(is_true[rows]).groupby(instances.specimen_ids[rows]).agg(["sum", "size"]))
        table, is_labeled = pd.concat(tables), true_targets >= 0
        auc = roc_auc_score(true_targets[is_labeled], probabilities[is_labeled], multi_class="ovr")
        print(
            f"{name}: precision {table['sum'].sum() / table['size'].sum():.2f}, "
            f"positive slides with a true instance {(table['sum'] > 0).mean():.2f}, "
            f"instances per positive slide {table['size'].mean():.1f}, patch AUC of a linear probe {auc:.3f}"
        )


if __name__ == "__main__":
    main()
