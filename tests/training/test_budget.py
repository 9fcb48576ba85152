"""The step budget, early stopping, and the bound that `epochs` sets."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import thyroscope
from thyroscope.evaluation.history import EpochMetrics, TaskName
from thyroscope.models.config import Architecture, Pretrained, TrainConfig
from thyroscope.training.budget import plan_schedule, select_batch_size, should_stop


def create_epochs(aucs, loss=0.5, recall=0.8, train_recall=1):
    fields = {"task": TaskName.PATCHES, "stage": "", "train_loss": 1, "train_recall": train_recall}
    return [
        EpochMetrics(number=number, tune_auc=auc, tune_loss=loss, tune_recall=recall, **fields)
        for number, auc in enumerate(aucs, start=1)
    ]


@given(strategies.integers(320, 1_000_000))
def test_step_count_stays_within_the_budget_for_any_dataset_size(patch_count):
    batch_size = select_batch_size(TrainConfig(), patch_count, None)
    schedule = plan_schedule(TrainConfig(), patch_count, batch_size)
    steps_per_epoch = schedule.passes_per_epoch * math.ceil(patch_count / batch_size)
    assert 2400 <= schedule.epoch_count * steps_per_epoch < 12_000 + steps_per_epoch
    assert schedule.epoch_count <= 30


def test_training_stops_on_a_lasting_decline_and_not_on_noise():
    rising = list(np.linspace(0.6, 0.9, 10))
    assert not should_stop(create_epochs([*rising, 0.9, 0.75, 0.9, 0.88, 0.9]))
    assert should_stop(create_epochs([*rising, 0.8, 0.78, 0.77, 0.76, 0.75]))
    assert not should_stop(create_epochs([*rising, 0.8, 0.78, 0.77, 0.76, 0.75], train_recall=0.5))
    assert not should_stop(create_epochs([None] * 20))


def test_training_stops_once_validation_is_solved_confidently():
    assert should_stop(create_epochs([1] * 5, loss=0.01, recall=1))
    assert not should_stop(create_epochs([1] * 4, loss=0.01, recall=1))
    assert not should_stop(create_epochs([1] * 5, loss=0.3, recall=1))


def test_validation_auc_matches_scikit_learn():
    rng = np.random.default_rng(0)
    outputs = targets, logits = rng.integers(3, size=60), rng.integers(3, size=(60, 3)).astype(float)
    logits[:, 2] = 0
    actual = EpochMetrics.from_logits(TaskName.PATCHES, "", 1, outputs, outputs).tune_auc
    assert actual == pytest.approx(roc_auc_score(targets, softmax(logits, axis=1), multi_class="ovr"), abs=0.005)


def test_epochs_bound_every_stage(model):
    numbers = pd.DataFrame(map(dict, model.manifest.history)).groupby("task")["number"].max()
    assert (len(numbers), numbers.max()) == (4, model.manifest.training.epochs)


def test_default_training_estimates_its_time_and_stops_early_on_an_easy_task(dataset, tmp_path, caplog):
    caplog.set_level("INFO", "thyroscope")
    model = thyroscope.train(dataset, tmp_path, arch="tcs-cnn", widths="8,8")
    assert caplog.text.index("Estimated training time: ") < caplog.text.index("stopped early")
    assert thyroscope.evaluate(model, dataset)["patch"]["accuracy"] > 0.95


@given(strategies.integers(60, 8000))
def test_frozen_heads_see_enough_examples_in_few_steps(patch_count):
    encoder = Pretrained(architecture="", arguments={}, side=None, mean=(0, 0, 0), spread=(1, 1, 1))
    config = TrainConfig(architecture=Architecture(pretrained=encoder), encoder="frozen")
    schedule = plan_schedule(config, patch_count, select_batch_size(config, patch_count, None))
    step_count = schedule.epoch_count * schedule.passes_per_epoch * math.ceil(patch_count / schedule.batch_size)
    assert step_count >= 105
    assert step_count * schedule.batch_size >= 0.99 * 420 * 16
    assert schedule.batch_size == (64 if patch_count >= 640 else max(16, patch_count // 10))
