"""Codes that replace the names of slides, patients and specimens in exports."""

import hmac
import secrets
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from platformdirs import user_config_path

from thyroscope.results.result import SlideManifest
from thyroscope.storage import wrap_os_errors, write_file


def create_pseudonym(title: str, name: str) -> str:
    """Return a code such as "PA-1f2e3d4c" for the `name` of a "Slide", "Patient" or "Specimen"."""
    return f"{title[:2].upper()}-{hmac.digest(_load_key(), name.encode(), 'sha256').hex()[:8]}"


def pseudonymize_identifiers(names: Mapping[str, str]) -> dict[str, str]:
    """Return the code of each of `names`, by title. A specimen's code also depends on its patient."""
    keys = {title: f"{names.get('Patient')}\n{name}" if title == "Specimen" else name for title, name in names.items()}
    return {title: create_pseudonym(title, key) for title, key in keys.items()}


def get_identifiers(manifest: SlideManifest, *, pseudonymize: bool) -> dict[str, str]:
    """Return the known "Slide", "Patient" and "Specimen" names of an output, or their codes."""
    slide = manifest.slide_fingerprint if pseudonymize else Path(manifest.slide).name
    names = {"Slide": slide, "Patient": manifest.patient, "Specimen": manifest.specimen}
    known_names = {title: name for title, name in names.items() if name}
    return pseudonymize_identifiers(known_names) if pseudonymize else known_names


def pseudonymize_columns(table: pd.DataFrame, fingerprints: pd.Series) -> pd.DataFrame:
    """Return `table` with codes for its `slide`, from each row's slide fingerprint, and for its `patient`."""

    def encode(title: str, names: pd.Series) -> pd.Series:
        return names.map({name: create_pseudonym(title, name) for name in names.dropna().unique()}).astype("str")

    return table.assign(slide=encode("Slide", fingerprints), patient=encode("Patient", table["patient"]))


def _load_key() -> bytes:
    """Return the user's HMAC key, creating it on first use. Unkeyed hashes of patient IDs could be brute-forced."""
    path = user_config_path("thyroscope") / "code-key"
    with wrap_os_errors(path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, secrets.token_bytes(32))
        return path.read_bytes()
