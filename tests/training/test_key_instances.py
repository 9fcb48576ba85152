import numpy as np
import pytest

from thyroscope.training.key_instances import LabeledPatches, find_key_instances


def create_patches(key_fraction, seed, slide_count=18, patches_per_slide=200):
    """Return patches of three classes, with a feature offset per patient, and the true class of each patch.

    `key_fraction` of each slide's patches have the slide's class, and the rest have class 0.
    """
    rng = np.random.default_rng(seed)
    patients = np.arange(slide_count).repeat(patches_per_slide)
    targets = patients % 3
    true_classes = targets * (np.tile(np.arange(patches_per_slide), slide_count) < key_fraction * patches_per_slide)
    features = 2 * rng.normal(size=(3, 32))[true_classes] + 0.5 * rng.normal(size=(slide_count, 32))[patients]
    features += rng.normal(size=features.shape) / 2
    is_slide_labeled = np.ones(len(targets), bool)
    is_reference = patients < slide_count - 3
    return LabeledPatches(
        features, targets, is_slide_labeled, is_reference, patients, patients, np.zeros_like(targets)
    ), true_classes


@pytest.mark.parametrize("key_fraction", [0.01, 0.05, 0.5, 1])
@pytest.mark.parametrize("seed", range(3))
def test_only_patches_of_the_slides_class_keep_its_label(key_fraction, seed):
    patches, true_classes = create_patches(key_fraction, seed)
    is_key = find_key_instances(patches)
    assert not is_key[true_classes != patches.targets].any()
    assert is_key[true_classes > 0].mean() > 0.9
    assert is_key[patches.targets == 0].all()


def test_outliers_with_few_nuclei_neither_become_key_instances_nor_hide_them():
    patches, true_classes = create_patches(0.02, 0)
    rng = np.random.default_rng(0)
    is_blood = (true_classes == 0) & (rng.random(len(true_classes)) < 0.4)
    patches.features[is_blood] = 30 * rng.normal(size=(is_blood.sum(), 32))
    patches.nucleus_counts[:] = np.where(is_blood, 2, 30)
    is_key = find_key_instances(patches)
    assert not is_key[true_classes != patches.targets].any()
    assert is_key[true_classes > 0].mean() > 0.9


def test_specimen_with_few_or_no_nuclei_keeps_its_most_cellular_patches():
    patches, _ = create_patches(1, 0)
    patches.nucleus_counts[::2] = 3
    patches.nucleus_counts[patches.specimen_ids == 1] = 0
    is_key = find_key_instances(patches)
    assert set(patches.specimen_ids[is_key & (patches.nucleus_counts == 0) & (patches.targets > 0)]) == {1}
    assert is_key[patches.nucleus_counts > 0].mean() > 0.9


def test_all_labels_are_kept_with_one_training_patient_per_class():
    assert find_key_instances(create_patches(0.05, 0, slide_count=6)[0]).all()


def test_slide_label_is_dropped_if_only_annotated_patches_are_cellular():
    patches, _ = create_patches(1, 0)
    patches.nucleus_counts[::2], patches.is_slide_labeled[::2] = 30, False
    is_key = find_key_instances(patches)
    assert np.array_equal(is_key, ~patches.is_slide_labeled | (patches.targets == 0))
