"""Detect covariates, such as stain or site, that are confounded with the label."""

import pandas as pd

_RESERVED_COLUMNS = {"slide", "patient", "person", "specimen", "label", "fold", "mpp"}
_RESERVED_COLUMNS |= {"fingerprint", "annotations_fingerprint", "unread_patches", "stain_kept", "stain_dropped"}
_RESERVED_COLUMNS |= {"thumbnail_hash", "blood_patches"}
_MAX_DISTINCT_VALUES = 12
# A value is a confounder if enough of its slides share a label that is much rarer among the other slides.
_MIN_SLIDE_COUNT = 3
_MIN_LABEL_FRACTION = 0.9
_MIN_FRACTION_DIFFERENCE = 0.3


def select_covariates(slides: pd.DataFrame) -> pd.DataFrame:
    """Return the user-defined columns of `slides` that have only a few distinct values, indexed by slide."""
    covariates = slides.set_index("slide").drop(columns=list(_RESERVED_COLUMNS), errors="ignore").fillna("")
    for name in list(covariates):
        # Merge values that differ only in letter case, such as "PAP" and "Pap".
        values = covariates[name]
        covariates[name] = values.groupby(values.str.casefold()).transform("first").replace("", "(blank)")
    return covariates.loc[:, covariates.nunique().between(2, min(_MAX_DISTINCT_VALUES, len(slides) - 1))]


def crosstab_covariates(
    slides: pd.DataFrame, patches: pd.DataFrame, classes: tuple[str, ...]
) -> dict[str, pd.DataFrame]:
    """Return a table of slide counts for each covariate: its values by the slide's most severe patch label."""
    class_indices = patches["label"].map({name: index for index, name in enumerate(classes)})
    max_class_indices = class_indices.groupby(patches["slide"]).max()
    labels = max_class_indices.dropna().astype(int).rename("label")
    covariates = select_covariates(slides).loc[labels.index]
    return {
        str(name): pd.crosstab(covariates[name], labels).rename(columns=dict(enumerate(classes)))
        for name in (covariates if len(labels) else [])
    }


def describe_confounders(tables: dict[str, pd.DataFrame]) -> list[str]:
    """Return a warning for each covariate value in `tables` that nearly determines the label.

    Args:
        tables: The output of `crosstab_covariates`.
    """
    messages = []
    for column, counts in tables.items():
        for value, label_counts in counts.iterrows():
            other_counts = counts.sum() - label_counts
            slide_count, other_slide_count = label_counts.sum(), other_counts.sum()
            if slide_count < _MIN_SLIDE_COUNT or not other_slide_count:
                continue
            label = str(label_counts.idxmax())
            fraction = label_counts[label] / slide_count
            other_fraction = other_counts[label] / other_slide_count
            if fraction >= _MIN_LABEL_FRACTION and fraction - other_fraction >= _MIN_FRACTION_DIFFERENCE:
                messages.append(
                    f"{label_counts[label]} of the {slide_count} slides with {column} '{value}' are {label}, against "
                    f"{other_counts[label]} of the other {other_slide_count}, so a model may learn the {column} "
                    "and not the cells"
                )
    return messages
