"""Record a set of patients in a model, and recognize them in another dataset."""

from collections.abc import Collection
from typing import Self

import pandas as pd

from thyroscope.cohorts.hashes import ThumbnailHash, hash_patient_ids, match_thumbnail_hashes
from thyroscope.cohorts.identity import get_split_keys
from thyroscope.cohorts.linking import select_linked_patients
from thyroscope.settings import Settings


class PatientRecord(Settings):
    """Identifies patients by ID, by the hash of an ID, by slide fingerprint and by thumbnail hash."""

    ids: tuple[str, ...] = ()
    id_hashes: tuple[str, ...] = ()
    salt: str = ""
    """The salt of `id_hashes`."""
    fingerprints: tuple[str, ...] = ()
    thumbnail_hashes: tuple[ThumbnailHash, ...] = ()

    def add(self, **values: Collection[str]) -> Self:
        """Return a copy in which each named field also holds `values`."""
        return self.model_copy(
            update={name: tuple(sorted({*getattr(self, name), *added})) for name, added in values.items()}
        )

    def add_slides(self, slides: pd.DataFrame) -> Self:
        """Return a copy that also identifies the rows of the slide table `slides`."""
        return self.add(
            ids=_get_patient_ids(slides),
            fingerprints=slides["fingerprint"].tolist(),
            thumbnail_hashes=_get_thumbnail_hashes(slides).tolist(),
        )

    def hash_ids(self, default_salt: str) -> Self:
        """Return a copy with `ids` replaced by hashes. An existing salt is kept, so a lookup hashes each ID once."""
        salt = self.salt or default_salt
        hashes: set[str] = set().union(*hash_patient_ids(self.ids, salt).values())
        return self.add(id_hashes=hashes).model_copy(update={"ids": (), "salt": salt})

    def find_patients(self, slides: pd.DataFrame, distinct_fingerprints: Collection[str] = ()) -> set[str]:
        """Return the patients of the slide table `slides` who are in this record, or linked to one who is.

        Slides with `distinct_fingerprints` are known not to be duplicates, so their thumbnail hashes are skipped.
        """
        patient_ids = _get_patient_ids(slides)
        split_keys = {key for patient_id in self.ids for key in get_split_keys(patient_id)}
        matched_ids = {patient_id for patient_id in patient_ids if get_split_keys(patient_id) & split_keys}
        if id_hashes := set(self.id_hashes):
            hashed_ids = hash_patient_ids(patient_ids - matched_ids, self.salt)
            matched_ids |= {patient_id for patient_id, hashes in hashed_ids.items() if hashes & id_hashes}
        is_match = slides["patient"].isin(matched_ids) | slides["fingerprint"].isin(self.fingerprints)
        candidates = slides[~is_match & ~slides["fingerprint"].isin(distinct_fingerprints)]
        thumbnail_hashes = _get_thumbnail_hashes(candidates)
        is_duplicate = match_thumbnail_hashes(thumbnail_hashes.tolist(), self.thumbnail_hashes)
        return select_linked_patients(slides, is_match | slides.index.isin(thumbnail_hashes.index[is_duplicate]))


def _get_patient_ids(slides: pd.DataFrame) -> set[str]:
    """Return the patient IDs of `slides`, or none if the cohort had no patient column and `patient` holds paths."""
    return set(slides["patient"]) if (slides["patient"] != slides["slide"]).any() else set()


def _get_thumbnail_hashes(slides: pd.DataFrame) -> pd.Series:
    """Return the thumbnail hashes of `slides`. Format-1 datasets and slides with unreadable pixels have none."""
    return slides.reindex(columns=["thumbnail_hash"])["thumbnail_hash"].dropna()
