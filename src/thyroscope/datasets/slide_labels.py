"""Select the patches that train and evaluate a slide head."""

import pandas as pd

from thyroscope.cohorts.specimens import get_specimen_labels
from thyroscope.datasets.dataset import Dataset, shuffle_by_hash
from thyroscope.datasets.labels import get_bag_labels

_MAX_UNLABELED_BAGS_PER_SLIDE = 64


def select_labeled_slides(dataset: Dataset, patches: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `patches` whose specimen has a label."""
    return patches[patches["slide"].isin(get_specimen_labels(dataset.slides, dataset.label_scale).index)]


def select_slide_training_patches(dataset: Dataset, patches: pd.DataFrame) -> pd.DataFrame:
    """Return, for each labeled slide in `patches`, its labeled bags and a fixed sample of its other bags."""
    patches = select_labeled_slides(dataset, patches[~patches["ignored"]])
    unlabeled_bags = patches[get_bag_labels(patches, dataset.classes).isna()].drop_duplicates("bag")
    shuffled = shuffle_by_hash(unlabeled_bags, ["region", "y", "x"])
    surplus_bags = shuffled.loc[shuffled.groupby("slide").cumcount() >= _MAX_UNLABELED_BAGS_PER_SLIDE, "bag"]
    return patches[~patches["bag"].isin(surplus_bags)]
