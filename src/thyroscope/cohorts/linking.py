"""Group the patient IDs that may belong to one person, so that no split separates them."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from thyroscope.cohorts.identity import get_split_keys
from thyroscope.cohorts.specimens import get_specimen_keys


def link_patients(slides: pd.DataFrame, duplicates: Sequence[tuple[int, int]] = ()) -> list[str]:
    """Return the `person` of each slide: the smallest ID among the patients linked to its patient.

    Patients are linked by a shared ID key, specimen, fingerprint or existing `person`, and by `duplicates`, which
    holds pairs of row indices.
    """
    edges = list(duplicates)
    first_rows: dict[Hashable, int] = {}
    columns = slides[["slide", "patient", "fingerprint"]].assign(
        specimen=get_specimen_keys(slides), person=slides.get("person", slides["patient"])
    )
    for row, (slide, patient, fingerprint, specimen, person) in enumerate(columns.to_numpy()):
        keys = [("fingerprint", fingerprint), ("specimen", specimen), ("person", person)]
        # Without a patient column, `patient` holds the slide's path, which is not an ID.
        keys += [("patient", key) for key in get_split_keys(patient)] if patient != slide else []
        edges += [(row, first_rows.setdefault(key, row)) for key in keys]
    patient_ids, patient_indices = np.unique(slides["patient"].tolist(), return_inverse=True)
    endpoints = patient_indices[np.array(edges, int).reshape(-1, 2)].T
    graph = coo_array((np.ones(len(edges)), endpoints), (len(patient_ids),) * 2)
    _, components = connected_components(graph, directed=False)
    first_members = np.unique(components, return_index=True)[1]
    return [str(patient) for patient in patient_ids[first_members[components[patient_indices]]]]


def select_linked_patients(slides: pd.DataFrame, mask: pd.Series) -> set[str]:
    """Return the patients of the slides in `mask`, and every patient with the same `person`."""
    return set(slides.loc[slides["person"].isin(slides.loc[mask, "person"]), "patient"])
