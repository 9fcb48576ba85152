"""Fit one split: split → tasks → stages → loop, followed by novelty, calibration and the color baseline."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from thyroscope.cohorts.specimens import get_specimen_keys, get_specimen_labels
from thyroscope.datasets.labels import encode_labels
from thyroscope.datasets.slide_labels import select_slide_training_patches
from thyroscope.datasets.splits import Split
from thyroscope.evaluation.history import EpochMetrics
from thyroscope.inference.engine import InferenceEngine
from thyroscope.inference.evaluation import CalibratedNetwork, select_input_patches
from thyroscope.inference.feature_cache import load_color_statistics
from thyroscope.inference.heads import select_informative_bags
from thyroscope.inference.inputs import FeatureInputs, Inputs, extract_features, extract_multiscale_features
from thyroscope.inference.patches import predict_patches
from thyroscope.inference.specimens import predict_each_slide
from thyroscope.models.color_baseline import ColorBaseline
from thyroscope.models.model import Temperatures
from thyroscope.models.novelty import MAX_REFERENCES
from thyroscope.progress import Job, Progress, StreamingJob
from thyroscope.recipes import get_recipe
from thyroscope.training.calibration import calibrate_slide_head, fit_temperatures
from thyroscope.training.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from thyroscope.training.crops import CropSampler
from thyroscope.training.frozen_crops import load_frozen_crops
from thyroscope.training.initialization import Initialization
from thyroscope.training.key_instances import flag_key_instances
from thyroscope.training.loop import TrainingLoop
from thyroscope.training.stages import StagePlanner
from thyroscope.training.tasks import CropSource

_MAX_BASELINE_PATCHES = 20_000


@dataclass(frozen=True)
class FitResult(CalibratedNetwork):
    split: Split
    history: list[EpochMetrics]


class SplitTrainer:
    """Trains a new network on one `split`. The name of `checkpoint_path` must depend on every input of the run."""

    def __init__(
        self, initialization: Initialization, inputs: Inputs, split: Split, device: torch.device, checkpoint_path: Path
    ) -> None:
        self._config = config = initialization.config
        self._network = network = initialization.create_network().move_to(device)
        self._inputs = inputs
        self._dataset = inputs.dataset
        self._split = split
        self._device = device
        self._key_instances_path = checkpoint_path.with_suffix(".key-instances")
        self._planner = StagePlanner(network, inputs, config, device, is_fine_tuning=initialization.parent is not None)
        self._loop = TrainingLoop(network, config, device, checkpoint_path, split.stage_prefix)
        self._train, self._validation = (split.select_patches(inputs.dataset, role) for role in ("train", "tune"))

    def fit(self) -> StreamingJob[EpochMetrics, FitResult]:
        """Run every stage and calibrate the network. The partial results are each epoch's metrics."""
        network, train, validation = self._network, self._train, self._validation
        has_slide_labels = self._dataset.flag_slide_labeled()[train.index].any()
        if get_recipe(self._config.recipe).selects_key_instances and network.patch_head and has_slide_labels:
            yield from self._loop.run(self._planner.plan_warmup(train))
            train, validation = yield from self._keep_key_instance_labels()
        crops = yield from self._prepare_crops(train)
        yield from self._loop.run(self._planner.plan_encoder(train, validation, crops))

        # Labeled patches that are not key instances are in-distribution too, and are sampled as a class of their own.
        is_labeled = pd.concat([self._train, self._validation])["label"].notna()
        references = _sample_by_class(pd.concat([train, validation]).fillna({"label": ""})[is_labeled], MAX_REFERENCES)
        features = yield from self._extract_features(references)
        if network.patch_head and network.bag_head:
            yield from self._fit_bag_head(features, train, validation)
        if network.slide_head:
            yield from self._fit_slide_head(features)
        history = [epoch.model_copy(update={"fold": self._split.fold}) for epoch in self._loop.finish()]
        patient_ids = torch.from_numpy(pd.factorize(references["patient"])[0])
        network.novelty.fit(torch.from_numpy(features.views[0][references.index]), patient_ids)

        engine, rule = InferenceEngine(network, self._device), None
        temperatures = (yield from fit_temperatures(engine, features, validation)) if len(validation) else {}
        if network.slide_head:
            # A split by patch has no complete validation slide.
            patients = set(validation["patient"]) if self._split.unit == "patient" else set()
            sensitivity = self._config.sensitivity
            temperatures["slide"], rule = yield from calibrate_slide_head(engine, features, patients, sensitivity)
        return FitResult(
            network=network,
            temperatures=Temperatures(**temperatures) if len(validation) else None,
            slide_rule=rule,
            color_baseline=(yield from self._fit_color_baseline()),
            split=self._split,
            history=history,
        )

    def _prepare_crops(self, train: pd.DataFrame) -> Job[CropSource | None]:
        if not self._config.uses_crops:
            return None
        if self._config.is_frozen:
            return (yield from load_frozen_crops(self._dataset, train, self._network, self._device))
        yield from (sampler := CropSampler(self._dataset, train)).prepare()
        return sampler

    def _keep_key_instance_labels(self) -> Job[list[pd.DataFrame]]:
        """Return the training and validation patches, with a slide's label moved to `max_label` on all but its key
        instances.
        """
        labeled = pd.concat([self._train, self._validation]).dropna(subset="label")
        # The mask is saved, because a resumed run no longer has the warm-up weights that produced it.
        saved = load_checkpoint(self._key_instances_path)
        if not saved.groups:
            engine, stage = (
                InferenceEngine(self._network, self._device),
                f"{self._split.stage_prefix}Finding key instances",
            )
            features = yield from extract_multiscale_features(engine, self._inputs, labeled.index.to_numpy(), stage)
            mask = torch.from_numpy(flag_key_instances(self._dataset, labeled, features, self._train.index))
            save_checkpoint(self._key_instances_path, saved := Checkpoint(groups={"key_instances": {"mask": mask}}))
        other_rows = labeled.index[~saved.groups["key_instances"]["mask"].numpy()]
        return [
            table.assign(label=table["label"].mask(table.index.isin(other_rows)), max_label=table["label"])
            for table in (self._train, self._validation)
        ]

    def _extract_features(self, references: pd.DataFrame) -> Job[FeatureInputs]:
        """Encode `references` and every patch that the remaining stages and the calibration need."""
        network = self._network
        tables = [references, select_input_patches(self._dataset, network, self._validation)]
        if network.patch_head and network.bag_head:
            tables.append(select_input_patches(self._dataset, network, self._train, is_training=True))
        engine, stage = InferenceEngine(network, self._device), f"{self._split.stage_prefix}Encoding"
        return (yield from extract_features(engine, self._inputs, pd.concat(tables).index, stage))

    def _fit_bag_head(
        self, features: FeatureInputs, train: pd.DataFrame, validation: pd.DataFrame
    ) -> StreamingJob[EpochMetrics, None]:
        engine, examples = InferenceEngine(self._network, self._device), []
        for patches in self._planner.select_bag_patches(train, validation):
            predictions = yield from predict_patches(
                engine, features, patches, f"{self._split.stage_prefix}Embedding patches"
            )
            examples.append((patches, torch.from_numpy(predictions.embeddings)))
        yield from self._loop.run([self._planner.plan_bag_head(examples)])

    def _fit_slide_head(self, features: FeatureInputs) -> StreamingJob[EpochMetrics, None]:
        network, examples = self._network, []
        assert network.slide_head is not None
        assert network.bag_head is not None
        tables = [select_slide_training_patches(self._dataset, table) for table in (self._train, self._validation)]
        if tables[0].empty:
            if get_recipe(self._config.recipe).warm_starts_heads:
                network.slide_head.load_state_dict(network.bag_head.state_dict())
            return
        engine = InferenceEngine(network, self._device)
        for patches in filter(len, tables):
            examples.append((yield from _embed_informative_bags(engine, features, patches)))
        yield from self._loop.run([self._planner.plan_slide_head(examples)])

    def _fit_color_baseline(self) -> Job[ColorBaseline]:
        patches = _sample_by_class(self._train, _MAX_BASELINE_PATCHES)
        statistics = yield from load_color_statistics(self._dataset, patches)
        return ColorBaseline.fit(statistics, encode_labels(patches["label"], self._dataset.classes))


def _embed_informative_bags(
    engine: InferenceEngine, features: FeatureInputs, patches: pd.DataFrame
) -> Job[tuple[pd.DataFrame, Tensor]]:
    """Return the slide head's instances: a table with each one's specimen (`bag`) and `label`, and the embeddings."""
    dataset = features.dataset
    labels = get_specimen_labels(dataset.slides, dataset.classes)
    keys = get_specimen_keys(dataset.slides).set_axis(pd.Index(dataset.slides["slide"]))
    rows, embeddings, slide_count = [], [], patches["slide"].nunique()
    for slide, _, predictions in predict_each_slide(engine, features, patches):
        selected = select_informative_bags(predictions.bag_logits, dataset.classes)
        rows += [(keys[slide], labels[slide])] * len(selected)
        embeddings.append(predictions.bag_embeddings[selected])
        yield Progress("Embedding bags", len(embeddings), slide_count)
    table = pd.DataFrame(rows, columns=["key", "label"]).sort_values("key", kind="stable")
    return table.assign(bag=pd.factorize(table["key"])[0]), torch.from_numpy(np.concatenate(embeddings)[table.index])


def _sample_by_class(patches: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return up to `count` random labeled patches, round-robin over the classes so that rare ones are complete."""
    shuffled = patches[patches["label"].notna()].sample(frac=1, random_state=0)
    return shuffled.loc[shuffled.groupby("label").cumcount().sort_values(kind="stable").index[:count]]
