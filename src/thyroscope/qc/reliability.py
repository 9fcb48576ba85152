"""Flag the patches of a result whose predictions are unreliable."""

import pandas as pd

NOVELTY_THRESHOLD = 1.0
"""A patch whose `novelty` exceeds this is unlike the training data."""


def flag_unreliable_by_cause(patches: pd.DataFrame) -> pd.DataFrame:
    """Return a boolean column for each cause that makes a patch's prediction unreliable, named for display."""
    return pd.DataFrame(
        {
            "unlike anything in training": patches["novelty"] > NOVELTY_THRESHOLD,
            "blurred": patches["blurred"],
            # Format-1 results have no ink column.
            "under pen ink": patches.get("ink", False),
        }
    )


def flag_reliable(patches: pd.DataFrame) -> "pd.Series[bool]":
    """Return a mask of the patches that may count toward a category."""
    return ~flag_unreliable_by_cause(patches).any(axis=1)
